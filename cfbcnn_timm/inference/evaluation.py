"""The result of scoring a model on labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..data.dataset import DatasetSplit
from ..data.hierarchy import Hierarchy
from .training_summary import LossCurve

METRIC_TITLES = {
    "fine_top1": "Fine accuracy",
    "coarse_top1": "Coarse accuracy",
    "fine_top5": "Fine top-5 accuracy",
    "mean_per_class": "Mean per-class accuracy",
    "mistakes_leaving_coarse": "Errors outside the coarse class",
    "calibration_error": "Expected calibration error",
}


@dataclass(frozen=True)
class Evaluation:
    """`scores` are percentages. `predicted` and `confidence` have an entry for each of `images`."""

    name: str
    scores: dict[str, float]
    hierarchy: Hierarchy
    images: DatasetSplit
    predicted: np.ndarray
    confidence: np.ndarray
    notes: list[str]
    loss_curves: Sequence[LossCurve] = ()

    @property
    def per_class(self) -> pd.DataFrame:
        """Each class's image count, recall and precision (percent), in hierarchy order and indexed by label."""
        hierarchy, labels = self.hierarchy, self.images.labels
        image_counts, prediction_counts, correct_counts = (
            pd.Series(np.bincount(values, minlength=len(hierarchy.fine)))
            for values in (labels, self.predicted, labels[labels == self.predicted])
        )
        columns = {"coarse": hierarchy.coarse, "fine": hierarchy.fine, "images": image_counts}
        recall, precision = 100 * correct_counts / image_counts, 100 * correct_counts / prediction_counts
        table = pd.DataFrame(columns | {"recall": recall, "precision": precision})
        return table.iloc[np.lexsort(hierarchy.get_levels(len(hierarchy.upper) + 2)[::-1])]

    def __str__(self) -> str:
        lines = [f"{title:38}{self.scores[name]:5.1f}%" for name, title in METRIC_TITLES.items()]
        return "\n".join([f"{self.name}: {len(self.images):,} images", *lines, *self.notes])
