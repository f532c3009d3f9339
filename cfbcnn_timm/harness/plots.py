"""The coordinates of the leaderboard's plots, which depend on no font or plotting library."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .bootstrap import Interval

LEFT, RIGHT, TOP, BOTTOM = 40, 350, 12, 252
INTERVAL_LEFT = 160  # after the labels of an interval plot
# The title of each cost, and its sign: -1 if higher is better.
COST_AXES = {
    "train_seconds": ("Training time (s)", 1),
    "infer_images_per_s": ("Inference (images/s)", -1),
    "peak_memory_mib": ("Training memory (MiB)", 1),
}
COLORS = {"linear": "#5f6b7a", "bcnn": "#b45f06", "cfbcnn": "#1f63b5", "peer": "#8a2b8f"}


class Point(NamedTuple):
    config: str
    setting: str
    accuracy: float
    interval: Interval | None
    cost: float


class Marker(NamedTuple):
    label: str
    color: str
    x: float
    y: float
    y_range: tuple[float, float] | None


class Plot(NamedTuple):
    title: str
    hardware: str
    markers: list[Marker]
    pareto_front: list[Marker]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]


class IntervalPlot(NamedTuple):
    caption: str
    intervals: dict[str, tuple[Interval, Interval]]  # in percentage points and in x coordinates, by label
    x_ticks: dict[int, float]


def find_pareto_front(accuracy: np.ndarray, cost: np.ndarray) -> list[int]:
    """Return the indices of the non-dominated points, by ascending cost."""
    indices: list[int] = []
    for index in np.lexsort((-accuracy, cost)):
        if not indices or accuracy[index] > accuracy[indices[-1]]:
            indices.append(int(index))
    return indices


def build_plot(axis: str, hardware: str, points: Sequence[Point]) -> Plot:
    """Plot accuracy against the cost `axis`, which is a key of `COST_AXES`."""
    title, sign = COST_AXES[axis]
    accuracy, cost = np.array([(point.accuracy, point.cost) for point in points]).T
    y_ticks = _select_linear_ticks([value for point in points for value in point.interval or [point.accuracy]])
    x_min, x_max = cost.min() / 1.25, cost.max() * 1.25

    def scale_x(value: float) -> float:
        return _interpolate(math.log(value), (math.log(x_min), math.log(x_max)), (LEFT, RIGHT))

    def scale_y(value: float) -> float:
        return _interpolate(value, (y_ticks[0], y_ticks[-1]), (BOTTOM, TOP))

    markers = [
        Marker(
            f"{point.config}, {point.setting}: {point.accuracy:.1f}",
            COLORS.get(point.config.partition("_")[0], "#000"),
            scale_x(point.cost),
            scale_y(point.accuracy),
            point.interval and (scale_y(point.interval.low), scale_y(point.interval.high)),
        )
        for point in points
    ]
    return Plot(
        title,
        hardware,
        markers,
        [markers[index] for index in find_pareto_front(accuracy, sign * cost)],
        {f"{value:,g}": scale_x(value) for value in _select_log_ticks(x_min, x_max)},
        {str(value): scale_y(value) for value in y_ticks if 0 <= value <= 100},
    )


def build_interval_plots(groups: Sequence[tuple[str, dict[str, Interval]]]) -> list[IntervalPlot]:
    """Plot each (caption, intervals by label), all on one scale that includes zero."""
    ticks = _select_linear_ticks([0, *(x for _, group in groups for interval in group.values() for x in interval)])

    def scale_x(value: float) -> float:
        return _interpolate(value, (ticks[0], ticks[-1]), (INTERVAL_LEFT, RIGHT))

    return [
        IntervalPlot(
            caption,
            {label: (interval, Interval(*map(scale_x, interval))) for label, interval in group.items()},
            {tick: scale_x(tick) for tick in ticks},
        )
        for caption, group in groups
        if group
    ]


def _interpolate(value: float, values: tuple[float, float], coordinates: tuple[float, float]) -> float:
    return round(float(np.interp(value, values, coordinates)), 1)


def _select_linear_ticks(values: Sequence[float]) -> range:
    """Return evenly spaced round numbers that enclose `values` with a margin."""
    step = next(step for step in (1, 2, 5, 10, 20, 50) if max(values) - min(values) <= 6 * step)
    return range(step * math.floor(min(values) / step - 0.2), step * math.ceil(max(values) / step + 0.2) + 1, step)


def _select_log_ticks(low: float, high: float) -> list[float]:
    """Return the densest series of round numbers that has at most six ticks in [`low`, `high`]."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    for factors in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
        ticks = [tick for power in powers for factor in factors if low <= (tick := factor * 10.0**power) <= high]
        if len(ticks) <= 6:
            break
    return ticks
