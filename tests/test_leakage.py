"""Scores are of unseen images, and records are never mixed or stale."""

import io
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from conftest import ROOT, TINY_RECIPE
from PIL import Image, ImageEnhance, ImageOps

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.data.dataset import DatasetSplit, create_image_table
from cfbcnn_timm.data.relations import ImageRelations
from cfbcnn_timm.data.sources import synthetic
from cfbcnn_timm.harness import records, runner
from cfbcnn_timm.harness.results import aggregate_seeds
from cfbcnn_timm.inference.metrics import fit_temperature
from cfbcnn_timm.training.recipes import Phase, Recipe

TRAIN_OPTIONS = {"model": "linear_test_resnet", "recipe": TINY_RECIPE, "image_size": 32}
EDITS = {
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "recolored": lambda image: ImageEnhance.Color(image).enhance(0.2),
    "mirrored": ImageOps.mirror,
    "quarter turn": lambda image: image.rotate(90),
    "tilted": lambda image: image.rotate(9, Image.Resampling.BILINEAR).crop((10, 10, 86, 86)),
    "cropped": lambda image: image.crop((12, 4, 90, 84)),
    "re-encoded": lambda image: Image.open(io.BytesIO(encode_image(image.resize((70, 60)), "JPEG"))),
}


def draw_texture(seed):
    """Return a random image with a natural image's falling spectrum."""
    random = np.random.default_rng(seed)
    layers = [
        Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)).resize((96, 96)) for n in (3, 6, 12, 24)
    ]
    return Image.fromarray(np.average(layers, 0, [3, 3, 2, 1]).astype(np.uint8))


