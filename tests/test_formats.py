"""Stored files must load in every later release. Never regenerate the fixtures; add new ones beside them."""

import json
import os
import shutil
import socket
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

import cfbcnn_timm
from cfbcnn_timm import UserError
from cfbcnn_timm.harness.records import Record
from cfbcnn_timm.harness.results import build_results_table
from cfbcnn_timm.models.streams import PINNED_TAGS
from cfbcnn_timm.training.checkpoints import Checkpoint

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
IMAGE = torch.linspace(-2, 2, 3 * 32 * 32).sin().view(1, 3, 32, 32)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("the network was used"))
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: pytest.fail("downloaded"))


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "model", tmp_path / "model")


def edit_config(directory, change):
    config = json.loads((directory / "config.json").read_text())
    change(config)
    (directory / "config.json").write_text(json.dumps(config))


def test_saved_model_gives_same_logits_through_timm(tmp_path, request):
    hierarchy = {"fine": ["a", "b"], "coarse": ["x", "x"], "upper": [], "paths": [["x", "a"], ["x", "b"]]}
    options = {"hierarchy": hierarchy, "shared_stages": 3, "pooling": "compact"}
    model = timm.create_model("cfbcnn_resnet18", pretrained=True, **options)
    cfbcnn_timm.save(model, tmp_path)
    request.getfixturevalue("offline")
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert torch.equal(loaded(IMAGE), model.eval()(IMAGE))
    assert loaded.hierarchy == hierarchy and loaded.pretrained_cfg["label_names"] == ["a", "b"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]

    modified = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=7).eval()
    assert torch.equal(modified.forward_features(IMAGE), model.forward_features(IMAGE))
    cfbcnn_timm.save(modified, tmp_path)
    assert cfbcnn_timm.load(tmp_path).hierarchy is None
    assert timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=2).hierarchy is None


@pytest.mark.parametrize("save_model", [cfbcnn_timm.save, partial(save_for_hf, safe_serialization=True)])
@pytest.mark.parametrize(("initial_count", "reset_count"), [(7, None), (3, 7), (3, 3), (7, 3)])
def test_save_omits_class_names_of_replaced_head(tmp_path, offline, save_model, initial_count, reset_count):
    modified = timm.create_model(f"local-dir:{FIXTURES / 'model'}", pretrained=True, num_classes=initial_count).eval()
    if reset_count:
        modified.reset_classifier(reset_count)
    save_model(modified, tmp_path)
    assert "Gala" not in (tmp_path / "config.json").read_text()
    for loaded in (timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(), cfbcnn_timm.load(tmp_path)):
        assert loaded.hierarchy is None and torch.equal(loaded(IMAGE), modified(IMAGE))


@pytest.mark.parametrize("save_model", [cfbcnn_timm.save, partial(save_for_hf, safe_serialization=True)])
@pytest.mark.parametrize(
    "arguments", [{"backbones": ["resnet18"] * 2}, {"coarse_backbone": "resnet18", "fine_backbone": "resnet18"}]
)
def test_saved_config_keeps_pinned_weight_tags(tmp_path, monkeypatch, save_model, arguments):
    save_model(timm.create_model("cfbcnn", num_classes=2, img_size=32, shared_stages="all", **arguments), tmp_path)
    monkeypatch.setitem(PINNED_TAGS, "resnet18", "a1_in1k")
    assert json.loads((tmp_path / "config.json").read_text())["model_args"]["backbones"] == ["resnet18.tv_in1k"] * 2
    assert cfbcnn_timm.load(tmp_path).backbones == ["resnet18.tv_in1k"] * 2


def test_load_ignores_hierarchy_of_replaced_head(directory, offline):
    edit_config(directory, lambda config: config["model_args"].pop("num_classes", None))
    edit_config(directory, lambda config: config["model_args"]["hierarchy"].update(fine=["a", "b"], coarse=["x", "x"]))
    loaded = cfbcnn_timm.load(directory)
    assert loaded.hierarchy is None and torch.equal(loaded(IMAGE), cfbcnn_timm.load(FIXTURES / "model")(IMAGE))


