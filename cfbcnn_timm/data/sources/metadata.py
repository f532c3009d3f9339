"""Read the labels of a `datasets` image folder from its `metadata.csv` or `metadata.jsonl` files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..dataset import DatasetManifest
from .columns import NO_SPLITS, ColumnNames, MissingColumnError, Row
from .rows import build_manifest
from .table import select_image_rows
from .table_files import load_table

METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl")


def read_metadata(
    root: Path, file_splits: Mapping[Path, str], columns: ColumnNames, encoding: str | None
) -> DatasetManifest | None:
    """Read the metadata files in `file_splits`, which maps each to the split of its directory.

    Returns None if the files only restate the class directories, whose hierarchy then applies.

    Raises:
        MissingColumnError: A training file has no `file_name` column or no label column.
    """
    has_options = columns != ColumnNames()
    columns = replace(columns, image=columns.image or "file_name")
    if len(set(file_splits.values())) > 1:
        columns = replace(columns, split=columns.split or NO_SPLITS)
    rows: list[Row] = []
    for file, split in file_splits.items():
        try:
            table = load_table(file, columns.find_indices, encoding)
            file_rows = select_image_rows(table, columns, split)
        except MissingColumnError:
            if split == "train":
                raise
            continue  # an unlabeled split
        for location, cells in file_rows:
            rows.append(
                (location, cells | {"image": cells["image"] and str(file.parent.relative_to(root) / cells["image"])})
            )
    if not has_options and _restates_directories(rows, set(file_splits.values())):
        return None
    return build_manifest(root.resolve().name, rows, root)


def _restates_directories(rows: Sequence[Row], directory_splits: set[str]) -> bool:
    """Return whether the labels correspond one to one to the images' directories, with no other information."""
    if any(cells.get("coarse") or cells["split"] not in directory_splits for _, cells in rows):
        return False
    pairs = {(cells["fine"], Path(cells["image"]).parent.name) for _, cells in rows}
    return 1 < len(pairs) == len({label for label, _ in pairs}) == len({name for _, name in pairs})
