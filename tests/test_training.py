import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from conftest import TINY_RECIPE, Workbench, have_equal_weights, write_images

import cfbcnn_timm
from cfbcnn_timm import UserError
from cfbcnn_timm.data.augmentation import Augmenter
from cfbcnn_timm.data.dataset import DatasetSplit
from cfbcnn_timm.training.config import ModelSpec
from cfbcnn_timm.training.recipes import DEEP, GUIDED, PAPER, QUICK, HeadFit, Phase, Recipe
from cfbcnn_timm.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def phase_tasks(monkeypatch):
    """The task of each phase that is trained, and not loaded from a checkpoint."""
    tasks, run_phase = [], Trainer.run_fine_tuning_phase
    monkeypatch.setattr(Trainer, "run_fine_tuning_phase", lambda *args: (tasks.append(args[1].task), run_phase(*args)))
    return tasks


def test_algorithm_shares_work_and_counts_its_duration(image_directory, tmp_path, phase_tasks):
    bench, recipe = Workbench(image_directory, tmp_path), replace(QUICK.with_epochs(1), joint=(HeadFit(),))
    linear, linear_durations = bench.train_model("linear_resnet18", recipe), bench.trainer.durations_seconds
    joined = bench.train_model("cfbcnn_resnet18", recipe)
    assert [task.description for task in phase_tasks] == ["fine classifier", "coarse classifier"]
    assert have_equal_weights(joined.get_stages(1)[-1], linear.get_stages(0)[-1])
    assert not have_equal_weights(*joined.streams)
    assert len([store for store, count in bench.cache.stores.values() if count]) == 3  # pixels, features, descriptors
    assert linear_durations.items() < bench.trainer.durations_seconds.items()


@pytest.mark.parametrize(
    ("name", "size", "tuning_size"),
    [
        ("cfbcnn_test_resnet", 64, 48),
        ("bcnn_test_resnet", 128, 64),
        ("linear_test_resnet", 32, 32),
        ("bcnn_test_resnet@spatial", 64, 64),
        ("linear_test_vit", 64, 64),
    ],
)
def test_phases_use_tuning_size_and_last_fit_uses_full_size(
    image_directory, tmp_path, monkeypatch, name, size, tuning_size
):
    steps, sizes, augment = (Phase(1, stages=1), HeadFit()), [], Augmenter.__call__
    monkeypatch.setattr(Augmenter, "__call__", lambda *args: (x := augment(*args), sizes.append(x.shape[-1]))[0])
    recipe = Recipe("small", steps, steps, steps[1:], pretrained=False, tuning_size=48)
    assert Workbench(image_directory, tmp_path, size).train_model(name, recipe).img_size == (size, size)
    assert (sizes[0], sizes[-1]) == (tuning_size, size) and sizes == sorted(sizes)  # so no stream's head was fitted


def test_resized_images_are_decoded_once_and_equal_direct_decoding(image_directory, tmp_path, monkeypatch):
    trainer = Workbench(image_directory, tmp_path / "a").create_trainer(recipe=replace(TINY_RECIPE, tuning_size=32))
    expected, rows = Workbench(image_directory, tmp_path / "b", 32).images.pixels, np.arange(48)
    trainer.create_sampler(for_fine_tuning=True)
    monkeypatch.setattr(DatasetSplit, "get_sources", None)
    actual = trainer.create_sampler(for_fine_tuning=True).images.pixels
    assert actual.key == expected.key and torch.equal(actual.get_batch(rows), expected.get_batch(rows))


def test_each_control_changes_one_factor(tmp_path, monkeypatch):
    data = write_images(tmp_path / "images", 2, shapes=("disc", "square", "triangle"))
    bench, recipe, tasks, train_network = Workbench(data, tmp_path, 32), QUICK.with_epochs(1), [], Trainer.train_network
    monkeypatch.setattr(Trainer, "train_network", lambda *args: (tasks.append(args[1]), train_network(*args))[1])
    for kind in ("control_bcnn", "control_shuffled", "control_fine", "cfbcnn"):
        bench.train_model(f"{kind}_resnet18", recipe)
    calls = [(len(task.network.streams), task.level.tolist(), task.steps) for task in tasks]
    fine, coarse = list(range(6)), [0, 0, 1, 1, 2, 2]
    stream, joint = (1, fine, recipe.linear), (2, fine, recipe.joint)
    assert calls[:2] == [(2, fine, recipe.bilinear), joint]
    assert calls[3:5] == [stream, joint] and calls[2][1] != coarse == sorted(calls[2][1])
    assert calls[5:] == [stream, stream, joint, (1, coarse, recipe.linear), stream, joint]
    assert not have_equal_weights(tasks[5].network, tasks[6].network)
    assert have_equal_weights(tasks[6].network, tasks[9].network)


