"""Attention-weighted pooling and appended pooled features."""

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import TINY_RECIPE, Workbench, have_equal_weights
from PIL import Image
from test_ridge import solve_least_squares

import cfbcnn_timm
from cfbcnn_timm import UserError
from cfbcnn_timm.data.hierarchy import Hierarchy
from cfbcnn_timm.data.tensor_store import DeviceTensorStore
from cfbcnn_timm.inference.grad_cam import compute_grad_cam
from cfbcnn_timm.inference.predictor import Predictor
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training.config import ModelSpec
from cfbcnn_timm.training.ridge import solve_ridge

OPTIONS = {"weighting": "attention", "append_pooled": True}
HIERARCHY = Hierarchy.from_paths([("a", "b"), ("a", "c")]).to_dict()


def create_vit():
    vit = timm.create_model("test_vit", img_size=64).eval()
    torch.nn.init.normal_(vit.blocks[-1].attn.qkv.weight, std=0.3)  # so that its attention is far from uniform
    return vit


def run_reference(vit, x):
    """Return the patch tokens, the class token and the weights, from timm's own attention matrix."""
    attention, matrices = vit.blocks[-1].attn, []
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda module, inputs, output: matrices.append(output))
    tokens = vit.forward_features(x)
    return tokens[:, 1:], tokens[:, 0], F.normalize(matrices[0][:, :, 0, 1:], p=1, dim=2).mean(1)


@pytest.mark.parametrize("append_pooled", [False, True])
@pytest.mark.parametrize("weighting", ["uniform", "attention"])
def test_descriptor_and_logits_match_equations(weighting, append_pooled):
    coarse, fine, x = create_vit(), create_vit(), torch.randn(3, 3, 64, 64)
    network = cfbcnn_timm.join(
        coarse, fine, pooling="full", weighting=weighting, append_pooled=append_pooled, img_size=64
    ).eval()
    (a, a_token, weights), (b, b_token, _) = run_reference(coarse, x), run_reference(fine, x)
    assert weights.max() > 2 / 16
    y = torch.einsum("nl,nli,nlj->nij", weights if weighting == "attention" else torch.full_like(weights, 1 / 16), a, b)
    expected = F.normalize((y / (y.abs() + 1e-4).sqrt()).flatten(1))
    if append_pooled:
        expected = torch.cat([expected, F.normalize(a_token) / 2**0.5, F.normalize(b_token) / 2**0.5], 1)
    torch.testing.assert_close(
        network.forward_head(network.forward_features(x), pre_logits=True), 16 * expected, atol=2e-3, rtol=0
    )
    torch.testing.assert_close(network(x), network.head.fc(16 * expected), atol=1e-3, rtol=0)


def test_linear_model_has_weighted_mean_and_class_token():
    vit, x = create_vit(), torch.randn(2, 3, 64, 64)
    network = timm.create_model("linear_cnn", backbones=["test_vit"], img_size=64, num_classes=0, **OPTIONS).eval()
    network.streams[0].load_state_dict(cfbcnn_timm.join(vit, vit, img_size=64, **OPTIONS).streams[0].state_dict())
    patches, token, weights = run_reference(vit, x)
    torch.testing.assert_close(
        network(x), torch.cat([(weights[..., None] * patches).sum(1), token], 1), atol=1e-4, rtol=0
    )


def test_cnn_pair_is_weighted_uniformly_and_appends_means():
    cnn, x = timm.create_model("test_resnet").eval(), torch.randn(2, 3, 64, 64)
    plain, extended = (cfbcnn_timm.join(cnn, cnn, num_classes=0, **options).eval() for options in ({}, OPTIONS))
    mean = 16 * F.normalize(cnn.forward_features(x).mean((2, 3))) / 2**0.5
    torch.testing.assert_close(extended(x), torch.cat([plain(x), mean, mean], 1), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("backbones", "pooling"),
    [
        (["test_vit", "test_resnet"], "grouped"),
        (["test_convnext", "test_vit"], "mpncov"),
        (["test_vit", "test_convnext"], "covariance"),
        (["test_vit2", "test_vit"], "compact"),
    ],
)
def test_mixed_pair_trains_compiles_and_reloads(tmp_path, backbones, pooling):
    network = timm.create_model(
        "cfbcnn", backbones=backbones, pooling=pooling, img_size=64, num_classes=3, **OPTIONS
    ).eval()
    x = torch.randn(2, 3, 64, 64)
    network(x).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert network.forward_features(x).shape[1] == network.num_features
    cfbcnn_timm.save(network, tmp_path)
    torch.compiler.reset()
    for variant in (cfbcnn_timm.load(tmp_path), torch.compile(network, fullgraph=True, backend="eager")):
        torch.testing.assert_close(variant(x), network(x))


