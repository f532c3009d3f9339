"""Format predictions as text, one line at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from ..runtime.csv_escaping import format_csv_line
from ..runtime.errors import escape_control_characters
from .predictions import Prediction


def _get_columns(top_k: int) -> list[str]:
    ranked = [f"{name}_{rank}" for rank in range(1, top_k + 1) for name in ("fine", "confidence")]
    return ["path", "fine", "coarse", "confidence", *(ranked if top_k > 1 else []), "error", "is_unknown"]


def _get_cells(prediction: Prediction, top_k: int) -> list[object]:
    ranked = [cell for entry in prediction.top for cell in (entry.fine, entry.confidence)] + [None] * 2 * top_k
    cells = [prediction.path, prediction.fine, prediction.coarse, prediction.confidence]
    cells += [*(ranked[: 2 * top_k] if top_k > 1 else []), prediction.error, prediction.is_unknown]
    return [round(cell, 4) if isinstance(cell, float) else cell for cell in cells]


def format_csv(predictions: Iterable[Prediction], top_k: int) -> Iterator[str]:
    yield format_csv_line(_get_columns(top_k))
    for prediction in predictions:
        yield format_csv_line(_get_cells(prediction, top_k))


def format_json(predictions: Iterable[Prediction], top_k: int) -> Iterator[str]:
    """Yield one JSON array, with an object on each line."""
    yield "["
    for index, prediction in enumerate(predictions):
        yield f"{',' if index else ''}\n{json.dumps(asdict(prediction))}"
    yield "\n]\n"


def format_table(predictions: Iterable[Prediction], top_k: int) -> Iterator[str]:
    rows: Iterable[list[Any]] = chain(
        [_get_columns(top_k)], (_get_cells(prediction, top_k) for prediction in predictions)
    )
    return align_rows([*others, is_unknown] for *others, _error, is_unknown in rows)


def align_rows(values: Iterable[Iterable[object]]) -> Iterator[str]:
    """Yield lines whose column widths fit the first rows, so that the rows are not all held in memory."""
    rows = (list(map(escape_control_characters, row)) for row in values)
    first_rows = list(islice(rows, 65))
    widths = [max(map(len, column)) for column in zip(*first_rows, strict=True)]
    for row in chain(first_rows, rows):
        yield "  ".join(map(str.ljust, row, widths)).rstrip() + "\n"


FORMATS: dict[str, Callable[[Iterable[Prediction], int], Iterator[str]]] = {
    "table": format_table,
    "csv": format_csv,
    "json": format_json,
}