def test_paper_models_share_fine_stream_and_frozen_pass(image_directory, tmp_path, phase_tasks):
    bench = Workbench(image_directory, tmp_path, 32)
    for kind in ("linear", "bcnn", "cfbcnn"):
        bench.train_model(f"{kind}_resnet18", PAPER.with_epochs(2), indices=slice(0, None, 2))
    names = [task.description for task in phase_tasks]
    assert names[::2] == names[1::2] == ["fine classifier", "B-CNN", "coarse classifier", "CF-BCNN"]
    assert len([store for store, count in bench.cache.stores.values() if count]) == 2  # pixels and features


@pytest.mark.parametrize("recipe", [QUICK, DEEP, PAPER], ids=["quick", "deep", "paper"])
def test_bcnn_streams_start_equal_and_diverge(image_directory, tmp_path, recipe):
    network = Workbench(image_directory, tmp_path).train_model("bcnn_resnet18", recipe.with_epochs(2)).cpu()
    initial = timm.create_model("resnet18.tv_in1k", pretrained=True).layer4[1].conv2.weight
    a, b = (stream[-1].layers.layer4[1].conv2.weight - initial for stream in network.streams)
    assert (a - b).norm() > 0.1 * a.norm() > 0


@pytest.mark.parametrize(
    "name",
    [
        "cfbcnn_test_vit+test_convnext@compact",
        "cfbcnn_test_byobnet@mpncov",
        "bcnn_test_efficientnet+test_nfnet@full",
        "cfbcnn_test_resnet@spatial",
        "linear_test_vit",
    ],
)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_any_backbone_pair_trains(image_directory, tmp_path, name, precision):
    steps = (HeadFit(), Phase(1, stages=1, batch_size=3))  # enough steps to replay a CUDA graph
    recipe = replace(TINY_RECIPE, linear=steps, bilinear=steps, joint=steps, views=1)
    network = Workbench(image_directory, tmp_path, 64, precision).train_model(
        name, recipe, indices=slice(0, None, 4), cuda_graph=True
    )
    assert network.cpu()(torch.randn(1, 3, 64, 64)).isfinite().all()
    assert len(list((tmp_path / "checkpoints").iterdir())) == (6 if name.startswith("cfbcnn") else 2)


def test_three_levels_get_three_streams(tmp_path, capsys):
    write_images(tmp_path / "images" / "round", 3, shapes=["disc"])
    write_images(tmp_path / "images" / "angular", 3, shapes=["square", "triangle"])
    name = "cfbcnn_test_resnet+test_vit+test_resnet"
    network = cfbcnn_timm.train(tmp_path / "images", tmp_path / "out", name, TINY_RECIPE, image_size=32)
    assert len(network.streams) == 3 and "level 1 classifier" in capsys.readouterr().err
    with pytest.raises(UserError, match="3 streams need 3 levels"):
        cfbcnn_timm.train(tmp_path / "images" / "angular", tmp_path / "other", name, TINY_RECIPE)


def test_joined_network_is_retrained_on_torch_dataset(tmp_path):
    coarse, fine = (timm.create_model("test_resnet", num_classes=count) for count in (2, 4))
    data = [(torch.rand(3, 32, 32) * (index % 4 + 1) / 4, index % 4) for index in range(16)]
    network = cfbcnn_timm.train(data, tmp_path, cfbcnn_timm.join(coarse, fine, img_size=32), "quick")
    assert have_equal_weights(network.get_stages(0)[2].layers.layer2, coarse.layer2)
    assert have_equal_weights(network.get_stages(1)[2].layers.layer2, fine.layer2)
    assert not have_equal_weights(network.get_stages(1)[4].layers.layer4, fine.layer4)


def test_scratch_recipe_learns(tmp_path):
    data = [((torch.rand(3, 16, 16) + torch.eye(3)[n % 3, :, None, None]) / 2, n % 3, n % 3 > 0) for n in range(72)]
    network = cfbcnn_timm.train(data[:48], tmp_path, "cfbcnn_test_resnet", "scratch", image_size=32, epochs=8)
    assert cfbcnn_timm.evaluate(network, data[48:]).scores["fine_top1"] > 90


def test_train_generalizes_and_ends_on_all_images(model_directory, unseen_image_directory):
    assert cfbcnn_timm.evaluate(model_directory, unseen_image_directory).scores["fine_top1"] >= 75
    summary = json.loads((model_directory / "training.json").read_text())
    assert summary["train_images"] == 48 and summary["validation"]["images"] == summary["held_out"] > 0
    assert not (model_directory / ".cfbcnn-work").exists()


def test_only_last_step_is_repeated_with_holdout(image_directory, tmp_path, phase_tasks):
    cfbcnn_timm.train(image_directory, tmp_path, "cfbcnn_test_resnet", TINY_RECIPE, image_size=32)
    *counts, last_count = (len(task.sample_indices) for task in phase_tasks)
    assert len(counts) == 3 and last_count == 48 > max(counts)


