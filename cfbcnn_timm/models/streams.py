"""Convert a timm backbone to a stream: stages that map an image to one feature map of a known shape."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import httpx2
import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from timm.models import PretrainedCfg, register_notrace_module
from torch import Tensor, nn

from ..runtime.devices import is_out_of_memory
from ..runtime.errors import UserError
from .stages import SingleStageBackbone, Stage, split_into_stages

Size = tuple[int, int]

# timm's default tags change between releases and are not the weights that the recipes were tuned on.
PINNED_TAGS = {
    "resnet18": "tv_in1k",
    "resnet50": "tv_in1k",
    "vgg16": "tv_in1k",
    "inception_v3": "tv_in1k",
    "convnext_tiny": "fb_in22k",
}


class Stream(NamedTuple):
    stages: list[Stage]
    levels: list[dict[str, Any]]  # timm's feature_info, plus the stage index of each level
    grid: Size
    first_convs: list[nn.Module]


def resize_bilinear(x: Tensor, size: Size) -> Tensor:
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear")


@register_notrace_module
class Resize(nn.Module):
    """Resize images to the fixed input size of a backbone."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return resize_bilinear(x, self.size)


def get_backbone_cfg(name: str) -> PretrainedCfg:
    """Return timm's configuration of `name`, or timm's defaults if it was registered without one."""
    return timm.get_pretrained_cfg(name) or PretrainedCfg()


def resolve_backbone(name: str) -> str:
    """Return `name` with its weight tag. Only timm's registry is allowed, so a saved model cannot name a URL."""
    architecture, _, tag = str(name).partition(".")
    if not timm.is_model(architecture) or timm.models.model_entrypoint(architecture).__module__.startswith(__package__):
        raise UserError(f"{name!r} is not a timm backbone; see timm.list_models()")
    tag = tag or PINNED_TAGS.get(architecture, "")
    try:
        cfg = get_backbone_cfg(f"{architecture}.{tag}" if tag else architecture)
    except RuntimeError as error:
        raise UserError(f"timm has no weights tagged {tag!r} for {architecture}") from error
    return f"{architecture}.{cfg.tag}" if cfg.tag else architecture


def build_stream(name: str, size: Size, pretrained: bool, **kwargs: Any) -> Stream:
    """Build a stream for images of `size`. If the backbone rejects that size, resize them to its native size."""
    cfg = get_backbone_cfg(name)
    if pretrained and not cfg.has_weights:
        raise UserError(f"timm has no pretrained weights for {name}")
    for backbone_size in dict.fromkeys([size, tuple(cfg.input_size[1:])]):
        try:
            return _build_stream_at_size(name, size, backbone_size, pretrained=pretrained, **kwargs)
        except (AssertionError, AttributeError, IndexError, RuntimeError, ValueError) as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            last_error = error
    raise UserError(f"cannot build a stream from {name}: {last_error}") from last_error


def _build_stream_at_size(
    name: str, image_size: Size, backbone_size: Size, *, with_readout: bool = False, **kwargs: Any
) -> Stream:
    cfg = get_backbone_cfg(name)
    img_size = backbone_size if cfg.fixed_input_size else None
    try:
        backbone = timm.create_model(name, num_classes=0, img_size=img_size, **kwargs)
    except (OSError, httpx2.HTTPError, SafetensorError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"cannot download the weights of {name}: {cause}") from error
    first_conv_names = [cfg.first_conv] if isinstance(cfg.first_conv, str) else cfg.first_conv or []
    first_convs = [module for path, module in backbone.named_modules() if path in first_conv_names]
    stages = split_into_stages(backbone, with_readout=with_readout)
    if cfg.fixed_input_size or backbone_size != image_size or type(backbone) is timm.models.VisionTransformer:
        stages[0].layers = nn.Sequential(OrderedDict(resize=Resize(backbone_size), **stages[0].layers._modules))
    return Stream(stages, *infer_feature_shapes(stages, (kwargs["in_chans"], *image_size)), first_convs)


def infer_feature_shapes(stages: list[Stage], input_shape: tuple[int, int, int]) -> tuple[list[dict[str, Any]], Size]:
    """Return the levels and the last grid of a zero image. timm's `feature_info` is wrong for some families."""
    model = nn.Sequential(*stages).eval()
    x = next(model.parameters()).new_zeros(1, *input_shape)
    levels = []
    with torch.set_grad_enabled(isinstance(stages[0], SingleStageBackbone)):  # only these have unused parameters
        for index, stage in enumerate(stages):
            x, maps = stage.forward_levels(x)
            for feature_map in maps:
                reduction = 2 ** max(0, round(math.log2(input_shape[1] / feature_map.shape[2])))
                levels.append({"num_chs": feature_map.shape[1], "reduction": reduction, "stage": index})
    if x.grad_fn is not None:
        convert_unused_parameters_to_buffers(model, x)
    model.train()
    return levels, (x.shape[2], x.shape[3])


def convert_unused_parameters_to_buffers(model: nn.Module, output: Tensor) -> None:
    """Convert the parameters that `output` does not depend on, because DDP would wait for their gradients."""
    visited: set[Any] = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    used_ids = {id(node.variable) for node in visited if hasattr(node, "variable")}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) not in used_ids:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
