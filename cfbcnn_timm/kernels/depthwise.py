"""A faster weight gradient for large-kernel depthwise convolutions on a CPU, where oneDNN's is generic."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class DepthwiseConvFunction(torch.autograd.Function):
    """x (batch, channels, height, width), weight (channels, 1, k, k), at stride 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return torch.conv2d(x, weight, bias, 1, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,), padding = ctx.saved_tensors, gradients, ctx.padding
        d_x = None
        if ctx.needs_input_grad[0]:
            geometry = {"stride": (1, 1), "padding": padding, "dilation": (1, 1), "output_padding": (0, 0)}
            options = {"transposed": False, "groups": len(weight), "output_mask": (True, False, False)}
            d_x = torch.ops.aten.convolution_backward(gradient, x, weight, None, **geometry, **options)[0]
        # Each image's term of the weight gradient is that image convolved with the gradient of its output.
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0])).contiguous(memory_format=torch.channels_last)
        terms = [F.conv2d(a[None], b[:, None], groups=len(weight)) for a, b in zip(x, gradient, strict=True)]
        d_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        d_weight = torch.empty_like(weight).copy_(torch.cat(terms).sum(0)[:, None])  # DDP expects the weight's strides
        return d_x, d_weight, d_bias, None


class DepthwiseGradientMode(TorchFunctionMode):
    """Dispatch `nn.Conv2d` calls to `DepthwiseConvFunction` where it is faster."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7:
            x, weight, bias, stride, padding, dilation, groups = args
            is_eligible = groups == len(weight) == x.shape[1] and stride == dilation == (1, 1)
            if (
                is_eligible
                and x.is_cpu
                and weight.requires_grad
                and min(weight.shape[2:]) > 3
                and type(padding) is tuple
            ):
                dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
                bias = None if bias is None else bias.to(dtype)
                return DepthwiseConvFunction.apply(x.to(dtype), weight.to(dtype), bias, padding)
        return func(*args, **kwargs or {})
