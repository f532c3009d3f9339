"""The paper's random split, per-class samples, and folds that keep groups of images together."""

import numpy as np

FOLD_COUNT = 5


def group_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def sample_test_mask(labels: np.ndarray, seed: int, fraction: float = 0.3) -> np.ndarray:
    """Return a mask of a random `fraction` of each class."""
    random = np.random.default_rng(seed)
    mask = np.zeros(len(labels), dtype=bool)
    for indices in group_indices_by_label(labels):
        mask[random.permutation(indices)[: round(fraction * len(indices))]] = True
    return mask


def sample_per_class(labels: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return the indices of up to `max_count` random images of each class."""
    random = np.random.default_rng(seed)
    samples = [random.permutation(indices)[:max_count] for indices in group_indices_by_label(labels)]
    return np.sort(np.concatenate(samples))


def assign_folds(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's fold, such that no group is divided and each class is spread evenly.

    A group with more than half of a class gets -1 and is never held out. No fold holds out a whole class.
    """
    group_folds: dict[int, int] = {}
    fold_sizes = np.zeros(FOLD_COUNT)
    for indices in group_indices_by_label(labels):
        class_fold_sizes, class_groups = np.zeros(FOLD_COUNT), groups[indices]
        for members in sorted(group_indices_by_label(class_groups), key=len, reverse=True):
            group = class_groups[members][0]
            # A group that spans classes keeps the fold that it got first.
            fold = group_folds.setdefault(group, int(np.lexsort((fold_sizes, class_fold_sizes))[0]))
            if fold < 0 or 2 * len(members) > len(indices) or class_fold_sizes[fold] + len(members) == len(indices):
                group_folds[group] = -1
            else:
                class_fold_sizes[fold] += len(members)
                fold_sizes[fold] += len(members)
    return np.array([group_folds[group] for group in groups])
