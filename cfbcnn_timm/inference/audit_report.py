"""An audit's table, as text and as a page of pictures."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ..data.dataset import DatasetSplit
from ..runtime.csv_escaping import format_csv_line
from .formats import align_rows
from .pages import encode_thumbnails, write_page

MAX_DISPLAYED_IMAGES = 96  # of each issue


def select_issues(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each issue, with the most probable first."""
    rows = {name: table[table.issues.str.contains(name)] for name in ("label", "duplicate", "outlier")}
    return rows | {"outlier": rows["outlier"].sort_values("outlier_score", ascending=False, kind="stable")}


def format_summary(table: pd.DataFrame) -> str:
    counts = map(len, select_issues(table).values())
    return "{:,} images; probable label errors: {:,}, duplicates: {:,}, outliers: {:,}".format(len(table), *counts)


def format_audit(table: pd.DataFrame, output_format: str) -> Iterator[str]:
    """Yield lines of CSV or JSON with every row, or of a table with the rows that have an issue."""
    table = table.round(4)
    if output_format == "json":
        yield "[" + ",".join(f"\n{json.dumps(row)}" for row in table.to_dict("records")) + "\n]\n"
    elif output_format == "csv":
        yield from map(format_csv_line, [tuple(table.columns), *table.itertuples(index=False)])
    else:
        flagged = table.loc[table.issues != "", :"duplicate_of"]
        yield from align_rows([flagged.columns, *flagged.itertuples(index=False)])


def write_audit_report(table: pd.DataFrame, originals: np.ndarray, images: DatasetSplit, name: str, path: Path) -> None:
    """`table` is indexed by image. `originals` has the index of the first copy of each image."""
    sections = {}
    for issue, rows in select_issues(table).items():
        indices = rows.index.to_numpy()[:MAX_DISPLAYED_IMAGES]
        if issue == "duplicate":
            indices = np.stack([originals[indices], indices], axis=1)[: MAX_DISPLAYED_IMAGES // 2].ravel()
        displayed = table.loc[indices].itertuples()
        sections[issue] = len(rows), list(zip(displayed, encode_thumbnails(images, indices), strict=True))
    write_page(path, "audit", title=f"Audit: {name}", summary=format_summary(table), sections=sections)
