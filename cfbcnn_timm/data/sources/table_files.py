"""Load a `Table` from delimited text, an Excel workbook or JSON Lines."""

import codecs
import csv
import io
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from ...runtime.csv_escaping import unescape_cell
from ...runtime.errors import UserError
from ..decoding import is_image_path
from .columns import MissingColumnError, Table, format_cell

MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

HeaderValidator = Callable[[Sequence[str]], object]  # raises MissingColumnError for a row that is not the header


def read_text(file: Path, encoding: str | None = None) -> str:
    """Decode `file` as its byte-order mark specifies, or else as `encoding` (default UTF-8). Lines end in `\\n`."""
    try:
        contents = file.read_bytes()
        encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if contents.startswith(mark)), encoding)
        text = io.TextIOWrapper(io.BytesIO(contents), "utf-8" if encoding is None else encoding).read()
        if "\0" in text:
            raise UnicodeError
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except (LookupError, TypeError) as error:
        raise UserError(f"--encoding must name a text encoding such as cp1252, got {encoding!r}") from error
    except UnicodeError as error:
        raise UserError(
            f"{file} is not {encoding or 'UTF-8'} text; pass its encoding with --encoding (such as cp1252), "
            "or save it as CSV UTF-8 or .xlsx"
        ) from error
    return text


def load_table(file: Path, validate_header: HeaderValidator, encoding: str | None = None) -> Table:
    """Return the rows of `file` below the first row that `validate_header` accepts."""
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        return _load_workbook(file, validate_header)
    text = read_text(file, encoding)
    if file.suffix.lower() == ".jsonl":
        return _load_json_lines(file, text)
    lines = io.StringIO(text).readlines()
    candidates = {}
    for delimiter, start in product(DELIMITERS, range(min(len(lines), MAX_TITLE_ROWS + 1))):
        # Parsing restarts at each line, so that a quote in a title cannot affect the header.
        with suppress(csv.Error):
            candidates[delimiter, start] = next(
                csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
            )
    delimiter, start = _find_header(file, candidates, validate_header)
    return _build_table(_parse_delimited(file, lines, start, delimiter))


def _find_header[K](file: Path, candidates: dict[K, list[str]], validate_header: HeaderValidator) -> K:
    """Return the key of the first valid header, or raise the error of the candidate with the most cells."""
    failures = [(0, "it is empty")]
    for key, cells in candidates.items():
        try:
            validate_header(cells)
        except MissingColumnError as error:
            failures.append((sum(map(bool, cells)), str(error)))
        else:
            return key
    raise MissingColumnError(f"{file}: {max(failures, key=lambda failure: failure[0])[1]}")


def _parse_delimited(file: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    # Spaces between a closing quote and the delimiter are padding, which the strict parser would reject.
    padding = re.compile(rf'(?<=")[ \xa0]+(?={re.escape(delimiter)}|$)')
    unpadded_lines = (padding.sub("", line) for line in lines[start:])
    reader = csv.reader(unpadded_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    location = f"{file} line {start + 1}"
    try:
        for cells in reader:
            if any(_contains_rows(cell, delimiter) for cell in cells if "\n" in cell):
                raise csv.Error(f"a quoted cell continues to line {start + reader.line_num}")
            yield location, cells
            location = f"{file} line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{location} has an unclosed or misplaced quote ({error})") from error


def _contains_rows(cell: str, delimiter: str) -> bool:
    """Return whether a multiline cell spans other rows, as happens when one stray quote closes another."""
    lines = [line.split(delimiter) for line in cell.split("\n")[1:] if delimiter in line]
    return any(is_image_path(value.strip()) for line in lines for value in line)


def _load_workbook(file: Path, validate_header: HeaderValidator) -> Table:
    """Load the one visible worksheet that has a valid header."""
    tables, errors = {}, []
    for title, rows in _read_worksheets(file).items():
        try:
            start = _find_header(file, dict(enumerate(rows[: MAX_TITLE_ROWS + 1])), validate_header)
        except MissingColumnError as error:
            errors.append(error)
        else:
            located_rows = ((f"{file} row {number}", cells) for number, cells in enumerate(rows, 1))
            tables[title] = _build_table(islice(located_rows, start, None))
    if len(tables) > 1:
        raise UserError(f"{file} has a table in each of the worksheets {list(tables)}; merge them, or hide all but one")
    if not tables:
        raise errors[0] if errors else UserError(f"{file} has no visible worksheet")
    return tables.popitem()[1]


def _read_worksheets(file: Path) -> dict[str, list[list[str]]]:
    """Return the cells of each visible worksheet. Every row of a merged range has the range's value."""
    import openpyxl  # type: ignore[import-untyped]

    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):  # about unsupported formatting
            workbook = openpyxl.load_workbook(stream, data_only=True)
    except Exception as error:  # the ZIP and XML parsers raise many unrelated types
        raise UserError(f"cannot read {file} as an Excel workbook: {error}") from error
    worksheets = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            rows = worksheets[sheet.title] = [list(map(format_cell, row)) for row in sheet.values]
            for merged in sheet.merged_cells.ranges:
                for row in rows[merged.min_row : merged.max_row]:
                    row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return worksheets


def _load_json_lines(file: Path, text: str) -> Table:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[f"{file} line {number}"] = {**json.loads(line)}
        except (ValueError, TypeError) as error:
            raise UserError(f"{file} line {number} is not a JSON object") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return Table(
        header, [[format_cell(record.get(key)) for record in records.values()] for key in header], list(records)
    )


def _build_table(located_rows: Iterable[tuple[str, list[str]]]) -> Table:
    """Build a table whose header is the first row. Skip empty rows and repeated headers, and pad short rows."""
    (_, header), *rows = ((location, [cell.strip() for cell in cells]) for location, cells in located_rows)
    table = Table(header, [[] for _ in header], [])
    for location, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(f"{location} has more cells than the header; quote each value that contains the delimiter")
        if any(cells) and [cell.removeprefix("\ufeff") for cell in cells] != header:
            table.locations.append(location)
            for index, column in enumerate(table.columns):
                column.append(unescape_cell(cells[index]) if index < len(cells) else "")
    return table
