"""An image's predicted classes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.hierarchy import Hierarchy


@dataclass(frozen=True)
class ClassProbability:
    fine: str
    coarse: str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    """`fine` is None if its probability is below `min_confidence`; then `confidence` is that of `coarse`.

    An image that cannot be read has an `error` and no class. `path` is None for an image in memory.
    `is_unknown` is whether the image seems to be of none of the classes, or None if the model has no threshold.
    """

    path: str | None
    fine: str | None = None
    coarse: str | None = None
    confidence: float | None = None
    top: tuple[ClassProbability, ...] = ()
    error: str | None = None
    is_unknown: bool | None = None


def select_classes(
    probabilities: Tensor, hierarchy: Hierarchy, top_k: int, min_confidence: float
) -> Iterator[tuple[str | None, str, float, tuple[ClassProbability, ...]]]:
    """Yield (fine, coarse, confidence, top) for each row of the fine probabilities (images, classes)."""
    coarse_names = list(dict.fromkeys(hierarchy.coarse))
    coarse_probabilities = probabilities.new_zeros(len(probabilities), len(coarse_names))
    coarse_probabilities.index_add_(1, torch.from_numpy(hierarchy.parents), probabilities)
    for fine_row, coarse_row in zip(probabilities, coarse_probabilities, strict=True):
        values, labels = fine_row.topk(min(top_k, len(fine_row)))
        top = tuple(
            ClassProbability(hierarchy.fine[label], hierarchy.coarse[label], value)
            for value, label in zip(values.tolist(), labels.tolist(), strict=True)
        )
        if top[0].confidence >= min_confidence:
            yield top[0].fine, top[0].coarse, top[0].confidence, top
        else:
            yield None, coarse_names[int(coarse_row.argmax())], min(1.0, float(coarse_row.max())), top
