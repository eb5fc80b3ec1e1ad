"""Generates the docs' tables and figures from the raw rows: `python -m benchmarks.report`.

A table stands between the lines `<!-- TABLE of SUITE -->` and `<!-- end -->`. A figure in prose
stands between `<!--=FIGURE ARGUMENT ...-->` and `<!--/-->`.
"""

import re
from pathlib import Path

from benchmarks import accuracy_tables, inline_figures, paper_tables, result_store, timing_tables
from keras_repsu._inspection.comparison_statistics import format_markdown
from keras_repsu._inspection.comparison_store import write_text_atomically

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(result_store.RESULTS_DIRECTORY.glob("**/README.md")),
]
_TABLES = timing_tables.TABLES | accuracy_tables.TABLES | paper_tables.TABLES
_TABLE_PATTERN = re.compile(r"(<!-- (\w+) of ([\w/]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FIGURE_PATTERN = re.compile(r"(<!--=([^>]+)-->).*?(<!--/-->)")


def _render_table(match: re.Match) -> str:
    opening, name, suite, closing = match.groups()
    rows = result_store.read_rows(suite)
    table = format_markdown(_TABLES[name](rows)) if len(rows) else "Not measured.\n"
    return opening + table + closing


def _render_figure(match: re.Match) -> str:
    opening, call, closing = match.groups()
    name, *arguments = call.split()
    return opening + inline_figures.FIGURES[name](*arguments) + closing


def render_page(text: str) -> str:
    return _FIGURE_PATTERN.sub(_render_figure, _TABLE_PATTERN.sub(_render_table, text))


def update_pages() -> None:
    for page in PAGES:
        write_text_atomically(page, render_page(page.read_text("utf-8")))


if __name__ == "__main__":
    update_pages()
