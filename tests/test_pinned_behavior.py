"""Results and keys that must not change. `fixtures/77d8d82` was written by that commit, from `write_images`."""

import json
import shutil
from dataclasses import asdict, dataclass, make_dataclass
from pathlib import Path

import pytest
import torch
from conftest import ROOT, write_images

import cfbcnn_timm
from cfbcnn_timm.data.augmentation import Augmentation
from cfbcnn_timm.harness import results
from cfbcnn_timm.harness.records import Record
from cfbcnn_timm.runtime.hashing import compute_hash, derive_seed, hash_weights
from cfbcnn_timm.training.algorithm import hash_pretrained_weights
from cfbcnn_timm.training.checkpoints import CheckpointWriter
from cfbcnn_timm.training.config import ExecutionOptions, ModelSpec
from cfbcnn_timm.training.recipes import FULL, HeadFit, Phase, Recipe
from cfbcnn_timm.training.train_step import TrainStep

FIXTURES = Path(__file__).parent / "fixtures" / "77d8d82"
STEPS = (Phase(3, stages=1, lr=1e-4, head_lr=1e-3, dropout=0, batch_size=20),)
RECIPE = Recipe("pinned", STEPS, STEPS, (HeadFit(views=2),), descriptor_size=1024, pretrained=False)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_images(directory / "train", 12)
    write_images(directory / "val", 5, seed=1)
    return directory


def assert_stored_predictions(model, data_directory, tolerance):
    expected = json.loads((FIXTURES / "predictions.json").read_text())
    paths = [data_directory / "val" / name for name in expected]
    for actual, row in zip(
        cfbcnn_timm.predict(model, paths, top_k=4, precision="fp32"), expected.values(), strict=True
    ):
        assert {entry.fine: entry.confidence for entry in actual.top} == pytest.approx(row, abs=tolerance)


def test_stored_model_repeats_its_predictions(device, data_directory):
    assert_stored_predictions(FIXTURES / "model", data_directory, 1e-4)


@pytest.mark.parametrize(("resume", "expected_step_count"), [(False, 18), (True, 15)])
def test_training_repeats_stored_model(device, data_directory, tmp_path, monkeypatch, resume, expected_step_count):
    step_calls, call, has_checkpoint = [], TrainStep.__call__, CheckpointWriter.has_checkpoint

    def install_stored_checkpoint(writer, path):
        if resume and not path.parent.exists():
            path.parent.mkdir()
            shutil.copy(FIXTURES / "checkpoint.safetensors", path)
        return has_checkpoint(writer, path)

    monkeypatch.setattr("cfbcnn_timm.data.duplicates.MAX_MISMATCH", 0)  # that commit calibrated on similar shapes too
    monkeypatch.setattr(CheckpointWriter, "has_checkpoint", install_stored_checkpoint)
    monkeypatch.setattr(TrainStep, "__call__", lambda *args: step_calls.append(call(*args)))
    network = cfbcnn_timm.train(data_directory, tmp_path, "cfbcnn_test_resnet", RECIPE, image_size=48, precision="fp32")
    assert len(step_calls) == expected_step_count
    assert_stored_predictions(network, data_directory, 2e-3)
    actual, expected = (json.loads((path / "training.json").read_text()) for path in (tmp_path, FIXTURES / "model"))
    assert actual.keys() >= expected.keys()
    assert results._remove_defaults(actual["recipe"], Recipe) == results._remove_defaults(expected["recipe"], Recipe)


def test_keys_ignore_class_names_and_added_fields():
    @dataclass(frozen=True)
    class RenamedPhase(Phase):
        schedule: str = "cosine"

    assert compute_hash(RenamedPhase(2, 1)) == compute_hash(Phase(2, 1)) != compute_hash(Phase(2, 1, dropout=0))
    assert compute_hash(RenamedPhase(2, 1, schedule="linear")) != compute_hash(Phase(2, 1))
    layer, renamed = torch.nn.Linear(2, 3), type("Renamed", (torch.nn.Linear,), {})(2, 3)
    assert hash_weights(renamed) != hash_weights(layer)
    renamed.load_state_dict(layer.state_dict())
    assert hash_weights(renamed) == hash_weights(layer)
    with pytest.raises(TypeError):
        compute_hash(object())


def test_defaults_that_keys_omit_are_unchanged():
    """A changed default must come with a new ALGORITHM_VERSION. A new field only needs to be listed here."""
    defaults = [HeadFit(), Phase(1, 1), Recipe("", (), (), ()), Augmentation(), ExecutionOptions(), ModelSpec("", ())]
    assert [list(asdict(value).values()) for value in defaults] == [
        [0.1, 10, 1, 0.5],
        [1, 1, 1e-4, 1e-4, 0.05, 0.1, 0.2, 0.5, 32, False, "adamw", 1],
        ["", (), (), (), (), 0, asdict(Augmentation()), 0, 0, 0, 65536, True, 0],
        [(0.4, 1.2), 1.25, 20, True, 0.15, 0.03],
        ["auto", 1, False, False],
        ["", (), "grouped", "uniform", False, ""],
    ]
    assert derive_seed(0, "views", (False, 1)) == 485344930343770059


def test_new_seed_joins_row_of_stored_seeds_after_field_is_added(monkeypatch):
    paths = sorted(ROOT.glob("leaderboards/records/grocery_official_full_cfbcnn_convnext_tiny_seed*.json"))
    *stored, last = map(Record.read_file, paths)
    monkeypatch.setattr(
        results, "Phase", make_dataclass("Phase", [("schedule", str, "cosine")], bases=(Phase,), frozen=True)
    )
    for schedule, expected_seed_counts in (("cosine", [3]), ("linear", [2, 1])):
        steps = json.loads(json.dumps(asdict(FULL)))
        steps["linear"][0]["schedule"] = schedule
        weights = {name: hash_pretrained_weights(name) for name in last.weight_digests}
        new = last.model_copy(update={"steps": steps, "weight_digests": weights})
        assert results.aggregate_seeds([*stored, new]).seeds.tolist() == expected_seed_counts
