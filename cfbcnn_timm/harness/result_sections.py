"""The leaderboard's accuracies: a section for each task, and Table I."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..data.sources import grocery, synthetic
from .bootstrap import Interval, bootstrap_accuracy
from .cited_results import find_cited_results
from .plots import Point, build_plot
from .profiles import Profile
from .records import Record
from .results import aggregate_seeds, describe_hardware
from .table_one import IMAGE_SIZE, TABLE_ONE
from .tables import (
    COMMAND_TITLE,
    SOURCE_TITLE,
    Section,
    Table,
    Task,
    create_cells,
    format_accuracy,
    format_value,
    group_by_task,
)

SPLIT_DESCRIPTIONS = {
    "official": "The dataset's official training and test split.",
    "paper": "A random 70/30 split, as in the paper. Images of one scene can be in both parts, inflating accuracy.",
}
PRETRAINING_TITLES = {
    "tv_in1k": "ImageNet-1k",
    "a1_in1k": "ImageNet-1k",
    "fb_in22k": "ImageNet-22k",
    "lvd142m": "LVD-142M",
}
METRIC_TITLES = {
    "coarse_top1": "Coarse top-1",
    "fine_top5": "Top-5",
    "mean_per_class": "Per class",
    "val_fine_top1": "Validation",
}


def build_result_sections(
    records: Sequence[Record], profiles: Sequence[Profile] = (), *, is_summary: bool = False
) -> list[Section]:
    """Return a section for each task. A summary has Table I's figures as a column, instead of cited rows."""
    groups = group_by_task(records)
    sections = [_build_section(task, group, profiles, is_summary=is_summary) for task, group in groups.items()]
    if failed_names := [record.name for record in records if record.status != "ok"]:
        sections.append(Section("Out of memory", ", ".join(failed_names)))
    return sections


def _build_section(task: Task, records: list[Record], profiles: Sequence[Profile], *, is_summary: bool) -> Section:
    table = aggregate_seeds(records).sort_values(["fine_top1", "val_fine_top1"], ascending=False, kind="stable")
    table["interval"] = table.runs.map(_compute_interval)
    rows = list(table.itertuples())
    cells = [_format_row(row, with_paper_result=is_summary) for row in rows]
    if task.split == "official" and not (is_summary or task.per_class or task.coarse_level):
        cells += [
            {
                "Configuration": f"{result.method} (cited)",
                "Fine top-1": f"{accuracy:.1f}" if accuracy == round(accuracy, 1) else f"{accuracy:.2f}",
                "Pretraining": result.pretraining,
                "Image size": format_value(result.image_size),
                SOURCE_TITLE: result.source,
            }
            for result, accuracy in find_cited_results(task.original_dataset, task.class_count)
        ]
    frame = create_cells(cells)
    if len(cells) > len(rows):
        frame = frame.sort_values("Fine top-1", key=_parse_accuracies, ascending=False, kind="stable")
    description = SPLIT_DESCRIPTIONS.get(task.split, "A validation fold; no test image was read.")
    if task.dataset == synthetic.NAME:
        description = "Synthetic shapes, for testing the harness. These results do not apply to real images."
    if task.dataset == grocery.NAME and task.split == "paper":
        description += " Its test images also include training images on which the recipes were tuned."
    if task.dataset != grocery.NAME and "Paper (cited)" in frame:
        description += " The paper's results are for Grocery."
    counts = sorted({(record.train_images, record.scores.images) for record in records if record.scores})
    description += " Trained on {:,} images and scored on {:,}".format(*counts[-1])
    description += "." if len(counts) == 1 else ", at most."
    plots = [build_plot(axis, hardware, points) for (axis, hardware), points in _list_points(rows, profiles).items()]
    return Section(task.title, description, [Table(frame)], plots)


def _parse_accuracies(cells: pd.Series) -> pd.Series:
    return cells.str.split().str[0].astype(float)


def _compute_interval(runs: dict[int, Record]) -> Interval | None:
    outcomes = {seed: run.outcomes.all_letters for seed, run in runs.items() if run.outcomes}
    return bootstrap_accuracy(outcomes) if len(outcomes) == len(runs) else None


