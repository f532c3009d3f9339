import copy
import csv
import html
import io
import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.data.hierarchy import Hierarchy
from cfbcnn_timm.inference import onnx_export, quantization
from cfbcnn_timm.inference.grad_cam import compute_grad_cam
from cfbcnn_timm.inference.metrics import classify_outcomes, compute_metrics, fit_temperature
from cfbcnn_timm.inference.predictor import Predictor
from cfbcnn_timm.models.freezing import optimize_for_inference

pytestmark = pytest.mark.usefixtures("device")


def test_classify_outcomes_distinguishes_coarse_errors():
    outcomes = classify_outcomes(np.array([0, 1, 2, 2]), np.array([0, 0, 0, 2]), np.array([0, 0, 1]))
    assert outcomes.tolist() == ["r", "s", "x", "r"]


def test_compute_metrics_matches_manual_calculation():
    probabilities = [[0.7, 0.2, 0.1], [0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.05, 0.05, 0.9]]
    assert compute_metrics(torch.tensor(probabilities).log(), np.array([0, 1, 2, 2]), np.array([0, 0, 1])) == {
        "fine_top1": 50,
        "fine_top5": 100,
        "coarse_top1": 75,
        "mean_per_class": 50,
        "mistakes_leaving_coarse": 50,
        "calibration_error": 25,  # (|1 - 1.4| + 0.5 + 0.1) / 4
    }
    assert compute_metrics(torch.arange(7.0).repeat(2, 1), np.array([1, 2]), np.arange(7))["fine_top5"] == 50


def test_fit_temperature_recovers_scale_and_bounds_confidence():
    logits = 2 * torch.randn(5000, 6)
    labels = torch.distributions.Categorical(logits=logits).sample().numpy()
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.08)
    separable_logits = 5 * torch.eye(2).repeat(4, 1)
    assert (separable_logits / fit_temperature(separable_logits, np.tile([0, 1], 4))).softmax(1).max() < 0.96


@pytest.mark.parametrize("name", ["resnet26d", "seresnext26t_32x4d", "vgg11_bn", "inception_v3", "efficientnetv2_rw_t"])
def test_optimize_for_inference_preserves_logits(name, device):
    network = timm.create_model("linear_cnn", backbones=[name], img_size=80).eval()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values in (module.running_var, module.running_mean, module.weight.data):
                values.uniform_(0.5, 1)
    optimized, x = optimize_for_inference(network, device, torch.float32), torch.randn(1, 3, 80, 80)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in optimized.modules()) <= 1  # after a deep stem
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN uses TF32
        assert (optimized(x.to(device)).cpu() - network(x)).norm() < 1e-4 * network(x).norm()


def predict_with_timm(model_directory, files):
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model.pretrained_cfg["label_names"], model(
            torch.stack([transform(Image.open(f).convert("RGB")) for f in files])
        ).softmax(1)


def test_predict_matches_timm_pipeline(model_directory, unseen_image_directory):
    predictions = list(cfbcnn_timm.predict(model_directory, unseen_image_directory, top_k=9, precision="fp32"))
    names, probabilities = predict_with_timm(model_directory, [prediction.path for prediction in predictions])
    assert len(predictions) == 20
    for prediction, row in zip(predictions, probabilities, strict=True):
        assert prediction.fine == names[row.argmax()] and prediction.fine.startswith(f"{prediction.coarse}/")
        assert [entry.confidence for entry in prediction.top] == pytest.approx(sorted(row.tolist())[::-1], abs=1e-3)


def test_predict_matches_timm_pipeline_on_large_jpegs(model_directory, unseen_image_directory, tmp_path):
    for index, file in enumerate(sorted(unseen_image_directory.rglob("1-0.png"))):
        Image.fromarray(np.tile(Image.open(file), (5, 7, 1))).save(tmp_path / f"{index}.jpg")
    predictions = cfbcnn_timm.predict(model_directory, tmp_path, precision="fp32")
    _, probabilities = predict_with_timm(model_directory, sorted(tmp_path.iterdir()))
    assert [prediction.confidence for prediction in predictions] == pytest.approx(
        probabilities.amax(1).tolist(), abs=1e-4
    )