def test_exports_match_torch(image_directory, tmp_path):
    network = cfbcnn_timm.join(create_vit(), create_vit(), pooling="covariance", img_size=64, num_classes=2, **OPTIONS)
    network.hierarchy, network.head.fc.bias.data[0] = HIERARCHY, 1
    cfbcnn_timm.export_int8(network, tmp_path / "m.onnx", image_directory)  # which checks the fp32 export first
    pixels = np.stack([Image.open(path).resize((64, 64)) for path in sorted(image_directory.rglob("*.png"))[:3]])
    expected = Predictor(network, device=torch.device("cpu")).compute_logits(torch.from_numpy(pixels)).softmax(1)
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"images": pixels})[0], expected, atol=0.02
    )


def test_heatmaps_follow_attention(device):
    network = timm.create_model("cfbcnn", backbones=["test_vit"] * 2, img_size=32, num_classes=2, weighting="attention")
    features = torch.ones(1, 2 * 129, 2, 2, device=device)
    features[0, 128, 1, 0] = 9
    torch.nn.init.zeros_(network.head.fc.weight).data[1, 0] = 9
    predictor = Predictor(network)
    predictor.extract_features = lambda pixels: features.clone()
    features[0, [0, 129]] = 3
    _, _, heatmaps = compute_grad_cam(predictor, torch.zeros(32, 32, 3, dtype=torch.uint8))
    assert [(heatmap - heatmap.median()).abs().argmax().item() for heatmap in heatmaps] == [2, 2]


def test_covariance_heatmaps_mark_locations_that_raise_the_logit(device):
    network = timm.create_model("cfbcnn", backbones=["test_vit"] * 2, img_size=64, num_classes=2, pooling="covariance")
    features, sizes = 3 + torch.randn(1, 128, 4, 4, device=device) / 4, network.descriptor.part_sizes
    features[0, 0, 1, 2] = features[0, 64, 3, 0] = 9  # the first channel of each stream varies at one location
    torch.nn.init.zeros_(network.head.fc.weight).data[1, [0, sizes[0]]] = 9
    predictor = Predictor(network)
    predictor.extract_features = lambda pixels: features.clone()
    _, _, heatmaps = compute_grad_cam(predictor, torch.zeros(64, 64, 3, dtype=torch.uint8))
    assert [heatmap.argmax().item() for heatmap in heatmaps] == [6, 12]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_algorithm_trains_with_both_options(device, image_directory, tmp_path, precision):
    bench = Workbench(image_directory, tmp_path, 32, precision)
    network = bench.train_model("cfbcnn_test_vit@attention+pooled", TINY_RECIPE, indices=slice(0, None, 3))
    assert (network.config.weighting, network.config.append_pooled) == ("attention", True)
    assert network.descriptor.part_sizes == [64 * 64, 128] and not have_equal_weights(*network.streams)


def test_ridge_scales_parts_to_equal_variance(device):
    random = np.random.default_rng(0)
    x, targets = np.hstack([random.normal(size=(30, 8)), 0.01 * random.normal(size=(30, 3))]), np.arange(30) % 3
    scaled = np.hstack([part / np.sqrt(part.var(0).sum()) for part in np.hsplit(x, [8])])
    store = DeviceTensorStore(torch.tensor(x, device=device))
    weight, bias = solve_ridge(store, targets, 3, np.ones(30), 0.5, DistributedContext(), [8, 3])
    expected = np.c_[scaled, np.ones(30)] @ solve_least_squares(scaled, targets, np.ones(30), 0.5)
    np.testing.assert_allclose(x @ weight.cpu().numpy() + bias.cpu().numpy(), expected, atol=1e-4)


def test_name_suffix_selects_options():
    assert ModelSpec.parse_name("bcnn_test_vit@pooled+full") == ModelSpec(
        "bcnn", ("test_vit.r160_in1k",) * 2, "full", "uniform", True
    )
    for suffix in ("full+compact", "weighted"):
        with pytest.raises(UserError, match="unknown pooling"):
            ModelSpec.parse_name(f"bcnn_test_vit@{suffix}")
    with pytest.raises(UserError, match="unknown weighting 'cam'"):
        timm.create_model("cfbcnn", weighting="cam")
