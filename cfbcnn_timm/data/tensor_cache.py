"""Computes each `TensorStore` once, with the work divided among the ranks, and decides where it is kept."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..runtime.batching import split_into_batches
from ..runtime.devices import synchronize_device
from ..runtime.distributed import DistributedContext
from ..runtime.files import write_atomically
from ..runtime.workspace import remove_directory
from .tensor_store import BatchSource, DeviceTensorStore, PartialTensorStore, StreamingTensorStore, TensorStore

MAX_CACHE_BYTES = 12 * 2**30  # of one store on disk
SHARD_BYTES = 2**28
NPY_HEADER_BYTES = 128
GPU_MEMORY_FRACTION = 0.25
CPU_MEMORY_BUDGET_BYTES = 2**28  # small, because the page cache is as fast and files outlive an interrupted run


class TensorCache:
    """Stores by key. They are resident on the device while `budget_bytes` allows, and otherwise in `directory`."""

    def __init__(self, directory: Path, context: DistributedContext, budget_bytes: float | None = None) -> None:
        if budget_bytes is None:
            is_cpu = context.device.type == "cpu"
            budget_bytes = CPU_MEMORY_BUDGET_BYTES if is_cpu else GPU_MEMORY_FRACTION * context.memory_bytes
        self.directory, self.context, self.budget_bytes = directory, context, budget_bytes
        self.stores: dict[str, tuple[TensorStore, int]] = {}  # each with its stored row count

    @property
    def free_bytes(self) -> float:
        return self.budget_bytes - sum(store.resident_bytes for store, _ in self.stores.values())

    @contextmanager
    def create_scope(self, name: str, context: DistributedContext) -> Iterator["TensorCache"]:
        """Yield a cache with the remaining budget. It is deleted unless the block raises an exception."""
        cache = TensorCache(self.directory / name, context, self.free_bytes)
        yield cache
        cache.stores.clear()
        remove_directory(cache.directory, context)

    def remove_store(self, key: str) -> None:
        del self.stores[key]
        remove_directory(self.directory / key, self.context)

    def get_store(
        self,
        key: str,
        row_count: int,
        compute: BatchSource,
        *,
        batch_size: int,
        description: str,
        row_template: Tensor | None = None,
        is_valid: Callable[[], bool] = lambda: True,
    ) -> TensorStore:
        """Return the store of `key`, computing its rows in batches of `batch_size` unless they are cached.

        `row_template` has the shape, dtype and device of a row. No shard is written while `is_valid()` is false.
        """
        if key not in self.stores:
            template = next(compute([np.arange(1)]))[0] if row_template is None else row_template
            is_resident = row_count * template.nbytes <= self.free_bytes
            max_row_count = MAX_CACHE_BYTES // (template.nbytes * batch_size) * batch_size
            stored_row_count = row_count if is_resident else min(row_count, max_row_count)
            batches = split_into_batches(np.arange(stored_row_count), batch_size)
            if is_resident:
                store = self._compute_on_device(batches, template, compute, description)
            else:
                store = self._compute_on_disk(self.directory / key, batches, template, compute, description, is_valid)
            store.key = key
            self.stores[key] = store, stored_row_count
        store, stored_row_count = self.stores[key]
        return store if stored_row_count == row_count else PartialTensorStore(store, stored_row_count, compute)

    def _compute_on_device(
        self, batches: list[np.ndarray], template: Tensor, compute: BatchSource, description: str
    ) -> TensorStore:
        context, start_time = self.context, time.perf_counter()
        values = template.new_zeros(sum(map(len, batches)), *template.shape)
        local_batches = batches[context.rank :: context.world_size]
        results = compute(local_batches)
        for indices in context.show_progress(local_batches, description):
            values[indices[0] : indices[-1] + 1] = next(results)
        context.all_reduce_sum(values.view(torch.uint8))  # exact, since each byte is zero on all ranks but one
        synchronize_device(context.device)
        store = DeviceTensorStore(values)
        store.duration_seconds = time.perf_counter() - start_time
        return store

    def _compute_on_disk(
        self,
        directory: Path,
        batches: list[np.ndarray],
        template: Tensor,
        compute: BatchSource,
        description: str,
        is_valid: Callable[[], bool],
    ) -> TensorStore:
        """A shard's name is `START_STOP_MILLISECONDS.npy`: its range of rows, and the time that they took."""
        context = self.context
        shards_per_rank = math.ceil(sum(map(len, batches)) * template.nbytes / SHARD_BYTES / context.world_size)
        groups = np.array_split(np.arange(len(batches)), max(1, shards_per_rank * context.world_size))
        shards = [batches[group[0] : group[-1] + 1] for group in groups if len(group)]
        existing_paths = context.run_on_main(lambda: self._list_complete_shards(directory, template.nbytes))

        def get_shard(shard: list[np.ndarray]) -> Path:
            start, stop, start_time = int(shard[0][0]), int(shard[-1][-1]) + 1, time.perf_counter()
            if (start, stop) in existing_paths:
                return existing_paths[start, stop]
            partial_path = directory / f"{start}.partial"
            with write_atomically(partial_path) as temporary_path, temporary_path.open("wb") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": (stop - start, template.nbytes)}
                np.lib.format.write_array_header_1_0(file, header)
                for values in compute(shard):
                    file.write(values.cpu().contiguous().view(torch.uint8).numpy().data)
                milliseconds = round(1000 * (time.perf_counter() - start_time))
            path = directory / f"{start}_{stop}_{milliseconds}.npy"
            return partial_path.replace(path) if is_valid() else path

        paths = context.map_items(get_shard, shards, description)
        store = StreamingTensorStore(paths, template)
        store.duration_seconds = sum(int(path.stem.split("_")[2]) for path in paths) / 1000 / context.world_size
        return store

    def _list_complete_shards(self, directory: Path, row_bytes: int) -> dict[tuple[int, int], Path]:
        directory.mkdir(parents=True, exist_ok=True)
        paths = {}
        for path in directory.glob("*.npy"):
            start, stop, _ = map(int, path.stem.split("_"))
            expected_bytes, actual_bytes = NPY_HEADER_BYTES + (stop - start) * row_bytes, path.stat().st_size
            if actual_bytes == expected_bytes:
                paths[start, stop] = path
            else:
                sizes = f"expected {expected_bytes} bytes, got {actual_bytes}"
                self.context.log_info(f"cache file {path} is truncated ({sizes}); recomputing it")
                path.unlink()
        return paths
