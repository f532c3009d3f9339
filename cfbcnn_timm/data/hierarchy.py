"""The fine classes and their ancestors."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from ..runtime.errors import UserError, raise_validation_errors

MAX_CLASS_COUNT = 10_000

ClassPath = tuple[str, ...]  # a class as the data names it, from the top down: ("Fruit", "Apple", "Royal-Gala")


@dataclass(frozen=True)
class Hierarchy:
    """Each list has one entry per fine class, in the order of the model's outputs."""

    fine: list[str]
    coarse: list[str]
    upper: list[list[str]]  # the levels above the coarse one, from the top down
    paths: list[list[str]]

    @classmethod
    def from_paths(cls, paths: Sequence[ClassPath], coarse_level: int | None = None) -> "Hierarchy":
        """Build a hierarchy whose coarse level is `coarse_level` (1 is the top), or else the deepest leaves' parents.

        A class that is shallower than the others is its own ancestor at the levels that it lacks.
        """
        if len(paths) > MAX_CLASS_COUNT:
            raise UserError(f"there are {len(paths):,} classes and the limit is {MAX_CLASS_COUNT:,}")
        max_level = max(map(len, paths)) - 1
        if coarse_level is not None and (
            not isinstance(coarse_level, int | np.integer) or not 1 <= coarse_level <= max_level
        ):
            raise UserError(f"there is no coarse level {coarse_level!r}: the maximum for these classes is {max_level}")
        *upper, coarse = [_get_names([path[: n + 1] for path in paths]) for n in range(coarse_level or max_level or 1)]
        return cls(_get_names(paths), coarse, upper, [list(path) for path in paths])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def is_flat(self) -> bool:
        """Whether the coarse level is uninformative: one coarse class in total, or one per fine class."""
        return len(set(self.coarse)) in (1, len(self.fine))

    @property
    def parents(self) -> np.ndarray:
        """The index of each fine class's coarse class."""
        return _encode_names(self.coarse)

    def get_levels(self, count: int) -> list[np.ndarray]:
        """Return the index of each fine class's ancestor at each of the lowest `count` levels, coarsest first."""
        levels = [*self.upper, self.coarse, self.fine]
        if count > len(levels):
            raise UserError(f"{count} streams need {count} levels of labels, and the data has {len(levels)}")
        return [_encode_names(level) for level in levels[-count:]]

    def regroup(self, groups: Mapping[str, ClassPath]) -> "Hierarchy":
        """Return the same fine classes under the ancestors, from the top down, that `groups` maps their names to.

        The names may be in any spelling.
        """
        folded_groups = {fold_label(fine): ancestors for fine, ancestors in groups.items()}
        ancestors = {name: groups.get(name, folded_groups.get(fold_label(name), ())) for name in self.fine}
        raise_validation_errors(
            [f"the hierarchy table lacks the class {name!r}" for name in ancestors if not ancestors[name]]
        )
        *upper, coarse = map(list, zip(*ancestors.values(), strict=True))
        return replace(self, coarse=coarse, upper=upper)

    def add_classes(self, paths: Sequence[ClassPath]) -> "Hierarchy":
        """Return this hierarchy with a last class for each of `paths` that it lacks. Its own names do not change.

        A new class joins the deepest of its ancestors that is a coarse class here, or else its parent is a new one.
        """
        new_paths = [path for path, label in zip(paths, self.find_labels(paths), strict=True) if label < 0]
        if (class_count := len(self.fine) + len(new_paths)) > MAX_CLASS_COUNT:
            raise UserError(f"there would be {class_count:,} classes and the limit is {MAX_CLASS_COUNT:,}")
        result = deepcopy(self)
        siblings = {fold_label(name): label for label, name in enumerate(self.coarse)}
        leaves = [fold_label(path[-1]) for path in self.paths]
        names = _get_names([*map(tuple, self.paths), *new_paths])[len(self.paths) :]
        for path, name in zip(new_paths, names, strict=True):
            same_leaf = (known for known, leaf in zip(self.paths, leaves, strict=True) if leaf == fold_label(path[-1]))
            if matches := ["/".join(known) for known in same_leaf if _is_subsequence(tuple(known), path)]:
                raise UserError(f"{'/'.join(path)!r} could be {' or '.join(matches)}; put it under its coarse class")
            parents = path[-2::-1] if len(path) > 1 else path
            sibling = next((siblings[key] for key in map(fold_label, parents) if key in siblings), None)
            for depth, level in enumerate([result.coarse, *reversed(result.upper)]):
                level.append(parents[min(depth, len(parents) - 1)] if sibling is None else level[sibling])
            siblings.setdefault(fold_label(result.coarse[-1]), len(result.fine))
            result.fine.append(name)
            result.paths.append(list(path))
        return result

    def find_labels(self, paths: Sequence[ClassPath]) -> np.ndarray:
        """Return each path's label, or -1. A path may have more or fewer levels if exactly one class matches."""
        known_labels = {tuple(path): label for label, path in enumerate(self.paths)}
        by_leaf: dict[str, list[ClassPath]] = {}
        for path in known_labels:
            by_leaf.setdefault(fold_label(path[-1]), []).append(path)

        def find_label(path: ClassPath) -> int:
            matches = [known for known in by_leaf.get(fold_label(path[-1]), []) if _is_subsequence(known, path)]
            return known_labels.get(path, known_labels[matches[0]] if len(matches) == 1 else -1)

        labels = {path: find_label(path) for path in set(paths)}
        return np.array([labels[path] for path in paths], dtype=np.int64)


