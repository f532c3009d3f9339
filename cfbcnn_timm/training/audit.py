"""Finds probable label errors, duplicates and outliers, from one pass of a frozen model."""

import operator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
from torch import Tensor

from ..data import sources
from ..data.dataset import SPLITS, DatasetSplit
from ..data.hierarchy import Hierarchy
from ..data.relations import ImageRelations
from ..data.sources.columns import ColumnNames
from ..inference.audit_report import write_audit_report
from ..inference.pages import validate_page_path
from ..inference.predictor import Predictor
from ..models.embedding import Embedding
from ..models.registry import validate_image_size
from ..runtime.batching import split_into_batches
from ..runtime.distributed import DistributedContext
from ..runtime.errors import raise_validation_errors
from ..runtime.validation import validate_options
from .config import ModelSpec
from .leave_one_out import score_labels, score_outliers
from .recipes import FROZEN

DEFAULT_AUDIT_MODEL = "bcnn_vit_small_patch14_dinov2@covariance+attention+pooled"
FEATURE_SIZE = 4096  # descriptors are sketched to this length, so that the time is linear in the image count
OUTLIER_THRESHOLD = 3.5  # robust standard deviations


@torch.inference_mode(False)
@torch.no_grad()
def audit(
    data: Any,
    *,
    report: str | Path | None = None,
    model: str = DEFAULT_AUDIT_MODEL,
    image_size: int | None = None,
    image_column: str | None = None,
    fine_column: str | None = None,
    coarse_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    precision: str = "auto",
) -> pd.DataFrame:
    """Check the images of every split of `data` against each other.

    Args:
        data: A path, a dataset's name, or a `datasets` or torch dataset.
        report: The path of an HTML report to write. The other arguments are the options of `cfbcnn audit`.

    Returns:
        A row for each image, by descending `score`. The columns are path, label, suggested_label, score, issues,
        duplicate_of, outlier_score and split.

    Raises:
        UserError: If an argument or the data is invalid.
    """
    validate_options(report=report)
    if report is not None:
        validate_page_path(Path(report), "audit")
    spec = ModelSpec.parse_name(model)
    size = validate_image_size(spec.default_image_size if image_size is None else image_size)
    arguments = spec.build_arguments(FROZEN, size, 0)
    context = DistributedContext(precision)
    manifest = sources.read_manifest(
        data, ColumnNames(image_column, fine_column, coarse_column, split_column), encoding=encoding
    )
    paths = sorted({path for _, split_paths in manifest.splits.values() for path in split_paths})
    errors = [*manifest.errors, *filter(None, [manifest.depth_error])]
    if len(paths) < 2:
        raise_validation_errors([*errors, f"{manifest.name} must have labeled images of at least 2 classes"])
    hierarchy = Hierarchy.from_paths(paths)
    splits = [DatasetSplit.from_manifest(manifest, name, hierarchy) for name in SPLITS]
    images = reduce(operator.add, splits)
    relations = ImageRelations.from_split(images, context.map_items, errors)
    raise_validation_errors(sorted(set(context.all_gather(errors))))
    with torch.autocast("cpu", enabled=False):
        # Copies under one label would predict each other, so the first stands for them all.
        pairs = np.stack([relations.duplicate_groups, images.labels], axis=1)
        _, distinct, inverse = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        features = compute_features(arguments, images, distinct, context)
        suggestions, scores = score_labels(features, images.labels[distinct])
        outlier_scores = score_outliers(features, images.labels[distinct])[inverse]

    indices, names = np.arange(len(images)), np.array(hierarchy.fine, dtype=object)
    files = np.array(
        [name for batch in split_into_batches(indices, 128) for name, _ in images.get_sources(batch)], dtype=object
    )
    _, first_indices, groups = np.unique(relations.duplicate_groups, return_index=True, return_inverse=True)
    originals = first_indices[groups]
    flags = {
        "label": scores[inverse] > 0.5,
        "duplicate": originals != indices,
        "outlier": outlier_scores > OUTLIER_THRESHOLD,
    }
    columns = {
        "path": files,
        "label": names[images.labels],
        "suggested_label": names[suggestions[inverse]],
        "score": scores[inverse],
        "issues": [" ".join(name for name in flags if flags[name][index]) for index in indices],
        "duplicate_of": np.where(flags["duplicate"], files[originals], ""),
        "outlier_score": outlier_scores,
        "split": np.repeat(SPLITS, list(map(len, splits))).astype(object),
    }
    table = pd.DataFrame(
        {name: pd.Series(values, dtype=getattr(values, "dtype", object)) for name, values in columns.items()}
    )
    table = table.sort_values("score", ascending=False, kind="stable")
    if report is not None:
        context.run_on_main(lambda: write_audit_report(table, originals, images, manifest.name, Path(report)))
    return table.reset_index(drop=True)


def compute_features(
    arguments: dict[str, Any], images: DatasetSplit, indices: np.ndarray, context: DistributedContext
) -> Tensor:
    """Return unit vectors (len(indices), at most `FEATURE_SIZE`) from the pretrained model that `arguments` create."""
    network = timm.create_model(pretrained=True, **arguments)
    predictor = Predictor(network, device=context.device, precision=context.precision)
    embedding = Embedding(network.head_hidden_size, FEATURE_SIZE)

    def embed_images(batch: np.ndarray) -> Tensor:
        return embedding(predictor.compute_classifier_inputs(images.decode_images(batch, predictor.image_size)))

    return torch.cat(context.map_items(embed_images, split_into_batches(indices, predictor.batch_size), "features"))
