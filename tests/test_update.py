import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, have_equal_weights, write_images
from test_ridge import solve_least_squares

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.data.hierarchy import Hierarchy
from cfbcnn_timm.data.tensor_store import DeviceTensorStore
from cfbcnn_timm.models.class_statistics import ClassStatistics
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training.update import refit_classifier

pytestmark = pytest.mark.usefixtures("device")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_update_adds_class_and_images_and_keeps_old_classes(model_directory, unseen_image_directory, tmp_path):
    expected_files, old = read_files(model_directory), cfbcnn_timm.load(model_directory)
    write_images(tmp_path / "first", 12, shapes=["triangle"], textures=["checked"])
    main(["update", str(model_directory), str(tmp_path / "first"), "--out", str(tmp_path / "a")])
    write_images(tmp_path / "second", 3, seed=3, shapes=["disc"], textures=["dotted", "checked"])
    network = cfbcnn_timm.update(tmp_path / "a", tmp_path / "second", tmp_path / "b")
    assert read_files(model_directory) == expected_files and have_equal_weights(old.streams, network.streams)
    assert network.hierarchy["fine"] == [*old.hierarchy["fine"], "checked", "disc/checked"]
    assert network.hierarchy["coarse"][4:] == ["triangle", "disc"]
    assert network.get_class_statistics().image_counts == [15, 12, 12, 12, 12, 3]

    new_directory = write_images(tmp_path / "new", 5, seed=1, shapes=["triangle"], textures=["checked"])
    assert cfbcnn_timm.evaluate(network, new_directory).scores["fine_top1"] == 100
    before, after = (
        cfbcnn_timm.evaluate(model, unseen_image_directory).scores["fine_top1"] for model in (old, network)
    )
    assert after >= before - 5
    with pytest.raises(UserError, match="already trained on all 6 images"):
        cfbcnn_timm.update(network, tmp_path / "second", tmp_path / "c")


def test_refit_equals_regression_on_all_rows_if_means_are_the_rows(device):
    """With one image a class and a negligible penalty, the means lose nothing."""
    random, network = np.random.default_rng(0), cfbcnn_timm.load(ROOT / "tests/fixtures/77d8d82/model").to(device)
    x = random.normal(size=(6, network.head_hidden_size)).astype(np.float16).astype(float)
    old = torch.tensor(solve_least_squares(x[:4], np.arange(4), np.ones(4), 1e-3))
    network.head.fc.load_state_dict({"weight": 7 * old[:-1].T, "bias": 7 * old[-1] - 2})
    statistics = ClassStatistics(torch.tensor(x[:4]).half(), [1] * 4, [x.var(0).sum()], 1e-3, "")
    inputs, probes = DeviceTensorStore(torch.tensor(x[4:], device=device).float()), random.normal(size=(5, x.shape[1]))
    with torch.no_grad():
        refit_classifier(network, statistics, inputs, np.array([4, 5]), 6, DistributedContext())
        actual = network.cpu().head.fc(torch.tensor(probes).float())
    expected = 7 * np.c_[probes, np.ones(5)] @ solve_least_squares(x, np.arange(6), np.ones(6), 1e-3) - 2
    np.testing.assert_allclose(actual, expected, atol=0.01)
    np.testing.assert_array_equal(network.class_statistics.means, x)


def test_update_refuses_earlier_models_and_used_directories(model_directory, unseen_image_directory, tmp_path):
    with pytest.raises(UserError, match=r"earlier release.*run `cfbcnn train` once"):
        cfbcnn_timm.update(ROOT / "tests/fixtures/77d8d82/model", unseen_image_directory, tmp_path / "out")
    with pytest.raises(UserError, match="already holds a model"):
        cfbcnn_timm.update(model_directory, unseen_image_directory, model_directory)
    shutil.copytree(unseen_image_directory / "disc", tmp_path / "ambiguous")
    with pytest.raises(UserError, match="'dotted' could be disc/dotted or square/dotted"):
        cfbcnn_timm.update(model_directory, tmp_path / "ambiguous", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_new_classes_join_existing_ancestors():
    old = Hierarchy.from_paths([("Fruit", "Apple", "Gala"), ("Dairy", "Milk", "Whole")])
    new = old.add_classes([("gala",), ("apple", "Fuji"), ("Fruit", "Pear", "Bosc"), ("Salt",)])
    assert new.fine == ["Gala", "Whole", "Fuji", "Bosc", "Salt"] and len(old.fine) == 2
    assert new.coarse == ["Apple", "Milk", "Apple", "Pear", "Salt"]
    assert new.upper == [["Fruit", "Dairy", "Fruit", "Fruit", "Salt"]]
