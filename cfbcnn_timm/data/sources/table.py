"""Read tables of images and labels."""

from pathlib import Path

from ..dataset import DatasetManifest
from .columns import NO_SPLITS, ColumnNames, Row, Table
from .rows import build_manifest
from .split_columns import find_path_splits, find_split_columns, read_split_columns
from .table_files import load_table


def read_table(file: Path, columns: ColumnNames, encoding: str | None) -> DatasetManifest:
    """Read a table with one row per image. Image paths are relative to the directory of `file`."""
    table = load_table(file, columns.find_indices, encoding)
    return build_manifest(file.stem, select_image_rows(table, columns), file.parent)


def select_image_rows(table: Table, columns: ColumnNames, default_split: str = "train") -> list[Row]:
    """Return each row's `image`, `fine`, `split` and, if the table has one, `coarse` cell."""
    indices = columns.find_indices(table.header)
    splits = None
    if "split" in indices:
        splits = read_split_columns(table, [indices["split"]])
    elif columns.split != NO_SPLITS:
        # A column such as `group` matches a coarse alias, but is the split column if its values are split names.
        assigned = {index for role, index in indices.items() if role != "coarse" or columns.coarse}
        candidates = [index for index in range(len(table.header)) if index not in assigned]
        if split_indices := find_split_columns(table, candidates, indices.get("coarse")):
            splits = read_split_columns(table, split_indices)
            header = ["" if index in split_indices else name for index, name in enumerate(table.header)]
            indices = columns.find_indices(header)
        else:
            splits = find_path_splits(table.columns[indices["image"]], table.columns[indices["fine"]])
    rows = table.select_rows(indices)
    for index, (_, cells) in enumerate(rows):
        cells["split"] = splits[index] if splits else default_split
    return rows
