"""Detection of oneDNN, and its matrix product."""

import torch
from torch import Tensor


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the oneDNN operators, which torch has on x86, support `device` and `dtype`."""
    if device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, without a gradient. In fp32 torch would use MKL, which takes twice as long on AMD processors."""
    if a.numel() and b.numel() and has_onednn(a.device, a.dtype):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return a @ b
