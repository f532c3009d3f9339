"""The generated files of a leaderboard, which depend only on its records and profiles."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

import jinja2

from ..data.sources import synthetic
from ..runtime.csv_escaping import format_csv_line
from ..runtime.errors import UserError
from ..runtime.files import write_text
from . import plots, tables
from .control_sections import build_control_sections
from .cost_sections import build_cost_sections
from .profiles import Profile
from .records import Record
from .result_sections import build_result_sections, build_table_one_sections
from .results import build_results_table

GENERATED_FILE_MARKER = "Generated from records/ by `cfbcnn leaderboard`."
GENERATED_FILE_PREFIXES = {
    "results.csv": "config,dataset,split,recipe,",
    "README.md": f"<!-- {GENERATED_FILE_MARKER} -->",
    "index.html": f"<!doctype html>\n<!-- {GENERATED_FILE_MARKER} -->",
    "plot.svg": f"<!-- {GENERATED_FILE_MARKER} -->",
    "tables.tex": f"% {GENERATED_FILE_MARKER}",
}
PREFACE = (
    "Accuracies are percentages of the test images: the mean over the seeds, ± their standard deviation. "
    "Intervals resample the seeds and the groups of near-duplicate images. Training times are comparable only on one "
    "hardware. Figures marked cited were published by others; all the rest were measured."
)


LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which would be arguments of the preceding line break
}
LATEX_TABLE = Template(r"""\begin{table}[htbp]
\centering
\caption{$caption}
\begin{adjustbox}{max width=\linewidth}
$tabular\end{adjustbox}
\end{table}""")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*<>\[\]|&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _format_markdown(sections: list[tables.Section], hidden_titles: Sequence[str] = ()) -> str:
    blocks = []
    for section in sections:
        blocks += [f"## {_escape_markdown(section.title)}", _escape_markdown(section.description)]
        blocks.append(section.command and "    " + " ".join(section.command.splitlines()))
        for table in section.tables:
            cells = table.cells.drop(columns=list(hidden_titles), errors="ignore").map(_escape_markdown)
            classes = map(tables.get_column_class, cells.columns)
            alignments = ["left" if name in ("text", "command") else "right" for name in classes]
            markdown = cells.to_markdown(index=False, colalign=alignments, disable_numparse=True)
            blocks += [_escape_markdown(table.caption), markdown]
    return "\n\n".join(filter(None, blocks))


def _escape_latex(text: str) -> str:
    return re.sub(
        r"[\\{}&%$#_~^<>|±\[\]*]", lambda match: LATEX_ESCAPES.get(match[0], f"\\{match[0]}"), " ".join(text.split())
    )


def _format_latex(sections: list[tables.Section]) -> str:
    """Return a `booktabs` table for each table, without the commands."""
    blocks = [GENERATED_FILE_PREFIXES["tables.tex"] + " It needs \\usepackage{booktabs,adjustbox}."]
    for section in sections:
        for table in section.tables:
            cells = table.cells.drop(columns=tables.COMMAND_TITLE, errors="ignore")
            alignments = "".join("l" if tables.get_column_class(title) == "text" else "r" for title in cells.columns)
            tabular = (
                cells.map(_escape_latex).rename(columns=_escape_latex).to_latex(index=False, column_format=alignments)
            )
            caption = _escape_latex(f"{section.title.rstrip('.')}: {table.caption or section.description}")
            blocks.append(LATEX_TABLE.substitute(caption=caption, tabular=tabular))
    return "\n\n".join(blocks) + "\n"


def format_summary(records: Sequence[Record], profiles: Sequence[Profile] = ()) -> str:
    """Return the tables for a terminal, without the commands."""
    sections = [
        *build_result_sections(records, is_summary=True),
        *(section._replace(command="") for section in build_cost_sections(profiles)),
        *build_control_sections(records),
    ]
    return _format_markdown(sections, hidden_titles=[tables.COMMAND_TITLE, "Pretraining", "Hardware"])


def render_files(records: Sequence[Record], profiles: Sequence[Profile] = ()) -> dict[str, str]:
    """Return the text of each generated file by name."""
    task_sections = build_result_sections(records, profiles)
    other_sections = [
        *build_table_one_sections(records),
        *build_cost_sections(profiles),
        *build_control_sections(records),
    ]
    sections = task_sections + other_sections
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    templates.globals.update(left=plots.LEFT, right=plots.RIGHT, top=plots.TOP, bottom=plots.BOTTOM)
    templates.globals.update(interval_left=plots.INTERVAL_LEFT, tables=tables, marker_text=GENERATED_FILE_MARKER)
    links = "[index.html](index.html) has plots and sortable tables, and [results.csv](results.csv) a row for each run."
    readme_blocks = [GENERATED_FILE_PREFIXES["README.md"], "# Results", PREFACE, links, _format_markdown(sections)]
    page = templates.get_template("index.html.jinja")
    files = {
        "README.md": "\n\n".join(readme_blocks) + "\n",
        "index.html": page.render(task_sections=task_sections, other_sections=other_sections, preface=PREFACE),
        "tables.tex": _format_latex(sections),
    }
    if records:
        results = build_results_table(records)
        files["results.csv"] = "".join(map(format_csv_line, [list(results.columns), *results.to_numpy().tolist()]))
    if section := next((section for section in sections if section.plots and section.plots[0].markers[1:]), None):
        files["plot.svg"] = templates.get_template("plot.svg.jinja").render(plot=section.plots[0], title=section.title)
    return files


def read_results(directory: Path) -> tuple[list[Record], list[Profile]]:
    return Record.read_directory(directory), Profile.read_directory(directory)


def _read_existing_files(directory: Path) -> dict[str, str]:
    paths = [directory / name for name in GENERATED_FILE_PREFIXES]
    return {path.name: path.read_text(encoding="utf-8", errors="replace") for path in paths if path.exists()}


def check_output_directory(directory: Path) -> None:
    """Reject `directory` if a generated file would overwrite a file from another source."""
    for name, text in _read_existing_files(directory).items():
        if not text.startswith(GENERATED_FILE_PREFIXES[name]):
            raise UserError(f"{directory / name} was not generated and would be overwritten; use another directory")


def write_leaderboard(directory: Path, records: Sequence[Record], profiles: Sequence[Profile]) -> None:
    check_output_directory(directory)
    files = render_files(records, profiles)
    for name, text in files.items():
        write_text(directory / name, text)
    for name in GENERATED_FILE_PREFIXES.keys() - files.keys():
        (directory / name).unlink(missing_ok=True)


def publish_leaderboard(directory: Path, *, check: bool = False) -> None:
    """Build a leaderboard from the results in `directory`. If `check` is set, only verify that it is up to date."""
    records, profiles = read_results(directory)
    if not (results := records + profiles):
        raise UserError(f"{directory} has no records/*.json or profiles/*.json")
    if names := [result.name for result in results if result.dataset == synthetic.NAME]:
        raise UserError(f"records of synthetic data cannot be published; remove {', '.join(names)}")
    if not check:
        write_leaderboard(directory, records, profiles)
    elif differences := render_files(records, profiles).items() ^ _read_existing_files(directory).items():
        stale_name, _ = min(differences)
        raise UserError(f"{directory / stale_name} is stale; run `cfbcnn leaderboard {directory}`")
