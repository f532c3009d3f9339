"""Read a torch dataset of (image, fine label) or (image, fine label, coarse label) items."""

from bisect import bisect_right
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ...runtime.errors import UserError
from ..dataset import DatasetManifest, create_image_table
from ..image_objects import encode_image
from .columns import format_cell
from .rows import build_manifest, normalize_label
from .split_names import parse_split_names

WRAPPED_DATASET_ATTRIBUTES = ("dataset", "subset", "base_dataset", "base", "ds")


def read_dataset(data: Any) -> DatasetManifest:
    """Read one dataset or a mapping of splits. Integer labels index the dataset's `classes`, if it has them."""
    split_datasets = data if isinstance(data, Mapping) else {"train": data}
    splits = parse_split_names(map(str, split_datasets))
    rows, images = [], []
    order: dict[str, int] = {}
    # The training split is read first, because its label indices determine the class order.
    for key, dataset in sorted(split_datasets.items(), key=lambda item: splits.get(str(item[0])) != "train"):
        if str(key) not in splits:
            raise UserError(f"unknown split {key!r}; choose from train, val, test")
        for index in range(_count_items(dataset)):
            location = f"{key} item {index}"
            try:
                image, fine, coarse = _unpack_item(dataset[index])
                name = normalize_label(format_cell(_get_class_name(dataset, index, fine)))
                images.append(encode_image(image))
            except MemoryError:
                raise
            except Exception as error:  # `dataset[index]` runs the caller's code
                cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                raise UserError(f"{location}: {cause}") from error
            order.setdefault(name, fine if isinstance(fine, int) else 0)
            rows.append((location, {"split": splits[str(key)], "fine": name, "coarse": format_cell(coarse)}))
    return build_manifest("dataset", rows, create_image_table(images), order)


def _count_items(dataset: Any) -> int:
    is_map_style = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_map_style or isinstance(dataset, str | bytes) or getattr(dataset, "ndim", None) == 0:
        raise UserError(f"data must be a path, a map-style dataset or a dict of datasets, got {type(dataset).__name__}")
    return len(dataset)


def _unpack_item(item: Any) -> tuple[Any, Any, Any]:
    """Return (image, fine, coarse), with the labels as Python scalars and None for a missing coarse label."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        actual = f"{len(item)} values" if isinstance(item, tuple | list) else type(item).__name__
        raise UserError(f"expected (image, fine) or (image, fine, coarse), got {actual}")
    return item[0], _convert_label(item[1]), _convert_label(item[2]) if len(item) == 3 else None


def _convert_label(label: Any) -> Any:
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        if np.prod(label.shape) != 1:
            raise UserError(f"a label must be one class index or name, got shape {tuple(label.shape)}")
        label = label.item()
    if isinstance(label, list | tuple | set | Mapping):
        raise UserError(f"a label must be one class index or name, got {type(label).__name__}")
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _get_class_name(dataset: Any, index: int, label: Any) -> Any:
    """Return the name of an integer `label`, or None if it is negative. With no class names, return `label`."""
    dataset, index = _unwrap_dataset(dataset, index)
    if not isinstance(label, int) or not _has_classes(dataset):
        return label
    if label >= len(dataset.classes):
        raise UserError(f"label {label} is out of range for the dataset's {len(dataset.classes)} classes")
    name = dataset.classes[label] if label >= 0 else None
    # A `target_transform` or a wrapper that renumbers the labels leaves the original class names in place.
    targets = getattr(dataset, "targets", None)
    if name in getattr(dataset, "class_to_idx", ()) and targets is not None and int(targets[index]) != label:
        raise UserError(
            f"label {label} differs from targets[{index}] = {int(targets[index])}, so `classes` does not name it; "
            "return class names as labels, or set `classes` on the outermost dataset"
        )
    return name


def _unwrap_dataset(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the outermost dataset under `dataset` that has class names, and the item's index in it."""
    if _has_classes(dataset):
        return dataset, index
    if isinstance(dataset, Subset):
        return _unwrap_dataset(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        position = bisect_right(dataset.cumulative_sizes, index)
        return _unwrap_dataset(dataset.datasets[position], index - [0, *dataset.cumulative_sizes][position])
    for attribute in WRAPPED_DATASET_ATTRIBUTES:
        inner = getattr(dataset, attribute, None)
        # A wrapper of another length selects items, and may renumber their labels.
        if isinstance(inner, Sized) and inner is not dataset and len(inner) == len(dataset):
            return _unwrap_dataset(inner, index)
    return dataset, index


def _has_classes(dataset: Any) -> bool:
    classes = getattr(dataset, "classes", None)
    return isinstance(classes, Sized) and len(classes) > 0
