"""The crop that a locator's attention selects."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import TINY_RECIPE, Workbench, have_equal_weights
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_readout import HIERARCHY, run_reference

import cfbcnn_timm
from cfbcnn_timm import UserError
from cfbcnn_timm.inference.grad_cam import PANEL_GAP, PANEL_SIZE
from cfbcnn_timm.inference.predictor import Predictor
from cfbcnn_timm.models.attended_crop import AttendedCrop, compute_boxes, crop_images
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training import config
from cfbcnn_timm.training.features import FrozenFeatures, TrainableStages
from cfbcnn_timm.training.train import resolve_config


def create_network(backbones=("test_vit", "test_resnet"), **options):
    """The locator's attention is far from uniform, so its boxes are smaller than the image."""
    options = {"locator": "test_vit", "img_size": 128, "num_classes": 2, **options}
    network = timm.create_model("cfbcnn", backbones=list(backbones), **options).eval()
    torch.nn.init.normal_(network.crop.locator[-1].layers.readout.blocks_5.attn.qkv.weight, std=1)
    network.hierarchy = HIERARCHY
    return network


@pytest.fixture
def small_locator(monkeypatch):
    monkeypatch.setitem(config.FLAG_OPTIONS, "zoom", ("locator", "test_vit.r160_in1k"))


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(1, 9), st.floats(0, 8))
def test_boxes_match_weighted_moments(seed, height, width, sharpness):
    attention = np.exp(sharpness * np.random.default_rng(seed).normal(size=(height, width)))
    boxes = compute_boxes(torch.from_numpy(attention)[None])[0]
    for (center, half_length), indices, count in zip(
        boxes, np.indices((height, width))[::-1], (width, height), strict=True
    ):
        positions = (indices + 0.5) / count  # in [0, 1]
        mean = np.average(positions, weights=attention)
        length = np.clip(3.6 * np.average((positions - mean) ** 2, weights=attention) ** 0.5, 0.3, 1)
        start = np.clip(mean - length / 2, 0, 1 - length)
        np.testing.assert_allclose([(center - half_length + 1) / 2, half_length], [start, length], atol=1e-9)


def test_uniform_attention_selects_the_whole_image():
    images = torch.rand(1, 3, 12, 20)
    torch.testing.assert_close(crop_images(images, compute_boxes(torch.ones(1, 8, 8))), F.avg_pool2d(images, 2))


def test_half_sized_box_copies_pixels():
    images = torch.rand(1, 3, 16, 32)
    boxes = torch.tensor([[[0.25, 0.5], [-0.5, 0.5]]])
    torch.testing.assert_close(crop_images(images, boxes), images[..., :8, 12:28])


def test_boxes_come_from_timms_attention_under_the_locators_normalization():
    vit = timm.create_model("test_vit", img_size=112).eval()
    torch.nn.init.normal_(vit.blocks[-1].attn.qkv.weight, std=1)
    crop = AttendedCrop("test_vit", [[0.0] * 3, [1.0] * 3], pretrained=False, in_chans=3).eval()
    crop.locator.load_state_dict(
        cfbcnn_timm.join(vit, vit, img_size=112, weighting="attention").streams[0].state_dict()
    )
    images, (mean, std) = torch.rand(3, 3, 112, 112), torch.tensor([vit.pretrained_cfg[k] for k in ("mean", "std")])
    attention = run_reference(vit, (images - mean[:, None, None]) / std[:, None, None])[2]
    expected = compute_boxes(attention.view(3, 7, 7))
    assert expected[..., 1].min() < 0.8
    torch.testing.assert_close(crop.find_boxes(F.interpolate(images, scale_factor=3)), expected, atol=1e-3, rtol=0)


