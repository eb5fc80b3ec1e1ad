"""The raw rows under `benchmarks/results`, one CSV file for each suite."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from keras_repsu._inspection.comparison_store import write_text_atomically

Row = dict[str, Any]
RESULTS_DIRECTORY = Path(__file__).parent / "results"
EXPERIMENTS_DIRECTORY = RESULTS_DIRECTORY / "experiments"


def read_rows(suite: str) -> pd.DataFrame:
    """A directory such as "experiments" is every run below it, and "experiments/NAME" is one."""
    if (RESULTS_DIRECTORY / suite).is_dir():
        paths = sorted((RESULTS_DIRECTORY / suite).glob("**/rows.csv"))
        frames = [pd.read_csv(path).assign(experiment=path.parent.name) for path in paths]
        return pd.concat(frames) if frames else pd.DataFrame()
    path = RESULTS_DIRECTORY / f"{suite}.csv"
    return pd.read_csv(path) if path.exists() else pd.DataFrame()


def write_rows(suite: str, rows: Iterable[Row], replace_by: str | None = None) -> None:
    """Appends rows, and deletes stored rows with the same value in the column `replace_by`."""
    stored_rows, new_rows = read_rows(suite), pd.DataFrame(rows)
    if replace_by and len(stored_rows):
        stored_rows = stored_rows[~stored_rows[replace_by].isin(new_rows[replace_by])]
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    text = pd.concat([stored_rows, new_rows]).to_csv(
        index=False, float_format="%.5g", lineterminator="\n"
    )
    write_text_atomically(RESULTS_DIRECTORY / f"{suite}.csv", text)
