"""Escape CSV cells so that a spreadsheet does not evaluate them as formulas."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Final

FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def escape_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA_PREFIX.match(value) else value


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA_PREFIX.match(text) else text


def format_csv_line(values: Iterable[object]) -> str:
    """Return one CSV line. Semicolons and tabs are quoted too, because some spreadsheets split cells on them."""
    line = io.StringIO()
    cells = [escape_cell(value) for value in values]
    needs_quotes = any(isinstance(cell, str) and re.search(r"[;\t\r]", cell) for cell in cells)
    quoting: Final = csv.QUOTE_NONNUMERIC if needs_quotes else csv.QUOTE_MINIMAL
    csv.writer(line, lineterminator="\n", quoting=quoting).writerow(cells)
    return line.getvalue()
