"""Read any supported source into a `DatasetManifest`: a registry of named datasets, and dispatch by kind."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...runtime.errors import UserError
from ...runtime.validation import validate_options
from ..dataset import DatasetManifest, LabeledDataset
from . import directory, fine_grained, grocery, huggingface, synthetic, table, torch_dataset
from .columns import ColumnNames
from .hierarchy_table import apply_hierarchy_table, read_groups

NAMED_DATASETS: dict[str, Callable[[], DatasetManifest]] = {
    "demo": synthetic.create_manifest,
    "grocery": lambda: grocery.read_directory(grocery.download()),
    **{dataset.name: partial(fine_grained.read_download, dataset) for dataset in fine_grained.DATASETS},
}
BUILT_IN_NAMES = frozenset(NAMED_DATASETS)


def register_dataset[F: Callable[[], Any]](name: str) -> Callable[[F], F]:
    """Return a decorator that makes `name` valid as `data`. The function returns anything else that `data` may be.

    Raises:
        UserError: `name` is built in, or has characters other than letters, digits, `_` and `-`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name in BUILT_IN_NAMES:
        raise UserError(f"name must be letters, digits, _ and -, and not a built-in dataset's, got {name!r}")

    def add_dataset(function: F) -> F:
        NAMED_DATASETS[name] = lambda: replace(read_manifest(function()), name=name, is_named=False)
        return function

    return add_dataset


def read_dataset(
    data: Any,
    columns: ColumnNames | None = None,
    *,
    encoding: str | None = None,
    hierarchy: str | Path | None = None,
    coarse_level: int | None = None,
) -> LabeledDataset:
    """Read `data` with its own hierarchy, or with that of the table `hierarchy`.

    `coarse_level` counts the table's levels if it has several, and otherwise the data's.
    """
    validate_options(coarse_level=coarse_level, hierarchy_path=hierarchy)
    manifest = read_manifest(data, columns, encoding=encoding)
    if hierarchy is None:
        return LabeledDataset.from_manifest(manifest, coarse_level)
    groups = read_groups(hierarchy, encoding=encoding)
    data_level, table_level = coarse_level, None
    if coarse_level and any(len(ancestors) > 1 for ancestors in groups.values()):
        data_level, table_level, manifest.depth_error = None, coarse_level, None
    dataset = LabeledDataset.from_manifest(manifest, data_level)
    return replace(dataset, hierarchy=apply_hierarchy_table(dataset.hierarchy, hierarchy, groups, table_level))


def read_manifest(data: Any, columns: ColumnNames | None = None, *, encoding: str | None = None) -> DatasetManifest:
    """List the images, splits and labels of a dataset.

    Args:
        data: A path, a key of `NAMED_DATASETS`, a Hub dataset ID, or a `datasets` or torch dataset.
        columns: The column names of a table, where they are not recognized automatically.
        encoding: The encoding of a text table that has no byte-order mark. The default is UTF-8.

    Raises:
        UserError: `data` is unreadable or its structure is ambiguous. Invalid rows are in the manifest's `errors`.
    """
    columns = columns or ColumnNames()
    if isinstance(data, DatasetManifest):
        return data
    if huggingface.is_dataset(data):
        return huggingface.read_dataset(data, "dataset", columns)
    if not isinstance(data, str | os.PathLike):
        return torch_dataset.read_dataset(data)
    if not (name := os.fsdecode(data)):
        raise UserError("data must not be an empty path")
    path = Path(name)
    if grocery.is_grocery_directory(path):
        return grocery.read_directory(path, encoding)
    if isinstance(data, str) and data in NAMED_DATASETS and not path.exists():
        return NAMED_DATASETS[data]()
    if manifest := fine_grained.read_original_layout(path, encoding):
        return manifest
    if huggingface.is_parquet_source(path):
        manifest = huggingface.read_parquet(path, columns)
    elif path.is_dir():
        manifest = directory.read_directory(path, columns, encoding)
    elif path.exists():
        manifest = table.read_table(path, columns, encoding)
    elif isinstance(data, str) and huggingface.is_hub_id(data):
        manifest = huggingface.download_dataset(data, columns)
    else:
        raise UserError(f"{data}: no such file or directory")
    return fine_grained.recognize_copy(manifest)
