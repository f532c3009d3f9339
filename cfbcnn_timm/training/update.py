"""Adds classes or images to a trained model, without its training images."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import sources
from ..data.dataset import DatasetSplit
from ..data.image_store import ImageStore
from ..data.sampling import compute_sample_weights
from ..data.sources.columns import ColumnNames
from ..data.tensor_cache import TensorCache
from ..data.tensor_store import DeviceTensorStore, PartialTensorStore, TensorStore
from ..inference.predictor import Model, Predictor, get_hierarchy, resolve_network
from ..models.class_statistics import STATISTICS_FILE, ClassStatistics
from ..models.network import TRAINING_HASH_LENGTH, Network
from ..models.serialization import CONFIG_FILE, load
from ..runtime.batching import split_into_batches
from ..runtime.distributed import DistributedContext
from ..runtime.errors import UserError, escape_control_characters, raise_validation_errors
from ..runtime.hashing import compute_hash, hash_weights
from ..runtime.validation import validate_path
from ..runtime.workspace import lock_work_directory, remove_directory
from .model_directory import validate_output_directory, write_model_directory
from .recipes import HeadFit
from .ridge import solve_ridge
from .statistics import get_part_sizes

# The means omit the old images' spread, so a weak penalty lets new classes claim them. The penalty rises with the
# number of old images, to 1 at this count.
FULL_PENALTY_IMAGE_COUNT = 2000


@torch.inference_mode(False)
@torch.no_grad()
def update(
    model: Model,
    data: Any,
    out: str | Path,
    *,
    image_column: str | None = None,
    fine_column: str | None = None,
    coarse_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    precision: str = "auto",
) -> Network:
    """Refit the classifier of `model` with the training images of `data`, and save the result. The streams are kept.

    Args:
        model: A model directory or a network from `train` or `update`. It is not modified.
        data: Images of new or existing classes, in any form that `train` takes.
        out: A new or empty directory. The keyword arguments are the options of `cfbcnn update`.

    Returns:
        The saved model, on the CPU. The classes of `model` keep their indices.

    Raises:
        UserError: If an argument or the data is invalid, `out` is not empty, or the model has no class statistics.
    """
    output_directory, context = Path(validate_path("out", out)), DistributedContext(precision)
    context.run_on_main(lambda: _validate_new_directory(output_directory))
    network = resolve_network(model)
    network = copy.deepcopy(network) if isinstance(model, torch.nn.Module) else network
    if not (statistics := network.get_class_statistics()):
        raise UserError(
            f"the model has no {STATISTICS_FILE} that matches its weights, as with models from an earlier release or "
            "from `bench`; run `cfbcnn train` once on the old and the new images together, and update that model later"
        )
    columns = ColumnNames(image_column, fine_column, coarse_column, split_column)
    manifest = sources.read_manifest(data, columns, encoding=encoding)
    hierarchy = get_hierarchy(network).add_classes(manifest.list_training_classes())
    split, errors = DatasetSplit.from_manifest(manifest, "train", hierarchy), list(manifest.errors)
    errors += filter(None, [manifest.depth_error])

    with (
        lock_work_directory(output_directory, context) as work_directory,
        torch.autocast(context.device.type, enabled=False),
    ):
        cache = TensorCache(work_directory / "caches", context)
        images = ImageStore.decode_split(split, network.img_size, cache, errors, network.config.resize_mode)
        raise_validation_errors(errors)
        hashes = np.array([value[:TRAINING_HASH_LENGTH] for value in images.content_hashes])
        is_known = np.array([value in network.training_hashes for value in hashes]) & (
            split.labels < network.num_classes
        )
        if is_known.all():
            raise UserError(f"the model was already trained on all {len(split):,} images in {manifest.name}")
        indices, new_names = np.flatnonzero(~is_known), hierarchy.fine[network.num_classes :]
        notes = [f"skipped {is_known.sum():,} images that the model was trained on"] if is_known.any() else []
        notes += [f"skipped the {name} split" for name in manifest.splits if name != "train"] + manifest.warnings
        for line in [*notes, f"adding {len(indices):,} images; new classes: {', '.join(new_names) or 'none':.1000}"]:
            context.log_info(escape_control_characters(line))

        key = compute_hash(images.pixels.key, indices, hash_weights(network), context.precision)
        inputs = _compute_classifier_inputs(network, images, indices, cache, key)
        refit_classifier(network, statistics, inputs, split.labels[indices], len(hierarchy.fine), context)
        network.hierarchy = hierarchy.to_dict()
        network.training_hashes |= set(hashes.tolist())
        counts = {"train_images": sum(statistics.image_counts) + len(indices), "added_images": len(indices)}
        summary = {"key": key, "dataset": manifest.name, "notes": notes, **counts, "added_classes": new_names}
        context.run_on_main(lambda: write_model_directory(network, summary | {"validation": None}, output_directory))
        remove_directory(work_directory, context)
    context.log_info(f"the model is in {output_directory}")
    return load(output_directory)


def _validate_new_directory(directory: Path) -> None:
    if (directory / CONFIG_FILE).exists():
        raise UserError(f"{directory} already holds a model; choose a new or empty directory for --out")
    validate_output_directory(directory)


def _compute_classifier_inputs(
    network: Network, images: ImageStore, indices: np.ndarray, cache: TensorCache, key: str
) -> TensorStore:
    device = cache.context.device
    predictor = Predictor(network, device=device, precision=cache.context.precision)

    def compute_inputs(batches: list[np.ndarray]) -> Iterator[Tensor]:
        pixels = images.pixels.iterate_batches([indices[rows] for rows in batches])
        return (predictor.compute_classifier_inputs(batch).to(device) for batch in pixels)

    template = torch.empty(network.head_hidden_size, device=device)
    options: dict[str, Any] = {
        "batch_size": predictor.batch_size,
        "description": "descriptors",
        "row_template": template,
    }
    return cache.get_store(key, len(indices), compute_inputs, **options)


def refit_classifier(
    network: Network,
    statistics: ClassStatistics,
    inputs: TensorStore,
    labels: np.ndarray,
    class_count: int,
    context: DistributedContext,
) -> None:
    """Correct the classifier by ridge regression, and add the rows of `inputs` to its statistics.

    The correction is to give each new image the logits that are typical of a training image, and to leave those of
    each old class's mean as they are. A mean is weighted as all of its images.
    """
    classifier, old_count = cast(torch.nn.Linear, network.head.fc.to(context.device)), network.num_classes
    means = statistics.means.to(context.device).float()
    logits = classifier(means)
    high = logits.diagonal().mean()
    low = (logits.sum() - logits.trace()) / (old_count * (old_count - 1))
    old_counts = torch.tensor(statistics.image_counts)
    sums = F.pad(means.cpu() * old_counts[:, None], (0, 0, 0, class_count - old_count))
    residuals = [means.new_zeros(old_count, class_count)]
    for rows in split_into_batches(np.arange(len(labels)), 256):
        x, targets = inputs.get_batch(rows), torch.from_numpy(labels[rows])
        sums.index_add_(0, targets, x.cpu())
        excess = F.pad(classifier(x) - low, (0, class_count - old_count))
        residuals.append((high - low) * F.one_hot(targets.to(x.device), class_count) - excess)

    all_labels = np.concatenate([np.repeat(np.arange(old_count), statistics.image_counts), labels])
    image_weights = compute_sample_weights(all_labels, HeadFit.balance)
    old_weights = np.bincount(all_labels[: -len(labels)], image_weights[: -len(labels)], old_count)
    weight, bias = solve_ridge(
        PartialTensorStore(
            DeviceTensorStore(means),
            old_count,
            lambda batches: (inputs.get_batch(rows - old_count) for rows in batches),
        ),
        torch.cat(residuals),
        class_count,
        np.concatenate([old_weights, image_weights[-len(labels) :]]),
        max(statistics.ridge, min(1, sum(statistics.image_counts) / FULL_PENALTY_IMAGE_COUNT)),
        context,
        get_part_sizes(network),
        statistics.part_variances,
    )
    weight[:, :old_count] += classifier.weight.T
    bias += torch.cat([classifier.bias, low.expand(class_count - old_count)])
    network.reset_classifier(class_count)
    network.head.fc.load_state_dict({"weight": weight.T, "bias": bias})
    counts = np.bincount(all_labels)
    means = sums.div_(torch.from_numpy(counts)[:, None]).half()
    network.class_statistics = replace(statistics, means=means, image_counts=counts.tolist())
