"""Every command and pooling on inputs far from those that they were tuned on. The images are colored noise."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import run_cli, run_python
from PIL import Image

from cfbcnn_timm.models.descriptor import BilinearDescriptor
from cfbcnn_timm.models.fused_head import compute_head_logits
from cfbcnn_timm.models.head import Head
from cfbcnn_timm.models.pooling import POOLINGS
from cfbcnn_timm.models.readout import FeatureLayout
from cfbcnn_timm.models.registry import DESCRIPTOR_SIZE
from cfbcnn_timm.runtime.devices import get_default_device


def write_images(root, count, classes, side):
    random = np.random.default_rng(count)
    patterns = np.random.default_rng(0).integers(128, size=(classes, 8, 8, 3))
    for index in range(count):
        label = index % classes
        directory = root / f"group{label // 10}" / f"class{label}"
        directory.mkdir(parents=True, exist_ok=True)
        pixels = (patterns[label] + random.integers(128, size=(8, 8, 3))).astype(np.uint8)  # so none is a duplicate
        Image.fromarray(pixels).resize((side, side)).save(directory / f"{index}.jpg")
    return root


LIGHT_MODEL = ("--model", "linear_resnet18")


@pytest.mark.parametrize(
    ("image_count", "class_count", "side", "model_options"),
    [(50, 2, 224, ()), (50_000, 1000, 32, LIGHT_MODEL)],
    ids=["small", "large"],
)
def test_commands(benchmark, report_metrics, tmp_path, image_count, class_count, side, model_options):
    """With a light model, the large input shows the cost of everything but the backbone."""
    train_directory, model = write_images(tmp_path / "photos" / "train", image_count, class_count, side), tmp_path / "m"
    write_images(tmp_path / "photos" / "val", max(10, class_count), class_count, side)
    new_directory = write_images(tmp_path / "new", image_count + 1, class_count + 1, side)
    options = ("--image-size", side, *model_options)
    recipe = ("--recipe", "frozen") if model_options else ()
    runs = {
        "train": benchmark.pedantic(run_cli, ("train", train_directory.parent, "--out", model, *options, *recipe)),
        "predict": run_cli("predict", model, train_directory),
        "evaluate": run_cli("evaluate", model, train_directory, "--split", "train"),
        "update": run_cli("update", model, new_directory, "--out", tmp_path / "updated"),
        "audit": run_cli("audit", train_directory, "--format", "csv", *options),
        "explain": run_cli("explain", model, next(train_directory.rglob("*.jpg")), "--out", tmp_path / "explained"),
        "export": run_cli("export", model, "--onnx", tmp_path / "model.onnx"),
    }
    report_metrics(**{f"{name}_s": run.duration_seconds for name, run in runs.items()})
    report_metrics(**{f"{name}_gib": run.peak_gib for name, run in runs.items()})
    assert len(runs["predict"].stdout.splitlines()) == len(runs["audit"].stdout.splitlines()) == image_count + 1
    assert json.loads((model / "training.json").read_text())["train_images"] == image_count


def test_duplicate_search_memory(benchmark, report_metrics, tmp_path):
    """The step that sets the peak memory of `train` and `audit` on many small images."""
    code = (
        "import sys; from cfbcnn_timm.data import relations, sources; from cfbcnn_timm.runtime import distributed; "
        "relations.ImageRelations.from_split(sources.read_dataset(sys.argv[1]).train, "
        "distributed.DistributedContext().map_items)"
    )
    run = benchmark.pedantic(run_python, ("-c", code, write_images(tmp_path, 20_000, 100, 32)))
    report_metrics(peak_gib=run.peak_gib)
    assert run.peak_gib < 2.5


def test_many_classes(benchmark, report_metrics, tmp_path):
    """A head fit for 2,000 classes of 3 images."""
    write_images(tmp_path / "photos" / "train", 6000, 2000, 32)
    write_images(tmp_path / "photos" / "val", 200, 200, 32)
    options = ("--model", "cfbcnn_resnet18", "--recipe", "frozen", "--image-size", 32)
    run = benchmark.pedantic(run_cli, ("train", tmp_path / "photos", "--out", tmp_path / "model", *options))
    report_metrics(seconds=run.duration_seconds, peak_gib=run.peak_gib)
    assert (
        json.loads((tmp_path / "model" / "training.json").read_text())["validation"]["fine_top1"] > 0.5
    )  # chance is 0.05


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(("grid", "classes"), [(5, 2), (5, 1000), (14, 2), (14, 1000)])
def test_poolings(benchmark, pooling, grid, classes):
    """Forward and backward at batch 16, on the maps that two ResNet-18s make of 150 and 448 px."""
    device = get_default_device()
    descriptor = BilinearDescriptor(pooling, FeatureLayout([512] * 2), grid * grid, DESCRIPTOR_SIZE).to(device)
    head = Head(descriptor.size, 0, classes, 0.0, device=device)
    x = torch.randn(16, 1024, grid, grid, device=device).relu().requires_grad_()
    labels = torch.randint(classes, (16,), device=device)

    def run_step():
        loss = F.cross_entropy(compute_head_logits(descriptor, head, x), labels)
        return torch.autograd.grad(loss, [x, head.fc.weight])[0].norm().item()

    loss = F.cross_entropy(head(descriptor(x)), labels)
    expected = torch.autograd.grad(loss, x)[0].norm().item()
    assert benchmark.pedantic(run_step, rounds=3, warmup_rounds=1) == pytest.approx(expected, rel=1e-3)
