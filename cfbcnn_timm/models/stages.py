"""Split a timm backbone into consecutive stages, the units that streams share, freeze and cache."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, cast

import timm.models
from timm.models._manipulate import checkpoint
from timm.models.hiera import Hiera
from timm.models.hieradet_sam2 import HieraDet
from torch import Tensor, nn

from .readout import TokenReadout, supports_readout

Layers = list[tuple[str, nn.Module]]


class Stage(nn.Module):
    """Consecutive layers of a backbone. `to_map` converts their output to a feature map."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.layers = nn.Sequential(OrderedDict(layers))
        self.to_map: nn.Module = nn.Identity()
        self.checkpointing = False

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.layers, x) if self.checkpointing else self.layers(x)

    def forward_levels(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the output and the intermediate feature maps (batch, channels, height, width)."""
        x = self(x)
        return x, [self.to_map(x)]

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.checkpointing = enable

    def get_trainable_parameters(self, trainable_stage_count: int) -> Iterator[nn.Parameter]:
        """Return the parameters to train when the last `trainable_stage_count` stages of the stream are trained."""
        return self.parameters()


class FeatureMapExtractor(nn.Module):
    """Extract the last feature map of any backbone with timm's `forward_intermediates`."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        backbone.prune_intermediate_layers(1, prune_norm=False, prune_head=True)
        self.backbone = backbone
        self.options = {"norm": not isinstance(backbone, Hiera | HieraDet), "output_fmt": "NCHW"}  # Hiera rejects norm

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone.forward_intermediates(x, indices=1, intermediates_only=True, **self.options)[0]


class SingleStageBackbone(Stage):
    """A backbone of a family that is not in `STAGE_SPLITTERS`, as one stage."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__([("tap", FeatureMapExtractor(backbone))])

    def forward_levels(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        *preprocessing, extractor = cast(Any, self.layers)
        x = nn.Sequential(*preprocessing)(x)
        maps = extractor.backbone.forward_intermediates(x, indices=None, intermediates_only=True, **extractor.options)
        return maps[-1], maps

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.checkpointing = enable
        # A backbone's own checkpointing is finer-grained, but some families do not support it.
        with suppress(AssertionError, AttributeError, NotImplementedError):
            cast(Any, self.layers).tap.backbone.set_grad_checkpointing(enable)
            self.checkpointing = False

    def get_trainable_parameters(self, trainable_stage_count: int) -> Iterator[nn.Parameter]:
        """A CNN's last stage has about half of its weights, so each stage is taken to be half of the remainder."""
        remaining_count = sum(parameter.numel() for parameter in self.parameters()) * (1 - 0.5**trainable_stage_count)
        for parameter in reversed(list(self.parameters())):
            if remaining_count > 0:
                yield parameter
            remaining_count -= parameter.numel()


class PatchTokens(nn.Module):
    """The layers of a ViT before its first block."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, x: Tensor) -> Tensor:
        return self.vit.norm_pre(self.vit.patch_drop(self.vit._pos_embed(self.vit.patch_embed(x))))


class TokensToMap(nn.Module):
    """(batch, tokens, channels) -> (batch, channels, height, width), without the class and register tokens."""

    def __init__(self, prefix_token_count: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.prefix_token_count, self.grid = prefix_token_count, grid

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.prefix_token_count :].transpose(1, 2).unflatten(2, self.grid)


def _get_layers(model: nn.Module, *names: str) -> Layers:
    return [(name.replace(".", "_"), model.get_submodule(name)) for name in names]


def _split_layers(layers: Layers, boundaries: list[int]) -> list[Stage]:
    """Start a stage at index 0 and at each index in `boundaries`."""
    return [Stage(layers[start:end]) for start, end in pairwise([0, *boundaries, len(layers)])]


def _split_resnet(model: Any) -> list[Stage]:
    layers = _get_layers(model, "conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4")
    return _split_layers(layers, [3, 5, 6, 7])


def _split_vgg(model: Any) -> list[Stage]:
    layers = list(model.features.named_children())[:-1]  # no last max-pool: 4x the locations, as in Lin et al.
    return _split_layers(layers, [i + 1 for i, (_, layer) in enumerate(layers) if isinstance(layer, nn.MaxPool2d)])


def _split_inception(model: Any) -> list[Stage]:
    return _split_layers(_get_layers(model, *model.layer_names), [end + 1 for end in model.feature_ends[:-1]])


def _split_convnext(model: Any) -> list[Stage]:
    stages = [f"stages.{i}" for i in range(len(model.stages))]
    norm = "head.norm" if isinstance(model.norm_pre, nn.Identity) else "norm_pre"
    return _split_layers(_get_layers(model, "stem", *stages, norm), list(range(2, len(stages) + 1)))


def _split_inverted_residuals(model: Any) -> list[Stage]:
    names = ["conv_stem", "bn1", *[f"blocks.{i}" for i in range(len(model.blocks))]]
    if isinstance(model, timm.models.EfficientNet) and model.conv_head is not None:
        names += ["conv_head", "bn2"]  # the last block is narrow, and the classifier is trained on this wider map
    return _split_layers(_get_layers(model, *names), [2 + level["stage"] for level in model.feature_info[:-1]])


def _split_vit(model: Any) -> list[Stage]:
    blocks = _get_layers(model, *[f"blocks.{i}" for i in range(len(model.blocks))])
    to_map = TokensToMap(model.num_prefix_tokens, model.patch_embed.grid_size)
    layers = [("embed", PatchTokens(model)), *blocks, ("norm", model.norm), ("to_map", to_map)]
    model.blocks, model.attn_pool = nn.Sequential(), None
    model.norm = model.fc_norm = model.head = nn.Identity()
    stages = _split_layers(layers, sorted({1 + len(blocks) * quarter // 4 for quarter in (1, 2, 3)}))
    for stage in stages[:-1]:
        stage.to_map = to_map
    return stages


STAGE_SPLITTERS: dict[type, Callable[[Any], list[Stage]]] = {
    timm.models.ResNet: _split_resnet,
    timm.models.VGG: _split_vgg,
    timm.models.InceptionV3: _split_inception,
    timm.models.ConvNeXt: _split_convnext,
    timm.models.EfficientNet: _split_inverted_residuals,
    timm.models.MobileNetV3: _split_inverted_residuals,
    timm.models.VisionTransformer: _split_vit,
}


def split_into_stages(backbone: nn.Module, *, with_readout: bool = False) -> list[Stage]:
    """Return stages that map an image to the last feature map. `backbone` is modified and must not be reused.

    With `with_readout`, a ViT that has a class token ends in a `TokenReadout`.
    """
    splitter = STAGE_SPLITTERS.get(type(backbone))
    with_readout = with_readout and splitter is _split_vit and supports_readout(backbone)
    stages: list[Stage] = splitter(backbone) if splitter else [SingleStageBackbone(backbone)]
    if with_readout:
        *layers, block, (_, norm), (_, to_map) = stages[-1].layers.named_children()
        stages[-1] = Stage([*layers, ("readout", TokenReadout(*block, norm, to_map))])
    return stages
