"""Copies of networks that are optimized for inference and cannot be trained."""

import copy
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from ..kernels.fusion import fuse_layers
from ..kernels.onednn import has_onednn
from .stages import Stage


def fold_batch_norms[M: nn.Module](module: M) -> M:
    """Return an eval-mode copy of `module` with each BatchNorm folded into the preceding convolution."""
    module = copy.deepcopy(module).eval().requires_grad_(False)
    # In the families that are split into stages, a BatchNorm declared after a convolution is its only consumer.
    for parent in [layer for stage in module.modules() if type(stage) is Stage for layer in stage.modules()]:
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))  # timm's BatchNormAct2d
    return module


def optimize_for_inference[M: nn.Module](module: M, device: torch.device, dtype: torch.dtype) -> M:
    """Return a folded, fused copy on `device`. Its stages are cast to `dtype` once, not by autocast at each call."""
    module = fold_batch_norms(module).to(device)
    for stage in [stage for stage in module.modules() if isinstance(stage, Stage)]:
        convert_to_channels_last(stage.to(dtype=dtype))
        if type(stage) is Stage and has_onednn(device, dtype):
            fuse_layers(stage)
    return module


def convert_to_channels_last[M: nn.Module](module: M) -> M:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return module