def test_untrained_coarse_stream_costs_no_pass_and_holdout_reuses_descriptors(image_directory, tmp_path, monkeypatch):
    for directory in image_directory.glob("*/*"):
        shutil.copytree(directory, tmp_path / "flat" / f"{directory.parent.name} {directory.name}")
    image_counts, augment = [], Augmenter.__call__
    monkeypatch.setattr(Augmenter, "__call__", lambda *args: (image_counts.append(len(args[1])), augment(*args))[1])
    recipe, name = (
        replace(GUIDED.with_epochs(1), pretrained=False),
        "cfbcnn_test_vit+test_convnext@covariance+attention",
    )
    network = cfbcnn_timm.train(tmp_path / "flat", tmp_path / "out", name, recipe, image_size=64)
    held_out_count = json.loads((tmp_path / "out" / "training.json").read_text())["held_out"]
    assert sum(image_counts) == pytest.approx(48 - held_out_count + 2 * 48, abs=1)  # an epoch, padded, and two views
    assert len(set(network.hierarchy["coarse"])) == 2


@pytest.mark.parametrize(
    ("class_count", "requested", "expected"),
    [(512, 65536, 65536), (1024, 65536, 32768), (9999, 65536, 16384), (9999, 65537, 65537)],
)
def test_many_classes_shorten_only_the_default_descriptor(class_count, requested, expected):
    recipe = replace(QUICK, descriptor_size=requested)
    assert (
        ModelSpec.parse_name("bcnn_resnet18").build_arguments(recipe, (32, 32), class_count)["descriptor_size"]
        == expected
    )


def test_class_with_one_image_is_learned(tmp_path):
    write_images(tmp_path / "images", 30, shapes=["disc"])
    write_images(tmp_path / "images", 1, shapes=["triangle"], textures=["checked"])
    network = cfbcnn_timm.train(tmp_path / "images", tmp_path / "out", "cfbcnn_resnet18", image_size=64, epochs=1)
    assert next(cfbcnn_timm.predict(network, tmp_path / "images" / "triangle")).fine == "checked"


def test_flat_labels_get_editable_coarse_classes(image_directory, tmp_path, capsys):
    for directory in image_directory.glob("*/*"):
        shutil.copytree(directory, tmp_path / "flat" / f"={directory.parent.name} {directory.name}")
    options = {"model": "cfbcnn_test_resnet", "recipe": TINY_RECIPE, "image_size": 48}
    derived = cfbcnn_timm.train(tmp_path / "flat", tmp_path / "a", **options).hierarchy
    assert "2 coarse groups were derived" in capsys.readouterr().err and len(set(derived["coarse"])) == 2
    table = (tmp_path / "a" / "hierarchy.csv").read_text()
    assert "\n'=disc dotted,group" in table
    (tmp_path / "edited.csv").write_text(table.replace("group 1", "custom").replace(",", ";"))
    edited = cfbcnn_timm.train(tmp_path / "flat", tmp_path / "b", hierarchy=tmp_path / "edited.csv", **options)
    assert edited.hierarchy["coarse"] == [name.replace("group 1", "custom") for name in derived["coarse"]]


@pytest.mark.parametrize("budget_bytes", [0, 2**28])
def test_one_message_lists_every_data_error_on_every_run(image_directory, tmp_path, monkeypatch, budget_bytes):
    monkeypatch.setattr("cfbcnn_timm.data.tensor_cache.CPU_MEMORY_BUDGET_BYTES", budget_bytes)
    valid_path = next(image_directory.rglob("*.png"))
    (tmp_path / "cut.png").write_bytes(valid_path.read_bytes()[:500])
    (tmp_path / "t.csv").write_text(f"path,fine,coarse\n{valid_path},a,x\ncut.png,a,y\ngone.png,a,x\n")
    for _ in range(2):
        with pytest.raises(UserError) as raised:
            cfbcnn_timm.train(tmp_path / "t.csv", tmp_path / "out")
        for part in ("4 errors", "cut.png: unreadable", "gone.png: no such file", "under 'x' and 'y'", "single class"):
            assert part in str(raised.value)


def test_train_never_overwrites_output_directory(image_directory, unseen_image_directory, tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    with pytest.raises(UserError, match="already holds other files"):
        cfbcnn_timm.train(image_directory, tmp_path)
    options = {"out": tmp_path / "out", "model": "linear_test_resnet", "recipe": TINY_RECIPE, "image_size": 32}
    cfbcnn_timm.train(image_directory, **options)
    expected = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    cfbcnn_timm.train(image_directory, **options)
    with pytest.raises(UserError, match="other data, with other options"):
        cfbcnn_timm.train(unseen_image_directory, **options)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()} == expected
    (tmp_path / "out" / "training.json").write_text("{")
    with pytest.raises(UserError, match=r"training\.json is corrupt"):
        cfbcnn_timm.train(image_directory, **options)
