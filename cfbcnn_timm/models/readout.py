"""A ViT's class token and attention, carried as extra channels of its feature map so that features stay one tensor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import timm.layers
import torch
from timm.models import register_notrace_module
from timm.models.vision_transformer import Block
from torch import Tensor, nn

WEIGHTINGS = ("uniform", "attention")
MIN_WEIGHT = 1e-4  # bounds the derivative of a weight's square root


def supports_readout(vit: Any) -> bool:
    block = vit.blocks[-1]
    return vit.cls_token is not None and type(block) is Block and type(block.attn) is timm.layers.Attention


@register_notrace_module
class TokenReadout(nn.Module):
    """A ViT's last layers: tokens -> (batch, 2 * width + 1, grid height, grid width).

    The channels are the patch tokens, the class token at every location, and its attention to the patches, of mean 1.
    """

    def __init__(self, block_name: str, block: nn.Module, norm: nn.Module, to_map: nn.Module) -> None:
        super().__init__()
        self.block_name = block_name
        self.add_module(block_name, block)  # so that state-dict keys differ from a plain stream's only by a prefix
        self.norm, self.to_map = norm, to_map

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self.get_submodule(self.block_name)
        attention, prefix_count = block.attn, self.to_map.prefix_token_count
        queries, keys, _ = attention.qkv(block.norm1(x)).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
        logits = (attention.q_norm(queries[:, :1]) * attention.k_norm(keys[:, prefix_count:])).sum(3) * attention.scale
        weights = logits.softmax(1).mean(2) * logits.shape[1]  # over the patches, and then over the heads
        tokens = self.norm(block(x))
        patches = self.to_map(tokens)
        class_tokens = tokens[:, 0, :, None, None].expand_as(patches)
        return torch.cat([patches, class_tokens, weights.to(tokens.dtype).reshape_as(patches[:, :1])], dim=1)


class StreamFeatures(NamedTuple):
    maps: list[Tensor]  # (batch, width, locations) per stream
    weights: Tensor | None  # (batch, 1, locations), of mean 1; None is uniform
    class_tokens: list[Tensor | None]  # (batch, width) per stream


@dataclass(frozen=True)
class FeatureLayout:
    """The channels of the streams' concatenated maps, and how a descriptor uses them."""

    channel_counts: list[int]
    readout_indices: tuple[int, ...] = ()  # of the streams that end in a `TokenReadout`
    weighting: str = "uniform"
    append_pooled: bool = False

    @property
    def widths(self) -> list[int]:
        return [count // 2 if i in self.readout_indices else count for i, count in enumerate(self.channel_counts)]

    def split_features(self, x: Tensor) -> StreamFeatures:
        """The weights are the attention of the coarsest stream that has any."""
        streams, widths = x.flatten(2).split(self.channel_counts, dim=1), self.widths
        weights = None
        if self.weighting == "attention" and self.readout_indices:
            weights = streams[self.readout_indices[0]][:, -1:].clamp_min(MIN_WEIGHT)
            weights = weights / weights.mean(2, keepdim=True)
        tokens = [streams[i][:, widths[i] : -1, 0] if i in self.readout_indices else None for i in range(len(widths))]
        return StreamFeatures([x[:, :width] for x, width in zip(streams, widths, strict=True)], weights, tokens)