def create_small_network(**options):
    hierarchy = Hierarchy.from_paths([("a", "b"), ("a", "c")]).to_dict()
    return timm.create_model("cfbcnn", backbones=["test_resnet"] * 2, img_size=64, hierarchy=hierarchy, **options)


@pytest.fixture
def image_path(unseen_image_directory):
    return min(unseen_image_directory.rglob("*.png"))


def test_predict_returns_row_for_each_possible_image(image_path, tmp_path):
    for name in ("a.mpo", "b", "c.jpg_large"):
        shutil.copy(image_path, tmp_path / name)
    for name in ("d.CR3", "e.svg", "notes.txt", ".hidden.jpg"):
        (tmp_path / name).write_text("text")
    predictions = cfbcnn_timm.predict(create_small_network(), np.array([str(tmp_path)]), top_k=np.int64(2))
    actual = {prediction.path.removeprefix(f"{tmp_path}/"): len(prediction.top) for prediction in predictions}
    assert actual == {"a.mpo": 2, "b": 2, "c.jpg_large": 2, "d.CR3": 0, "e.svg": 0}


@contextmanager
def set_default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", ["no_grad", "inference_mode", "autocast", "default dtype", "half", "train", "compiled"]
)
def test_predict_and_explain_do_not_depend_on_torch_mode(mode, image_path, tmp_path, device):
    def run_inference(network):
        (output_path,) = cfbcnn_timm.explain(network, image_path, tmp_path, precision="fp32")
        (prediction,) = cfbcnn_timm.predict(network, image_path, precision="fp32")
        return prediction.confidence, np.asarray(Image.open(output_path))

    network = create_small_network(drop_rate=0.5).half().float().eval()
    expected_confidence, expected_pixels = run_inference(network)
    contexts = {"inference_mode": torch.inference_mode, "autocast": lambda: torch.autocast(device.type)}
    contexts |= {"no_grad": torch.no_grad, "default dtype": set_default_float64}
    with contexts.get(mode, torch.enable_grad)():
        dtype = torch.float16 if mode == "half" else torch.float32
        network = copy.deepcopy(network).to(dtype).train(mode == "train")
        confidence, pixels = run_inference(torch.compile(network, backend="eager") if mode == "compiled" else network)
    assert confidence == pytest.approx(expected_confidence, abs=1e-6)
    np.testing.assert_allclose(pixels, expected_pixels, atol=1)
    assert (network.training, network.head.fc.weight.dtype) == (mode == "train", dtype)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("predict", {"images": None}, "images must be an image or an iterable of images, got NoneType"),
        ("predict", {"images": np.full((8, 8, 3), 2.0)}, r"float64 pixels must be in \[0, 1\]"),
        ("predict", {"images": torch.tensor(1)}, r"must have shape .* got \(\)"),
        ("predict", {"images": [["a.jpg"]]}, "an image must be a path, .* got list"),
        ("explain", {"images": b"bytes"}, "got bytes"),
        ("explain", {"images": np.zeros((8, 8, 3))}, "got ndarray"),
        ("predict", {"images": "a", "top_k": 1.5}, "top_k must be a positive integer, got 1.5"),
        ("predict", {"images": "a", "min_confidence": "0.5"}, "min_confidence must be a number"),
        ("predict", {"images": "a", "min_confidence": float("nan")}, "got nan"),
        ("predict", {"images": "a", "precision": torch.float16}, "unknown precision"),
        ("predict", {"images": "a", "model": None}, "model must be .* got NoneType"),
        ("explain", {"images": "a", "out": None}, "out must be a path, got NoneType"),
        ("explain", {"images": "a", "model": torch.nn.Identity()}, "got Identity"),
        ("export", {"onnx": io.BytesIO()}, "onnx must be a path, got BytesIO"),
        ("export", {"onnx": ""}, "onnx must be a path, got ''"),
        ("export_int8", {"onnx": "m.onnx", "photos": 3}, "photos must be a path .* got int"),
        ("export_int8", {"onnx": "m.onnx", "photos": "missing"}, "missing: no such file"),
    ],
)
def test_inference_functions_reject_invalid_argument(function, arguments, message):
    with pytest.raises(UserError, match=message):
        list(getattr(cfbcnn_timm, function)(**{"model": create_small_network(), **arguments}))


