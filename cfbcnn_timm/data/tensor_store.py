"""Tables of equally shaped tensors: pixels, frozen features or descriptors. Batches are returned on the device."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..runtime.errors import UserError

BatchSource = Callable[[list[np.ndarray]], Iterator[Tensor]]  # batches of row indices -> a tensor for each


class TensorStore(ABC):
    key = ""
    duration_seconds = 0.0  # of computing the stored rows, in this run or an earlier one
    resident_bytes = 0

    @abstractmethod
    def iterate_batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        """Yield a tensor (len(indices), *row shape) for each array of row indices."""

    def get_batch(self, indices: np.ndarray) -> Tensor:
        return next(self.iterate_batches([indices]))


class DeviceTensorStore(TensorStore):
    """Rows that are resident on the device."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.resident_bytes = values, values.nbytes

    def iterate_batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        all_indices = torch.from_numpy(np.concatenate(batches)).to(self.values.device)  # one upload for all batches
        for indices in all_indices.split([len(batch) for batch in batches]):
            yield self.values.index_select(0, indices)


class StreamingTensorStore(TensorStore):
    """Rows in memory-mapped `.npy` shards of bytes. A thread reads the next batch into pinned memory."""

    def __init__(self, shard_paths: list[Path], row_template: Tensor) -> None:
        self.shard_paths, self.row_template = shard_paths, row_template

    @cached_property
    def shards(self) -> list[np.memmap]:
        try:
            return [np.lib.format.open_memmap(path, "r") for path in self.shard_paths]
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read the cache {self.shard_paths[0].parent}: {error}; run again") from error

    def read_rows(self, indices: np.ndarray) -> Tensor:
        template = self.row_template
        rows = torch.empty(len(indices), template.nbytes, dtype=torch.uint8, pin_memory=template.is_cuda)
        start = 0
        for shard in self.shards:
            if (is_in_shard := (start <= indices) & (indices < start + len(shard))).any():
                rows.numpy()[is_in_shard] = shard[indices[is_in_shard] - start]
                if hasattr(mmap, "MADV_DONTNEED"):  # otherwise the resident set would grow with the data
                    shard.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
            start += len(shard)
        return rows.view(template.dtype).view(len(indices), *template.shape)

    def iterate_batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        with ThreadPoolExecutor(1) as reader:
            futures = (reader.submit(self.read_rows, indices) for indices in batches)
            future = next(futures, None)
            while future:
                rows, future = future.result(), next(futures, None)
                yield rows.to(self.row_template.device, non_blocking=True)


class SubsetTensorStore(TensorStore):
    """Row `i` is row `rows[i]` of `store`."""

    def __init__(self, store: TensorStore, rows: np.ndarray) -> None:
        self.store, self.rows = store, rows

    def iterate_batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        return self.store.iterate_batches([self.rows[indices] for indices in batches])


class PartialTensorStore(TensorStore):
    """Reads the first `stored_row_count` rows from `store`, and computes the others on each request."""

    def __init__(self, store: TensorStore, stored_row_count: int, compute: BatchSource) -> None:
        self.store, self.stored_row_count, self.compute = store, stored_row_count, compute
        self.key, self.duration_seconds = store.key, store.duration_seconds

    def iterate_batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        pairs = [(indices, indices < self.stored_row_count) for indices in batches]
        stored = self.store.iterate_batches([indices[mask] for indices, mask in pairs if mask.any()])
        computed = self.compute([indices[~mask] for indices, mask in pairs if not mask.all()])
        for _, mask in pairs:
            rows = torch.cat([next(source) for source, used in ((stored, mask), (computed, ~mask)) if used.any()])
            yield rows[torch.from_numpy(np.argsort(~mask, kind="stable").argsort())]
