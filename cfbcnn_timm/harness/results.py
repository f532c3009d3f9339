"""Records and profiles as data frames: a row for each run, each configuration over its seeds, or each model."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..data.augmentation import Augmentation
from ..data.sources import grocery
from ..runtime.hashing import compute_hash
from ..training.recipes import STEP_LIST_FIELDS, HeadFit, Phase, Recipe
from .profiles import Profile, Quartiles
from .records import MIGRATED_WEIGHT_HASHES, Record, ResourceUsage, Scores
from .table_one import TABLE_ONE

USAGE_COLUMNS = ["parameters", "peak_memory_mib", "train_images_per_s", "infer_images_per_s"]
METRIC_COLUMNS = [
    *(name for name in Scores.model_fields if name != "images"),
    "val_fine_top1",
]


def _build_row(record: Record) -> dict[str, Any]:
    row = {
        name: getattr(record, name) for name in ("config", "dataset", "split", "recipe", "seed", "image_size", "status")
    }
    row |= {
        "test_images" if name == "images" else name: getattr(record.test, name, None) for name in Scores.model_fields
    }
    row |= {"val_fine_top1": getattr(record.validation, "fine_top1", None), "train_seconds": record.train_seconds}
    for prefix, cost in (("", record.paper_cost), ("recipe_", record.recipe_cost)):
        row |= {prefix + name: getattr(cost, name, None) for name in USAGE_COLUMNS}
        for name in USAGE_COLUMNS[2:]:
            row[f"{prefix}{name}_per_device"] = _get_per_device(cost, name)
    names = ("device", "precision", "world_size", "commit", "command", "coarse_level", "per_class", "duplicate_images")
    return row | {name: getattr(record, name) for name in names}


def _get_per_device(cost: ResourceUsage | None, name: str) -> float | None:
    return round(getattr(cost, name) / cost.devices, 1) if cost else None


def build_results_table(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each record. The cost columns are those of the paper's model, and `recipe_` marks the recipe's."""
    return pd.DataFrame([_build_row(record) for record in _sort_records(records)], dtype=object)


def build_cost_table(profile: Profile) -> pd.DataFrame:
    """A row for each configuration's `recipe` and `paper` model. A timing is a median, followed by its quartiles."""
    rows = []
    for config, costs in profile.configurations.items():
        for variant, cost in costs:
            row: dict[str, Any] = {"config": config, "model": variant, "status": "ok" if cost else "out_of_memory"}
            for name, value in cost or ():
                if isinstance(value, Quartiles):
                    row |= {name: value.median, f"{name}_lower": value.lower, f"{name}_upper": value.upper}
                else:
                    row[name] = value
            rows.append(row)
    return pd.DataFrame(rows)


def describe_hardware(result: Record | Profile) -> str:
    processes = "" if result.world_size == 1 else f", {result.world_size} processes"
    return f"{result.device}, {result.precision}{processes}"


def _sort_records(records: Sequence[Record]) -> list[Record]:
    order = {config: index for index, config in enumerate(TABLE_ONE)}
    return sorted(records, key=lambda r: (r.dataset, r.split, r.recipe, order.get(r.config, len(order)), r.name))


def _remove_defaults(values: dict[str, Any], cls: type) -> dict[str, Any]:
    """Return the stored `values` of the dataclass `cls`, without those that an earlier record would lack."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    result = {}
    for name, value in values.items():
        if name == "augmentation":
            value = _remove_defaults(value, Augmentation)
        elif name in STEP_LIST_FIELDS:
            value = [_remove_defaults(step, Phase if "epochs" in step else HeadFit) for step in value]
        default = defaults.get(name, dataclasses.MISSING)
        if value if default is dataclasses.MISSING else compute_hash(value) != compute_hash(default):
            result[name] = value
    return result


def _hash_setting(record: Record) -> str:
    """Hash the recipe, pretrained weights and data of a run."""
    data_hash = record.data_digest
    if record.split == "paper" or record.per_class:  # `data_digest` then depends on the seed
        data_hash = record.dataset if record.dataset == grocery.NAME else record.dataset_digest or ""
    weights = {name: MIGRATED_WEIGHT_HASHES.get(value, value) for name, value in record.weight_digests.items()}
    recipe = _remove_defaults(record.steps, Recipe)
    return compute_hash(recipe, record.image_size, weights, data_hash, record.model.get("resize_mode"))


def _separate_repeated_seeds(runs: list[Record]) -> list[list[Record]]:
    """If a seed occurs twice, its runs differ in code, data or hardware. Split `runs`, so that none are averaged."""
    if len({run.seed for run in runs}) == len(runs):
        return [runs]
    groups: dict[tuple[object, ...], list[Record]] = {}
    for run in runs:
        version = run.commit, run.source_digest, describe_hardware(run)
        repeat_index = sum(other.seed == run.seed for key in groups if key[0] == version for other in groups[key])
        groups.setdefault((version, repeat_index), []).append(run)
    return list(groups.values())


def aggregate_seeds(records: list[Record]) -> pd.DataFrame:
    """Return a row for each group of runs that differ only in their seed and hardware.

    `runs` maps its seeds to its records. `train_seconds` is the mean on `hardware`, which has the most of them.
    """
    groups: dict[tuple[str, str, str], list[Record]] = {}
    for record in _sort_records(records):
        model = {name: value for name, value in record.model.items() if value}
        groups.setdefault((record.config, _hash_setting(record), compute_hash(model)), []).append(record)
    rows = []
    for config, setting, runs in ((*key[:2], runs) for key in groups for runs in _separate_repeated_seeds(groups[key])):
        first, by_seed = runs[0], {run.seed: run for run in sorted(runs, key=lambda run: run.seed)}
        metrics = build_results_table(runs)[METRIC_COLUMNS].astype(float)
        ((hardware, _),) = Counter(map(describe_hardware, runs)).most_common(1)
        durations = pd.Series([run.train_seconds for run in runs if describe_hardware(run) == hardware], dtype=float)
        rows.append(
            {
                "config": config,
                "hardware": hardware,
                "train_seconds": durations.mean(),
                "recipe": first.recipe,
                "image_size": first.image_size,
                "setting": setting,
                "runs": by_seed,
                "seeds": len(by_seed),
                "standard_deviation": metrics.fine_top1.std(),
                "command": re.sub(r"--seeds \d+", f"--seeds {' '.join(map(str, by_seed))}", first.command),
            }
            | metrics.mean().to_dict()
        )
    return pd.DataFrame(rows)
