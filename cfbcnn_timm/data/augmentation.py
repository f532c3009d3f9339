"""Augmentation and normalization of batches on their device. Random parameters are inputs, so views are repeatable."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

AUGMENTATION_PARAMETER_COUNT = 12  # values in [-1, 1] that determine one view; all zeros give the original image
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Augmentation:
    zoom: tuple[float, float] = (0.4, 1.2)  # the crop's side over the image's; the image is mirrored past its edges
    aspect: float = 1.25
    degrees: float = 20.0
    flip: bool = True
    light: float = 0.15  # brightness, contrast and saturation, as logarithms of factors
    tint: float = 0.03  # white balance, likewise


class Augmenter:
    """Applies an `Augmentation`. Its constants are on the device, so a call copies nothing from the host."""

    def __init__(self, augmentation: Augmentation, size: tuple[int, int], device: torch.device) -> None:
        self.augmentation = augmentation
        self.luma, self.identity = torch.tensor(LUMA_WEIGHTS, device=device), torch.eye(3, device=device)
        self.grid = F.affine_grid(self.identity[None, :2], [1, 3, *size], align_corners=False)

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """uint8 (batch, height, width, 3) and (batch, parameter count) -> fp32 (batch, 3, *size) in [0, 255]."""
        options = self.augmentation
        zoom, aspect, x_shift, y_shift, angle, flip = parameters[:, :6].unbind(1)
        low, high = map(math.log, options.zoom)
        side = (low + (high - low) * (zoom + 1) / 2) * parameters.any(1)
        width, height = ((side + sign * aspect * math.log(options.aspect) / 2).exp() for sign in (1, -1))
        left, top = x_shift * (1 - width).abs(), y_shift * (1 - height).abs()
        if options.flip:
            width = torch.where(flip > 0, -width, width)
        angle = angle * math.radians(options.degrees)
        cos, sin = angle.cos(), angle.sin()
        affine = torch.stack([width * cos, width * sin, -height * sin, height * cos, left, top], 1)
        x_axis, y_axis, origin = affine.view(-1, 1, 1, 3, 2).unbind(3)
        grid = origin.addcmul(x_axis, self.grid[:, :1, :, :1]).addcmul(y_axis, self.grid[:, :, :1, 1:])
        x = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, padding_mode="reflection", align_corners=False)

        # The four color changes are linear, so they are applied as one matrix and one offset.
        brightness, contrast, saturation = (parameters[:, 6:9, None, None] * options.light).exp().unbind(1)
        gain = brightness * (parameters[:, 9:, None] * options.tint).exp()
        mixing = saturation * self.identity + (1 - saturation) * self.luma
        gray = (x.mean((2, 3)) @ self.luma)[:, None, None]
        colored = torch.baddbmm(gain * (1 - contrast) * gray, gain * contrast * mixing, x.flatten(2))
        return colored.clamp_(0, 255).view_as(x)


class Normalization:
    """Converts pixel values to a model's input. `stats` is [mean, standard deviation], each per channel."""

    def __init__(self, stats: list[list[float]], device: torch.device, dtype: torch.dtype) -> None:
        self.mean, self.std = torch.tensor(stats, device=device)[..., None, None] * 255
        self.dtype = dtype

    def __call__(self, x: Tensor) -> Tensor:
        """(batch, 3, height, width) in [0, 255] -> the same shape in `dtype`, channels last."""
        return (x - self.mean).div_(self.std).to(self.dtype, memory_format=torch.channels_last)
