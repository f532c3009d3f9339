"""Read a directory tree whose leaves are the classes, with or without split directories."""

import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ...runtime.errors import UserError
from ..dataset import DatasetManifest
from ..decoding import is_image_path, walk_files
from ..hierarchy import ClassPath, find_spelling_conflicts, sort_classes
from .columns import NO_SPLITS, ColumnNames, MissingColumnError
from .layout import assign_splits, find_depth_error
from .metadata import METADATA_FILE_NAMES, read_metadata
from .split_names import parse_split_names


def read_directory(root: Path, columns: ColumnNames, encoding: str | None) -> DatasetManifest:
    """Read the labels from the metadata files under `root` if it has any, and else from the directory names."""
    files = list(walk_files(str(root)))
    images = [file for file in files if is_image_path(file) and _is_valid_unicode(file)]
    if not images:
        raise UserError(f"{root} contains no images")
    other_files = [Path(file) for file in files if not is_image_path(file)]
    manifest = None
    if metadata_files := [file for file in other_files if file.name.lower() in METADATA_FILE_NAMES]:
        manifest = _read_metadata_files(root, metadata_files, images, columns, encoding)
    if manifest is None:
        manifest = _read_class_directories(root, images, detect_splits=columns.split != NO_SPLITS)
    else:
        other_files = [file for file in other_files if file not in metadata_files]
    manifest.errors += [f"{file!a}: the name is not valid Unicode" for file in files if not _is_valid_unicode(file)]
    if suffixes := Counter(file.suffix.lower() or "no extension" for file in other_files):
        counts = ", ".join(f"{suffix} ({count})" for suffix, count in suffixes.most_common())
        manifest.warnings.append(f"skipped {suffixes.total()} files that are not images: {counts}")
    return manifest


def _read_metadata_files(
    root: Path, files: list[Path], images: list[str], columns: ColumnNames, encoding: str | None
) -> DatasetManifest | None:
    splits = parse_split_names({name for file in files for name in file.relative_to(root).parts[:-1]})
    file_splits = {
        file: next((splits[name] for name in file.relative_to(root).parts if name in splits), "train") for file in files
    }
    try:
        manifest = read_metadata(root, file_splits, columns, encoding)
    except MissingColumnError:
        # Metadata such as captions may accompany class directories.
        directory_names = {Path(image).parent.name for image in images}
        if columns.image or columns.fine or len(directory_names - parse_split_names(directory_names).keys()) < 2:
            raise
        return None
    if manifest and (count := len(images) - sum(len(paths) for _, paths in manifest.splits.values())) > 0:
        manifest.warnings.append(f"skipped {count} images that have no label in {files[0].name}")
    return manifest


def _read_class_directories(root: Path, images: list[str], *, detect_splits: bool) -> DatasetManifest:
    # macOS stores file names in NFD, and other systems usually in NFC.
    image_directories = {
        file: tuple(unicodedata.normalize("NFC", part) for part in Path(file).relative_to(root).parts[:-1])
        for file in images
    }
    directories = set(image_directories.values())
    assignments = (
        assign_splits(root, directories) if detect_splits else {parts: ("train", parts) for parts in directories}
    )
    labeled_splits = {"train", *(split for split, path in assignments.values() if path)}
    entries, errors = [], []
    for file, parts in image_directories.items():
        split, path = assignments[parts]
        if path:
            entries.append((split, file, path))
        elif split in labeled_splits:
            errors.append(f"{file}: not in a class directory")
    manifest = DatasetManifest.from_entries(root.resolve().name, entries)
    train_paths = {path for split, _, path in entries if split == "train"}
    manifest.classes = sort_classes(train_paths)
    manifest.depth_error = find_depth_error(train_paths)
    manifest.errors += errors + _find_class_errors(train_paths)
    manifest.report_unlabeled_splits({split for split, _ in assignments.values()} - labeled_splits)
    return manifest


def _find_class_errors(paths: Collection[ClassPath]) -> list[str]:
    """Return an error for each class that contains another, and for each two spellings of one directory."""
    errors = []
    children: dict[ClassPath, set[str]] = {}
    for path in sorted(paths):
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], set()).add(name)
    for parent, names in children.items():
        if parent in paths:
            errors.append(
                f"the class directory {'/'.join(parent)} contains both images and the subdirectory {min(names)}; "
                "move the images into a subdirectory, or the subdirectory out of the class"
            )
        errors += find_spelling_conflicts("directories", ["/".join((*parent, name)) for name in names])
    return errors


def _is_valid_unicode(name: str) -> bool:
    return not any(unicodedata.category(character) == "Cs" for character in name)
