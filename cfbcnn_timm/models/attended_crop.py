"""A crop around the region that a frozen ViT, the locator, attends to in a small copy of the image."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models import register_notrace_module
from torch import Tensor, nn

from ..runtime.errors import UserError
from .normalization import NormalizationStats, create_adapter, get_input_stats
from .readout import TokenReadout
from .streams import Size, build_stream

# Stored models depend on these values.
CROP_REDUCTION = 2  # the image's side length over the crop's, in pixels
LOCATOR_SIZE = 112
BOX_EXTENT = 1.8  # standard deviations of the attention on each side of its mean; uniform attention needs sqrt(3)
MIN_BOX_FRACTION = 0.3  # of the image's side


def get_crop_reduction(locator: str) -> int:
    """Return the side length of a network's input over that of its streams' input."""
    return CROP_REDUCTION if locator else 1


def get_crop_size(size: Any) -> Size:
    return max(1, size[0] // CROP_REDUCTION), max(1, size[1] // CROP_REDUCTION)


def get_cell_centers(count: int, like: Tensor) -> Tensor:
    """Return the centers of `count` equal cells of [-1, 1]."""
    return (2 * torch.arange(count, dtype=like.dtype, device=like.device) + 1) / count - 1


def compute_boxes(attention: Tensor) -> Tensor:
    """(batch, height, width) -> (batch, 2, 2): for x and y, the center and the half-length within [-1, 1]."""
    axes = []
    for weights in (attention.sum(1), attention.sum(2)):
        weights = weights / weights.sum(1, keepdim=True)
        positions = get_cell_centers(weights.shape[1], weights)
        mean = (weights * positions).sum(1)
        deviation = (weights * (positions - mean[:, None]).square()).sum(1).sqrt()
        half_length = (BOX_EXTENT * deviation).clamp(MIN_BOX_FRACTION, 1.0)
        axes.append(torch.stack([mean.clamp(half_length - 1, 1 - half_length), half_length], dim=1))
    return torch.stack(axes, dim=1)


def crop_images(images: Tensor, boxes: Tensor) -> Tensor:
    """Resample `boxes` of `images` (batch, channels, height, width) to `get_crop_size`, in the dtype of `boxes`."""
    (height, width), (centers, half_lengths) = get_crop_size(images.shape[2:]), boxes[..., None, None].unbind(2)
    x = centers[:, 0] + half_lengths[:, 0] * get_cell_centers(width, boxes)
    y = centers[:, 1] + half_lengths[:, 1] * get_cell_centers(height, boxes)[:, None]
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=3)
    return F.grid_sample(images.to(boxes.dtype), grid, padding_mode="border", align_corners=False)


@register_notrace_module
class AttendedCrop(nn.Module):
    """Images normalized with `stats` -> their crops. No gradient reaches the locator."""

    def __init__(self, name: str, stats: NormalizationStats, **kwargs: Any) -> None:
        super().__init__()
        kwargs |= {"with_readout": True, "drop_path_rate": None}
        stages, _, _, self.first_convs = build_stream(name, (LOCATOR_SIZE, LOCATOR_SIZE), **kwargs)
        if not isinstance(stages[-1].layers[-1], TokenReadout):
            raise UserError(f"locator must be a ViT with a class token and standard blocks, got {name!r}")
        self.locator = nn.Sequential(*stages).requires_grad_(False)
        self.adapter = create_adapter(stats, get_input_stats(name, len(stats[0])))
        self.adapter.to(next(self.locator.parameters()))

    def find_boxes(self, x: Tensor) -> Tensor:
        """Return `compute_boxes` in at least fp32, since bf16 cannot address single pixels."""
        kernel_size = [max(1, side // LOCATOR_SIZE) for side in x.shape[2:]]  # the locator's resize alone would alias
        attention = self.locator(self.adapter(F.avg_pool2d(x, kernel_size)).to(x.dtype))[:, -1].detach()
        return compute_boxes(attention.to(torch.promote_types(x.dtype, torch.float32)))

    def forward(self, x: Tensor) -> Tensor:
        return crop_images(x, self.find_boxes(x)).to(x.dtype, memory_format=torch.channels_last)
