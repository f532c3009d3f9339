"""Descriptors: one vector per image, from the concatenated feature maps of the streams."""

from collections.abc import Sequence
from itertools import combinations

import torch
from timm.models import register_notrace_module
from torch import Tensor, nn

from ..runtime.errors import lookup_option
from .pooling import POOLINGS, CovariancePooling
from .readout import FeatureLayout

EPSILON = 1e-4
# About the norm of an average-pooled CNN feature. At norm 1 the logits barely change at typical learning rates.
DESCRIPTOR_NORM = 16.0


def compute_signed_root(y: Tensor) -> Tensor:
    """Return sign(y) sqrt(|y|), smoothed near zero so that its derivative is at most 1 / sqrt(EPSILON)."""
    return y * torch.rsqrt(y.abs() + EPSILON)


def compute_norm_scale(squared_norm: Tensor) -> Tensor:
    """Return the factor that scales a vector of `squared_norm` to `DESCRIPTOR_NORM`."""
    return DESCRIPTOR_NORM * torch.rsqrt(squared_norm + EPSILON)


def normalize_descriptor(pooled: Tensor) -> Tensor:
    """Apply the signed root and L2 normalization to `pooled` (batch, size)."""
    z = compute_signed_root(pooled)
    return z * compute_norm_scale(z.square().sum(1, keepdim=True))


def normalize_parts(parts: Sequence[Tensor]) -> list[Tensor]:
    """Scale `parts`, each (batch, size), to equal norms, which together make `DESCRIPTOR_NORM`."""
    return [x * compute_norm_scale(len(parts) * x.square().sum(1, keepdim=True)) for x in parts]


@register_notrace_module
class AverageDescriptor(nn.Module):
    """The descriptor of a linear model: the mean over locations, followed by the class token if it is appended."""

    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        self.layout = layout
        self.part_sizes = layout.widths * (2 if layout.append_pooled and layout.readout_indices else 1)
        self.size = sum(self.part_sizes)

    def forward(self, x: Tensor) -> Tensor:
        if not self.layout.readout_indices:
            return x.mean((2, 3))
        (features,), weights, (class_token,) = self.layout.split_features(x)
        mean = (features if weights is None else features * weights).mean(2)
        return torch.cat([mean, class_token], dim=1) if self.layout.append_pooled and class_token is not None else mean


@register_notrace_module
class BilinearDescriptor(nn.Module):
    """Pool each pair of streams and normalize: (batch, all streams' channels, height, width) -> (batch, size).

    With `layout.append_pooled`, each stream's class token or mean follows, as a second part of the same norm.
    """

    def __init__(self, pooling: str, layout: FeatureLayout, location_count: int, max_size: int) -> None:
        super().__init__()
        pooling_class = lookup_option("pooling", pooling, POOLINGS)
        pairs = list(combinations(layout.widths, 2))
        poolings = [pooling_class(*pair, location_count, max_size // len(pairs)) for pair in pairs]
        self.layout, self.poolings = layout, nn.ModuleList(poolings)
        self.is_covariance = pooling_class is CovariancePooling
        self.part_sizes = [sum(module.size for module in poolings)]
        if self.is_covariance:
            self.part_sizes = [size for module in poolings for size in module.part_sizes]
        if layout.append_pooled:
            self.part_sizes.append(sum(layout.widths))
        self.size = sum(self.part_sizes)

    def split_streams(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return each stream's (batch, width, locations) times the root of the weights, and the features to append.

        Both are in at least fp32: fp16 overflows, and bf16 loses EPSILON.
        """
        maps, weights, tokens = self.layout.split_features(x.to(torch.promote_types(x.dtype, torch.float32)))
        pairs = zip(maps, tokens, strict=True) if self.layout.append_pooled else ()
        appended = [features.mean(2) if token is None else token for features, token in pairs]
        if self.is_covariance:
            maps = [features - (features if weights is None else features * weights).mean(2, True) for features in maps]
        return maps if weights is None else [features * weights.sqrt() for features in maps], appended

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # autocast rejects "meta"
            maps, appended = self.split_streams(x)
            pooled = [pooling(a, b) for pooling, (a, b) in zip(self.poolings, combinations(maps, 2), strict=True)]
            y = pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)
            if self.is_covariance:  # the matrix root takes the place of the signed root
                parts = normalize_parts(y.split(self.part_sizes[: 2 * len(pooled)], dim=1))
            else:
                parts = [normalize_descriptor(y)]
            parts += normalize_parts(appended)
            return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).to(x.dtype)
