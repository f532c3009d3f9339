"""Scores of how well each row's label and features agree with those of the other rows."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import median_abs_deviation
from torch import Tensor

from ..inference.metrics import fit_temperature
from ..kernels.onednn import multiply_matrices
from .recipes import HeadFit

RIDGE_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # relative to the total variance
BLOCK_ROWS = 4096


def compute_residuals(features: Tensor, labels: np.ndarray) -> Iterator[Tensor]:
    """For each of `RIDGE_PENALTIES`, yield each row's one-hot label minus its scores from a fit to the other rows.

    A row's residual without it is its residual with it, divided by 1 - its leverage.
    """
    x = features - features.mean(0)
    y = x.new_zeros(len(x), int(labels.max()) + 1).scatter_(1, torch.from_numpy(labels)[:, None], 1)
    y -= y.mean(0)
    is_dual = len(x) < x.shape[1]
    eigenvalues, vectors = torch.linalg.eigh(multiply_matrices(x, x.T) if is_dual else x.T @ x)
    eigenvalues = eigenvalues.clamp_min(1e-12)
    # Rotate the features to the basis in which their Gram matrix is diagonal.
    if is_dual:
        x = vectors * eigenvalues.sqrt()
    else:
        for block in x.split(BLOCK_ROWS):
            block.copy_(multiply_matrices(block, vectors))
    moment = x.T @ y
    for penalty in RIDGE_PENALTIES:
        inverse = 1 / (eigenvalues + penalty * eigenvalues.sum() / len(x))
        leverages = torch.cat([block.square() @ inverse for block in x.split(BLOCK_ROWS)]) + 1 / len(x)
        yield torch.addmm(y, x, inverse[:, None] * moment, alpha=-1).div_(1 - leverages[:, None])


def score_labels(features: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's most probable class, and the probability that the best other class is a better label.

    The penalty is that of the least leave-one-out error. A class's only image cannot be checked, and scores 0.
    """
    targets, is_checkable = torch.from_numpy(labels)[:, None], np.bincount(labels)[labels] > 1
    if not is_checkable.any():
        return labels, np.zeros(len(labels))
    residuals = min(compute_residuals(features, labels), key=lambda residuals: float(residuals.norm()))
    logits = residuals.mul_(-HeadFit.gain)
    logits.scatter_(1, targets, own_logits := logits.gather(1, targets) + HeadFit.gain)
    temperature = fit_temperature(logits[is_checkable], labels[is_checkable])
    suggestions = np.where(is_checkable, logits.argmax(1).numpy(), labels)
    margins = logits.scatter_(1, targets, -torch.inf).amax(1) - own_logits[:, 0]
    return suggestions, (margins.double() / temperature).sigmoid().numpy() * is_checkable


def score_outliers(features: Tensor, labels: np.ndarray) -> np.ndarray:
    """Return how much less similar than the median each unit row is to the nearest mean of a class's other rows.

    The unit is a robust standard deviation. A class's only image scores 0.
    """
    targets, is_checkable = torch.from_numpy(labels), np.bincount(labels)[labels] > 1
    if not is_checkable.any():
        return np.zeros(len(labels))
    sums = features.new_zeros(int(labels.max()) + 1, features.shape[1]).index_add_(0, targets, features)
    products, norms = features @ sums.T, sums.norm(dim=1)
    own_products = products.gather(1, targets[:, None])
    own_norms = (norms[targets, None].square() - 2 * own_products + 1).clamp_min(1e-4).sqrt()  # without the row
    cosines = products.div_(norms).scatter_(1, targets[:, None], (own_products - 1) / own_norms).amax(1).numpy()
    deviation = max(median_abs_deviation(cosines[is_checkable], scale="normal"), 1e-3)
    return np.where(is_checkable, (np.median(cosines[is_checkable]) - cosines.astype(float)) / deviation, 0)
