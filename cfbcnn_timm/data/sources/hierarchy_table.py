"""Tables that list each fine class with its ancestors."""

from functools import partial
from pathlib import Path

from ...runtime.csv_escaping import format_csv_line
from ...runtime.errors import UserError, raise_validation_errors
from ..hierarchy import ClassPath, Hierarchy
from .columns import ColumnNames, MissingColumnError, Table
from .rows import build_class_paths, normalize_label
from .table_files import load_table


def read_groups(path: str | Path, *, encoding: str | None = None) -> dict[str, ClassPath]:
    """Return the ancestors of each fine class in a hierarchy table, from the top down.

    Args:
        path: A table with a fine column. Each column that merges the classes of the level below it is a higher
            level, from the coarse column on if there is one. A class with an empty coarse cell is its own coarse class.
        encoding: The encoding of a text file that has no byte-order mark. The default is UTF-8.

    Raises:
        UserError: The file is unreadable, a column is missing, or a class has two parents.
    """
    find_indices = partial(ColumnNames().find_indices, hint="title it {role!r}")
    table = load_table(Path(path), partial(find_indices, roles=["fine"]), encoding)
    try:
        indices, missing_coarse_error = find_indices(table.header, ["fine", "coarse"]), None
    except MissingColumnError as error:  # the levels may have any titles, such as `order` and `family`
        indices, missing_coarse_error = find_indices(table.header, ["fine"]), error
    errors: list[str] = []
    paths = build_class_paths(table.select_rows(indices), errors)
    raise_validation_errors(errors)
    ancestors = {fine: class_path[:1] for fine, class_path in paths.items()}
    while parents := _find_next_level(table, indices["fine"], ancestors):
        ancestors = {fine: (parents[names[0]], *names) for fine, names in ancestors.items()}
    if missing_coarse_error:
        ancestors = {fine: names[:-1] for fine, names in ancestors.items()}
        if not all(ancestors.values()):
            raise UserError(f"{path}: {missing_coarse_error}")
    return ancestors


def _find_next_level(table: Table, fine_index: int, ancestors: dict[str, ClassPath]) -> dict[str, str]:
    """Return the parent of each class of the top level of `ancestors`, from the finest column that merges them."""
    children = [ancestors.get(normalize_label(fine), ("",))[0] for fine in table.columns[fine_index]]
    candidates = []
    for column in table.columns:
        pairs = {(child, normalize_label(cell)) for child, cell in zip(children, column, strict=True) if child}
        parents = dict(pairs)
        if len(parents) == len(pairs) and all(parents.values()) and 1 < len(set(parents.values())) < len(parents):
            candidates.append(parents)
    return max(candidates, key=lambda parents: len(set(parents.values())), default={})


def apply_hierarchy_table(
    hierarchy: Hierarchy, path: str | Path, groups: dict[str, ClassPath], coarse_level: int | None
) -> Hierarchy:
    """Regroup `hierarchy` by the table `path`, whose contents are `groups`, down to its level `coarse_level`."""
    if coarse_level and coarse_level > (level_count := max(map(len, groups.values()))):
        raise UserError(f"there is no coarse level {coarse_level}: the maximum for {path} is {level_count}")
    hierarchy = hierarchy.regroup({fine: ancestors[:coarse_level] for fine, ancestors in groups.items()})
    if hierarchy.is_flat:
        raise UserError(f"{path} has one coarse class, or one for each fine class, so it groups nothing")
    return hierarchy


def format_hierarchy_table(hierarchy: Hierarchy) -> str:
    """Return CSV that `read_groups` reads."""
    header = ["fine", "coarse", *(f"level {number}" for number in range(len(hierarchy.upper), 0, -1))]
    rows = zip(hierarchy.fine, hierarchy.coarse, *reversed(hierarchy.upper), strict=True)
    return "".join(map(format_csv_line, [header, *rows]))
