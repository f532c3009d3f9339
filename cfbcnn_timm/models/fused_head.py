"""`full` pooling and its classifier as one operation that never materializes the descriptor.

The L2 norm is a scalar per image, so it can scale the logits instead of the descriptor. The descriptor is therefore
computed in cache-sized blocks, and recomputed in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.onednn import multiply_matrices
from .descriptor import EPSILON, BilinearDescriptor, compute_norm_scale, normalize_descriptor
from .head import Head
from .pooling import FullPooling

CPU_BLOCK_SIZE, ACCELERATOR_BLOCK_SIZE = 2**20, 2**25  # elements of the batch's descriptors, or of the classifier
MAX_LOCATION_COUNT = 256  # on larger grids, recomputing the descriptor costs more than storing it


def compute_head_logits(descriptor: nn.Module, head: Head, x: Tensor) -> Tensor:
    """Return `head(descriptor(x))`: (batch, channels, height, width) -> (batch, classes)."""
    if not (isinstance(descriptor, BilinearDescriptor) and _can_fuse_head(descriptor, head, x)):
        return head(descriptor(x))
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    with torch.autocast(x.device.type, enabled=False):
        (a, b), _ = descriptor.split_streams(x)
        matmul_dtype = dtype if dtype == torch.bfloat16 else a.dtype  # unnormalized logits can overflow fp16
        return (FusedBilinearHead.apply(a / a.shape[2], b, head.fc.weight, matmul_dtype) + head.fc.bias).to(dtype)


def _can_fuse_head(descriptor: BilinearDescriptor, head: Head, x: Tensor) -> bool:
    """Tracers, `torch.func` and forward-mode AD need unfused operations; hooks and dropout need the descriptor."""
    return (
        not (torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta)
        and not (torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)
        and [type(pooling) for pooling in descriptor.poolings] == [FullPooling]
        and not descriptor.layout.append_pooled
        and x.shape[2] * x.shape[3] <= MAX_LOCATION_COUNT
        and type(head.fc) is nn.Linear
        and not (head.hidden or (head.training and head.drop.p))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in (descriptor, head, head.fc))
    )


def _iterate_blocks(a: Tensor, b: Tensor, class_count: int) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield each block's channels of `a`, its descriptor entries, their signed roots z, and rsqrt(|y| + EPSILON).

    The two tensors are (batch, entries), and the next block overwrites them.
    """
    batch_size, width = len(a), b.shape[1]
    block_size = CPU_BLOCK_SIZE if a.is_cpu else ACCELERATOR_BLOCK_SIZE
    step = min(a.shape[1], max(16, block_size // (max(1, batch_size, class_count) * width)))
    buffer = a.new_empty(2, batch_size * step * width)
    for start in range(0, a.shape[1], step):
        count = min(step, a.shape[1] - start)
        y, rsqrt = buffer[:, : batch_size * count * width].unflatten(1, (batch_size, count * width))
        torch.bmm(a[:, start : start + count], b.mT, out=y.view(batch_size, count, width))
        torch.abs(y, out=rsqrt).add_(EPSILON).rsqrt_()  # `compute_signed_root`, in place
        yield slice(start, start + count), slice(start * width, (start + count) * width), y.mul_(rsqrt), rsqrt


class FusedBilinearHead(torch.autograd.Function):
    """a (batch, m, locations), b (batch, n, locations), weight (classes, m n) -> logits (batch, classes), no bias."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, weight: Tensor, matmul_dtype: torch.dtype) -> Tensor:
        logits, squared_norm = a.new_zeros(len(a), len(weight)), a.new_zeros(len(a), 1)
        for _, entries, z, _ in _iterate_blocks(a.contiguous(), b.mT.contiguous().mT, len(weight)):
            logits += multiply_matrices(weight[:, entries].to(matmul_dtype), z.to(matmul_dtype).T).T
            squared_norm += torch.linalg.vector_norm(z, dim=1, keepdim=True).square()
        logits *= compute_norm_scale(squared_norm)
        ctx.save_for_backward(a, b, weight, logits, squared_norm)
        ctx.matmul_dtype = matmul_dtype
        return logits

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        a, b, weight, logits, squared_norm = ctx.saved_tensors
        if torch.is_grad_enabled():  # second derivatives need the graph of the unfused operations
            logits = normalize_descriptor((a @ b.mT).flatten(1)) @ weight.to(a.dtype).T
            inputs = [x for x in (a, b, weight) if x.requires_grad]
            input_gradients = iter(torch.autograd.grad(logits, inputs, gradients, create_graph=True))
            return *[next(input_gradients) if x.requires_grad else None for x in (a, b, weight)], None

        d_logits = (gradients[0] * compute_norm_scale(squared_norm)).to(ctx.matmul_dtype)
        norm_term = -(gradients[0] * logits).sum(1, keepdim=True) / (squared_norm + EPSILON)
        needs_stream_grad, needs_weight_grad = any(ctx.needs_input_grad[:2]), ctx.needs_input_grad[2]
        a, b_transposed = a.contiguous(), b.mT.contiguous()
        d_a, d_b, d_weight = torch.empty_like(a), torch.zeros_like(b_transposed), torch.empty_like(weight)
        for channels, entries, z, rsqrt in _iterate_blocks(a, b_transposed.mT, len(weight)):
            if needs_weight_grad:
                d_weight[:, entries] = multiply_matrices(d_logits.T, z.to(ctx.matmul_dtype))
            if needs_stream_grad:
                d_z = multiply_matrices(d_logits, weight[:, entries].to(ctx.matmul_dtype).contiguous())
                d_z = d_z.to(z.dtype).addcmul_(z, norm_term)
                # The signed root's derivative is (rsqrt + EPSILON rsqrt^3) / 2. The division is applied once, below.
                d_y = d_z.mul_(rsqrt.addcmul_(torch.mul(rsqrt, rsqrt, out=z), rsqrt, value=EPSILON))
                d_y = d_y.unflatten(1, (-1, b.shape[1]))
                d_a[:, channels] = d_y @ b_transposed.mT
                d_b.baddbmm_(a[:, channels].mT, d_y)
        stream_gradients = (d_a / 2, d_b.mT / 2) if needs_stream_grad else (None, None)
        return *stream_gradients, d_weight if needs_weight_grad else None, None
