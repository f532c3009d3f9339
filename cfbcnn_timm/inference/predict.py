"""Classify images, as a stream."""

from collections.abc import Iterator
from typing import Any

from .predictions import Prediction
from .predictor import Model, Predictor


def predict(
    model: Model, images: Any, *, top_k: int = 1, min_confidence: float = 0.0, precision: str = "auto"
) -> Iterator[Prediction]:
    """Load `model`, and return an iterator of what `Predictor.predict` gives. For repeated calls, keep a `Predictor`.

    Raises:
        UserError: If the model or an argument is invalid.
    """
    return Predictor(model, precision=precision).iterate_predictions(images, top_k, min_confidence)