def test_load_reads_version_1_model(offline):
    model = cfbcnn_timm.load(FIXTURES / "model")
    assert model.hierarchy["coarse"] == ["Apple", "Apple", "Leek"]
    assert model(IMAGE)[0].tolist() == pytest.approx(json.loads((FIXTURES / "logits.json").read_text()), abs=1e-4)


def test_a_version_1_checkpoint_opens():
    checkpoint = Checkpoint.load_file(FIXTURES / "checkpoint.safetensors")
    assert checkpoint.weights["head.fc.weight"].tolist() == [[1, 2], [3, 4]]
    assert checkpoint.optimizer_state[0]["step"] == 6 and set(checkpoint.optimizer_state[0]) == {
        "step",
        "exp_avg",
        "exp_avg_sq",
    }
    assert (checkpoint.epoch_count, checkpoint.is_finished, checkpoint.durations_seconds) == (2, False, {"step": 1.5})


@pytest.mark.parametrize("version", [1, 2])
def test_record_read_preserves_every_field(version):
    file = FIXTURES.parent / f"v{version}" / "record.json"
    record, stored = Record.read_file(file), json.loads(file.read_text())
    assert record.model_dump(include=set(stored)) == stored
    assert build_results_table([record]).fine_top1[0] == stored["test"]["fine_top1"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["model_args"].update(format_version=2), "upgrade cfbcnn-timm"),
        (lambda config: config["model_args"].update(backbones=["hf-hub:a/b"] * 2), "not a timm backbone"),
        (lambda config: config["model_args"].update(backbones=["local-dir:."] * 2), "not a timm backbone"),
        (lambda config: config["model_args"].update(stream_weights={"pretrained": True}), "corrupt"),
        (lambda config: config.update(architecture="resnet18"), "not a cfbcnn-timm model"),
        (lambda config: config.update(num_classes=9), "corrupt"),
        (lambda config: config.clear(), "corrupt"),
    ],
)
def test_load_rejects_invalid_config(directory, offline, change, message):
    edit_config(directory, change)
    with pytest.raises(UserError, match=message):
        cfbcnn_timm.load(directory)


def test_load_downloads_nothing_for_untrusted_config(directory, offline):
    expected = cfbcnn_timm.load(directory)(IMAGE)
    source = {"url": "http://127.0.0.1:9/x", "hf_hub_id": "a/b", "source": "hf-hub"}
    edit_config(directory, lambda config: config["pretrained_cfg"].update(source))
    edit_config(directory, lambda config: config["model_args"].update(pretrained=True, checkpoint_path="x.pth"))
    assert torch.equal(cfbcnn_timm.load(directory)(IMAGE), expected)


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_saved_files_follow_umask(tmp_path, request, umask, expected_mode):
    request.addfinalizer(partial(os.umask, os.umask(umask)))
    cfbcnn_timm.save(cfbcnn_timm.load(FIXTURES / "model"), tmp_path)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"config.json": expected_mode, "model.safetensors": expected_mode}


@pytest.mark.parametrize("path", [None, 5, b"model", ["model"], "a\0b"])
def test_save_and_load_reject_invalid_path(path):
    for function in (cfbcnn_timm.load, partial(cfbcnn_timm.save, cfbcnn_timm.load(FIXTURES / "model"))):
        with pytest.raises(UserError) as raised:
            function(path)
        assert str(raised.value) == f"folder must be a path, got {path!r}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.state_dict(), "network must be .*, got OrderedDict"),
        (torch.nn.Sequential, "network must be .*, got Sequential"),
        (lambda model: model.to("meta"), "network must have weights"),
        (lambda model: setattr(model, "hierarchy", ["a"]) or model, r"hierarchy must be .*, got \['a'\]"),
        (lambda model: model.hierarchy.update(coarse={"a"}) or model, "JSON-serializable.*'hierarchy'"),
    ],
)
def test_save_rejects_invalid_network_and_writes_nothing(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        cfbcnn_timm.save(change(cfbcnn_timm.load(FIXTURES / "model")), tmp_path)
    assert not list(tmp_path.iterdir())


def test_load_rejects_truncated_and_pickled_weights(directory):
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(UserError, match="corrupt"):
        cfbcnn_timm.load(directory)
    weights.rename(directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights are never opened"):
        timm.create_model(f"local-dir:{directory}", pretrained=True)
