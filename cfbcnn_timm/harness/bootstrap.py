"""Per-image outcomes, and confidence intervals for an accuracy or a difference."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..data.splits import group_indices_by_label
from ..inference.metrics import classify_outcomes
from .records import Outcomes

RESAMPLE_COUNT = 2000


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def encode_outcomes(predictions: np.ndarray, labels: np.ndarray, parents: np.ndarray, groups: np.ndarray) -> Outcomes:
    """Encode `predictions`. `groups` is each image's near-duplicate group, and `parents` each class's coarse class."""
    letters = classify_outcomes(predictions, labels, parents)
    has_siblings = (np.bincount(parents)[parents] > 1)[labels]

    def join_groups(mask: np.ndarray) -> str:
        return " ".join("".join(letters[mask][indices]) for indices in group_indices_by_label(groups[mask]))

    return Outcomes(siblings=join_groups(has_siblings), others=join_groups(~has_siblings))


def bootstrap_paired_difference(
    first: Mapping[int, str], second: Mapping[int, str], letter: str = "r"
) -> Interval | None:
    """Return the rate of `letter` in `first` minus that in `second`, and its 95% interval, in percentage points.

    Both map seeds to outcomes. A seed is skipped unless both have the same groups.
    """
    runs = []
    for seed in sorted(first.keys() & second.keys()):
        a, b = first[seed].split(), second[seed].split()
        if a and list(map(len, a)) == list(map(len, b)):
            runs.append(np.array([(x.count(letter) - y.count(letter), len(x)) for x, y in zip(a, b, strict=True)]))
    return _bootstrap_mean(runs)


def bootstrap_accuracy(outcomes: Mapping[int, str]) -> Interval | None:
    """Return the top-1 accuracy of the seeds' `outcomes` and its 95% interval, in percent."""
    runs = [[(group.count("r"), len(group)) for group in outcomes[seed].split()] for seed in sorted(outcomes)]
    return _bootstrap_mean([np.array(run) for run in runs if run])


def _bootstrap_mean(runs: list[np.ndarray]) -> Interval | None:
    """Each of `runs` is a seed's (sum, size) for each group. Groups and seeds are resampled."""
    if not runs:
        return None
    # RandomState generates the same numbers in every NumPy release, which keeps the published files reproducible.
    run_indices = np.random.RandomState(0).randint(len(runs), size=(len(runs), RESAMPLE_COUNT))
    means = np.take_along_axis(np.stack([_resample_groups(run) for run in runs]), run_indices, 0).mean(0)
    low, high = 100 * np.percentile(means, [2.5, 97.5])
    return Interval(100 * float(np.mean([run[:, 0].sum() / run[:, 1].sum() for run in runs])), low, high)


def _resample_groups(run: np.ndarray) -> np.ndarray:
    """Map (sum, size) per group to the mean per resample. The group sizes determine the seed."""
    generator = np.random.RandomState(zlib.crc32(run[:, 1].astype("<i4").tobytes()))
    samples = (generator.randint(len(run), size=len(run)) for _ in range(RESAMPLE_COUNT))
    sums = np.stack([np.bincount(indices, minlength=len(run)) @ run for indices in samples])
    return sums[:, 0] / sums[:, 1]
