"""The training curves in a model directory's `training.json`."""

from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from ..runtime.errors import UserError

SUMMARY_FILE = "training.json"


class EpochMetrics(BaseModel):
    stage: int
    description: str
    loss: FiniteFloat


class TrainingSummary(BaseModel):
    metrics: list[EpochMetrics] = []


class LossCurve(NamedTuple):
    title: str
    losses: list[float]  # of each epoch


def read_loss_curves(model: Any) -> list[LossCurve]:
    """Return a curve for each stage that has epochs, if `model` is a directory that `train` wrote."""
    if not isinstance(model, str | Path) or not (path := Path(model, SUMMARY_FILE)).is_file():
        return []
    try:
        metrics = TrainingSummary.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf")).metrics
    except ValidationError as error:
        raise UserError(f"{path} is corrupt ({error.errors()[0]['msg']})") from error
    stages = groupby(metrics, lambda row: f"Stage {row.stage}, {row.description}")
    return [LossCurve(title, [row.loss for row in rows]) for title, rows in stages]
