"""Separate the split directories of a tree from its class directories."""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from ...runtime.errors import UserError
from ..hierarchy import ClassPath
from .columns import NO_SPLITS
from .split_names import AMBIGUOUS_VAL_NAMES, count_common_components, parse_split_names

Parts = tuple[str, ...]  # the components of a directory's path, relative to the root


def assign_splits(root: Path, directories: Collection[Parts]) -> dict[Parts, tuple[str, ClassPath]]:
    """Return the split and the class path of each directory of images. With no split directories, all are `train`.

    Raises:
        UserError: A directory could be either a split or a class, or some images are outside the splits.
    """
    split_directories = _find_split_directories(root, directories)
    if not split_directories:
        return {parts: ("train", parts) for parts in directories}
    depths = {parts: [n for n in range(len(parts)) if parts[: n + 1] in split_directories] for parts in directories}
    if outside := [parts for parts in directories if parts and not depths[parts]]:
        raise _create_mixed_error(root, map("/".join, split_directories), map("/".join, outside))
    # Directories above all the splits, such as `images`, are not classes.
    start = count_common_components(parts[:-1] for parts in split_directories)
    return {
        parts: (
            split_directories[parts[: indices[-1] + 1]] if indices else "train",
            tuple(name for index, name in enumerate(parts) if index >= start and index not in indices),
        )
        for parts, indices in depths.items()
    }


def find_depth_error(paths: Collection[ClassPath]) -> str | None:
    """Return an error message if a few deep directories, which may be stray, would determine the coarse level."""
    depth = max(map(len, paths), default=0)
    deepest = sorted(path for path in paths if len(path) == depth)
    parent_count = len({path[:-1] for path in deepest})
    shallow_groups = Counter(path[:-1] for path in paths if 1 < len(path) < depth)
    dissolves_groups = parent_count == 1 and max(shallow_groups.values(), default=0) > 1
    if 2 * len(deepest) >= len(paths) or not (dissolves_groups or parent_count == len(deepest)):
        return None
    return (
        f"{'/'.join(deepest[0])} is deeper than {len(paths) - len(deepest)} of the {len(paths)} classes, so the coarse "
        f"level is ambiguous; move its images up, or choose a level from 1 to {depth - 1} with --coarse-level"
    )


def _find_split_directories(root: Path, directories: Collection[Parts]) -> dict[Parts, str]:
    children: dict[Parts, set[str]] = {}
    for parts in directories:
        for depth, name in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(name)
    split_directories: dict[Parts, str] = {}
    lone_directories: dict[Parts, str] = {}  # such as `dog/train`, which is a split only if `cat/test` is one
    for parent in sorted(children):
        splits = parse_split_names(children[parent])
        others = children[parent] - splits.keys()
        distinct_splits = set(splits.values())
        candidates = {(*parent, name): split for name, split in splits.items()}
        if any(parent[:depth] in split_directories for depth in range(len(parent) + 1)):
            # Inside a split, only `test/test` and `train/{train,val}` are splits again.
            outer = split_directories.get(parent)
            if outer and children[parent] == {parent[-1]}:
                split_directories[(*parent, parent[-1])] = outer
            elif not others and (distinct_splits == {outer} or (outer == "train" and len(distinct_splits) > 1)):
                split_directories |= candidates
        elif others:
            if len(distinct_splits) > 1 or not all(_is_class(*item, children) for item in candidates.items()):
                raise _create_mixed_error(root.joinpath(*parent), splits, others)
        elif len(distinct_splits) > 1 or (not parent and candidates.keys() & children.keys()):
            split_directories |= candidates
        else:
            lone_directories |= candidates
    return split_directories and lone_directories | split_directories


def _is_class(directory: Parts, split: str, children: dict[Parts, set[str]]) -> bool:
    """Return whether a directory with a split's name and ordinary siblings is a class, as `train` is beside `bus`."""
    if directory not in children:
        return split == "train" or directory[-1].lower() in AMBIGUOUS_VAL_NAMES
    parent = directory[:-1]
    siblings = children[parent] - {directory[-1]}
    cousins = set().union(*(children.get((*parent, name), ()) for name in siblings))
    return split == "train" and bool(cousins) and len(children[directory] & (cousins | siblings)) < 2


def _create_mixed_error(directory: Path, splits: Iterable[str], others: Iterable[str]) -> UserError:
    split_names, other_names = (", ".join(sorted(names)[:5]) for names in (splits, others))
    return UserError(
        f"{directory} has the splits {split_names} and also images in {other_names}; "
        f"move those into a split or out of the directory, or pass --split-column {NO_SPLITS} if all are classes"
    )
