import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import Workbench
from hypothesis import given
from hypothesis import strategies as st

from cfbcnn_timm.data.augmentation import AUGMENTATION_PARAMETER_COUNT, Augmentation, Augmenter
from cfbcnn_timm.data.sampling import build_batch_schedule


def test_epochs_balance_classes_and_views_are_new_or_cycled(device, image_directory, tmp_path):
    sampler, indices = Workbench(image_directory, tmp_path).create_trainer().create_sampler(), np.r_[0:12, 12:15, 24]
    epochs = sampler.sample_epoch_indices(indices, 3, 0, "x")
    assert np.sort(epochs).tolist() == [indices.tolist()] * 3
    balanced = sampler.sample_epoch_indices(indices, 60, 1, "x")
    assert np.bincount(sampler.images.split.labels[balanced.ravel()]) == pytest.approx([320] * 3, rel=0.08)
    views, rows = sampler.assign_views(balanced[:3], 0, "x")
    assert len(views.parameters.get_batch(rows.ravel()).unique(dim=0)) == rows.size
    views, rows = sampler.assign_views(epochs, 3, "x")
    assert len(set(rows.ravel())) == rows.size and np.array_equal(views.image_indices[rows], epochs)


@given(st.integers(1, 70), st.integers(1, 33), st.integers(1, 4), st.integers(1, 3))
def test_batch_schedule_weights_each_row_once(row_count, batch_size, world_size, accumulation_steps):
    options = {"world_size": world_size, "accumulation_steps": accumulation_steps}
    shards = [
        build_batch_schedule(np.arange(row_count), batch_size, rank=rank, **options) for rank in range(world_size)
    ]
    rows, weights = (np.hstack(arrays) for arrays in zip(*shards, strict=True))
    assert sorted(rows[weights > 0]) == list(range(row_count)) and shards[0][0].shape[1] % accumulation_steps == 0
    np.testing.assert_allclose(weights.sum(1), 1, rtol=1e-5)
    assert (weights > 0).sum(1).max() <= batch_size


def test_augmenter_geometry_matches_flip_rotation_and_crop(device):
    pixels = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8, device=device)
    image = pixels.permute(0, 3, 1, 2).float()
    cases = [
        (Augmentation(), None, image),
        (Augmentation(zoom=(1, 1)), 5, image.flip(3)),
        (Augmentation(zoom=(1, 1), flip=False), 5, image),
        (Augmentation(zoom=(1, 1), degrees=90), 4, image.rot90(1, (2, 3))),
        (Augmentation(zoom=(0.5, 0.5)), 2, F.interpolate(image, 32, mode="bilinear")[..., 8:24, 16:]),
    ]
    for augmentation, index, expected in cases:
        parameters = torch.zeros(1, AUGMENTATION_PARAMETER_COUNT, device=device)
        if index is not None:
            parameters[0, index] = 1
        torch.testing.assert_close(
            Augmenter(augmentation, (16, 16), device)(pixels, parameters), expected, atol=2e-3, rtol=0
        )


def test_view_is_independent_of_its_batch(device):
    pixels = torch.randint(256, (4, 20, 20, 3), dtype=torch.uint8, device=device)
    parameters = torch.rand(4, AUGMENTATION_PARAMETER_COUNT, device=device) * 2 - 1
    augment = Augmenter(Augmentation(), (16, 12), device)
    views = augment(pixels, parameters)
    torch.testing.assert_close(views[2:3], augment(pixels[2:3], parameters[2:3]), atol=1e-2, rtol=0)
    assert views.shape == (4, 3, 16, 12) and 0 <= views.min() < views.max() <= 255
