"""The stage numbers, time estimate and per-epoch metrics of one model's training."""

import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from .config import TrainingConfig
from .recipes import HeadFit, Phase

METRIC_COLUMNS = ("stage", "epoch", "loss", "lr", "images_per_s", "head_lr", "description")
TYPICAL_STAGE_COUNT = 4  # of a stream, each with about the same cost


def estimate_work(step: HeadFit | Phase, config: TrainingConfig, stream_count: int) -> float:
    """Return the cost of `step`, in forward passes of one stream over the training images."""
    if isinstance(step, HeadFit):
        return step.views * stream_count
    trained_fraction = min(1, step.stages / TYPICAL_STAGE_COUNT)
    frozen_pass_count = min(step.epochs, config.recipe.views or step.epochs)
    # A backward pass costs two forward passes.
    pass_count = 3 * trained_fraction * step.epochs * stream_count + (1 - trained_fraction) * frozen_pass_count
    return config.tuning_scale**2 * pass_count


class TrainingProgress:
    """A stage is a recipe step, identified by its key, so a step that is loaded a second time keeps its number."""

    def __init__(self, log_metrics: Callable[[dict[str, Any], int], None]) -> None:
        self.planned_work: list[float] = []
        self.stage_metrics: dict[str, list[dict[str, Any]]] = {}
        self.log_metrics, self.start_time = log_metrics, time.perf_counter()
        self.key, self.description = "", ""
        self.loaded_fractions: dict[int, float] = {}  # by stage index, of the work that an earlier run finished

    @property
    def stage_index(self) -> int:
        return list(self.stage_metrics).index(self.key)

    @property
    def title(self) -> str:
        if not self.key:
            return "descriptors"
        stage_count = max(len(self.planned_work), len(self.stage_metrics))
        return f"stage {self.stage_index + 1} of {stage_count}, {self.description}"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A row of `METRIC_COLUMNS` for each epoch."""
        return [row for rows in self.stage_metrics.values() for row in rows]

    def start_plan(self, planned_work: list[float]) -> None:
        """Start the clock. `planned_work` has the relative cost of each stage."""
        self.planned_work, self.start_time = planned_work, time.perf_counter()

    def start_stage(self, key: str, description: str, metrics: list[dict[str, float]], loaded_fraction: float) -> None:
        """`metrics` and `loaded_fraction` come from the step's checkpoint."""
        self.key, self.description = key, description
        if key not in self.stage_metrics:
            self.stage_metrics[key] = []
            self.loaded_fractions[self.stage_index] = loaded_fraction
            for values in metrics:
                self.add_epoch(values)

    def add_epoch(self, values: dict[str, float]) -> None:
        self.stage_metrics[self.key].append({"stage": self.stage_index + 1, **values, "description": self.description})
        scalars = {f"stage {self.stage_index + 1}/{name}": value for name, value in values.items() if name != "epoch"}
        self.log_metrics(scalars, len(self.metrics))

    def format_estimate(self, stage_fraction: float) -> str:
        """Extrapolate this run's total time from the work done, with `stage_fraction` of the current stage."""
        finished = [1.0] * self.stage_index + [stage_fraction]
        loaded_work = sum(work * self.loaded_fractions.get(i, 0) for i, work in enumerate(self.planned_work))
        finished_work = sum(work * fraction for work, fraction in zip(self.planned_work, finished, strict=False))
        if finished_work <= loaded_work:
            return "total time unknown"
        ratio = (sum(self.planned_work) - loaded_work) / (finished_work - loaded_work)
        return f"about {tqdm.format_interval(ratio * (time.perf_counter() - self.start_time))} in all"
