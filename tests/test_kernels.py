"""The CPU kernels against torch's standard operators."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cfbcnn_timm  # noqa: F401
from cfbcnn_timm.kernels.depthwise import DepthwiseGradientMode
from cfbcnn_timm.kernels.fusion import FusedOneDnnLayer, fuse_layers
from cfbcnn_timm.kernels.onednn import has_onednn, multiply_matrices
from cfbcnn_timm.models.freezing import optimize_for_inference

CPU = torch.device("cpu")
BACKBONES = ["resnet18", "resnet26d", "seresnext26t_32x4d", "resnetblur18", "vgg11_bn", "inception_v3", "test_vit"]


@pytest.mark.parametrize("backbone", [*BACKBONES, "test_convnext", "convnextv2_atto", "test_efficientnet"])
def test_optimized_network_matches_original(backbone):
    network = timm.create_model("linear_cnn", backbones=[backbone], img_size=80).eval()
    for parameter in network.parameters():  # timm initializes residual branches to zero, which would hide them
        if parameter.ndim == 1:
            nn.init.uniform_(parameter, 0.2, 0.6)
    frozen = optimize_for_inference(network, CPU, torch.float32)
    for batch_size in (1, 3, 1):
        x = torch.randn(batch_size, 3, 80, 80)
        expected = network.forward_features(x)
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(frozen.forward_features(x), expected, atol=tolerance, rtol=0)


@pytest.mark.skipif(not has_onednn(CPU, torch.float32), reason="needs x86")
def test_resnet_additions_and_activations_are_all_fused():
    network = timm.create_model("linear_cnn", backbones=["resnet26"], img_size=32)
    frozen = optimize_for_inference(network, CPU, torch.float32)
    with torch.profiler.profile() as profiler:
        frozen.forward_features(torch.randn(1, 3, 32, 32))
    assert not {event.key for event in profiler.key_averages()} & {"aten::add", "aten::add_", "aten::relu_"}
    assert sum(isinstance(module, FusedOneDnnLayer) for module in frozen.modules()) == 29


@pytest.mark.skipif(not has_onednn(CPU, torch.float32), reason="needs x86")
@pytest.mark.parametrize("approximate", ["none", "tanh"])
@torch.no_grad()
def test_gelu_is_fused_with_its_approximation(approximate):
    layers, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(approximate)), 4 * torch.randn(32, 8)
    expected, fused = layers(x), fuse_layers(layers)
    with torch.profiler.profile() as profiler:
        torch.testing.assert_close(fused(x), expected, atol=1e-5, rtol=0)
    assert "aten::gelu" not in {event.key for event in profiler.key_averages()}


@given(st.integers(1, 3), st.integers(2, 20), st.sampled_from([5, 7]), st.integers(0, 3), st.booleans(), st.booleans())
def test_depthwise_gradients_match_conv2d(batch_size, channel_count, kernel_size, padding, bias, autocast):
    conv = nn.Conv2d(channel_count, channel_count, kernel_size, padding=(padding, 3), groups=channel_count, bias=bias)
    x = torch.randn(batch_size, channel_count, 9, 4, requires_grad=True)
    expected = conv(x)
    with DepthwiseGradientMode(), torch.autocast("cpu", enabled=autocast):
        actual = conv(x)
    assert "Depthwise" in actual.grad_fn.name()
    gradient, inputs = torch.randn_like(expected), [x, *conv.parameters()]
    for a, b in zip(*(torch.autograd.grad(y.float(), inputs, gradient) for y in (actual, expected)), strict=True):
        assert (a - b).norm() <= (0.03 if autocast else 1e-5) * max(1, b.norm())


@given(*[st.integers(0, 9)] * 3, st.booleans(), st.booleans())
def test_multiply_matrices_matches_matmul_for_any_strides(
    row_count, inner_size, column_count, transpose_a, transpose_b
):
    a = torch.randn(inner_size, row_count).T if transpose_a else torch.randn(row_count, 2 * inner_size)[:, :inner_size]
    b = (
        torch.randn(column_count, inner_size).T
        if transpose_b
        else torch.randn(inner_size, 2 * column_count)[:, :column_count]
    )
    torch.testing.assert_close(multiply_matrices(a, b), a @ b)
