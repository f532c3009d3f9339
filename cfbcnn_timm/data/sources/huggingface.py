"""Read `datasets` datasets with an image column: in memory, in local Parquet files, or on the Hub."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from ...runtime.errors import UserError
from ..dataset import IMAGE_FEATURES, DatasetManifest
from .columns import NO_SPLITS, ColumnNames, MissingColumnError, Row, Table, format_cell
from .rows import build_manifest, normalize_label
from .split_names import SPLIT_WORDS, parse_split_names, split_into_words
from .table import select_image_rows

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".jsonl", ".parquet")


def is_dataset(data: Any) -> bool:
    values = data.values() if isinstance(data, Mapping) else [data]
    return all(isinstance(value, datasets.Dataset) for value in values)


def is_hub_id(name: str) -> bool:
    """Return whether `name` is `owner/dataset` and not a mistyped relative path, which must not be sent to the Hub."""
    is_path = Path(name).parent.exists() or name.lower().endswith(TABLE_SUFFIXES)
    return not is_path and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def is_parquet_source(path: Path) -> bool:
    return any(_find_parquet_splits(path).values()) or (path.is_file() and path.suffix.lower() == ".parquet")


def read_parquet(path: Path, columns: ColumnNames) -> DatasetManifest:
    """Read one file, or a directory of files named for their splits, such as `data/test-00000-of-00001.parquet`."""
    if path.is_file():
        return read_dataset(_load_parquet(path), path.stem, columns, path.parent)
    shards = []
    for file, split in _find_parquet_splits(path).items():
        if not split:
            raise UserError(f"{file} is not named for a split: train, validation or test")
        shards.append((str(file), split, _load_parquet(file)))
    return _read_shards(path.resolve().name, shards, columns, path)


def download_dataset(name: str, columns: ColumnNames) -> DatasetManifest:
    try:
        data = datasets.load_dataset(name)
    except Exception as error:  # the Hub client raises many unrelated types
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name} is not a file or directory, and loading it from the Hub failed: {cause}") from error
    return read_dataset(data, name, columns)


def read_dataset(data: Any, name: str, columns: ColumnNames, directory: Path = Path()) -> DatasetManifest:
    """Read one dataset or a mapping of splits. Images are embedded, or are paths relative to `directory`."""
    split_datasets = {str(key): value for key, value in data.items()} if isinstance(data, Mapping) else {"train": data}
    splits = parse_split_names(split_datasets)
    if not splits:
        raise UserError(f"{name} has no train, val or test split")
    shards = [(f"{name} {key}", splits[key], dataset) for key, dataset in split_datasets.items() if key in splits]
    manifest = _read_shards(name, shards, columns, directory)
    manifest.warnings += [
        f"skipped the {key} split: not train, val or test" for key in split_datasets if key not in splits
    ]
    return manifest


def _read_shards(
    name: str, shards: Sequence[tuple[str, str, datasets.Dataset]], columns: ColumnNames, directory: Path
) -> DatasetManifest:
    """Read (source location, split, dataset) shards. Several splits take precedence over a detected split column."""
    if len({split for _, split, _ in shards}) > 1:
        columns = replace(columns, split=columns.split or NO_SPLITS)
    rows: list[Row] = []
    image_tables, unlabeled_splits = [], set()
    order: dict[str, int] = {}
    for location, split, dataset in shards:
        features = dataset.features
        image_columns = [column for column, feature in features.items() if isinstance(feature, datasets.Image)]
        shard_columns = (
            replace(columns, image=image_columns[0]) if len(image_columns) == 1 and not columns.image else columns
        )
        header = list(features)
        try:
            names = {role: header[index] for role, index in shard_columns.find_indices(header).items()}
        except MissingColumnError as error:
            if split == "train" or len(shards) == 1:
                raise MissingColumnError(f"{location}: {error}") from error
            unlabeled_splits.add(split)
            continue
        _validate_column_types(location, features, names)
        locations = [f"{location} row {index}" for index in range(len(dataset))]
        table = Table(header, [_read_column(dataset, column) for column in header], locations)
        rows += select_image_rows(table, shard_columns, split)
        image_tables.append(None if _is_text(features[names["image"]]) else _select_images(dataset, names["image"]))
        order = {
            normalize_label(label): i for i, label in enumerate(getattr(features[names["fine"]], "names", []))
        } | order
    embedded = [images for images in image_tables if images is not None]
    if 0 < len(embedded) < len(image_tables):
        raise UserError(f"{name} has image paths in some splits and embedded images in others; use one kind")
    order = order or {cells["fine"]: int(cells["fine"]) for _, cells in rows if cells["fine"].isdecimal()}
    manifest = build_manifest(name, rows, datasets.concatenate_datasets(embedded) if embedded else directory, order)
    manifest.report_unlabeled_splits(unlabeled_splits)
    return manifest


def _validate_column_types(location: str, features: datasets.Features, names: Mapping[str, str]) -> None:
    for role, column in names.items():
        feature = features[column]
        if role == "image":
            is_struct = isinstance(feature, dict) and bool(feature.keys() & {"bytes", "path"})
            is_valid = isinstance(feature, datasets.Image) or is_struct or _is_text(feature) or _is_binary(feature)
        else:
            is_valid = _is_scalar(feature)
        if not is_valid:
            expected = "images, paths or file contents" if role == "image" else "one value per row"
            raise UserError(f"{location}: column {column!r} must have {expected}, got {feature}; see --{role}-column")


def _is_text(feature: Any) -> bool:
    return isinstance(feature, datasets.Value) and "string" in feature.dtype


def _is_binary(feature: Any) -> bool:
    return isinstance(feature, datasets.Value) and "binary" in feature.dtype


def _is_scalar(feature: Any) -> bool:
    return isinstance(feature, datasets.Value | datasets.ClassLabel) and not _is_binary(feature)


def _select_images(dataset: datasets.Dataset, column: str) -> datasets.Dataset:
    """Return `column` as an undecoded `image` column, with the contents of images that are in ZIP archives."""
    images = dataset.select_columns(column).with_format(None).rename_columns({column: "image"})
    images = images.cast_column("image", IMAGE_FEATURES["image"])
    paths = pyarrow.compute.struct_field(images.with_format("arrow")[:]["image"], "path").to_pylist()
    if not any(path and path.startswith("zip://") for path in paths):
        return images
    cells = images[:]["image"]
    with ExitStack() as stack:
        open_archive = cache(lambda path: stack.enter_context(zipfile.ZipFile(path)))
        for cell in cells:
            if cell and not cell["bytes"] and (match := re.fullmatch("zip://(.+?)::(.+)", cell["path"] or "")):
                try:
                    cell["bytes"] = open_archive(match[2]).read(match[1])
                except (OSError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
                    raise UserError(f"cannot read {match[1]} from the archive {match[2]}: {error}") from error
    return datasets.Dataset.from_dict({"image": cells}, features=IMAGE_FEATURES)


def _find_parquet_splits(directory: Path) -> dict[Path, str | None]:
    """Return each Parquet file in the top two levels of `directory`, with the split that its path names."""
    splits = {}
    for file in sorted([*directory.glob("[!.]*.parquet"), *directory.glob("[!.]*/[!.]*.parquet")]):
        words = split_into_words(str(file.relative_to(directory)))
        splits[file] = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)
    return splits


def _load_parquet(file: Path) -> datasets.Dataset:
    # `load_dataset` caches a copy of every file, and may return that copy after the file has changed.
    try:
        table = pyarrow.parquet.read_table(file)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"cannot read {file} as Parquet: {error}") from error
    return datasets.Dataset(table.select([index for index, field in enumerate(table.schema) if _is_supported(field)]))


def _is_supported(field: pyarrow.Field) -> bool:
    """Return whether `datasets` has a feature for the type of `field`. It has none for maps and pandas periods."""
    try:
        datasets.Features.from_arrow_schema(pyarrow.schema([field]))
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


def _read_column(dataset: datasets.Dataset, column: str) -> list[str]:
    """Return a column as text cells, which are empty if its values are not scalars."""
    if not _is_scalar(dataset.features[column]):
        return [""] * len(dataset)
    values = dataset.select_columns(column).with_format("arrow")[:][column].to_pylist()
    if names := getattr(dataset.features[column], "names", None):
        values = [names[value] if value is not None and 0 <= value < len(names) else None for value in values]
    return list(map(format_cell, values))
