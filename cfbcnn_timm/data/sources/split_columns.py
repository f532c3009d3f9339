"""Find the split of each row of a table: in a column of split names, in Boolean columns, or in the image paths."""

from collections import Counter
from collections.abc import Sequence

from ...runtime.errors import UserError, raise_validation_errors
from .columns import NO_SPLITS, Table
from .split_names import AMBIGUOUS_VAL_NAMES, count_common_components, parse_split_name, parse_split_names

BOOLEAN_VALUES = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "y", "x"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "n"], False),
}
MAX_SPLIT_VALUE_COUNT = 3  # in a column whose values name only one split
SPLIT_HINT = f"name the split column with --split-column, or pass --split-column {NO_SPLITS}"


def find_split_columns(table: Table, candidates: Sequence[int], coarse_index: int | None) -> list[int]:
    """Return the indices among `candidates` of the one column that names splits, or else of the Boolean columns."""
    name_columns = [
        index for index in candidates if _names_splits(table.columns[index], is_coarse=index == coarse_index)
    ]
    if len({tuple(_parse_names(table.columns[index])) for index in name_columns}) > 1:
        names = " and ".join(repr(table.header[index]) for index in name_columns)
        raise UserError(f"{names} could each be the split column; {SPLIT_HINT}")
    return name_columns[:1] or [index for index in candidates if _is_flag(table.header[index], table.columns[index])]


def read_split_columns(table: Table, indices: Sequence[int]) -> list[str]:
    """Return each row's split from the columns at `indices`. A cell that names no split is returned unchanged."""
    flags = {index: parse_split_name(table.header[index]) for index in indices}
    values = table.columns[indices[0]]
    if parse_split_names(set(values)) or not all(flags.values()):
        return _parse_names(values)
    for index in indices:
        if not _is_boolean(distinct_values := set(table.columns[index])):
            raise UserError(
                f"column {table.header[index]!r} is named for a split, but its values {sorted(distinct_values)[:5]} "
                f"are not all true or false; {SPLIT_HINT}"
            )
    default_split = next((split for split in ("train", "test", "val") if split not in flags.values()), "")
    splits, errors = [], []
    for row, location in enumerate(table.locations):
        row_splits = {
            split or "" for index, split in flags.items() if BOOLEAN_VALUES.get(table.columns[index][row].lower())
        }
        if len(row_splits) > 1:
            errors.append(f"{location} is marked as {' and '.join(sorted(row_splits))}; {SPLIT_HINT}")
        splits.append(min(row_splits, default=default_split))
    raise_validation_errors(errors)
    return splits


def find_path_splits(image_paths: Sequence[str], labels: Sequence[str]) -> list[str] | None:
    """Return each row's split if its directories name `train` and another split. A class's own directory is ignored."""
    directories = [path.replace("\\", "/").split("/")[:-1] for path in image_paths]
    common_depth = count_common_components(directories)
    splits = parse_split_names({name for parts in directories for name in parts[common_depth:]})
    row_splits = [
        next((splits[name] for name in parts[common_depth:] if name in splits and name.lower() != label.lower()), "")
        for parts, label in zip(directories, labels, strict=True)
    ]
    return row_splits if set(row_splits) - {""} > {"train"} else None


def _names_splits(values: Sequence[str], *, is_coarse: bool) -> bool:
    """Return whether a column names several splits, or one split beside values that may be misspelled splits."""
    counts = Counter(values)
    splits = parse_split_names(counts)
    if len(set(splits.values())) > 1:
        return True
    if is_coarse or len(counts) > MAX_SPLIT_VALUE_COUNT:
        return False
    # `train` may be a vehicle, so it counts only as the majority of the nonempty cells.
    return any(
        2 * counts[name] > len(values) - counts[""] if split == "train" else name.lower() not in AMBIGUOUS_VAL_NAMES
        for name, split in splits.items()
    )


def _is_flag(name: str, values: Sequence[str]) -> bool:
    """Return whether a column such as `is_test` marks the rows of one split."""
    if not (split := parse_split_name(name)):
        return False
    if split == "val" and 2 * sum(BOOLEAN_VALUES.get(value.lower(), False) for value in values) > len(values):
        raise UserError(f"column {name!r} is true in most rows, so it may not mark a validation split; {SPLIT_HINT}")
    return _is_boolean(set(values) - {""}) or len(set(values)) == 2


def _parse_names(values: Sequence[str]) -> list[str]:
    splits = parse_split_names(set(values))
    return [splits.get(value, value) for value in values]


def _is_boolean(values: set[str]) -> bool:
    """Return whether `values` are Boolean. An empty cell is false only in a column with no explicit false value."""
    flags = {BOOLEAN_VALUES.get(value.lower()) for value in values - {""}}
    return flags == {True} if "" in values else bool(flags) and None not in flags
