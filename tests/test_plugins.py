"""A user's own pooling, dataset, backbone and training loop."""

import os
import subprocess
import sys

import pytest
import timm
import torch
from conftest import ROOT

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.harness.plugins import Plugins
from cfbcnn_timm.harness.records import Record

PLUGIN = """
import timm, torch, cfbcnn_timm

@cfbcnn_timm.register_pooling("diagonal")
class DiagonalPooling(torch.nn.Module):
    def __init__(self, a_width, b_width, location_count, max_size):
        super().__init__()
        self.size = a_width

    def forward(self, a, b):
        return (a * b).mean(2)

@timm.models.register_model
def my_net(pretrained=False, num_classes=1000, in_chans=3, **kwargs):
    return timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), num_classes, in_chans, channels=(8,) * 4)

@cfbcnn_timm.register_dataset("my-data")
def load_data():
    generator = torch.Generator().manual_seed(0)
    return [(torch.rand(3, 32, 32, generator=generator), index % 4, index % 2) for index in range(24)]
"""
OPTIONS = {"recipe": "scratch", "epochs": 1, "image_size": 32}


def test_plugins_in_main_script_reach_profiling_subprocess(tmp_path):
    call = f"cfbcnn_timm.bench('my-data', only=['cfbcnn_my_net@diagonal'], split='paper', **{OPTIONS})"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", PLUGIN + call], cwd=tmp_path, env=environment, check=True)
    (record,) = Record.read_directory(tmp_path / "runs" / "bench")
    assert record.status == "ok" and record.recipe_cost.parameters > 0 and "--data my-data" in record.command


def test_plugin_option_serves_train_and_predict_and_enters_keys(image_directory, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "my_plugin.py").write_text(PLUGIN)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    try:
        main(
            [
                "train",
                "my-data",
                "--out",
                str(tmp_path / "m"),
                "--model",
                "bcnn_my_net@diagonal",
                *options,
                "--plugin",
                str(path),
            ]
        )
        main(["predict", str(tmp_path / "m"), str(image_directory), "--plugin", str(path)])
        assert len(capfd.readouterr().out.splitlines()) == 49
        plugins = Plugins.find_used("diagonal", ["my_net", "resnet18.tv_in1k"])
        hashes = plugins.hash_sources()
        path.write_text(PLUGIN.replace("mean(2)", "sum(2)"))
        assert len(hashes) == 2 and plugins.hash_sources() != hashes
    finally:
        cfbcnn_timm.models.pooling.POOLINGS.pop("diagonal", None)
    with pytest.raises(SystemExit):
        main(["predict", "m", "images", "--plugin", "no_such_module"])
    assert "cannot import no_such_module" in capfd.readouterr().err


@pytest.mark.parametrize("function", ["register_pooling", "register_dataset"])
def test_built_in_and_invalid_names_are_rejected(function):
    for name in ({"register_pooling": "full", "register_dataset": "cub"}[function], "a+b", len):
        with pytest.raises(UserError, match="name must be"):
            getattr(cfbcnn_timm, function)(name)


def test_model_from_own_loop_gets_class_names_and_survives_hub_round_trip(image_directory, tmp_path, monkeypatch):
    network = timm.create_model("cfbcnn", backbones=["test_resnet"] * 2, img_size=32, num_classes=2).eval()
    with pytest.raises(UserError, match="set_class_names"):
        cfbcnn_timm.predict(network, image_directory)
    for names in (["a"], "ab", ["a", "a"], [0, 1], {"a", "b"}):
        with pytest.raises(UserError, match="fine must"):
            network.set_class_names(names)
    network.set_class_names(["dotted", "striped"], coarse=["disc", "disc"])
    assert len(cfbcnn_timm.evaluate(network, image_directory / "disc").images) == 24

    cfbcnn_timm.save(network, tmp_path)
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(tmp_path / filename))
    downloaded, x = timm.create_model("hf-hub:user/model", pretrained=True).eval(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(downloaded(x), network(x))
    assert next(cfbcnn_timm.predict(downloaded, image_directory)).coarse == "disc"
