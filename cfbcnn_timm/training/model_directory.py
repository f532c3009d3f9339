"""The files that `train` and `update` write beside a model."""

import json
from pathlib import Path
from typing import Any

from ..data.sources.hierarchy_table import format_hierarchy_table
from ..inference.predictor import get_hierarchy
from ..inference.training_summary import SUMMARY_FILE
from ..models.network import Network
from ..models.serialization import CONFIG_FILE, save
from ..runtime.csv_escaping import format_csv_line
from ..runtime.errors import UserError
from ..runtime.files import write_text
from ..runtime.workspace import WORK_DIRECTORY_NAME
from .progress import METRIC_COLUMNS

HIERARCHY_FILE = "hierarchy.csv"
METRICS_FILE = "metrics.csv"
RECIPE_FILE = "recipe.toml"
LOG_DIRECTORY_NAME = "logs"


def validate_output_directory(directory: Path) -> None:
    """Require a new or empty directory, or that of an earlier run."""
    if directory.is_file():
        raise UserError(f"{directory} is a file; --out must be a directory")
    names = {entry.name for entry in directory.glob("[!.]*")}
    is_unfinished = (directory / WORK_DIRECTORY_NAME).is_dir()
    names -= {LOG_DIRECTORY_NAME} if is_unfinished else set()
    if names and not (SUMMARY_FILE in names and (CONFIG_FILE in names or is_unfinished)):
        raise UserError(f"{directory} already holds other files; choose a new or empty directory for --out")


def read_stored_key(directory: Path) -> str | None:
    """Return the key of the finished model in `directory`, if there is one."""
    if not (directory / CONFIG_FILE).exists():
        return None
    try:
        return str(json.loads((directory / SUMMARY_FILE).read_bytes())["key"])
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{directory / SUMMARY_FILE} is corrupt ({error!r}); choose another --out") from error


def write_model_directory(network: Network, summary: dict[str, Any], directory: Path, recipe_text: str = "") -> None:
    write_text(directory / SUMMARY_FILE, json.dumps({**summary, "format_version": 1}, indent=1) + "\n")
    write_text(directory / HIERARCHY_FILE, format_hierarchy_table(get_hierarchy(network)), "utf-8-sig")  # for Excel
    if recipe_text:
        write_recipe_and_metrics(recipe_text, summary["metrics"], directory)
    save(network, directory)


def write_recipe_and_metrics(recipe_text: str, metrics: list[dict[str, Any]], directory: Path) -> None:
    rows = [METRIC_COLUMNS, *([row[name] for name in METRIC_COLUMNS] for row in metrics)]
    write_text(directory / METRICS_FILE, "".join(map(format_csv_line, rows)))
    write_text(directory / RECIPE_FILE, recipe_text)
