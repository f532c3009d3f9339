"""Validate labeled rows from a table, a `datasets` dataset or a torch dataset, and build their manifest."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import datasets

from ..dataset import SPLITS, DatasetManifest, create_image_table
from ..hierarchy import ClassPath, find_spelling_conflicts, parse_integer, sort_classes
from .columns import Row
from .image_paths import resolve_image_paths
from .split_columns import SPLIT_HINT

SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!)")
MISSING_NUMBERS = ("nan", "na", "n/a", "null")


def normalize_label(label: str) -> str:
    """Return `label` as NFC text with single spaces."""
    return unicodedata.normalize("NFC", " ".join(label.split()))


def build_manifest(
    name: str, rows: Sequence[Row], images: datasets.Dataset | Path, order: Mapping[str, int] | None = None
) -> DatasetManifest:
    """Group `rows` by split, and record each invalid row in the manifest's `errors`.

    Args:
        name: The dataset's name.
        rows: Rows with `fine` and `split` cells.
        images: One image per row, or the directory that the rows' `image` cells are relative to.
        order: The source's index of each fine class, if it has one.
    """
    manifest = DatasetManifest(name, {})
    class_paths = build_class_paths(rows, manifest.errors)
    labeled_splits = {"train", *(cells["split"] for _, cells in rows if cells["fine"])}
    files = []
    if isinstance(images, Path):
        files = resolve_image_paths(images, [cells["image"] for _, cells in rows])
        images = create_image_table(files)
    split_indices: dict[str, list[int]] = {}
    first_uses: dict[str, str] = {}
    for index, (location, cells) in enumerate(rows):
        split, fine = cells["split"], normalize_label(cells["fine"])
        if split not in SPLITS:
            manifest.errors.append(f"{location}: the split {split!r} is not train, val or test; {SPLIT_HINT}")
        elif split not in labeled_splits:
            continue
        elif not fine or (files and not cells["image"]):
            manifest.errors.append(f"{location} has no {'image' if fine else 'label'}")
        else:
            split_indices.setdefault(split, []).append(index)
            if files and (first_use := first_uses.setdefault(files[index], f"{split} {fine}")) != f"{split} {fine}":
                manifest.errors.append(f"{files[index]} is listed both as {first_use} and as {split} {fine}")
    for split, indices in split_indices.items():
        paths = [class_paths[normalize_label(rows[index][1]["fine"])] for index in indices]
        manifest.splits[split] = (images.select(indices, keep_in_memory=True), paths)
    manifest.classes = sorted(sort_classes(class_paths.values()), key=lambda path: (order or {}).get(path[-1], 0))
    manifest.report_unlabeled_splits({cells["split"] for _, cells in rows}.intersection(SPLITS) - labeled_splits)
    return manifest


def build_class_paths(rows: Iterable[Row], errors: list[str]) -> dict[str, ClassPath]:
    """Return each fine class's path, and append conflicts to `errors`."""
    parents: dict[str, set[str]] = {}
    for location, cells in rows:
        if match := SPREADSHEET_ERROR.fullmatch(cells["fine"]) or SPREADSHEET_ERROR.fullmatch(cells.get("coarse", "")):
            errors.append(f"{location} has the spreadsheet error {match[0]} as a label")
        if fine := normalize_label(cells["fine"]):
            parents.setdefault(fine, set()).update(filter(None, [normalize_label(cells.get("coarse", ""))]))
    for fine, names in parents.items():
        if len(names) > 1:
            errors.append(f"the class {fine!r} is under {' and '.join(map(repr, sorted(names)))}; it needs one parent")
    text_labels = [fine for fine in parents if parse_integer(fine) is None]
    if len(text_labels) == 1 < len(parents) and text_labels[0].lower() in MISSING_NUMBERS:
        errors.append(f"the label {text_labels[0]!r} is a missing value among integers; label or remove its rows")
    errors += find_spelling_conflicts("classes", parents)
    errors += find_spelling_conflicts("coarse classes", set().union(*parents.values()))
    return {fine: (*sorted(names)[:1], fine) for fine, names in parents.items()}
