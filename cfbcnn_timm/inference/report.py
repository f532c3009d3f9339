"""Write an evaluation as a self-contained HTML page."""

from collections import Counter
from itertools import groupby
from pathlib import Path

import numpy as np

from .evaluation import METRIC_TITLES, Evaluation
from .metrics import classify_outcomes
from .pages import encode_thumbnails, write_page

MAX_DISPLAYED_ERRORS = 48


def write_report(evaluation: Evaluation, path: Path) -> None:
    classes, targets, predictions = evaluation.per_class, evaluation.images.labels, evaluation.predicted
    names = evaluation.hierarchy.fine
    outcomes = classify_outcomes(predictions, targets, evaluation.hierarchy.parents)
    matrix_indices = np.argsort(classes.index)
    pair_counts = Counter(zip(targets, predictions, outcomes, strict=True))
    cells = [
        {
            "row": matrix_indices[target],
            "column": matrix_indices[prediction],
            "fraction": count / classes.images[target],
            "outcome": outcome,
            "text": f"{names[target]} predicted as {names[prediction]}: {count} of {classes.images[target]}",
        }
        for (target, prediction, outcome), count in sorted(pair_counts.items())
    ]
    block_sizes = [len(list(group)) for _, group in groupby(classes.coarse)]

    error_indices = np.flatnonzero(outcomes != "r")
    indices = error_indices[np.argsort(-evaluation.confidence[error_indices], kind="stable")][:MAX_DISPLAYED_ERRORS]
    thumbnails = encode_thumbnails(evaluation.images, indices)
    errors = [
        {
            "thumbnail": url,
            "file": Path(name).name,
            "target": names[targets[index]],
            "prediction": names[predictions[index]],
            "outcome": outcomes[index],
            "confidence": evaluation.confidence[index],
        }
        for index, url, (name, _) in zip(indices, thumbnails, evaluation.images.get_sources(indices), strict=True)
    ]
    write_page(
        path,
        "evaluate",
        title=f"Evaluation: {evaluation.name}",
        evaluation=evaluation,
        titles=METRIC_TITLES,
        classes=list(classes.itertuples()),
        cells=cells,
        blocks=list(zip(np.cumsum([0, *block_sizes]), block_sizes, strict=False)),
        errors=errors,
        error_count=len(error_indices),
    )
