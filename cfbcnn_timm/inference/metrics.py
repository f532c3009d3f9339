"""Metrics of a classifier's logits, and the temperature that calibrates them."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

CALIBRATION_BIN_COUNT = 15
UNKNOWN_FRACTION = 0.05  # of the images of known classes


def classify_outcomes(predictions: np.ndarray, targets: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Return a letter per prediction: "r" (correct), "s" (wrong within the coarse class) or "x" (outside it)."""
    return np.select([predictions == targets, parents[predictions] == parents[targets]], ["r", "s"], "x")


def compute_metrics(logits: Tensor, labels: np.ndarray, parents: np.ndarray) -> dict[str, float]:
    """Return percentages from logits (images, classes). The coarse prediction is the parent of the fine one."""
    top_labels = logits.topk(min(5, logits.shape[1])).indices.numpy()
    outcomes = classify_outcomes(logits.argmax(1).numpy(), labels, parents)
    is_correct, is_coarse_error = outcomes == "r", outcomes == "x"
    image_counts = np.bincount(labels)
    confidence = logits.softmax(1).amax(1).numpy()
    bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    fractions = {
        "fine_top1": is_correct.mean(),
        "fine_top5": (top_labels == labels[:, None]).any(1).mean(),
        "coarse_top1": (~is_coarse_error).mean(),
        "mean_per_class": (np.bincount(labels, is_correct)[image_counts > 0] / image_counts[image_counts > 0]).mean(),
        "mistakes_leaving_coarse": is_coarse_error.sum() / max(1, (~is_correct).sum()),
        "calibration_error": np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(labels),
    }
    return {name: round(100 * float(fraction), 2) for name, fraction in fractions.items()}


def fit_unknown_threshold(similarities: Tensor) -> float:
    """Return the value that a new known image falls below with probability `UNKNOWN_FRACTION`, given held-out ones.

    A new value is below the k-th smallest of n with probability k / (n + 1), which is Weibull's quantile.
    """
    return float(np.quantile(similarities.numpy(), UNKNOWN_FRACTION, method="weibull"))


def fit_temperature(logits: Tensor, labels: np.ndarray) -> float:
    """Return the divisor of `logits` that maximizes the likelihood of `labels`.

    Labels are smoothed by the rule of succession; otherwise a small set with no errors would give a confidence of 1.
    """
    targets = torch.from_numpy(labels)

    def compute_loss(log_temperature: float) -> float:
        return F.cross_entropy(logits / np.exp(log_temperature), targets, label_smoothing=1 / (len(labels) + 2)).item()

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-3, 3), method="bounded").x))
