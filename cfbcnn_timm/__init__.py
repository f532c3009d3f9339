"""Coarse-to-fine bilinear CNNs. Importing this package registers its models with timm."""

from importlib import import_module
from typing import Any

from .models import registry as _registry  # noqa: F401
from .models.join import join
from .models.pooling import register_pooling
from .models.serialization import load, save
from .runtime.errors import UserError

__all__ = [
    "RECIPES",
    "Predictor",
    "UserError",
    "audit",
    "bench",
    "evaluate",
    "explain",
    "export",
    "export_int8",
    "join",
    "load",
    "predict",
    "register_dataset",
    "register_pooling",
    "save",
    "train",
    "update",
]

# These bring in datasets, pandas or accelerate, so they are imported on first use.
_LAZY_EXPORT_MODULES = {
    "RECIPES": "training.recipes",
    "train": "training.train",
    "update": "training.update",
    "audit": "training.audit",
    "bench": "harness.runner",
    "register_dataset": "data.sources",
    "Predictor": "inference.predictor",
    "predict": "inference.predict",
    "evaluate": "inference.evaluate",
    "explain": "inference.grad_cam",
    "export": "inference.onnx_export",
    "export_int8": "inference.quantization",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
