"""The manual's code runs, and its generated parts are current."""

import importlib.util
import re

import keras
import pandas as pd
import pytest

import keras_repsu
from benchmarks import inline_figures, report, result_store, timing_tables
from docs import generate
from tests.utils import ROOT, require_backend

every_page = pytest.mark.parametrize(
    "page", report.PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def find_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in report.PAGES if find_code_blocks(page, "python")],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("ignore:The outputs have changed")
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Only the docstrings' examples may leave out their imports.
    namespace = {"keras": keras, **vars(keras_repsu)} if page.name == "api.md" else {}
    for block in find_code_blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@require_backend("torch")
@every_page
def test_commands_and_links_resolve(page):
    text = page.read_text("utf-8")
    for module in re.findall(r"python3? -m ([\w.]+)", text):
        assert importlib.util.find_spec(module), module
    for script in re.findall(r"python3? ([\w/]+\.py)", text):
        assert (ROOT / script).is_file()
    for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


@require_backend("torch")
@every_page
def test_generated_text_is_current(page):
    text = page.read_text("utf-8")
    assert text == (
        generate.format_api_page() if page.name == "api.md" else report.render_page(text)
    )
    # A marker that the report's patterns miss would leave its text stale.
    cleared = re.sub(
        r"(?s)(<!-- \w+ of \S+ -->\n|<!--=.*?-->).*?(<!-- end -->|<!--/-->)", r"\1\2", text
    )
    assert page.name == "api.md" or report.render_page(cleared) == text
    # Markdown treats a line that starts with a comment as raw HTML.
    assert not re.search(r"^[ -]*<!--=", text, re.M)


@require_backend("torch")
def test_speedup_uses_compiled_baseline_and_reports_missing_rows(tmp_path, monkeypatch):
    milliseconds = {
        "jax": {"relu": 1, "naive": 6, "fused": 2},
        "tensorflow": {"relu": 1, "naive": 40, "naive_compiled": 8, "fused": 2},
        "torch": {"relu": 1, "naive": 60, "fused": 2},
    }
    case = {"layer": "RePSU", "shape": "(4, 4)", "axis": -1, "dtype": "float32", "mode": "train"}
    rows = [
        case | {"backend": backend, "implementation": implementation, "ms": ms}
        for backend, times in milliseconds.items()
        for implementation, ms in times.items()
    ]
    table = timing_tables.build_speedup_summary(pd.DataFrame(rows)).fillna("")
    assert list(table.loc["RePSU", "compiled naive"]) == ["3.0", "4.0", ""]

    monkeypatch.setattr(result_store, "RESULTS_DIRECTORY", tmp_path)
    result_store.write_rows("layers", rows)
    format_speedup = inline_figures.format_training_speedup
    assert format_speedup("RePSU", "naive_compiled") == "3.0 to 4.0 (partly measured)"
    assert format_speedup("RePSU", "naive") == "3.0 to 30.0"
