"""Which images are copies of each other or show one scene, and so must stay on one side of a split."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.batching import split_into_batches
from ..runtime.devices import map_and_trim_heap
from .augmentation import LUMA_WEIGHTS
from .dataset import DatasetSplit
from .duplicates import group_duplicates
from .registration import THUMBNAIL_SIZE
from .scenes import cluster_signatures, compute_color_signatures
from .splits import assign_folds

DECODING_SIZE = (150, 150)  # fixed, so that models of different sizes are validated on the same images


@dataclass(frozen=True)
class ImageRelations:
    """Each array has an entry for each image."""

    labels: np.ndarray
    content_hashes: np.ndarray
    duplicate_groups: np.ndarray
    color_signatures: np.ndarray

    @classmethod
    def from_split(
        cls,
        split: DatasetSplit,
        map_items: Callable[..., Iterable[Any]] = map_and_trim_heap,
        errors: list[str] | None = None,
    ) -> "ImageRelations":
        """`map_items` may divide the decoding among ranks. Decoding errors are appended to `errors`, if it is given."""

        def describe_batch(indices: np.ndarray) -> tuple[list[str], Tensor, Tensor]:
            pixels = split.decode_images(indices, DECODING_SIZE, [] if errors is None else errors)
            gray = (pixels.float() @ torch.tensor(LUMA_WEIGHTS))[:, None]
            thumbnails = F.interpolate(gray, THUMBNAIL_SIZE, mode="bilinear", antialias=True)[:, 0].round().byte()
            return split.hash_contents(indices), thumbnails, compute_color_signatures(pixels)

        batches = split_into_batches(np.arange(len(split)), 128)
        hashes, thumbnails, signatures = zip(*map_items(describe_batch, batches), strict=True)
        content_hashes = np.array(list(chain.from_iterable(hashes)), dtype=object)
        # As a single item, the search runs on one rank, so that all ranks get equal groups on unequal processors.
        (groups,) = map_items(lambda _: group_duplicates(torch.cat(thumbnails), content_hashes, split.labels), [None])
        return cls(split.labels, content_hashes, groups, torch.cat(signatures).numpy())

    def mark_copies(self, indices: np.ndarray, training_indices: np.ndarray) -> np.ndarray:
        """Return whether each of `indices` is a copy of one of `training_indices`."""
        return np.isin(self.duplicate_groups[indices], self.duplicate_groups[training_indices])

    def group_images(self, indices: np.ndarray) -> np.ndarray:
        """Return a group number for each of `indices`. Copies of an image and shots of a scene are in one group."""
        return cluster_signatures(self.color_signatures[indices], self.labels[indices], self.duplicate_groups[indices])

    def mark_holdout(self, indices: np.ndarray, fold: int) -> np.ndarray:
        """Return whether `fold` holds out each of `indices`."""
        return assign_folds(self.group_images(indices), self.labels[indices]) == fold