@pytest.mark.parametrize("options", [{"in_chans": 1}, {"global_pool": ""}, {"device": "meta"}], ids=str)
def test_predict_rejects_network_that_cannot_classify(options):
    with pytest.raises(UserError, match=next(iter(options))):
        cfbcnn_timm.predict(create_small_network(**options), "a.jpg")


def test_predict_rejects_non_finite_logits(image_path):
    network = create_small_network()
    network.head.fc.bias.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        list(cfbcnn_timm.predict(network, image_path))


def test_export_rejects_model_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(UserError, match="at most 2 GiB"):
        cfbcnn_timm.export(create_small_network(), tmp_path / "m.onnx")


def test_predict_returns_coarse_class_below_min_confidence(model_directory, unseen_image_directory):
    for prediction in cfbcnn_timm.predict(model_directory, unseen_image_directory / "disc", top_k=4, min_confidence=1):
        coarse_probability = sum(entry.confidence for entry in prediction.top if entry.coarse == prediction.coarse)
        assert prediction.fine is None and prediction.confidence == pytest.approx(coarse_probability, abs=1e-5)
        assert coarse_probability >= 0.5


@pytest.mark.parametrize("output_format", ["csv", "json", "table"])
def test_predict_command_continues_after_unreadable_image(
    model_directory, unseen_image_directory, tmp_path, monkeypatch, capfd, output_format
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(unseen_image_directory.rglob("*.png")), "é, 1.PNG")
    (tmp_path / "bad.jpg").write_text("no")
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "predict",
                str(model_directory),
                "bad.jpg",
                "./é, 1.PNG",
                "empty",
                "--format",
                output_format,
                "--top-k",
                "2",
            ]
        )
    stdout, stderr = capfd.readouterr()
    assert "bad.jpg: not an image" in stderr and "empty: a directory with no images" in stderr
    if output_format == "table":
        assert re.search(r"^\./é, 1\.PNG +\w+/\w+ +\w+ +[01]\.\d+", stdout, re.MULTILINE)
        return
    rows = json.loads(stdout) if output_format == "json" else list(csv.DictReader(io.StringIO(stdout)))
    assert list(rows[0])[:4] == ["path", "fine", "coarse", "confidence"]
    assert [(row["path"], bool(row["fine"])) for row in rows] == [
        ("bad.jpg", False),
        ("./é, 1.PNG", True),
        ("empty", False),
    ]


def test_evaluate_matches_predict(model_directory, unseen_image_directory, tmp_path):
    shutil.copytree(unseen_image_directory, tmp_path / "data")
    shutil.copytree(unseen_image_directory / "disc" / "dotted", tmp_path / "data" / "disc" / "novel")
    evaluation = cfbcnn_timm.evaluate(model_directory, tmp_path / "data")
    is_correct = [f"/{p.fine}/" in p.path for p in cfbcnn_timm.predict(model_directory, unseen_image_directory)]
    assert evaluation.scores["fine_top1"] == pytest.approx(100 * np.mean(is_correct))
    assert evaluation.per_class.recall.tolist() == pytest.approx(100 * np.reshape(is_correct, (4, 5)).mean(1))
    assert "disc/novel (5)" in str(evaluation)


