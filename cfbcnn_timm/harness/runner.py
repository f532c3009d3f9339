"""Trains and profiles configurations, and writes a record for each."""

import gc
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data import sources
from ..data.dataset import LabeledDataset
from ..data.sources import synthetic
from ..data.sources.columns import ColumnNames
from ..data.tensor_cache import TensorCache
from ..inference.metrics import compute_metrics, fit_temperature
from ..models.network import Network
from ..models.registry import WEIGHTS_FILE
from ..models.serialization import CONFIG_FILE, save
from ..runtime.devices import is_out_of_memory
from ..runtime.distributed import PROCESS_GROUP_TIMEOUT, DistributedContext
from ..runtime.errors import UserError
from ..runtime.files import write_text
from ..runtime.hashing import compute_hash
from ..runtime.workspace import lock_work_directory, remove_directory
from ..training.algorithm import hash_pretrained_weights, plan_work, train_model
from ..training.config import ModelSpec, TrainingConfig
from ..training.model_directory import LOG_DIRECTORY_NAME, write_recipe_and_metrics
from ..training.recipe_files import format_recipe
from ..training.recipes import Recipe
from ..training.trainer import Trainer
from ..training.validation import apply_temperature, score_images
from . import leaderboard, records
from .benchmark_data import BenchmarkData, split_dataset
from .bootstrap import encode_outcomes
from .options import BenchmarkConfig
from .plugins import Plugins
from .profiles import Profile
from .profiling import profile_configurations
from .records import Record, Scores
from .results import build_cost_table, build_results_table

TASK_PARALLEL_TIMEOUT = timedelta(days=7)  # ranks that train whole configurations may finish hours apart


@torch.inference_mode(False)
@torch.enable_grad()
def bench(data: Any = None, **options: Any) -> pd.DataFrame:
    """Train, score and profile configurations, and write their records, models and leaderboard.

    Args:
        data: As for `train`. The default is the synthetic dataset.
        **options: Those of `cfbcnn bench`, such as `only=["cfbcnn_resnet50"]`, `seeds=[0, 1, 2]` and `out`.

    Returns:
        The rows of `results.csv` for these configurations or, with `profile_only`, a row for each model's costs.

    Raises:
        UserError: If an option or the data is invalid.
    """
    config = BenchmarkConfig.from_arguments(data=data, **options)
    context = DistributedContext(config.precision, TASK_PARALLEL_TIMEOUT if config.deal else PROCESS_GROUP_TIMEOUT)
    dataset, output_directory = _read_dataset(config), Path(config.out)
    context.run_on_main(lambda: leaderboard.check_output_directory(output_directory))
    with (
        lock_work_directory(output_directory, context) as work_directory,
        torch.autocast(context.device.type, enabled=False),
    ):
        if isinstance(recipe := config.recipe, Recipe):  # the recorded command needs a file
            path = output_directory / "recipes" / f"{compute_hash(recipe)}.toml"
            context.run_on_main(lambda: write_text(path, format_recipe(recipe)))
            config = replace(config, recipe=path)
        new_records: list[Record] = []
        if config.profile_only:
            profiles = [profile_configurations(config, config.only, dataset, context)]
        else:
            # Results of other code must not enter this run's records.
            new_records, profiles = run_configurations(config, dataset, work_directory / records.hash_source(), context)
        if context.is_main:
            leaderboard.write_leaderboard(output_directory, *leaderboard.read_results(output_directory))
            print(leaderboard.format_summary(new_records, profiles))
            context.log_info(f"the results and index.html are in {output_directory}")
    return (build_cost_table(profiles[0]) if config.profile_only else build_results_table(new_records)).infer_objects()


