"""Batches of indices."""

import numpy as np


def split_into_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Return consecutive batches of `batch_size` indices. The last one may be shorter."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
