"""TOML files of a recipe and of the options that go with it. Precedence is arguments, then the file, then defaults."""

import json
import os
import tomllib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import TypeAdapter, ValidationError

from ..data.sources.table_files import read_text
from ..runtime.errors import UserError
from ..runtime.validation import validate_argument
from .recipes import STEP_LIST_FIELDS, HeadFit, Phase, Recipe, get_recipe

# The options of `train` and `bench` that a file may hold beside the fields of `Recipe`, with their types.
OPTION_TYPES: dict[str, Any] = {
    "model": str,
    "image_size": int | tuple[int, int],
    "resize_mode": str,
    "seed": int,
    "precision": str,
    "epochs": int,
    "lr": float,
    "batch_size": int,
    "optimizer": str,
}

type RecipeSource = str | os.PathLike[str] | Recipe


def load_recipe(source: RecipeSource, get_default_base: Callable[[str | None], str]) -> tuple[Recipe, dict[str, Any]]:
    """Return the recipe that `source` is, names or stores, and the options in its file.

    Fields that a file omits are those of the recipe that its `base` names, or else of the default for its `model`.
    """
    if not isinstance(source, os.PathLike) and not (isinstance(source, str) and source.lower().endswith(".toml")):
        return get_recipe(source), {}
    path = Path(source)
    text = read_text(path)
    try:
        values = tomllib.loads(text)
        options = {
            name: _parse_value(cls, values.pop(name), name) for name, cls in OPTION_TYPES.items() if name in values
        }
        base = get_recipe(values.pop("base", None) or get_default_base(options.get("model")))
        if unknown := values.keys() - vars(base).keys():
            expected = ", ".join(["base", *OPTION_TYPES, *vars(base)])
            raise UserError(f"unknown key {min(unknown)!r}; choose from {expected}")
        fields: dict[str, Any] = vars(base) | {"name": path.stem}
        for name, value in values.items():
            fields[name] = _parse_field(name, value, fields[name])
        return Recipe(**fields), {name: validate_argument(name, value) for name, value in options.items()}
    except (tomllib.TOMLDecodeError, UserError) as error:
        raise UserError(f"{path}: {error}") from error


def _parse_field(name: str, value: Any, default: Any) -> Any:
    """A list of steps replaces the base's list, and a table of augmentation values updates the base's."""
    if name in STEP_LIST_FIELDS:
        steps = enumerate(_parse_value(list[dict[str, Any]], value, name))
        return tuple(_parse_value(Phase if "epochs" in step else HeadFit, step, f"{name}[{i}]") for i, step in steps)
    if name == "augmentation":
        value = asdict(default) | _parse_value(dict[str, Any], value, name)
    return _parse_value(type(default), value, name)


def _parse_value(cls: Any, value: Any, name: str) -> Any:
    # Strict validation accepts a list for a tuple, and a table for a dataclass, only from JSON.
    try:
        return TypeAdapter(cls).validate_json(json.dumps(value, default=str), strict=True, extra="forbid")
    except ValidationError as error:
        details = error.errors()[-1]
        key = ".".join(map(str, [name, *details["loc"]]))
        if details["type"] == "unexpected_keyword_argument":
            hint = " (a step without `epochs` is a head fit)" if cls is HeadFit else ""
            raise UserError(f"unknown key {key!r}{hint}; choose from {', '.join(cls.__dataclass_fields__)}") from error
        raise UserError(f"{key}: {details['msg']}, got {details['input']!r:.200}") from error


def format_recipe(recipe: Recipe, **options: Any) -> str:
    """Return TOML with every field of `recipe`, and with `options`, which are keys of `OPTION_TYPES`."""
    return tomli_w.dumps(options | asdict(recipe))
