"""The images of a split, validated and decoded once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..runtime.batching import split_into_batches
from ..runtime.distributed import DistributedContext
from ..runtime.errors import raise_validation_errors
from ..runtime.hashing import compute_hash
from .dataset import DatasetSplit, LabeledDataset
from .tensor_cache import TensorCache
from .tensor_store import TensorStore

# Part of the key of every cache, checkpoint and record. Increase it when equal inputs would give other results.
ALGORITHM_VERSION = 3
TRAINING_MARGIN = 1.3  # training images are larger than the model's input by this factor, so that crops stay sharp
DECODING_BATCH_SIZE = 128  # `data_hash`, which records hold, depends on it


@dataclass(frozen=True)
class ImageStore:
    """A row of `pixels` is uint8 (height, width, 3). `data_hash` covers the files' contents and their labels."""

    split: DatasetSplit
    content_hashes: list[str]
    data_hash: str
    pixels: TensorStore
    resize_mode: str

    @classmethod
    def decode_split(
        cls, split: DatasetSplit, size: tuple[int, int], cache: TensorCache, errors: list[str], resize_mode: str
    ) -> "ImageStore":
        """Append a message to `errors` for each unreadable image. The store must not be used if there is one."""
        batches = split_into_batches(np.arange(len(split)), DECODING_BATCH_SIZE)
        content_hashes = cache.context.map_items(split.hash_contents, batches, "read")
        data_hash = compute_hash(content_hashes, split.labels.tolist())
        pixels = _decode_pixels(split, data_hash, size, cache, errors, resize_mode)
        return cls(split, list(chain.from_iterable(content_hashes)), data_hash, pixels, resize_mode)

    def resize_images(self, size: tuple[int, int], cache: TensorCache) -> "ImageStore":
        """Return the same images, decoded again at `size`."""
        pixels = _decode_pixels(self.split, self.data_hash, size, cache, errors=None, resize_mode=self.resize_mode)
        return replace(self, pixels=pixels)

    def map_batches(self, function: Callable[[Tensor], Tensor], batch_size: int, context: DistributedContext) -> Tensor:
        """Return the concatenated CPU tensors that `function` gives for the pixels. Each batch goes to one rank."""
        batches = split_into_batches(np.arange(len(self.split)), batch_size)
        return torch.cat(context.map_items(lambda indices: function(self.pixels.get_batch(indices)), batches, "score"))


def _decode_pixels(
    split: DatasetSplit,
    data_hash: str,
    size: tuple[int, int],
    cache: TensorCache,
    errors: list[str] | None,
    resize_mode: str,
) -> TensorStore:
    context = cache.context
    local_errors: list[str] | None = None if errors is None else []

    def decode_batches(batches: list[np.ndarray]) -> Iterator[Tensor]:
        return (split.decode_images(indices, size, local_errors, resize_mode).to(context.device) for indices in batches)

    key = compute_hash(ALGORITHM_VERSION, data_hash, size, resize_mode)
    pixels = cache.get_store(
        key,
        len(split),
        decode_batches,
        batch_size=DECODING_BATCH_SIZE,
        description="decode",
        row_template=torch.empty(*size, 3, dtype=torch.uint8, device=context.device),
        is_valid=lambda: not local_errors,
    )
    if errors is not None:
        uncached_batches = split_into_batches(np.arange(cache.stores[key][1], len(split)), DECODING_BATCH_SIZE)
        context.map_items(lambda indices: len(next(decode_batches([indices]))), uncached_batches, "check")
        errors += sorted(context.all_gather(local_errors or []))
    local_errors = None  # from here on, an image that becomes unreadable raises an error
    return pixels


def get_training_size(size: tuple[int, int]) -> tuple[int, int]:
    return round(size[0] * TRAINING_MARGIN), round(size[1] * TRAINING_MARGIN)


def decode_dataset(
    dataset: LabeledDataset, size: tuple[int, int], cache: TensorCache, resize_mode: str = "squash"
) -> list[ImageStore]:
    """Return the train, val and test images, or raise one `UserError` that lists every error in the data."""
    errors = list(dataset.errors)
    sizes = [(dataset.train, get_training_size(size)), (dataset.val, size), (dataset.test, size)]
    stores = [ImageStore.decode_split(split, split_size, cache, errors, resize_mode) for split, split_size in sizes]
    raise_validation_errors(errors)
    for warning in dataset.warnings:
        cache.context.log_info(warning)
    return stores