def run_configurations(
    options: BenchmarkConfig, dataset: LabeledDataset, work_directory: Path, context: DistributedContext
) -> tuple[list[Record], list[Profile]]:
    """Return a record of each configuration and seed, and the profiles that this run used."""
    specs = options.specs
    # Durations from other hardware must not enter this run's records.
    cache = TensorCache(work_directory / "caches" / compute_hash(context.device_name, context.world_size), context)
    size = (options.image_size, options.image_size)
    seed_data = split_dataset(
        dataset, options.split, options.seeds, options.per_class, size, options.resize_mode, cache
    )
    # Configurations with one last backbone share steps and features, so one process group runs them together.
    families: dict[tuple[int, str], list[str]] = {}
    for seed in seed_data:
        for name, spec in specs.items():
            families.setdefault((seed, spec.backbones[-1]), []).append(name)
    process_group, local_families = context, list(families)
    if options.deal:
        process_group = context.create_single_process_context()
        local_families = local_families[context.rank :: context.world_size]
    hardware = [process_group.device_name, process_group.world_size]
    directory = work_directory / compute_hash(hardware, options.accumulate, options.compile, options.cuda_graph)
    local_names = [name for name in specs if any(name in families[family] for family in local_families)]
    new_records: list[Record] = []
    profiles: list[Profile] = []
    for family in local_families:
        with cache.create_scope(compute_hash(family), process_group) as family_cache:
            for name in families[family]:
                config, data = options.create_training_config(name, family[0]), seed_data[family[0]]
                plugin_hashes = Plugins.find_used(specs[name].pooling, specs[name].backbones).hash_sources()
                record = _create_record(options, dataset, name, config, data, process_group, plugin_hashes)
                if stored_record := process_group.run_on_main(partial(_read_finished_record, options, record)):
                    new_records.append(stored_record)
                    continue
                if options.profile:
                    profiles = profiles or [profile_configurations(options, local_names, dataset, process_group)]
                    costs = profiles[0].configurations[name]
                    record.recipe_cost, record.paper_cost = map(profiles[0].summarize_cost, (costs.recipe, costs.paper))
                if record.recipe_cost or not options.profile:  # all ranks skip a model that one could not profile
                    with Trainer(config, data.train, family_cache, directory.joinpath(*plugin_hashes)) as trainer:
                        _run_configuration(options, record, trainer, data)
                if record.status == "out_of_memory":
                    process_group.log_info(f"{name} ran out of memory")
                process_group.run_on_main(partial(record.write_file, Path(options.out)))
                new_records.append(record)
    if options.deal:
        new_records, profiles = context.all_gather(new_records), context.all_gather(profiles)
    remove_directory(work_directory / "caches", context)
    return new_records, profiles


def _read_dataset(options: BenchmarkConfig) -> LabeledDataset:
    dataset = sources.read_dataset(
        synthetic.create_manifest() if options.data is None else options.data,
        ColumnNames(options.image_column, options.fine_column, options.coarse_column, options.split_column),
        encoding=options.encoding,
        hierarchy=options.hierarchy,
        coarse_level=options.coarse_level,
    )
    if options.profile_only:  # which needs only the class count
        return dataset
    if options.split == "official" and not len(dataset.test):
        raise UserError(f"{dataset.name} has no test split; use --split paper to sample one")
    for name, spec in options.specs.items():
        spec.validate_hierarchy(dataset.hierarchy)
        if spec.needs_hierarchy and dataset.hierarchy.is_flat and options.resolved_recipe.trains_coarse_streams:
            raise UserError(
                f"{name} needs coarse labels and {dataset.name} has none; pass --hierarchy, or change --only"
            )
    return dataset


def _read_finished_record(options: BenchmarkConfig, record: Record) -> Record | None:
    """Return the stored result of `record`'s run, if it has its model and any costs that `options` ask for."""
    path, model_directory = record.get_path(Path(options.out)), Path(options.out, "models", record.name)
    if not all(file.is_file() for file in (path, model_directory / CONFIG_FILE, model_directory / WEIGHTS_FILE)):
        return None
    stored_record = Record.read_file(path)
    return (
        stored_record if stored_record.status == "ok" and (stored_record.recipe_cost or not options.profile) else None
    )


