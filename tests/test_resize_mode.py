import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from conftest import TINY_RECIPE
from PIL import Image
from test_leakage import draw_texture, encode_image, run_bench  # noqa: F401
from torchvision import transforms

import cfbcnn_timm
from cfbcnn_timm import UserError
from cfbcnn_timm.data.decoding import decode_image
from cfbcnn_timm.harness.results import aggregate_seeds


@pytest.fixture
def data_directory(tmp_path):
    for seed in range(24):
        directory = tmp_path / "data" / ("train", "val", "test")[seed % 3] / "ab"[seed % 2]
        directory.mkdir(parents=True, exist_ok=True)
        draw_texture(seed).resize((150, 61) if seed % 4 else (50, 97)).save(directory / f"{seed}.png")
    return tmp_path / "data"


def test_crop_is_saved_and_followed_by_every_consumer(device, data_directory, tmp_path):
    options = {"image_size": 32, "resize_mode": "crop", "precision": "fp32"}
    network = cfbcnn_timm.train(data_directory, tmp_path / "model", "linear_test_resnet", TINY_RECIPE, **options)
    paths = sorted(data_directory.glob("val/*/*"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.open(path)) for path in paths])).softmax(1).detach()
    confidence = expected.amax(1).tolist()
    assert [p.confidence for p in cfbcnn_timm.predict(network, paths)] == pytest.approx(confidence, abs=1e-4)
    evaluation = cfbcnn_timm.evaluate(network, data_directory, split="val")
    assert evaluation.confidence == pytest.approx(confidence, abs=1e-4)
    validation = json.loads((tmp_path / "model" / "training.json").read_text())["validation"]
    assert validation["calibration_error"] == pytest.approx(evaluation.scores["calibration_error"], abs=0.02)

    cfbcnn_timm.export(tmp_path / "model", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    resize = transforms.Resize(int(32 / steps["crop_pct"]), transforms.InterpolationMode.BICUBIC)
    pixels = np.stack([transforms.CenterCrop(steps["size"])(resize(Image.open(path))) for path in paths])
    np.testing.assert_allclose(session.run(None, {"images": pixels})[0], expected, atol=1e-4)
    with pytest.raises(UserError, match="other options"):
        cfbcnn_timm.train(
            data_directory, tmp_path / "model", "linear_test_resnet", TINY_RECIPE, **options | {"resize_mode": None}
        )


def test_bench_keeps_resize_modes_apart(run_bench, data_directory):  # noqa: F811
    run_bench("--data", data_directory)
    rows = aggregate_seeds(run_bench("--data", data_directory, "--resize-mode", "crop", "--seeds", 1))
    assert sorted("--resize-mode crop" in command for command in rows.command) == [False, True]


def test_invalid_mode_and_extreme_aspect_ratio_are_rejected(data_directory, tmp_path):
    with pytest.raises(UserError, match="resize_mode must be 'squash' or 'crop', got 'pad'"):
        cfbcnn_timm.train(data_directory, tmp_path / "model", resize_mode="pad")
    with pytest.raises(UserError, match=r"strip\.png: its aspect ratio exceeds 100"):
        decode_image(encode_image(Image.new("RGB", (5000, 2))), (224, 224), "strip.png", "crop")
