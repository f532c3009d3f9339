"""A `quick`-trained `cfbcnn_resnet50`: in memory against two eager streams, and as a command against a timm script."""

import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from commands import run_cli, run_script
from plain import DEVICE, compute_logits, list_items

import cfbcnn_timm
from cfbcnn_timm.data.augmentation import Normalization
from cfbcnn_timm.data.decoding import decode_image
from cfbcnn_timm.inference.predictor import Predictor
from cfbcnn_timm.runtime.devices import resolve_precision


@pytest.fixture(scope="module")
def directory(request, grocery_directory, tmp_path_factory):
    if path := request.config.getoption("--model"):
        return path
    out = tmp_path_factory.mktemp("model")
    run_cli(
        "train", grocery_directory, "--out", out, "--model", "cfbcnn_resnet50", "--recipe", "quick", "--image-size", 150
    )
    return out


@pytest.fixture(scope="module")
def network(directory):
    return cfbcnn_timm.load(directory)


@pytest.fixture(scope="module")
def unshared(network):
    unshared = timm.create_model("cfbcnn_resnet50", num_classes=network.num_classes).eval()
    for stream in range(2):
        for ours, theirs in zip(network.get_stages(stream), unshared.get_stages(stream), strict=True):
            theirs.load_state_dict(ours.state_dict())
    unshared.head.load_state_dict(network.head.state_dict())
    return unshared.to(DEVICE, memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def int8(network, grocery_directory, tmp_path_factory):
    file = tmp_path_factory.mktemp("onnx") / "int8.onnx"
    cfbcnn_timm.export_int8(network, file, grocery_directory / "val")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the reference
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {"images": pixels.numpy()})[0])


def normalize_pixels(pixels, network):
    return Normalization(network.input_stats[-1], pixels.device, torch.float32)(pixels.permute(0, 3, 1, 2))


@pytest.mark.parametrize("batch", [1, 64])
def test_inference(compare_timings, network, unshared, batch):
    classify = Predictor(network, precision=resolve_precision("auto", DEVICE)).compute_logits
    pixels = torch.randint(256, (batch, 150, 150, 3), dtype=torch.uint8, device=DEVICE)

    @torch.inference_mode()
    def run_eager():
        return compute_logits(unshared, normalize_pixels(pixels, network)).cpu()

    torch.testing.assert_close(classify(pixels).softmax(1), run_eager().softmax(1), atol=0.05, rtol=0)
    compare_timings(lambda: classify(pixels), eager=run_eager, rounds=max(5, 40 // batch))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="8 bits are for CPUs")
@pytest.mark.parametrize("batch", [1, 64])
def test_int8(compare_timings, network, unshared, int8, grocery_directory, batch):
    items = list_items(grocery_directory, "test")[::38][:batch]
    pixels = torch.from_numpy(np.stack([decode_image(str(path), network.img_size) for path, _ in items]))

    @torch.inference_mode()
    def run_fp32():
        return unshared(normalize_pixels(pixels, network))

    assert (int8(pixels).argmax(1) == run_fp32().argmax(1)).float().mean() >= 0.9
    compare_timings(lambda: int8(pixels), fp32=run_fp32, rounds=max(3, 40 // batch))


def test_int8_accuracy(benchmark, report_metrics, network, int8, grocery_directory):
    files, labels = zip(*list_items(grocery_directory, "test"), strict=True)
    batches = torch.from_numpy(np.stack([decode_image(str(file), network.img_size) for file in files])).split(16)

    def compute_accuracy(classify):
        return 100 * np.mean(torch.cat([classify(batch) for batch in batches]).argmax(1).numpy() == labels)

    fp32_accuracy = compute_accuracy(Predictor(network, precision="fp32").compute_logits)
    int8_accuracy = benchmark.pedantic(compute_accuracy, (int8,))
    report_metrics(fp32=fp32_accuracy, int8=int8_accuracy)
    assert int8_accuracy == pytest.approx(fp32_accuracy, abs=1)


def test_predict(compare_timings, report_metrics, directory, grocery_directory):
    runs, options = {}, ["--format", "csv", "--precision", resolve_precision("auto", DEVICE)]  # the script's precision
    compare_timings(
        lambda: runs.update(ours=run_cli("predict", directory, grocery_directory / "test", *options)),
        script=lambda: runs.update(
            script=run_script("plain.py", "predict_directory", directory, grocery_directory / "test")
        ),
        rounds=1,
        warmup_rounds=0,
    )
    ours, script = (pd.read_csv(io.StringIO(runs[name].stdout), index_col="path").fine for name in ("ours", "script"))
    agreement = (ours == script[ours.index]).mean()
    report_metrics(agreement=agreement)
    assert len(ours) == 2485 and agreement > 0.97