def _run_configuration(options: BenchmarkConfig, record: Record, trainer: Trainer, data: BenchmarkData) -> None:
    """Train, score and save the model, and set the results in `record`."""
    config, context, output_directory = trainer.config, trainer.context, Path(options.out)
    model_name, model_directory = record.config, output_directory / "models" / record.name
    context.log_info(f"== {model_name}, seed {config.seed}, {data.name}")
    try:
        with context.open_tracker(options.log_with, output_directory / LOG_DIRECTORY_NAME, record.name):
            trainer.progress.start_plan(plan_work(config))
            network = train_model(trainer, data.hierarchy, np.arange(len(data.train.split)))
        _score_and_calibrate(record, network, data, context)
        record.train_seconds, record.status = round(sum(trainer.durations_seconds.values()), 1), "ok"
        settings = {name: getattr(options, name) for name in ("image_size", "resize_mode", "precision")}
        recipe_text = format_recipe(config.recipe, model=model_name, seed=config.seed, **settings)
        context.run_on_main(lambda: write_recipe_and_metrics(recipe_text, trainer.progress.metrics, model_directory))
        context.run_on_main(lambda: save(network, model_directory))
    except Exception as error:
        # A rank that fails within a DDP step must exit, or the others would wait for its gradients.
        if not is_out_of_memory(error) or context.world_size > 1:
            raise
        record.status = "out_of_memory"
    gc.collect()
    torch.cuda.empty_cache()


def _create_record(
    options: BenchmarkConfig,
    dataset: LabeledDataset,
    model_name: str,
    config: TrainingConfig,
    data: BenchmarkData,
    context: DistributedContext,
    plugin_hashes: list[str],
) -> Record:
    """Return a record that has every input of the run, and no result."""
    spec = config.model
    assert isinstance(spec, ModelSpec)
    inputs = {
        "config": model_name,
        "dataset": data.name,
        "split": options.split,
        "recipe": config.recipe.name,
        "seed": config.seed,
        "image_size": options.image_size,
        "model": spec.build_arguments(config.recipe, config.image_size, len(data.hierarchy.fine), config.resize_mode),
        "train_images": len(data.train.split),
        "data_digest": compute_hash(
            data.train.data_hash, data.val.data_hash, data.test.data_hash, data.hierarchy.to_dict()
        ),
        "weight_digests": {
            name: hash_pretrained_weights(name) for name in spec.pretrained_names if config.recipe.pretrained
        },
        "device": context.device_name,
        "precision": context.precision,
        "world_size": context.world_size,
        "source_digest": "+".join([records.hash_source(), *plugin_hashes]),
    }
    return Record.model_validate(
        {
            **inputs,
            "key": compute_hash(
                inputs, config.recipe, data.train.pixels.key, replace(config.execution, precision="auto")
            ),
            "status": "out_of_memory",
            "steps": asdict(config.recipe),
            "coarse_level": options.coarse_level,
            "per_class": options.per_class,
            "dataset_digest": data.dataset_hash,
            "duplicate_images": data.duplicate_count,
            "command": options.format_command(dataset, model_name, config.seed),
            "commit": records.get_git_commit(),
            "versions": records.get_package_versions(),
        }
    )


def _score_and_calibrate(record: Record, network: Network, data: BenchmarkData, context: DistributedContext) -> None:
    """Score `network`, and fit its temperature on the validation images or, if there are none, on the test images.

    A temperature from the test images does not enter their scores.
    """
    temperature, parents = 1.0, data.hierarchy.parents
    for name, images in (("validation", data.val), ("test", data.test)):
        if len(labels := images.split.labels):
            logits = score_images(network, images, context)
            record.temperature = record.temperature or fit_temperature(logits, labels)
            if name == "validation":
                temperature = record.temperature
            setattr(record, name, Scores(images=len(labels), **compute_metrics(logits / temperature, labels, parents)))
            if name == "test" or not len(data.test.split):
                record.outcomes = encode_outcomes(logits.argmax(1).numpy(), labels, parents, data.scored_groups)
    apply_temperature(network, record.temperature or 1.0)
