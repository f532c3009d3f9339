"""The leaderboard's comparisons of a CF-BCNN with its controls."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from .bootstrap import Interval, bootstrap_paired_difference
from .plots import build_interval_plots
from .records import Outcomes, Record
from .results import aggregate_seeds
from .tables import COMMAND_TITLE, Section, Table, format_accuracy, group_by_task

BASELINE_TITLES = {
    "linear_": "Linear",
    "bcnn_": "B-CNN",
    "control_bcnn_": "B-CNN, CF-BCNN's compute",
    "control_fine_": "Two fine streams",
    "control_shuffled_": "Shuffled coarse groups",
    "cfbcnn_": "CF-BCNN",
}


def build_control_sections(records: Sequence[Record]) -> list[Section]:
    """Compare each CF-BCNN that has a control with the other models of the same backbones, recipe and data."""
    tables, differences = [], []
    for task, group in group_by_task(records).items():
        for _, setting_rows in aggregate_seeds(group).groupby("setting", sort=False):
            rows = {str(row.config): row for row in setting_rows.sort_values("seeds", kind="stable").itertuples()}
            for suffix in [config.removeprefix("cfbcnn_") for config in rows if config.startswith("cfbcnn_")]:
                models = {kind: rows[kind + suffix] for kind in BASELINE_TITLES if kind + suffix in rows}
                if any(kind.startswith("control_") for kind in models):
                    caption = f"{task.title}: {suffix}, {models['cfbcnn_'].recipe}, {models['cfbcnn_'].image_size} px."
                    cells, intervals = compare_models(models)
                    tables.append(Table(cells, caption, is_collapsed=True))
                    differences.append((caption, intervals))
    description = (
        "A difference is CF-BCNN's value minus the row's, in percentage points, with a 95% bootstrap interval over "
        "seeds and groups of near-duplicate images. The coarse error rate counts predictions in the wrong coarse class."
    )
    plots = build_interval_plots(differences)
    return [Section("Does the hierarchy help?", description, tables, interval_plots=plots)] if tables else []


def compare_models(models: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Interval]]:
    """Compare rows of `aggregate_seeds`, keyed by their prefix in `BASELINE_TITLES`, with the CF-BCNN's row.

    Returns:
        The table's cells, and the differences in top-1 by the models' titles.
    """
    cfbcnn = models["cfbcnn_"]

    def compare_rates(row: Any, select: Callable[[Outcomes], str], letter: str) -> tuple[str, str, Interval | None]:
        def get_outcomes(model: Any) -> dict[int, str]:
            return {seed: select(run.outcomes) for seed, run in model.runs.items() if run.outcomes}

        letters = "".join(get_outcomes(row).values()).replace(" ", "")
        interval = (
            None if row is cfbcnn else bootstrap_paired_difference(get_outcomes(cfbcnn), get_outcomes(row), letter)
        )
        rate = f"{100 * letters.count(letter) / len(letters):.1f}" if letters else ""
        return rate, "{:+z.1f} ({:z.1f} to {:z.1f})".format(*interval) if interval else "", interval

    table, intervals = [], {}
    for kind, row in models.items():
        accuracy, difference, interval = compare_rates(row, lambda outcomes: outcomes.all_letters, "r")
        cells = {
            "Model": BASELINE_TITLES[kind],
            "Fine top-1": format_accuracy(row) or accuracy,
            "Difference": difference,
        }
        if interval:
            intervals[BASELINE_TITLES[kind]] = interval
        if any(run.outcomes and run.outcomes.others for run in cfbcnn.runs.values()):
            rates = compare_rates(row, lambda outcomes: outcomes.siblings, "r")
            cells["Classes with siblings"], cells["Difference on those classes"], _ = rates
        rates = compare_rates(row, lambda outcomes: outcomes.all_letters, "x")
        cells["Coarse error rate"], cells["Difference in coarse error rate"], _ = rates
        table.append(cells | {"Seeds": str(row.seeds), COMMAND_TITLE: row.command})
    return pd.DataFrame(table), intervals
