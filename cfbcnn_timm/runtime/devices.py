"""Devices, their precisions and their memory."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
import torch

from .errors import UserError, lookup_option

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEAP_TRIM_INTERVAL = 8  # items; each trim makes the next item fault its pages in again
OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED")


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_precision(name: str, device: torch.device) -> str:
    """Replace `auto` by a 16-bit precision where `device` has one. Emulated, it would be slower than fp32."""
    lookup_option("precision", name, {"auto": None, **PRECISIONS})
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    has_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if has_bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported() else "fp32"


def get_inference_batch_size(device: torch.device) -> int:
    """Return the image count of a forward pass without gradients. On a CPU, larger batches overflow the cache."""
    return 16 if device.type == "cpu" else 128


def synchronize_device(device: torch.device) -> None:
    """Wait for the queued operations of an accelerator."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", path.read_text() if path.exists() else "", re.MULTILINE))
    # Virtual machines give one model name to several generations of processor.
    family = f" family {fields['cpu family']}" if "cpu family" in fields else ""
    return f"{fields.get('model name', platform.machine())}{family}, {torch.get_num_threads()} threads"


def count_cpu_cores() -> int:
    """Return the number of physical cores that this process may use."""
    allowed_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed_count, psutil.cpu_count(logical=False) or allowed_count)


def get_memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return math.inf if device.type == "meta" else psutil.virtual_memory().total


def check_memory_capacity(input_size: int, output_size: int, device: torch.device, *, copy_count: int = 2) -> None:
    """Reject an fp32 linear layer of which `copy_count` copies exceed the memory. Loading one takes two copies."""
    required_bytes, total_bytes = 4 * copy_count * input_size * output_size, get_memory_bytes(device)
    if required_bytes > total_bytes:
        raise UserError(
            f"a head of {input_size:,} x {output_size:,} weights needs {required_bytes / 2**30:,.1f} GiB and the "
            f"device has {total_bytes / 2**30:,.1f}; use pooling='grouped' or a smaller descriptor_size"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA, cuBLAS, cuDNN and the CPU allocator report a failed allocation as a plain `RuntimeError`."""
    is_allocation_error = isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
    return is_allocation_error or isinstance(error, MemoryError | torch.OutOfMemoryError)


def configure_allocator() -> None:
    """Make glibc reuse the pages of freed tensors. By default it maps and faults in each large activation anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # the parameters of mallopt
        libc = ctypes.CDLL(None)
        if not libc.mallopt(mmap_threshold, 2**29):  # glibc up to 2.34 rejects thresholds over 32 MiB
            libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def map_and_trim_heap[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but return glibc's free pages to the system at intervals.

    A small result that is kept can split the space of a large temporary, so the heap would grow with each item.
    """
    for count, item in enumerate(items, 1):
        yield function(item)
        if count % HEAP_TRIM_INTERVAL == 0 and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def configure_backends() -> AbstractContextManager[None]:
    """Return a context in which cuDNN is deterministic and computes fp32 in fp32, not in TF32."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
