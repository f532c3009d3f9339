"""Type and range checks for the arguments of the public functions, and for the fields of recipes."""

import math
import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from .errors import UserError

MAX_IMAGE_SIZE = 2048
# Each mode in the terms of timm's data configuration.
RESIZE_MODES: dict[str, dict[str, Any]] = {
    "squash": {"crop_mode": "squash", "crop_pct": 1.0},
    "crop": {"crop_mode": "center", "crop_pct": 0.875},
}

type Rule = tuple[str, Callable[[Any], bool]]  # a description of the valid values, and their predicate


def _is_integer(value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, item_type) for item in value)


def _is_image_size(value: Any) -> bool:
    sides = value if isinstance(value, list | tuple) else (value, value)
    return len(sides) == 2 and all(_is_integer(side, 1, MAX_IMAGE_SIZE) for side in sides)


def _is_input_stats(value: Any) -> bool:
    stats = np.array(value, dtype=object)
    if not _is_list_of(value, object) or stats.ndim != 3 or stats.shape[1] != 2:
        return False
    return all(isinstance(x, Real) and math.isfinite(x) for x in stats.flat) and all(stats[:, 1].flat)


def _is_available_device(value: Any) -> bool:
    try:
        torch.empty(0, device=value)
    except (AssertionError, ImportError, RuntimeError, TypeError):
        return False
    return True


_COUNT: Rule = ("a non-negative integer", lambda value: _is_integer(value, 0))
_SIZE: Rule = ("a positive integer", lambda value: _is_integer(value, 1))
_RATE: Rule = ("a number in [0, 1]", lambda value: isinstance(value, Real) and 0 <= float(value) <= 1)
_MAGNITUDE: Rule = ("a non-negative number", lambda value: isinstance(value, Real) and 0 <= float(value) < math.inf)
_NAME: Rule = ("a string", lambda value: isinstance(value, str))
_PATH: Rule = ("a path", lambda value: isinstance(value, str | os.PathLike) and "\0" not in str(value))
RULES: dict[str, Rule] = {
    **dict.fromkeys(["num_classes", "hidden_size", "seed", "stages", "views", "tuning_size"], _COUNT),
    **dict.fromkeys(["linear_hidden", "bilinear_hidden", "spatial_hidden"], _COUNT),
    **dict.fromkeys(["top_k", "per_class"], _SIZE),
    **dict.fromkeys(["in_chans", "descriptor_size", "epochs", "accumulate", "coarse_level", "batch_size"], _SIZE),
    **dict.fromkeys(["drop_rate", "drop_path_rate", "dropout", "label_smoothing", "min_confidence"], _RATE),
    **dict.fromkeys(["coarse_backbone", "fine_backbone", "pooling", "global_pool", "optimizer", "precision"], _NAME),
    **dict.fromkeys(["folder", "cache_dir", "out", "report", "hierarchy_path"], _PATH),
    **dict.fromkeys(["lr", "head_lr", "weight_decay", "ridge", "gain", "balance"], _MAGNITUDE),
    **dict.fromkeys(["degrees", "light", "tint"], _MAGNITUDE),
    "layer_decay": _RATE,
    "locator": _NAME,
    "aspect": ("a positive number", _is_positive),
    "zoom": (
        "two positive numbers",
        lambda value: _is_list_of(value, Real) and len(value) == 2 and all(map(_is_positive, value)),
    ),
    "append_pooled": ("True or False", lambda value: isinstance(value, bool)),
    "resize_mode": (
        " or ".join(map(repr, RESIZE_MODES)),
        lambda value: isinstance(value, str) and value in RESIZE_MODES,
    ),
    "only": ("a list of model names", lambda value: _is_list_of(value, str) and len(value) > 0),
    "seeds": (
        "a list of non-negative integers",
        lambda value: (
            isinstance(value, list | tuple | range) and len(value) > 0 and all(_is_integer(x, 0) for x in value)
        ),
    ),
    "backbones": ("a list of names", lambda value: _is_list_of(value, str)),
    "shared_stages": ("an integer or 'all'", lambda value: _is_integer(value) or (type(value), value) == (str, "all")),
    "img_size": (f"an image size of 1 to {MAX_IMAGE_SIZE} pixels, or (height, width)", _is_image_size),
    "out_indices": ("an integer or a list of integers", lambda value: _is_integer(value) or _is_list_of(value, int)),
    "input_stats": ("[mean, nonzero std] per backbone, each with a number per channel", _is_input_stats),
    "hierarchy": (
        "a dict whose 'fine' is a list of class names",
        lambda value: isinstance(value, dict) and _is_list_of(value.get("fine"), str),
    ),
    "device": ("an available device", _is_available_device),
    "dtype": (
        "torch.float16, bfloat16, float32 or float64",
        lambda value: isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize > 1,
    ),
}


def validate_argument(name: str, value: Any) -> Any:
    """Check `value` against the rule for `name`, if any. Return it with NumPy types converted, as JSON requires."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if name in RULES:
        description, is_valid = RULES[name]
        if not is_valid(value):
            raise UserError(f"{name} must be {description}, got {value!r:.200}")
    return value


def validate_path(parameter: str, value: object) -> str:
    """Return `value` as a string, or raise `UserError` if it is not a path."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{parameter} must be a path, got {type(value).__name__}")
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise UserError(f"{parameter} must be a path, got {path!r}")
    return path


def validate_options(**options: Any) -> None:
    """Check each of `options` that is not None."""
    for name, value in options.items():
        if value is not None:
            validate_argument(name, value)