def test_network_compiles_reloads_and_does_not_train_its_locator(tmp_path):
    network, x = create_network(weighting="attention", pooling="covariance"), torch.randn(2, 3, 128, 128)
    network(x).square().sum().backward()
    for name, parameter in network.named_parameters():
        assert (parameter.grad is not None) == parameter.requires_grad == (not name.startswith("crop."))
    features, levels = network.forward_intermediates(x)
    torch.testing.assert_close(features, network.forward_features(x))
    assert [128 // level.shape[2] for level in levels] == [info["reduction"] for info in network.feature_info]
    cfbcnn_timm.save(network, tmp_path)
    torch.compiler.reset()
    for variant in (cfbcnn_timm.load(tmp_path), torch.compile(network, fullgraph=True, backend="eager")):
        torch.testing.assert_close(variant(x), network(x))
    grayscale = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, in_chans=1).eval()
    torch.testing.assert_close(grayscale(x[:, :1]), network(x[:, :1].expand_as(x)), atol=0.05, rtol=0)


def test_training_features_equal_those_of_inference(device):
    network = create_network().to(device)
    pixels = F.interpolate(255 * torch.rand(3, 3, 8, 8), 128, mode="bilinear").byte().to(device)
    features = FrozenFeatures(network, 1, DistributedContext("fp32"))
    inputs = features.arrange_inputs(features.extract_outputs(pixels.float()))
    expected = Predictor(network).extract_features(pixels.permute(0, 2, 3, 1))
    torch.testing.assert_close(TrainableStages(network, 1).extract_features(inputs), expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize(("precision", "views"), [("fp32", 2), ("bf16", 0)])
def test_algorithm_keeps_the_locator(device, small_locator, image_directory, tmp_path, precision, views):
    bench, recipe = Workbench(image_directory, tmp_path, 64, precision), replace(TINY_RECIPE, views=views)
    networks = [
        bench.train_model(f"{kind}_test_resnet@zoom", recipe, indices=np.s_[::4]) for kind in ("cfbcnn", "linear")
    ]
    assert have_equal_weights(*(network.crop for network in networks))
    assert not have_equal_weights(*networks[0].streams)


def test_streams_keep_their_default_and_tuning_sizes():
    training_config, _ = resolve_config("deep", config.ExecutionOptions(), model="cfbcnn_convnext_tiny@zoom")
    assert training_config.image_size == (448, 448) and training_config.tuning_scale * 448 == pytest.approx(2 * 160)


def test_int8_export_quantizes_the_convolutions_of_the_streams(image_directory, tmp_path):
    network = create_network(["test_resnet"] * 2)
    network.head.fc.bias.data[0] = 1
    cfbcnn_timm.export_int8(network, tmp_path / "m.onnx", image_directory)  # which checks the fp32 export first
    names = [tensor.name for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer if tensor.data_type == 3]
    assert any("streams" in name for name in names) and not any("crop" in name for name in names)


def test_explanation_outlines_the_box_and_shows_its_contents(tmp_path, monkeypatch):
    monkeypatch.setattr(AttendedCrop, "find_boxes", lambda self, x: torch.tensor([[[0.5, 0.4], [-0.5, 0.4]]]))
    image = Image.new("RGB", (200, 200), "blue")
    image.paste("red", (100, 0, 200, 100))
    image.save(tmp_path / "a.png")
    (path,) = cfbcnn_timm.explain(create_network(), tmp_path / "a.png", tmp_path)
    pixels = np.asarray(Image.open(path))[-PANEL_SIZE:]
    rows, columns = np.nonzero(pixels[:, :PANEL_SIZE].min(2) == 255)
    corners = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / PANEL_SIZE
    np.testing.assert_allclose(corners, [0.55, 0.05, 0.95, 0.45], atol=0.01)
    heatmap = pixels[:, PANEL_SIZE + PANEL_GAP :][:, :PANEL_SIZE]
    assert heatmap[..., 0].min() > 0 and heatmap[..., 2].max() == 0


def test_invalid_locators_are_rejected():
    with pytest.raises(UserError, match="locator must be a ViT"):
        timm.create_model("cfbcnn", locator="test_resnet")
    plain, cropped = timm.create_model("test_resnet"), create_network()
    with pytest.raises(UserError, match="one locator or none"):
        cfbcnn_timm.join(plain, cropped)
    with pytest.raises(UserError, match="locator must be that of the classifiers"):
        cfbcnn_timm.join(plain, plain, locator="test_vit")
