"""Recipe files, the options that change a recipe, and what training reports."""

import copy
import re
import shlex
import tomllib
from dataclasses import replace

import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import TINY_RECIPE, have_equal_weights, write_images
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.optim import create_optimizer_v2, list_optimizers

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import RECIPES, UserError
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.sources.hierarchy_table import format_hierarchy_table
from cfbcnn_timm.harness.records import Record
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training import progress
from cfbcnn_timm.training.config import DEFAULT_MODEL, ExecutionOptions, ModelSpec
from cfbcnn_timm.training.features import TrainableStages
from cfbcnn_timm.training.recipe_files import format_recipe
from cfbcnn_timm.training.recipes import Phase, get_recipe
from cfbcnn_timm.training.train import resolve_config
from cfbcnn_timm.training.train_step import TrainStep


def resolve(source, **arguments):
    return resolve_config(source, ExecutionOptions(), **arguments)[0]


@pytest.mark.parametrize("name", RECIPES)
def test_saved_configuration_reads_back_equal(tmp_path, name):
    expected, text = resolve_config(name, ExecutionOptions(), seed=3, image_size=(32, 48), precision="bf16")
    (tmp_path / "r.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert resolve(tmp_path / "r.toml") == expected


def test_precedence_is_arguments_then_file_then_defaults(tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        'base = "quick"\nseed = 5\nimage_size = 96\nlr = 6e-4\nbatch_size = 8\n[augmentation]\nflip = false'
    )
    config = resolve(str(path), seed=0, batch_size=16)
    assert (config.seed, config.image_size, config.resize_mode) == (0, (96, 96), "squash")
    assert config.recipe.augmentation == replace(RECIPES["quick"].augmentation, flip=False)
    tune, retrain = config.recipe.linear[1], config.recipe.joint[1]
    assert (tune.lr, tune.head_lr, retrain.lr) == pytest.approx((6e-4, 2e-3, 2e-5)) and tune.batch_size == 16
    assert config.recipe.name == "mine-lr0.0006-batch16"


@pytest.mark.parametrize(
    ("model", "recipe", "expected"),
    [
        (None, None, (DEFAULT_MODEL, "guided")),
        (None, "frozen", (DEFAULT_MODEL, "frozen")),
        (None, "full", ("cfbcnn_convnext_tiny", "full")),
        ("cfbcnn_resnet18", None, ("cfbcnn_resnet18", "deep")),
        ("cfbcnn_test_vit@attention", None, ("cfbcnn_test_vit@attention", "guided")),
    ],
)
def test_default_model_and_recipe_suit_each_other(model, recipe, expected):
    config = resolve(recipe, model=model)
    assert (config.model, config.recipe.name) == (ModelSpec.parse_name(expected[0]), expected[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate = 1", "unknown key 'learning_rate'; choose from base, model"),
        ("[augmentation]\nflips = true", "unknown key 'augmentation.flips'"),
        ("[[joint]]\nepochs = 1\nstages = 1\nrate = 2", r"unknown key 'joint\[0\].rate'"),
        ("[[joint]]\nstages = 1", "a step without `epochs` is a head fit"),
        ("[[joint]]\nepochs = 1", r"joint\[0\].stages: Field required"),
        ("[augmentation]\nzoom = [0, 1]", "zoom must be two positive numbers"),
        ('pretrained = "no"', "pretrained: Input should be a valid boolean"),
        ("seed = -1", "seed must be a non-negative integer"),
        ("base = 3", "unknown recipe 3"),
        ("lr = ", "Invalid value"),
    ],
)
def test_invalid_recipe_file_names_the_key(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(UserError, match=rf"r\.toml: .*{message}"):
        resolve(tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("frozen", {"lr": 0.1}, "no gradient steps, so lr would have no effect"),
        ("deep", {"optimizer": "adamz"}, "unknown optimizer 'adamz'"),
        ("deep", {"optimizer": "adahessian"}, "needs second derivatives"),
        ("deep", {"optimizer": "bnbadam"}, "is not available"),
        ("deep", {"lr": float("nan")}, "lr must be"),
    ],
)
def test_invalid_override_is_rejected(recipe, options, message):
    with pytest.raises(UserError, match=message):
        get_recipe(recipe, **options)


USABLE_OPTIMIZERS = list_optimizers(exclude_filters=["bnb*", "fused*", "adahessian", "kron*"])  # kron is random


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("sgd", "lion", "muon") else pytest.param(name, marks=pytest.mark.long)
        for name in USABLE_OPTIMIZERS
    ],
)
def test_step_matches_timm_optimizer(device, name):
    network = timm.create_model("linear_cnn", backbones=["test_resnet"], img_size=32, num_classes=3)
    stages = TrainableStages(network, 99).to(device).eval()
    reference, x, targets = (
        copy.deepcopy(stages),
        torch.randn(4, 3, 32, 32, device=device),
        torch.arange(4).to(device) % 3,
    )
    phase = Phase(1, 99, lr=1e-3, head_lr=1e-3, weight_decay=0, label_smoothing=0, dropout=0, optimizer=name)
    initial = torch.nn.utils.parameters_to_vector(reference.parameters()).detach()
    optimizer = create_optimizer_v2(reference.parameters(), name, lr=5e-4)
    with TrainStep(stages, phase, DistributedContext("fp32"), ExecutionOptions()) as step:
        for _ in range(2):
            step([x], targets, torch.full((4,), 0.25, device=device), torch.tensor(0.5, device=device))
            F.cross_entropy(reference([x]), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    actual, expected = (torch.cat([p.flatten() for p in model.parameters()]) - initial for model in (stages, reference))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_training_reports_stages_metrics_and_curves_and_replays(device, image_directory, tmp_path, capsys):
    (tmp_path / "tiny.toml").write_text(format_recipe(TINY_RECIPE, model="cfbcnn_test_resnet", image_size=32))
    options = ["--epochs", "2", "--lr", "0.01", "--batch-size", "16", "--optimizer", "sgd", "--log-with", "tensorboard"]
    main(
        ["train", str(image_directory), "--out", str(tmp_path / "a"), "--recipe", str(tmp_path / "tiny.toml"), *options]
    )
    stages = re.findall(r"^stage (\d) of (\d), .*; about [\d:]+ in all$", capsys.readouterr().err, re.M)
    assert stages == [(str(number), "8") for number in range(1, 9)]
    metrics = pd.read_csv(tmp_path / "a" / "metrics.csv")
    assert list(metrics.columns[:5]) == ["stage", "epoch", "loss", "lr", "images_per_s"]
    assert (metrics.stage.tolist(), metrics.epoch.tolist()) == ([2, 2, 4, 4, 6, 6, 8, 8], [1, 2] * 4)
    scalars = EventAccumulator(str(tmp_path / "a" / "logs" / "a")).Reload().Scalars("stage 4/loss")
    assert [event.value for event in scalars] == pytest.approx(metrics.loss[metrics.stage == 4].tolist())
    cfbcnn_timm.evaluate(tmp_path / "a", image_directory, split="train", report=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<polyline") == 4

    saved_path = tmp_path / "a" / "recipe.toml"
    assert tomllib.loads(saved_path.read_text())["joint"][1]["optimizer"] == "sgd"
    replayed = cfbcnn_timm.train(image_directory, tmp_path / "b", recipe=saved_path)
    assert have_equal_weights(replayed, cfbcnn_timm.load(tmp_path / "a"))
    with pytest.raises(UserError, match="unknown installed tracker 'tensorbored'"):
        cfbcnn_timm.train(image_directory, tmp_path / "c", log_with="tensorbored")


def test_estimate_extrapolates_work_of_this_run(monkeypatch):
    tracker = progress.TrainingProgress(lambda values, step: None)
    tracker.start_plan([5, 4, 2])
    monkeypatch.setattr(progress.time, "perf_counter", lambda: tracker.start_time + 60)
    tracker.start_stage("a", "loaded", [], 1)
    assert tracker.format_estimate(1) == "total time unknown"
    tracker.start_stage("b", "resumed", [], 0.5)
    assert (tracker.title, tracker.format_estimate(0.75)) == ("stage 2 of 3, resumed", "about 04:00 in all")


def test_hierarchy_table_gives_any_number_of_levels(tmp_path):
    for index, name in enumerate("abcdef"):
        write_images(tmp_path / "images", 1, seed=index, shapes=["disc"], textures=["dotted"])
        (tmp_path / "images" / "disc" / "dotted").rename(tmp_path / "images" / name)
    (tmp_path / "images" / "disc").rmdir()
    rows = zip("123456", "YYYYZZ", "abcdef", "ggghij", "xxxxxx", "pqpqpq", "MMMNOO", strict=True)
    (path := tmp_path / "h.csv").write_text(
        "id,order,species,genus,class,note,family\n".replace("class", "phylum") + "\n".join(map(",".join, rows))
    )
    hierarchy = sources.read_dataset(tmp_path / "images", hierarchy=path).hierarchy
    assert [*hierarchy.upper, hierarchy.coarse] == [list("YYYYZZ"), list("MMMNOO"), list("ggghij")]
    assert sources.read_dataset(tmp_path / "images", hierarchy=path, coarse_level=2).hierarchy.coarse == list("MMMNOO")
    path.write_text(path.read_text().replace("genus", "tribe"))  # no column has a coarse title
    assert sources.read_dataset(tmp_path / "images", hierarchy=path).hierarchy == hierarchy
    path.write_text(format_hierarchy_table(hierarchy))
    assert sources.read_dataset(tmp_path / "images", hierarchy=path).hierarchy == hierarchy
    with pytest.raises(UserError, match="no coarse level 4"):
        sources.read_dataset(tmp_path / "images", hierarchy=path, coarse_level=4)


def test_recorded_command_replays_as_written(device, image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = sorted(image_directory.rglob("*.png"))
    (tmp_path / "my data.csv").write_text("f,kind\n" + "".join(f"{f},{f.parts[-3][0]}{f.parts[-2]}\n" for f in files))
    (tmp_path / "h.csv").write_text("fine,coarse\nddotted,d\ndstriped,d\nsdotted,s\nsstriped,s")
    (tmp_path / "r.toml").write_text(format_recipe(TINY_RECIPE, image_size=32, resize_mode="crop", seed=2))
    options = {"image_column": "f", "fine_column": "kind", "hierarchy": "h.csv", "resize_mode": "squash", "lr": 0.002}
    table = cfbcnn_timm.bench(
        "my data.csv", only=["cfbcnn_test_resnet"], split="paper", recipe="r.toml", profile=False, out="a", **options
    )
    assert table[["seed", "image_size"]].to_numpy().tolist() == [[2, 32]]
    main(["bench", *shlex.split(table.command[0])[3:], "--out", "b"])
    a, b = (Record.read_directory(tmp_path / name)[0].model_dump(exclude={"train_seconds"}) for name in "ab")
    assert a == b and r"cfbcnn\_test\_resnet & " in (tmp_path / "a" / "tables.tex").read_text()
    with pytest.raises(UserError, match="unknown option 'models'"):
        cfbcnn_timm.bench(models=["linear_vgg16"])
