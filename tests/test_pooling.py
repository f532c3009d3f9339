"""Each pooling against a reference written from its equations, one entry at a time."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from conftest import DEVICES
from hypothesis import given
from hypothesis import strategies as st

from cfbcnn_timm import UserError
from cfbcnn_timm.models.descriptor import BilinearDescriptor, compute_signed_root
from cfbcnn_timm.models.pooling import POOLINGS, mpncov
from cfbcnn_timm.models.readout import FeatureLayout

CHANNEL_COUNTS = st.integers(1, 23)


def create_maps(*widths, location_count=6):
    generator = np.random.default_rng(sum(widths))
    return [generator.normal(size=(width, location_count)) for width in widths]


def apply_pooling(module, a, b):
    output = module(torch.tensor(a)[None], torch.tensor(b)[None])[0].numpy()
    assert output.shape == (module.size,)
    return output


def average_outer_products(a, b):
    return sum(np.outer(a[:, index], b[:, index]) for index in range(a.shape[1])) / a.shape[1]


def list_group_channels(count, group_count):
    width = math.ceil(count / group_count)
    return [[(group * width + k) % count for k in range(width)] for group in range(group_count)]


@given(CHANNEL_COUNTS, CHANNEL_COUNTS)
def test_full_pooling_matches_mean_outer_product(m, n):
    a, b = create_maps(m, n)
    np.testing.assert_allclose(
        apply_pooling(POOLINGS["full"](m, n, 6, 1), a, b), average_outer_products(a, b).ravel(), atol=1e-12
    )


@given(CHANNEL_COUNTS, CHANNEL_COUNTS, st.integers(46, 300))
def test_grouped_pooling_matches_diagonal_blocks_and_uses_every_channel(m, n, max_size):
    a, b = create_maps(m, n)
    module = POOLINGS["grouped"](m, n, 6, max_size)
    rows, columns = list_group_channels(m, module.group_count), list_group_channels(n, module.group_count)
    blocks = [average_outer_products(a, b)[np.ix_(r, c)].ravel() for r, c in zip(rows, columns, strict=True)]
    np.testing.assert_allclose(apply_pooling(module, a, b), np.concatenate(blocks), atol=1e-12)
    assert module.size <= max_size
    assert set(np.ravel(rows)) == set(range(m)) and set(np.ravel(columns)) == set(range(n))


@given(CHANNEL_COUNTS, CHANNEL_COUNTS, st.integers(2, 41))
def test_compact_pooling_matches_count_sketch_of_full_matrix(m, n, size):
    a, b = create_maps(m, n)
    module = POOLINGS["compact"](m, n, 6, size)
    expected = np.zeros(size)
    for (i, j), product in np.ndenumerate(average_outer_products(a, b)):
        bucket = int(module.a.bucket[i] + module.b.bucket[j]) % size
        expected[bucket] += int(module.a.sign[i] * module.b.sign[j]) * product
    np.testing.assert_allclose(apply_pooling(module, a, b), expected, atol=1e-10)


def test_compact_pooling_preserves_inner_products():
    a, b = map(np.abs, create_maps(64, 48))
    exact, sketch = average_outer_products(a, b).ravel(), apply_pooling(POOLINGS["compact"](64, 48, 6, 8192), a, b)
    assert sketch @ sketch == pytest.approx(exact @ exact, rel=0.1)


@pytest.mark.parametrize(("m", "n", "max_size"), [(3, 4, 28), (8, 8, 80), (7, 5, 50)])
@pytest.mark.parametrize(("iteration_count", "tolerance"), [(mpncov.ITERATION_COUNT, 0.05), (15, 1e-8)])
def test_mpncov_pooling_matches_matrix_square_root(monkeypatch, m, n, max_size, iteration_count, tolerance):
    monkeypatch.setattr(mpncov, "ITERATION_COUNT", iteration_count)
    a, b = create_maps(m, n, location_count=40)
    module = POOLINGS["mpncov"](m, n, 40, max_size)
    expected = []
    for rows, columns in zip(*[list_group_channels(width, module.group_count) for width in (m, n)], strict=True):
        x = np.concatenate([a[rows], b[columns]])
        expected.append(scipy.linalg.sqrtm(average_outer_products(x, x))[np.triu_indices(len(x))])
    np.testing.assert_allclose(apply_pooling(module, a, b), np.concatenate(expected), atol=tolerance)


@pytest.mark.parametrize(("widths", "group_counts"), [((5, 130), [1, 2]), ((128, 3), [2, 1])])
def test_covariance_descriptor_matches_roots_of_weighted_covariances(monkeypatch, widths, group_counts):
    monkeypatch.setattr(mpncov, "ITERATION_COUNT", 15)
    streams, weights = create_maps(*widths, location_count=400), np.random.default_rng(0).uniform(0.1, 3, 400)
    layout = FeatureLayout([2 * widths[0] + 1, widths[1]], (0,), "attention")
    descriptor, expected = BilinearDescriptor("covariance", layout, 400, 65536), []
    for x, group_count in zip(streams, group_counts, strict=True):
        roots = [
            scipy.linalg.sqrtm(np.cov(x[rows], aweights=weights, bias=True))[np.triu_indices(len(rows))]
            for rows in list_group_channels(len(x), group_count)
        ]
        expected.append(np.concatenate(roots) / np.linalg.norm(roots))
    x = torch.tensor(np.concatenate([streams[0] + 3, streams[0], weights[None], streams[1] - 2])).view(1, -1, 20, 20)
    assert descriptor.part_sizes == list(map(len, expected))
    np.testing.assert_allclose(descriptor(x)[0], 16 / 2**0.5 * np.concatenate(expected), atol=1e-3)


def test_spatial_pooling_sums_outer_products_over_channels():
    a, b = create_maps(5, 5)
    expected = sum(np.outer(a[channel], b[channel]) for channel in range(5))
    np.testing.assert_allclose(apply_pooling(POOLINGS["spatial"](5, 5, 6, 1), a, b), expected.ravel())
    with pytest.raises(UserError, match="equal channel counts"):
        POOLINGS["spatial"](5, 4, 6, 1)


def test_descriptor_pools_every_pair_of_three_streams():
    streams = create_maps(2, 3, 4)
    y = np.concatenate([average_outer_products(streams[i], streams[j]).ravel() for i, j in [(0, 1), (0, 2), (1, 2)]])
    z = np.sign(y) * np.sqrt(np.abs(y))
    x = torch.tensor(np.concatenate(streams)).view(1, 9, 2, 3)
    descriptor = BilinearDescriptor("full", FeatureLayout([2, 3, 4]), 6, 99)
    np.testing.assert_allclose(descriptor(x)[0], 16 * z / np.linalg.norm(z), atol=0.01)


@given(st.floats(-1e6, 1e6))
def test_signed_root_matches_exact_root_with_bounded_derivative(value):
    y = torch.tensor(value, dtype=torch.float64, requires_grad=True)
    z = compute_signed_root(y)
    z.backward()
    assert z.item() == pytest.approx(math.copysign(math.sqrt(abs(value)), value), abs=0.004)
    assert 0 < y.grad <= 100


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("scales", [(0, 0), (0, 1), (1, 1), (1e-4, 1e-4), (2e3, 2e3)])
def test_descriptor_values_and_gradients_are_finite(scales, pooling, dtype, device):
    x = torch.cat([scale * torch.randn(2, 16, 3, 3) for scale in scales], dim=1).to(device, dtype).requires_grad_()
    descriptor = BilinearDescriptor(pooling, FeatureLayout([16, 16]), 9, 128).to(device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        logits = torch.nn.Linear(descriptor.size, 4, device=device)(descriptor(x))
    torch.nn.functional.cross_entropy(logits.float(), torch.tensor([0, 1], device=device)).backward()
    assert logits.isfinite().all() and x.grad.isfinite().all()