def _format_row(row: Any, *, with_paper_result: bool) -> dict[str, str]:
    record: Record = next(iter(row.runs.values()))
    tags = (name.partition(".")[2] or name for name in record.weight_digests)
    paper_result = TABLE_ONE.get(row.config) if with_paper_result and row.image_size == IMAGE_SIZE else None
    return {
        "Configuration": row.config,
        "Fine top-1": format_accuracy(row),
        "95% interval": f"{row.interval.low:.1f} to {row.interval.high:.1f}" if row.interval else "",
        "Paper (cited)": f"{paper_result.fine_top1:.2f}" if paper_result else "",
        "Recipe": row.recipe,
        "Pretraining": " + ".join(dict.fromkeys(PRETRAINING_TITLES.get(tag, tag) for tag in tags)) or "None",
        "Image size": str(row.image_size),
        "Seeds": str(row.seeds),
        **{title: format_value(getattr(row, name), ".1f") for name, title in METRIC_TITLES.items()},
        "Training (s)": format_value(row.train_seconds, ".0f"),
        "Hardware": row.hardware,
        SOURCE_TITLE: "",
        COMMAND_TITLE: row.command,
    }


def _list_points(rows: list[Any], profiles: Sequence[Profile]) -> dict[tuple[str, str], list[Point]]:
    """Return the points of each (cost, hardware). Controls are omitted, since they would overlap their CF-BCNN."""
    costs: dict[tuple[str, str], dict[int, float]] = {}
    indices = [i for i, row in enumerate(rows) if pd.notna(row.fine_top1) and not row.config.startswith("control_")]
    for index in indices:
        if rows[index].train_seconds > 0:
            costs.setdefault(("train_seconds", rows[index].hardware), {})[index] = rows[index].train_seconds
    costs = dict(sorted(costs.items(), key=lambda item: -len(item[1])))
    for profile in sorted(profiles, key=lambda profile: (profile.round_count, len(profile.configurations))):
        hardware = f"{describe_hardware(profile)}, batch {profile.batch_size}"
        for index in indices:
            if cost := profile.find_cost(next(iter(rows[index].runs.values()))):
                costs.setdefault(("infer_images_per_s", hardware), {})[index] = cost.infer_images_per_s.median
                costs.setdefault(("peak_memory_mib", hardware), {})[index] = max(1, cost.peak_memory_mib)

    def create_point(row: Any, cost: float) -> Point:
        return Point(row.config, f"{row.recipe}, {row.image_size} px", row.fine_top1, row.interval, cost)

    return {key: [create_point(rows[i], values[i]) for i in sorted(values)] for key, values in costs.items()}


def build_table_one_sections(records: Sequence[Record]) -> list[Section]:
    """Compare our accuracies with the paper's. Of several rows that match a cell, the one with most seeds is used."""
    matches: list[tuple[str, Any]] = [
        (task.split, row)
        for task, group in group_by_task(records).items()
        if task.dataset == grocery.NAME and task.split in SPLIT_DESCRIPTIONS
        if not (task.coarse_level or task.per_class)
        for row in aggregate_seeds([run for run in group if "resize_mode" not in run.model]).itertuples()
        if row.config in TABLE_ONE and row.image_size == IMAGE_SIZE
    ]
    accuracies: dict[tuple[str, str], dict[str, str]] = {("paper", "paper"): {}}
    for split, row in sorted(matches, key=lambda match: match[1].seeds):
        accuracies.setdefault((split, row.recipe), {})[row.config] = f"{format_accuracy(row)} (n={row.seeds})"
    table = pd.DataFrame({"Configuration": list(TABLE_ONE)})
    for (split, recipe), cells in sorted(accuracies.items()):
        title = f"{'Official' if split == 'official' else 'Random'} split, {recipe} recipe"
        table[title] = [cells.get(config, "") for config in TABLE_ONE]
    table["The paper's random split (cited)"] = [f"{result.fine_top1:.2f}" for result in TABLE_ONE.values()]
    description = (
        f"Fine top-1 on Grocery at {IMAGE_SIZE} px, over n seeds. An empty cell has not been run. "
        "Each split's table lists the commands."
    )
    return [Section("Table I", description, [Table(table)])] if matches else []