def parse_integer(text: str) -> int | None:
    """Return the integer that a spreadsheet wrote as `1200`, `1200.0`, `1,200` or `1.2E+03`, or else None."""
    if not re.fullmatch(r"-?(\d{1,30}(\.0+)?|[1-9]\d{0,2}([, ]\d{3}){1,9}|\d(\.\d+)?[eE]\+\d\d)", text):
        return None
    number = Decimal(re.sub("[, ]", "", text))
    return int(number) if number == int(number) else None


def fold_label(label: str) -> str:
    """Return a key that ignores letter case, spacing, Unicode normalization and the format of an integer."""
    text = "".join(char for char in unicodedata.normalize("NFKC", label) if unicodedata.category(char) != "Cf")
    text = " ".join(text.casefold().replace("_", " ").split()).removesuffix(".")
    number = parse_integer(text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text) if number is None else str(number)


def find_spelling_conflicts(kind: str, names: Iterable[str]) -> list[str]:
    """Return an error message for each name that has the same `fold_label` key as another."""
    spellings: dict[str, str] = {}
    return [
        f"the {kind} {first!r} and {name!r} differ only in letter case, spacing or format; rename one"
        for name in sorted(names)
        if (first := spellings.setdefault(fold_label(name), name)) != name
    ]


def sort_classes(paths: Collection[ClassPath]) -> list[ClassPath]:
    """Sort numerically if every fine label is an integer, so that class 10 is output 10, and else by path."""
    numbers = {path: number for path in paths if (number := parse_integer(path[-1])) is not None}
    is_numeric = len(numbers) == len(paths) == len(set(numbers.values()))
    return sorted(paths, key=lambda path: (numbers[path] if is_numeric else 0, path))


def get_level_names(count: int) -> list[str]:
    """Return the display names of the lowest `count` levels, coarsest first."""
    return [*(f"level {n + 1}" for n in range(count - 2)), "coarse", "fine"][-count:]


def _get_names(paths: Sequence[ClassPath]) -> list[str]:
    """Return the last component of each path, or the full path where that component is not unique."""
    leaf_counts = Counter(path[-1] for path in set(paths))
    return [path[-1] if leaf_counts[path[-1]] == 1 else "/".join(path) for path in paths]


def _encode_names(names: list[str]) -> np.ndarray:
    indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
    return np.array([indices[name] for name in names], dtype=np.int64)


def _is_subsequence(a: ClassPath, b: ClassPath) -> bool:
    """Return whether one path is a subsequence of the other, in any spelling."""
    short, long = sorted(([fold_label(part) for part in path] for path in (a, b)), key=len)
    remaining = iter(long)
    return all(part in remaining for part in short)
