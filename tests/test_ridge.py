import numpy as np
import pytest
import torch
from conftest import Workbench
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cfbcnn_timm.data.tensor_store import DeviceTensorStore
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training import ridge


def solve_least_squares(x, targets, weights, penalty):
    """Return the reference solution, with the bias in the last row."""
    (row_count, width), class_count = x.shape, targets.max() + 1
    variance = np.average(((x - np.average(x, 0, weights)) ** 2).sum(1), weights=weights)
    scale = np.sqrt(weights)[:, None]
    design = np.vstack([scale * np.c_[x, np.ones(row_count)], np.sqrt(penalty * variance) * np.eye(width, width + 1)])
    return np.linalg.lstsq(design, np.vstack([scale * np.eye(class_count)[targets], np.zeros((width, class_count))]))[0]


def solve_ridge(x, targets, weights, penalty, device):
    store = DeviceTensorStore(torch.tensor(x, device=device))
    weight, bias = ridge.solve_ridge(store, targets, targets.max() + 1, weights, penalty, DistributedContext())
    return torch.cat([weight, bias[None]]).cpu().numpy()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(3, 40), st.integers(1, 60), st.sampled_from([8, 3072]))
def test_exact_solvers_match_least_squares(device, monkeypatch, row_count, width, max_block_rows):
    monkeypatch.setattr(ridge, "MAX_BLOCK_ROWS", max_block_rows)  # the dual, if `width` exceeds it
    monkeypatch.setattr(ridge, "TILE_ROWS", 17)
    monkeypatch.setattr(ridge, "COLUMN_BLOCK_SIZE", 25)
    random = np.random.default_rng(row_count)
    x, targets, weights = (
        random.normal(2, 1, (row_count, width)),
        np.arange(row_count) % 3,
        random.uniform(0.5, 2, row_count),
    )
    problem, inputs = (x, targets, weights / weights.mean(), 0.5), np.c_[x, np.ones(row_count)]
    np.testing.assert_allclose(
        inputs @ solve_ridge(*problem, device), inputs @ solve_least_squares(*problem), atol=2e-3
    )


@pytest.mark.parametrize("block_count", [2, 6])
def test_shipped_iteration_count_approaches_least_squares(device, monkeypatch, block_count):
    """Two noisy views of each image, with a decaying spectrum and the penalty of `deep`."""
    monkeypatch.setattr(ridge, "MAX_BLOCK_ROWS", 480 // block_count)
    monkeypatch.setattr(ridge, "MAX_EXACT_ROWS", 0)
    random, spectrum = np.random.default_rng(0), np.arange(1, 801) ** -0.5
    labels = np.arange(540) % 12
    images = 0.25 * random.normal(size=(12, 800))[labels] + random.normal(size=(540, 800))
    x = np.vstack([images[:240], images[:240] + 0.7 * random.normal(size=(240, 800))]) * spectrum
    problem, unseen = (x, np.tile(labels[:240], 2), np.ones(480), 0.06), np.c_[images[240:] * spectrum, np.ones(300)]
    actual, expected = unseen @ solve_ridge(*problem, device), unseen @ solve_least_squares(*problem)
    actual_accuracy, expected_accuracy = (np.mean(scores.argmax(1) == labels[240:]) for scores in (actual, expected))
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)
    assert actual_accuracy == pytest.approx(expected_accuracy, abs=0.02) and 0.5 < expected_accuracy < 0.99


@pytest.mark.parametrize(("max_rows", "row_count"), [(10, 48), (100, 96), (999, 144)])
def test_large_datasets_get_fewer_views(image_directory, tmp_path, monkeypatch, max_rows, row_count):
    monkeypatch.setattr(ridge, "MAX_AUGMENTED_ROWS", max_rows)
    sampler = Workbench(image_directory, tmp_path).create_trainer().create_sampler()
    assert ridge.select_ridge_samples(sampler, 3, 0)[1].tolist() == list(range(row_count))
