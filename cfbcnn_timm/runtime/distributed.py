"""The processes that share one job, through Accelerate."""

import copy
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.tracking import filter_trackers, get_available_trackers
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn
from tqdm import tqdm

from .devices import (
    PRECISIONS,
    configure_allocator,
    get_device_name,
    get_memory_bytes,
    map_and_trim_heap,
    resolve_precision,
)
from .errors import lookup_option

# Under NCCL, the ranks of other nodes detect a dead rank only by this timeout.
PROCESS_GROUP_TIMEOUT = timedelta(minutes=20)


class ProgressBarHandler(logging.Handler):
    """Writes to standard error without corrupting a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("cfbcnn_timm")
logger.addHandler(ProgressBarHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def get_launcher_precision() -> str:
    """Return the precision that `accelerate launch --mixed_precision` requested, or `auto`."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "auto").lower()
    if precision != "no":
        return precision
    # The launcher also sets `no` by default, so only its command line shows an explicit request.
    launcher = psutil.Process().parent()
    return "fp32" if launcher and re.search(r"--mixed[_-]precision[ =]no\b", " ".join(launcher.cmdline())) else "auto"


def validate_tracker(name: str | None) -> None:
    """Reject a tracker that is not installed, which Accelerate would skip silently."""
    if name is not None:
        lookup_option("installed tracker", name, dict.fromkeys(map(str, get_available_trackers())))


class DistributedContext:
    """The device, precision and collective operations. Every rank must call the methods in the same order.

    `precision`, `device_name` and `memory_bytes` are equal on all ranks, even if their devices differ.
    """

    def __init__(self, precision: str = "auto", timeout: timedelta = PROCESS_GROUP_TIMEOUT) -> None:
        configure_allocator()
        # Accelerate fixes its precision for the process's lifetime and scales no loss on a CPU, so torch does both.
        self.accelerator = Accelerator(mixed_precision="no", kwargs_handlers=[InitProcessGroupKwargs(timeout=timeout)])
        device = self.accelerator.device
        self.device = torch.device("cpu") if device.type == "cpu" else device  # gloo ranks get `cpu:0`
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        requested = get_launcher_precision() if precision == "auto" else precision
        precisions = self.all_gather([resolve_precision(requested, self.device)])
        self.precision = min(precisions, key=["fp32", "fp16", "bf16"].index)  # the one that every device supports
        self.dtype = PRECISIONS[self.precision]
        self.device_name = " + ".join(sorted(set(self.all_gather([get_device_name(self.device)]))))
        self.memory_bytes = min(self.all_gather([get_memory_bytes(self.device)]))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def create_single_process_context(self) -> "DistributedContext":
        """Return a context with `rank=0` and `world_size=1`, whose collective operations do not communicate."""
        context = copy.copy(self)
        context.rank, context.world_size, context.device_name = 0, 1, get_device_name(self.device)
        return context

    @contextmanager
    def wrap_ddp(self, module: nn.Module) -> Iterator[nn.Module]:
        """Yield `module` with its gradients averaged over the ranks. DDP reads `requires_grad` once, on entry."""
        yield self.accelerator.prepare_model(module) if self.world_size > 1 else module
        if self.world_size > 1:
            self.accelerator.free_memory()

    def all_gather[T](self, items: list[T]) -> list[T]:
        """Return the items of all ranks, in rank order."""
        return gather_object(items) if self.world_size > 1 else items

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 and broadcast its result.

        Paths must be checked this way: NFS caches a failed lookup, which hides a file that another node then creates.
        """
        return broadcast_object_list([function() if self.is_main else None])[0] if self.world_size > 1 else function()

    def wait_for_everyone(self) -> None:
        if self.world_size > 1:
            self.accelerator.wait_for_everyone()

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum the contiguous `tensor` over the ranks in place, and return it."""
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T], description: str = "") -> list[R]:
        """Return `function` of each item on every rank. Each item is computed by one rank."""
        local_indices = self.show_progress(range(self.rank, len(items), self.world_size), description)
        local_results = map_and_trim_heap(lambda index: (index, function(items[index])), local_indices)
        results = dict(self.all_gather(list(local_results)))
        return [results[index] for index in range(len(items))]

    def show_progress(self, items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
        """Return a progress bar, which is hidden without a `description`. In a log file it updates twice a minute."""
        is_hidden = not description or not self.accelerator.is_main_process
        intervals = {"mininterval": 0.2, "delay": 0.5} if sys.stderr.isatty() else {"mininterval": 30, "delay": 30}
        return tqdm(items, description, disable=is_hidden, leave=False, maxinterval=60, **intervals, **options)

    @contextmanager
    def open_tracker(self, name: str | None, directory: Path, run_name: str) -> Iterator[None]:
        """Send `log_metrics` to Accelerate's tracker `name`, if any, which writes its files under `directory`."""
        accelerator = self.accelerator
        if name is not None:
            validate_tracker(name)
            accelerator.log_with = filter_trackers([name], directory)
            accelerator.project_configuration.logging_dir = str(directory)
            accelerator.init_trackers(run_name)
        try:
            yield
        finally:
            while accelerator.trackers:  # `end_training` would also destroy the process group
                accelerator.trackers.pop().finish()

    def log_metrics(self, values: dict[str, Any], step: int) -> None:
        self.accelerator.log(values, step)

    def log_info(self, message: str) -> None:
        if self.is_main:
            logger.info(message)
