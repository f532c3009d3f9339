"""Tables of text cells, and the roles of their columns: `image`, `fine`, `coarse` and `split`."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...runtime.errors import UserError

# Tiers of aliases in order of precedence. `category` is the fine label unless a higher tier matches.
COLUMN_ALIASES = {
    "image": ["path imagepath filepath imgpath", "image img photo picture", "file filename imagefile imagename"],
    "fine": ["fine finelabel fineclass subclass subcategory", "label labels class classname species", "category"],
    "coarse": ["coarse coarselabel coarseclass superclass supercategory labelcatdog", "parent group genus", "category"],
    "split": ["split set subset", "partition"],
}
NO_SPLITS = "none"  # as the split column's name, disables the detection of splits

Row = tuple[str, dict[str, str]]  # the source location for error messages, and the cells by role


@dataclass(frozen=True)
class Table:
    header: list[str]
    columns: list[list[str]]
    locations: list[str]  # of the rows, for error messages

    def select_rows(self, indices: Mapping[str, int]) -> list[Row]:
        """Return each row's cells by role, given the column index of each role."""
        return [
            (location, {role: self.columns[index][row] for role, index in indices.items()})
            for row, location in enumerate(self.locations)
        ]


class MissingColumnError(UserError):
    """A candidate header row lacks a required column."""


@dataclass(frozen=True)
class ColumnNames:
    """The column name of each role, in any letter case and spacing. None selects by `COLUMN_ALIASES`."""

    image: str | None = None
    fine: str | None = None
    coarse: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        for role, name in vars(self).items():
            if not isinstance(name, str | None):
                raise UserError(f"{role}_column must be a column name, got {name!r}")

    def find_indices(
        self, header: Sequence[str], roles: Collection[str] | None = None, hint: str = "name it with --{role}-column"
    ) -> dict[str, int]:
        """Return the index in `header` of each role's column.

        Args:
            header: The column names.
            roles: The roles to find, all required. By default, `image`, `fine` and the named roles are required.
            hint: How the user selects the column of `{role}`, for error messages.
        """
        indices: dict[str, int] = {}
        keys = [_normalize_name(name) for name in header]
        for role, requested in sorted(vars(self).items(), key=lambda item: item[1] is None):
            if (roles and role not in roles) or (role, requested) == ("split", NO_SPLITS):
                continue
            for tier in [[_normalize_name(requested)]] if requested else map(str.split, COLUMN_ALIASES[role]):
                matches = [index for index, key in enumerate(keys) if key in tier and index not in indices.values()]
                matches = [index for index in matches if header[index] == requested] or matches
                if len(matches) > 1:
                    names = " and ".join(repr(header[index]) for index in matches)
                    raise UserError(f"{names} could each be the {role} column; choose one and {hint.format(role=role)}")
                if matches:
                    indices[role] = matches[0]
                    break
            if role not in indices and (requested or roles or role in ("image", "fine")):
                cause = f"no column {requested!r}" if requested else f"no {role} column ({hint.format(role=role)})"
                raise MissingColumnError(f"{cause} among: {', '.join(header)[:200]}")
        return indices


def format_cell(value: object) -> str:
    """Return a typed value as a text cell: empty for None and NaN, and `3` for 3.0."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name)).casefold()
