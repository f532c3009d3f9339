"""Frozen layers as oneDNN calls with prepacked weights and a fused residual addition and activation.

`torch.compile` emits these operators for a CPU. Calling them directly needs neither a compiler nor compilation time.
"""

import operator
from typing import Any

import torch
from timm.layers import GELU, ConvNormAct, Mlp
from timm.models.convnext import ConvNeXtBlock
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, fx, nn

# Modules whose forward passes have no data-dependent control flow.
TRACEABLE_TYPES = (nn.Sequential, nn.Identity, BasicBlock, Bottleneck, ConvNormAct, ConvNeXtBlock, Mlp)
ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.GELU: "gelu", GELU: "gelu"}
NO_ACTIVATION: tuple[str, list[Any], str] = ("none", [], "")


class FusedOneDnnLayer(nn.Module):
    """activation(layer(x) + residual). Only a convolution accepts a residual."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, activation: tuple[str, list[Any], str]) -> None:
        super().__init__()
        self.layer, self.activation = layer, activation
        self.input_shape, self.packed_weight = torch.Size(), torch.empty(0)  # packing depends on the shape

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer, mkldnn, is_stale = self.layer, torch.ops.mkldnn, x.shape != self.input_shape
        self.input_shape = x.shape
        if isinstance(layer, nn.Linear):
            if is_stale:
                self.packed_weight = mkldnn._reorder_linear_weight(layer.weight, x.numel() // layer.in_features)
            return mkldnn._linear_pointwise(x, self.packed_weight, layer.bias, *self.activation)
        geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        if is_stale:
            self.packed_weight = mkldnn._reorder_convolution_weight(layer.weight, *geometry, x.shape)
        if residual is None:
            return mkldnn._convolution_pointwise(x, self.packed_weight, layer.bias, *geometry, *self.activation)
        arguments = (x, residual, self.packed_weight, layer.bias, *geometry, "add", None)
        return mkldnn._convolution_pointwise.binary(*arguments, *self.activation)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) not in TRACEABLE_TYPES and not isinstance(module, nn.Dropout)


def fuse_layers(module: nn.Module) -> nn.Module:
    """Return a fused equivalent of the eval-mode `module`, which is modified and must not be reused."""
    if type(module) not in TRACEABLE_TYPES:
        for name, child in module.named_children():
            if any(child.children()):
                setattr(module, name, fuse_layers(child))
        return module
    graph = _Tracer().trace(module)
    for node in graph.find_nodes(op="call_function", target=nn.functional.dropout):
        merge_nodes(node.args[0], node)
    traced = fx.GraphModule(module, graph)
    for node in graph.find_nodes(op="call_module"):
        layer = traced.get_submodule(node.target)
        is_fusable = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.padding_mode == "zeros")
        traced.add_submodule(node.target, _fuse_layer(traced, node) if is_fusable else fuse_layers(layer))
    traced.recompile()
    return traced


def _fuse_layer(traced: fx.GraphModule, node: Any) -> FusedOneDnnLayer:
    layer: Any = traced.get_submodule(node.target)
    user = _get_only_user(node)
    if user and user.target is operator.add and user.args[0] is node and isinstance(layer, nn.Conv2d):
        user.prepend(node)  # the shortcut may be computed after the convolution
        node.args = (*node.args, user.args[1])
        merge_nodes(node, user)
        user = _get_only_user(node)
    activation = user and user.op == "call_module" and traced.get_submodule(user.target)
    if not (name := ACTIVATIONS.get(type(activation))):
        return FusedOneDnnLayer(layer, NO_ACTIVATION)
    merge_nodes(node, user)
    return FusedOneDnnLayer(layer, (name, [], getattr(activation, "approximate", "none") if name == "gelu" else ""))


def _get_only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def merge_nodes(node: Any, user: fx.Node) -> None:
    user.replace_all_uses_with(node)
    user.graph.erase_node(user)