def test_report_is_self_contained_and_escapes_names(model_directory, unseen_image_directory, tmp_path):
    network, name = cfbcnn_timm.load(model_directory), '<script>alert("x")</script>'
    network.hierarchy["fine"][0] = network.hierarchy["coarse"][0] = name
    network.head.fc.bias.data[0] += 100
    for _ in range(2):
        cfbcnn_timm.evaluate(network, unseen_image_directory, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and name in html.unescape(page)
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 15
    with pytest.raises(UserError, match="not a report of `cfbcnn evaluate`"):
        cfbcnn_timm.evaluate(network, unseen_image_directory, report=model_directory / "config.json")


def test_grad_cam_peaks_at_each_streams_activation(device):
    network = timm.create_model("cfbcnn", backbones=["test_resnet"] * 2, img_size=64, num_classes=2, pooling="full")
    features = torch.full((1, 192, 2, 2), 0.1, device=device)
    features[0, 0, 0, 0] = features[0, 96, 1, 1] = 5
    torch.nn.init.zeros_(network.head.fc.weight).data[1, 0] = 9  # the product of both streams' first channels
    predictor = Predictor(network, precision="fp32")
    predictor.extract_features = lambda pixels: features
    label, _, (coarse, fine) = compute_grad_cam(predictor, torch.zeros(64, 64, 3, dtype=torch.uint8))
    assert (label, coarse.argmax(), fine.argmax()) == (1, 0, 3)


def test_explain_does_not_overwrite_files(model_directory, unseen_image_directory, tmp_path):
    files = cfbcnn_timm.explain(model_directory, sorted(unseen_image_directory.rglob("1-0.png"))[:2], tmp_path)
    assert [file.name for file in files] == ["1-0.explained.png", "1-0.explained-2.png"]
    _, coarse, fine = (np.asarray(Image.open(files[0]))[28:, left : left + 336] for left in (0, 340, 680))
    assert coarse.std() > 5 and not np.array_equal(coarse, fine)


def test_export_matches_timm_at_any_batch_size(model_directory, unseen_image_directory, tmp_path):
    assert cfbcnn_timm.export(model_directory, tmp_path / "m.onnx") < 1e-3
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    files = sorted(unseen_image_directory.rglob("*.png"))[::4]
    names, expected = predict_with_timm(model_directory, files)
    images = np.stack([Image.open(file).resize(metadata["preprocessing"]["size"]) for file in files])
    np.testing.assert_allclose(session.run(None, {"images": images})[0], expected, atol=1e-3)
    assert {"decode", "orientation", "bit_depth", "transparency", "colour", "resize"} < set(metadata["preprocessing"])
    assert metadata["labels"] == names and b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    with pytest.raises(UserError, match="exists"):
        cfbcnn_timm.export(model_directory, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("pooling", "dtype"), [("full", torch.float16), ("compact", torch.float32), ("mpncov", torch.float64)]
)
def test_export_supports_pooling_dtype_and_autograd_mode(tmp_path, pooling, dtype):
    hierarchy = Hierarchy.from_paths([("a", "b"), ("a", "c")]).to_dict()
    options = {"backbones": ["test_vit", "test_resnet"], "img_size": 64, "descriptor_size": 512}
    network = timm.create_model("cfbcnn", **options, pooling=pooling, hierarchy=hierarchy)
    network.set_grad_checkpointing()
    with {"full": torch.inference_mode(), "compact": torch.autocast("cpu"), "mpncov": torch.no_grad()}[pooling]:
        assert cfbcnn_timm.export(network.to(dtype), tmp_path / "m.onnx") < 1e-3


def test_export_int8_preserves_probabilities_and_labels(
    model_directory, image_directory, unseen_image_directory, tmp_path, capfd, caplog
):
    main(["export", str(model_directory), "--onnx", str(tmp_path / "m.onnx"), "--int8", str(image_directory)])
    stdout, stderr = capfd.readouterr()
    assert re.fullmatch(r"wrote .*\d%.*\n", stdout) and not stderr
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    files = sorted(unseen_image_directory.rglob("*.png"))
    names, expected = predict_with_timm(model_directory, files)
    actual = session.run(None, {"images": np.stack([Image.open(file).resize((96, 96)) for file in files])})[0]
    assert np.abs(actual - np.asarray(expected)).mean() < 0.03
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == names
    assert (tmp_path / "m.onnx").stat().st_size < (model_directory / "model.safetensors").stat().st_size / 2


def test_export_int8_writes_nothing_when_validation_fails(image_directory, tmp_path, monkeypatch):
    hierarchy = Hierarchy.from_paths([("a", "b"), ("a", "c")]).to_dict()
    network = timm.create_model("linear_cnn", backbones=["test_vit"], img_size=32, hierarchy=hierarchy)
    with pytest.raises(UserError, match=r"at least 16 images .* got 12"):
        cfbcnn_timm.export_int8(network, tmp_path / "m.onnx", image_directory / "disc" / "dotted")
    run_onnx_model = quantization.run_onnx_model
    monkeypatch.setattr(
        quantization,
        "run_onnx_model",
        lambda file, x: run_onnx_model(file, x) * (-1 if file.name == "fp32.onnx" else 1),
    )
    with pytest.raises(UserError, match="export in fp32"):
        cfbcnn_timm.export_int8(network, tmp_path / "m.onnx", image_directory)
    assert not list(tmp_path.iterdir())
