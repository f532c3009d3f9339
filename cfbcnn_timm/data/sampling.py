"""Augmented views of the training images, and the order in which a phase samples them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..runtime.hashing import compute_hash, derive_seed
from .augmentation import AUGMENTATION_PARAMETER_COUNT, Augmentation, Augmenter
from .image_store import ImageStore
from .splits import group_indices_by_label
from .tensor_store import DeviceTensorStore


@dataclass(frozen=True)
class AugmentedViews:
    """Row r is image `image_indices[r]` under the augmentation parameters in row r of `parameters`."""

    images: ImageStore
    image_indices: np.ndarray
    parameters: DeviceTensorStore
    augmenter: Augmenter
    size: tuple[int, int]
    key: str

    def iterate_batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        """Yield fp32 (len(rows), 3, height, width) in [0, 255] for each batch of rows."""
        pixels = self.images.pixels.iterate_batches([self.image_indices[rows] for rows in batches])
        return map(self.augmenter, pixels, self.parameters.iterate_batches(batches))


@dataclass(frozen=True)
class ViewSampler:
    """Samples views at `size`. No result depends on the device or on the number of ranks."""

    images: ImageStore
    augmentation: Augmentation
    size: tuple[int, int]
    seed: int
    device: torch.device

    def create_views(self, image_indices: np.ndarray, unaugmented_count: int, namespace: object) -> AugmentedViews:
        seed = derive_seed(self.seed, "views", namespace)
        parameters = np.random.default_rng(seed).uniform(-1, 1, (len(image_indices), AUGMENTATION_PARAMETER_COUNT))
        parameters[:unaugmented_count] = 0
        store = DeviceTensorStore(torch.from_numpy(parameters).float().to(self.device))
        key = compute_hash(self.images.pixels.key, self.augmentation, self.size, image_indices, unaugmented_count, seed)
        augmenter = Augmenter(self.augmentation, self.size, self.device)
        return AugmentedViews(self.images, image_indices, store, augmenter, self.size, key)

    def create_fixed_views(self, view_count: int) -> AugmentedViews:
        """Return every image unaugmented, followed by `view_count - 1` augmented copies of them all."""
        image_count = len(self.images.split)
        return self.create_views(np.tile(np.arange(image_count), view_count), image_count, "fixed")

    def sample_epoch_indices(
        self, sample_indices: np.ndarray, epoch_count: int, balance: float, namespace: object
    ) -> np.ndarray:
        """Return image indices (epochs, samples). An image occurs as often as its weight, rounded up or down."""
        random = np.random.default_rng(derive_seed(self.seed, "order", namespace))
        weights, count = compute_sample_weights(self.images.split.labels[sample_indices], balance), len(sample_indices)
        epochs = []
        for _ in range(epoch_count):
            order = random.permutation(count)
            drawn = np.searchsorted(weights[order].cumsum(), np.arange(count) + random.random()).clip(max=count - 1)
            epochs.append(random.permutation(sample_indices[order][drawn]))
        return np.stack(epochs)

    def assign_views(self, epochs: np.ndarray, view_count: int, namespace: object) -> tuple[AugmentedViews, np.ndarray]:
        """Return views and a row for each entry of `epochs`. Images cycle through `view_count` views, if it is set."""
        image_indices = epochs.ravel()
        if not view_count:
            return self.create_views(image_indices, 0, namespace), np.arange(epochs.size).reshape(epochs.shape)
        random = np.random.default_rng(derive_seed(self.seed, "first view", namespace))
        view_indices = np.empty_like(image_indices)
        for occurrences in group_indices_by_label(image_indices):
            view_indices[occurrences] = (random.integers(view_count) + np.arange(len(occurrences))) % view_count
        rows = view_indices * len(self.images.split) + image_indices
        return self.create_fixed_views(view_count), rows.reshape(epochs.shape)


def compute_sample_weights(labels: np.ndarray, balance: float) -> np.ndarray:
    """Return weights of mean 1 that are proportional to `class size ** -balance`."""
    weights = np.bincount(labels)[labels].astype(float) ** -balance
    return weights / weights.mean()


def build_batch_schedule(
    rows: np.ndarray, batch_size: int, *, rank: int, world_size: int, accumulation_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one rank's rows of an epoch and their loss weights, each (steps, local batch size).

    Micro-batches are padded to one size with rows of weight 0. The weights of a step sum to 1 over the ranks.
    """
    batches = np.array_split(rows, math.ceil(len(rows) / batch_size))
    micro_batch_count = world_size * accumulation_steps
    shape = len(batches), micro_batch_count, math.ceil(len(batches[0]) / micro_batch_count)
    padded_rows, weights = np.empty(shape, dtype=np.int64), np.zeros(shape, dtype=np.float32)
    for step, batch in enumerate(batches):
        padded_rows[step] = batch[0]
        for index, micro_batch in enumerate(np.array_split(batch, micro_batch_count)):
            padded_rows[step, index, : len(micro_batch)] = micro_batch
            weights[step, index, : len(micro_batch)] = 1 / len(batch)
    local = np.s_[:, rank::world_size]
    return padded_rows[local].reshape(len(batches), -1), weights[local].reshape(len(batches), -1)
