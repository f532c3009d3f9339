"""Labeled images as `datasets` tables, and a dataset's splits under one hierarchy."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import torch

from ..runtime.errors import raise_validation_errors
from .decoding import decode_images
from .hierarchy import ClassPath, Hierarchy

IMAGE_FEATURES = datasets.Features(image=datasets.Image(decode=False))
SPLITS = ("train", "val", "test")


def create_image_table(sources: Sequence[str | bytes]) -> datasets.Dataset:
    """Return a table with one undecoded `image` column, from file paths or file contents."""
    cells = [{"bytes": s, "path": None} if isinstance(s, bytes) else {"bytes": None, "path": s} for s in sources]
    return datasets.Dataset.from_dict({"image": cells}, features=IMAGE_FEATURES)


@dataclass
class DatasetManifest:
    """The contents of a source: for each split (`train`, `val`, `test`), its images and their class paths."""

    name: str
    splits: dict[str, tuple[datasets.Dataset, list[ClassPath]]]
    classes: list[ClassPath] | None = None  # the source's own order of classes, if it has one
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_named: bool = False  # whether this is a named dataset with verified contents
    depth_error: str | None = None  # an error that applies unless the coarse level is given

    @classmethod
    def from_entries(cls, name: str, entries: Sequence[tuple[str, str | bytes, ClassPath]]) -> "DatasetManifest":
        """Build a manifest from (split, image, class path) entries."""
        splits = {}
        for split in dict.fromkeys(entry[0] for entry in entries):
            _, images, paths = zip(*(entry for entry in entries if entry[0] == split), strict=True)
            splits[split] = (create_image_table(images), list(paths))
        return cls(name, splits)

    def list_training_classes(self) -> list[ClassPath]:
        """Return the classes that have training images, in the source's order. Raise `UserError` if there are none."""
        paths = set(self.splits["train"][1]) if "train" in self.splits else set()
        if not paths:
            raise_validation_errors([*self.errors, f"{self.name} has no labeled training images"])
        return [path for path in self.classes or sorted(paths) if path in paths]

    def report_unlabeled_splits(self, splits: Iterable[str]) -> None:
        """Add a warning for each split that was skipped because the source withholds its labels."""
        self.warnings += [f"skipped the {split} split, which has no labels" for split in sorted(splits)]


@dataclass(frozen=True)
class DatasetSplit:
    rows: datasets.Dataset
    labels: np.ndarray

    @classmethod
    def from_manifest(cls, manifest: DatasetManifest, split: str, hierarchy: Hierarchy) -> "DatasetSplit":
        """Return the images of `split` whose class is in `hierarchy`, and list the others in `manifest.warnings`."""
        rows, paths = manifest.splits.get(split) or (create_image_table([]), [])
        images = cls(rows, hierarchy.find_labels(paths))
        unknown = Counter("/".join(path) for path, label in zip(paths, images.labels, strict=True) if label < 0)
        if not unknown:
            return images
        names = ", ".join(f"{name} ({count})" for name, count in unknown.items())
        manifest.warnings.append(
            f"not scored: {unknown.total()} {split} images of classes that training lacks: {names}"
        )
        return images.select(np.flatnonzero(images.labels >= 0))

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: "DatasetSplit") -> "DatasetSplit":
        rows = datasets.concatenate_datasets([self.rows, other.rows])
        return DatasetSplit(rows, np.concatenate([self.labels, other.labels]))

    def select(self, indices: np.ndarray) -> "DatasetSplit":
        return DatasetSplit(self.rows.select(indices, keep_in_memory=True), self.labels[indices])

    def get_sources(self, indices: np.ndarray) -> list[tuple[str, str | bytes]]:
        """Return each image's name for error messages, and its file path or contents."""
        cells = [cell or {"path": None, "bytes": None} for cell in self.rows[indices]["image"]]
        return [
            (cell["path"] or f"image {index}", cell["bytes"] or cell["path"] or b"")
            for index, cell in zip(indices, cells, strict=True)
        ]

    def hash_contents(self, indices: np.ndarray) -> list[str]:
        """Return the SHA-256 of each image file, or an empty string if it is unreadable."""
        return [_hash_source(source) for _, source in self.get_sources(indices)]

    def decode_images(
        self, indices: np.ndarray, size: tuple[int, int], errors: list[str] | None = None, resize_mode: str = "squash"
    ) -> torch.Tensor:
        """Return uint8 (len(indices), height, width, 3). Decoding errors are appended to `errors`, or else raised."""
        pixels, messages = decode_images(self.get_sources(indices), size, resize_mode)
        if errors is None:
            raise_validation_errors(list(filter(None, messages)))
        else:
            errors += filter(None, messages)
        return pixels


@dataclass(frozen=True)
class LabeledDataset:
    """`val` and `test` may be empty. `errors` prevent training; `warnings` do not."""

    name: str
    hierarchy: Hierarchy
    train: DatasetSplit
    val: DatasetSplit
    test: DatasetSplit
    errors: list[str]
    warnings: list[str]
    is_named: bool = False  # whether this is a named dataset with verified contents

    @classmethod
    def from_manifest(cls, manifest: DatasetManifest, coarse_level: int | None = None) -> "LabeledDataset":
        classes = manifest.list_training_classes()
        if len(classes) == 1:
            manifest.errors.append(f"there is a single class, {'/'.join(*classes)!r}; at least 2 are required")
        if manifest.depth_error and coarse_level is None:
            manifest.errors.append(manifest.depth_error)
        hierarchy = Hierarchy.from_paths(classes, coarse_level)
        train, val, test = [DatasetSplit.from_manifest(manifest, name, hierarchy) for name in SPLITS]
        return cls(manifest.name, hierarchy, train, val, test, manifest.errors, manifest.warnings, manifest.is_named)


def _hash_source(source: str | bytes) -> str:
    try:
        return hashlib.sha256(source if isinstance(source, bytes) else Path(source).read_bytes()).hexdigest()
    except (OSError, ValueError):
        return ""
