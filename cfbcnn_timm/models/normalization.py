"""The input normalization of each backbone, and conversion between two of them."""

from statistics import fmean

import torch
from torch import Tensor, nn

from .streams import get_backbone_cfg

NormalizationStats = list[list[float]]  # [mean, standard deviation], each per input channel


def get_input_stats(backbone: str, in_chans: int) -> NormalizationStats:
    cfg = get_backbone_cfg(backbone)
    return [list(values) if len(values) == in_chans else [fmean(values)] * in_chans for values in (cfg.mean, cfg.std)]


class Renormalize(nn.Module):
    """Convert images normalized with `source` to images normalized with `target`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, source: NormalizationStats, target: NormalizationStats) -> None:
        super().__init__()
        (mean, std), (target_mean, target_std) = torch.tensor([source, target], device="cpu")[..., None, None]
        self.register_buffer("scale", std / target_std, persistent=False)
        self.register_buffer("shift", (mean - target_mean) / target_std, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def create_adapter(source: NormalizationStats, target: NormalizationStats) -> nn.Module:
    return nn.Identity() if source == target else Renormalize(source, target)
