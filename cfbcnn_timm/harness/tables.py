"""The sections and tables of a leaderboard, as text that is independent of the output format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..data.sources import grocery
from .plots import IntervalPlot, Plot
from .records import Record

COMMAND_TITLE, SOURCE_TITLE = "Command", "Cited from"
TEXT_TITLES = ("Configuration", "Recipe", "Model", "Pretraining", "Hardware", SOURCE_TITLE)
DATASET_TITLES = {grocery.NAME: "Grocery", "cub": "CUB-200-2011", "cars": "Stanford Cars", "aircraft": "FGVC-Aircraft"}


class Table(NamedTuple):
    cells: pd.DataFrame  # of strings, with the titles as column names
    caption: str = ""
    is_collapsed: bool = False


class Section(NamedTuple):
    title: str
    description: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    interval_plots: Sequence[IntervalPlot] = ()
    command: str = ""


class Task(NamedTuple):
    """What the runs of one table have in common, so that their accuracies are comparable."""

    dataset: str
    class_count: int
    split: str
    coarse_level: int
    per_class: int

    @property
    def original_dataset(self) -> str:
        return self.dataset.removesuffix("-modified")

    @property
    def title(self) -> str:
        name = self.original_dataset
        title = DATASET_TITLES.get(name, self.dataset)
        if name in DATASET_TITLES and name != self.dataset:
            title += f" (modified copy, {self.class_count} classes)"
        title += f", {'random' if self.split == 'paper' else self.split} split"
        title += f", coarse level {self.coarse_level}" if self.coarse_level else ""
        return title + (f", {self.per_class} images per class" if self.per_class else "")


def group_by_task(records: Sequence[Record]) -> dict[Task, list[Record]]:
    """Group the finished runs. Complete training sets come first, then official splits, and then Grocery."""
    groups: dict[Task, list[Record]] = {}
    for record in records:
        if record.status == "ok":
            options = record.coarse_level or 0, record.per_class or 0
            groups.setdefault(Task(record.dataset, record.model["num_classes"], record.split, *options), []).append(
                record
            )

    def get_sort_key(task: Task) -> tuple[Any, ...]:
        is_variant = bool(task.coarse_level or task.per_class)
        return is_variant, task.split != "official", task.dataset != grocery.NAME, -task.class_count, task

    return {task: groups[task] for task in sorted(groups, key=get_sort_key)}


def get_column_class(title: str) -> str:
    if title == COMMAND_TITLE:
        return "command"
    return "cited" if title.endswith("(cited)") else "text" if title in TEXT_TITLES else ""


def format_value(value: Any, format_spec: str = "") -> str:
    return "" if pd.isna(value) else format(value, format_spec)


def format_accuracy(row: Any) -> str:
    """Format a row of `aggregate_seeds` as its mean top-1 and, over several seeds, the standard deviation."""
    deviation = "" if pd.isna(row.standard_deviation) else f" ± {row.standard_deviation:.1f}"
    return format_value(row.fine_top1, ".1f") + deviation


def create_cells(rows: list[dict[str, str]]) -> pd.DataFrame:
    """Return `rows` without the columns that are empty in all of them."""
    cells = pd.DataFrame(rows).fillna("")
    return cells.loc[:, (cells != "").any()]