def encode_image(image, image_format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def find_relations(images, labels):
    return ImageRelations.from_split(
        DatasetSplit(create_image_table(list(map(encode_image, images))), np.array(labels))
    )


def write_textures(directory, seeds, edit=lambda image: image):
    for seed in seeds:
        (directory / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        edit(draw_texture(seed)).save(directory / "ab"[seed % 2] / f"{seed}.png")
    return directory


@pytest.fixture
def leaky_data(tmp_path):
    """Each of val and test has 4 new images, 2 exact copies of training images and 3 edited ones."""
    write_textures(tmp_path / "data" / "train", range(16))
    for name, start in (("val", 100), ("test", 200)):
        write_textures(tmp_path / "data" / name, [*range(start, start + 4), 0, 1])
        write_textures(tmp_path / "data" / name, [2, 3, 4], EDITS["cropped"])
    return tmp_path / "data"


@pytest.fixture
def run_bench(tmp_path, in_process):
    def run(*arguments):
        options = ["--only", "linear_test_resnet", "--recipe", "scratch", "--epochs", "1", "--image-size", "32"]
        main(["bench", *options, "--out", str(tmp_path / "runs"), *map(str, arguments)])
        return records.Record.read_directory(tmp_path / "runs")

    return run


@pytest.mark.parametrize("image_count", [40, 600])  # the search is exhaustive up to 500 images
def test_edited_copies_are_grouped_across_labels_and_distinct_images_are_not(image_count):
    originals = list(map(draw_texture, range(image_count)))
    copies = [edit(originals[2 * index + offset]) for index, edit in enumerate(EDITS.values()) for offset in (0, 1)]
    groups = find_relations(originals + copies, np.arange(image_count + len(copies)) % 3).duplicate_groups
    assert len(set(groups[:image_count])) == image_count
    assert groups[image_count:].tolist() == groups[: len(copies)].tolist()


@pytest.mark.parametrize("background", [draw_texture(999), Image.new("RGB", (96, 96), "white")], ids=["scene", "white"])
def test_different_objects_before_fixed_camera_are_not_copies(background):
    images = [background.copy() for _ in range(60)]
    for seed, image in enumerate(images):
        image.paste(draw_texture(seed).resize((32, 32)), (30, 30))
    groups = find_relations([*images, EDITS["mirrored"](images[0])], np.arange(61) % 4).duplicate_groups
    assert len(set(groups)) == 60 and groups[0] == groups[60]


def test_uniform_images_match_only_exact_copies():
    groups = find_relations(
        [Image.new("RGB", (8, 8), color) for color in ("red", "blue", "red")], [0, 1, 1]
    ).duplicate_groups
    assert groups[0] == groups[2] != groups[1]


def test_no_fold_divides_copies_even_across_labels():
    images = [edit(draw_texture(seed)) for seed in range(20) for edit in (Image.Image.copy, *list(EDITS.values())[:2])]
    labels = np.arange(60) // 3 % 2
    labels[:12:3] ^= 1
    relations, holdout_count = find_relations(images, labels), 0
    for fold in range(5):
        is_holdout = relations.mark_holdout(np.arange(60), fold).reshape(20, 3)
        assert (is_holdout == is_holdout[:, :1]).all()
        holdout_count += is_holdout.sum()
    assert holdout_count >= 48


def test_train_and_evaluate_exclude_copies_and_count_them(device, leaky_data, tmp_path, capsys):
    network = cfbcnn_timm.train(leaky_data, tmp_path / "model", **TRAIN_OPTIONS)
    summary = json.loads((tmp_path / "model" / "training.json").read_text())
    assert (summary["validation"]["images"], summary["duplicate_images"], summary["held_out"]) == (4, 5, 0)
    assert "not scored: 5 validation images" in capsys.readouterr().err
    evaluation = cfbcnn_timm.evaluate(network, leaky_data)
    assert len(evaluation.images) == 4 and "not scored: 5 training images or copies" in str(evaluation)
    assert len(cfbcnn_timm.evaluate(network, leaky_data, split="train").images) == 16

    cfbcnn_timm.save(network, tmp_path / "saved")
    for model in (network, tmp_path / "saved", timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True)):
        with pytest.raises(UserError, match=r"all 16 images .* --split train"):
            cfbcnn_timm.evaluate(model, leaky_data / "train")
    mixed = write_textures(shutil.copytree(leaky_data / "train", tmp_path / "mixed"), [300, 301, 302])
    EDITS["brightened"](draw_texture(6)).save(mixed / "b" / "relabeled.png")
    assert len(cfbcnn_timm.evaluate(network, mixed).images) == 3


def test_validation_set_of_copies_is_replaced_by_holdout(device, tmp_path):
    shutil.copytree(write_textures(tmp_path / "data" / "train", range(20)), tmp_path / "data" / "val")
    cfbcnn_timm.train(tmp_path / "data", tmp_path / "model", **TRAIN_OPTIONS)
    summary = json.loads((tmp_path / "model" / "training.json").read_text())
    assert summary["duplicate_images"] == 20 and summary["validation"]["images"] == summary["held_out"] > 0


def test_evaluate_notes_model_without_training_hashes(device, unseen_image_directory):
    evaluation = cfbcnn_timm.evaluate(ROOT / "tests/fixtures/77d8d82/model", unseen_image_directory)
    assert len(evaluation.images) == 20 and "does not list its training images" in str(evaluation)


@pytest.mark.parametrize(("is_named", "expected_count"), [(False, 4), (True, 9)])
def test_bench_excludes_copies_unless_dataset_is_named(run_bench, leaky_data, monkeypatch, is_named, expected_count):
    manifest = cfbcnn_timm.data.sources.read_manifest(leaky_data)
    manifest.is_named = is_named
    monkeypatch.setattr(synthetic, "create_manifest", lambda: manifest)
    (record,) = run_bench()
    assert (record.duplicate_images, record.test.images, record.validation.images) == (5, *[expected_count] * 2)


def test_bench_keeps_runs_on_changed_data_or_code_apart(run_bench, tmp_path, monkeypatch):
    options = ["--data", write_textures(tmp_path / "data", range(20)), "--split", "paper", "--seeds"]
    assert aggregate_seeds(run_bench(*options, 0, 1)).seeds.tolist() == [2]
    write_textures(tmp_path / "data", range(20, 24))
    assert sorted(aggregate_seeds(run_bench(*options, 2)).seeds) == [1, 2]
    monkeypatch.setattr(records, "hash_source", lambda: "other code")
    assert sorted(aggregate_seeds(run_bench(*options, 2)).seeds) == [1, 1, 2]


@pytest.mark.parametrize("has_val", [False, True])
def test_bench_saves_calibrated_model_and_restores_deleted_one(run_bench, tmp_path, monkeypatch, has_val):
    raw_logits, score = [], runner.score_images
    monkeypatch.setattr(runner, "score_images", lambda *args: (raw_logits.append(score(*args)), raw_logits[-1])[1])
    for name, start in (("train", 0), ("test", 100), ("val", 200))[: 2 + has_val]:
        directory = write_textures(tmp_path / "data" / name, range(start, start + 12))
    (record,) = run_bench("--data", tmp_path / "data", "--precision", "fp32")
    shutil.rmtree(tmp_path / "runs" / "models")
    assert run_bench("--data", tmp_path / "data", "--precision", "fp32")[0].test == record.test
    predictions = list(cfbcnn_timm.predict(tmp_path / "runs" / "models" / record.name, directory, top_k=2))
    temperature = fit_temperature(raw_logits[0], np.repeat([0, 1], 6))
    expected = (raw_logits[0] / temperature).softmax(1).amax(1).tolist()
    assert record.temperature == pytest.approx(temperature) and temperature != pytest.approx(1, abs=0.05)
    assert [prediction.confidence for prediction in predictions] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_train_ignores_callers_autograd_mode(device, tmp_path, mode):
    data = write_textures(tmp_path / "data", range(8))
    expected = cfbcnn_timm.train(data, tmp_path / "plain", **TRAIN_OPTIONS)
    with mode():
        actual = cfbcnn_timm.train(data, tmp_path / "other", **TRAIN_OPTIONS)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("out", None), ("model", 3), ("model", torch.nn.Linear(1, 1)), ("recipe", 3), ("image_size", "big")],
        *[("image_size", 0), ("epochs", 0), ("epochs", 1.5), ("seed", -1), ("seed", "0"), ("accumulate", 0)],
        *[("hierarchy", {}), ("coarse_level", "1"), ("precision", torch.float32), ("fine_column", 3), ("data", 7)],
    ],
)
def test_train_rejects_invalid_argument(tmp_path, name, value):
    arguments = {"data": write_textures(tmp_path / "data", range(4)), "out": tmp_path / "out", **TRAIN_OPTIONS}
    with pytest.raises(UserError, match=name.partition("_")[0].replace("image", "image size")):
        cfbcnn_timm.train(**arguments | {name: value})


@pytest.mark.parametrize(
    "steps", [[Phase(1, 1)], (Phase(0, 1),), (Phase(1, 1, lr="high"),), (Phase(1, 1, batch_size=0),)]
)
def test_recipe_rejects_invalid_steps(steps):
    with pytest.raises(UserError, match="must be"):
        Recipe("invalid", steps, (), ())
