"""From labeled images to a validated, calibrated model directory."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import sources
from ..data.image_store import decode_dataset
from ..data.sources.columns import ColumnNames
from ..data.tensor_cache import TensorCache
from ..inference.predictor import resolve_network
from ..models.network import Network
from ..models.registry import validate_image_size
from ..models.serialization import load
from ..runtime.distributed import DistributedContext, validate_tracker
from ..runtime.errors import UserError
from ..runtime.hashing import compute_hash, hash_weights
from ..runtime.validation import validate_argument
from ..runtime.workspace import lock_work_directory, remove_directory
from .algorithm import hash_pretrained_weights
from .config import (
    ExecutionOptions,
    ModelSpec,
    TrainingConfig,
    get_default_model,
    get_default_recipe,
)
from .features import describe_architecture
from .model_directory import LOG_DIRECTORY_NAME, read_stored_key, validate_output_directory, write_model_directory
from .recipe_files import RecipeSource, format_recipe, load_recipe
from .recipes import PHASE_OPTIONS, get_recipe
from .trainer import Trainer
from .validation import train_final_model


@torch.inference_mode(False)
@torch.enable_grad()
def train(
    data: Any,
    out: str | Path,
    model: str | Network | None = None,
    recipe: RecipeSource | None = None,
    *,
    image_size: int | None = None,
    resize_mode: str | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    seed: int | None = None,
    hierarchy: str | Path | None = None,
    coarse_level: int | None = None,
    image_column: str | None = None,
    fine_column: str | None = None,
    coarse_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    precision: str | None = None,
    accumulate: int = ExecutionOptions.accumulation_steps,
    compile: bool = ExecutionOptions.compile,
    cuda_graph: bool = ExecutionOptions.cuda_graph,
    log_with: str | None = None,
) -> Network:
    """Run Algorithm 1 and save the model. A second call resumes an interrupted one.

    Args:
        data: A path, a dataset's name, or a `datasets` or torch dataset.
        out: A new or empty directory, or that of an earlier call with the same arguments.
        model: A name such as `cfbcnn_resnet50`, or a network from `join`, which gets only the final retraining.
        recipe: A name in `RECIPES`, a recipe, or a TOML file. The keyword arguments are the options of `cfbcnn train`.
            One that is None takes the file's value, or else the default.

    Returns:
        The saved model, on the CPU.

    Raises:
        UserError: If an argument or the data is invalid, or `out` holds anything else.
    """
    output_directory = Path(validate_argument("out", out))
    execution = ExecutionOptions("auto", validate_argument("accumulate", accumulate), compile, cuda_graph)
    config, recipe_text = resolve_config(
        recipe,
        execution,
        model=model,
        image_size=image_size,
        resize_mode=resize_mode,
        seed=seed,
        precision=precision,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        optimizer=optimizer,
    )
    validate_tracker(log_with)
    context = DistributedContext(config.execution.precision)
    context.run_on_main(lambda: validate_output_directory(output_directory))
    columns = ColumnNames(image_column, fine_column, coarse_column, split_column)
    dataset = sources.read_dataset(data, columns, encoding=encoding, hierarchy=hierarchy, coarse_level=coarse_level)
    dataset = replace(dataset, test=dataset.test.select(np.arange(0)))  # only `evaluate` reads the test images
    if isinstance(config.model, ModelSpec):
        config.model.validate_hierarchy(dataset.hierarchy)

    with (
        lock_work_directory(output_directory, context) as work_directory,
        torch.autocast(context.device.type, enabled=False),
    ):
        cache = TensorCache(work_directory / "caches", context)
        images, val_images, _ = decode_dataset(dataset, config.image_size, cache, config.resize_mode)
        data_key = [images.pixels.key, val_images.pixels.key, dataset.hierarchy]
        key = compute_hash(data_key, _describe_model(config), config.recipe, config.seed, context.precision)
        stored_key = context.run_on_main(lambda: read_stored_key(output_directory))
        if stored_key is None:
            with (
                context.open_tracker(log_with, output_directory / LOG_DIRECTORY_NAME, output_directory.resolve().name),
                Trainer(config, images, cache, work_directory / "checkpoints") as trainer,
            ):
                network, results = train_final_model(trainer, dataset.hierarchy, val_images)
                scores = {f"validation/{name}": value for name, value in (results["validation"] or {}).items()}
                context.log_metrics(scores, len(trainer.progress.metrics))
            summary = {"key": key, "dataset": dataset.name, "notes": dataset.warnings, **results, "seed": config.seed}
            summary |= {"recipe": asdict(config.recipe), "metrics": trainer.progress.metrics}
            context.run_on_main(lambda: write_model_directory(network, summary, output_directory, recipe_text))
        remove_directory(work_directory, context)
    if stored_key not in (None, key):
        raise UserError(
            f"{output_directory} holds a model trained on other data, with other options or by an earlier release; "
            "choose another --out"
        )
    context.log_info(f"the model is in {output_directory}")
    return load(output_directory)


def resolve_config(
    source: RecipeSource | None, execution: ExecutionOptions, **arguments: Any
) -> tuple[TrainingConfig, str]:
    """Return the configuration and its TOML, from the `arguments` that are not None, the file, and the defaults."""
    arguments = {name: validate_argument(name, value) for name, value in arguments.items() if value is not None}
    recipe, file_options = load_recipe(
        get_default_recipe(arguments.get("model")) if source is None else source,
        lambda file_model: get_default_recipe(arguments.get("model", file_model)),
    )
    options: dict[str, Any] = file_options | arguments
    recipe = get_recipe(recipe, **{name: options.pop(name, None) for name in PHASE_OPTIONS})
    model = options.pop("model", get_default_model(recipe))
    spec: ModelSpec | Network
    if isinstance(model, Network):
        spec = resolve_network(model)
        defaults: dict[str, Any] = {"image_size": spec.img_size, "resize_mode": spec.config.resize_mode}
        if (mode := options.get("resize_mode", spec.config.resize_mode)) != spec.config.resize_mode:
            raise UserError(
                f"the network has resize_mode={spec.config.resize_mode!r}; pass resize_mode={mode!r} to `join`"
            )
    else:
        spec = ModelSpec.parse_name(model)
        defaults = {"model": model, "image_size": spec.default_image_size, "resize_mode": TrainingConfig.resize_mode}
    options = {**defaults, "seed": TrainingConfig.seed, "precision": ExecutionOptions.precision, **options}
    size, execution = validate_image_size(options["image_size"]), replace(execution, precision=options["precision"])
    config = TrainingConfig(spec, recipe, size, options["seed"], execution, options["resize_mode"])
    return config, format_recipe(recipe, **options)


def _describe_model(config: TrainingConfig) -> object:
    model = config.model
    if isinstance(model, Network):
        return [
            hash_weights(model.crop),
            hash_weights(model.trunk),
            hash_weights(model.streams),
            describe_architecture(model),
            model.head_hidden_size,
        ]
    return [model, [hash_pretrained_weights(name) for name in model.pretrained_names if config.recipe.pretrained]]
