import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfbcnn_timm.data import scenes, splits

class_sizes = st.lists(st.integers(1, 30), min_size=1, max_size=8)


@given(class_sizes, st.integers(0, 99))
def test_random_split_is_stratified_and_seeded(sizes, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    mask = splits.sample_test_mask(labels, seed)
    assert np.abs(np.bincount(labels, mask) - 0.3 * np.array(sizes)).max() <= 0.5
    assert np.array_equal(mask, splits.sample_test_mask(labels, seed))


@given(class_sizes, st.integers(1, 9), st.booleans())
def test_folds_keep_groups_together_and_classes_in_training(sizes, scene_count, is_within_class):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    groups = is_within_class * labels * scene_count + np.random.default_rng(0).integers(scene_count, size=len(labels))
    folds = splits.assign_folds(groups, labels)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(splits.FOLD_COUNT))


def test_shots_of_one_scene_are_grouped(monkeypatch):
    monkeypatch.setattr(scenes, "MAX_CLUSTERED_IMAGES", 12)  # half of the images take the path of very large classes
    palettes = torch.randint(256, (12, 6, 3), dtype=torch.uint8)
    originals = palettes[torch.arange(12)[:, None, None], torch.randint(6, (12, 40, 40))]
    shots = torch.stack(
        [scene[shift : shift + 30, shift : shift + 30] for scene in originals for shift in (0, 3, 6, 9)]
    )
    groups = scenes.cluster_signatures(
        scenes.compute_color_signatures(shots).numpy(), np.repeat([0, 1], 24), np.arange(48)
    )
    assert (groups.reshape(12, 4) == groups[::4, None]).all() and len(set(groups)) == 12


def test_products_on_white_still_give_holdout():
    pixels = torch.full((20, 40, 40, 3), 255, dtype=torch.uint8)
    pixels[:, :8, :8] = torch.randint(256, (20, 1, 1, 3), dtype=torch.uint8)
    labels = np.repeat([0, 1], 10)
    groups = scenes.cluster_signatures(scenes.compute_color_signatures(pixels).numpy(), labels, np.arange(20))
    assert (splits.assign_folds(groups, labels) == 0).sum() >= 2
