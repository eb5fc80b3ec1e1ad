"""The result of a comparison: its table and its plot."""

import math
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Self

from keras_repsu._inspection import comparison_statistics as statistics
from keras_repsu._inspection import comparison_store as store
from keras_repsu._inspection.comparison_statistics import DataFrame


class ActivationComparison:
    """The result of `compare_activations`. Printing it gives the table, in Markdown.

    Args:
        rows: A pandas `DataFrame` with one row for each training run, as in `rows.csv`.
        baselines: The names of the activations to compare with. In each case, the one with the
            best mean is used. The default is those with the fewest trainable weights.

    Attributes:
        rows: The rows, with those of the learning-rate search.
        table: A `DataFrame` indexed by `case` and `activation`, with `learning_rate`, `seed_count`,
            `diverged_count`, `mean`, `std`, `baseline`, `difference`, `difference_low`,
            `difference_high`, `weight_count` and `step_ms`. A diverged run is counted, and is left
            out of the means and differences.
    """

    def __init__(self, rows: DataFrame, baselines: Collection[str] | None = None) -> None:
        import pandas as pd

        self.rows, self._final_rows = rows, statistics.select_final_rows(rows)
        validate_baselines(baselines, list(self._final_rows.activation.unique()))
        records = [
            record
            for _, runs in self._final_rows.groupby("case", sort=False)
            for record in statistics.summarize_case(runs, baselines)
        ]
        self.table = pd.DataFrame(records).set_index(["case", "activation"])
        self._score_title = " or ".join(
            (self._final_rows.stage + " " + self._final_rows.metric).unique()
        )

    @classmethod
    def load(
        cls,
        directories: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        baselines: Collection[str] | None = None,
    ) -> Self:
        """Combines the rows of one or more output directories of `compare_activations`.

        Directories with the same `case` must have the same settings and data.
        """
        import pandas as pd

        is_single = isinstance(directories, str | os.PathLike)
        paths = list(map(Path, [directories] if is_single else directories))  # type: ignore[arg-type]
        rows: list[store.Row] = []
        settings_by_path: dict[Path, dict[str, Any]] = {}
        for path in paths:
            settings = store.read_settings(path)
            if settings is None or "case" not in settings:
                raise ValueError(
                    f"`directories` must be outputs of `compare_activations`. Received: {path}"
                )
            for other_path, other_settings in settings_by_path.items():
                changes = store.describe_changes(settings, other_settings)
                if changes and settings["case"] == other_settings["case"]:
                    raise ValueError(
                        "`directories` of one case must have the same settings. "
                        f"Received: {path}, which unlike {other_path} has {changes}"
                    )
            settings_by_path[path] = settings
            rows += store.read_rows(path)
        if not rows:
            raise ValueError(f"`directories` must contain a finished run. Received: {paths}")
        return cls(pd.DataFrame(rows), baselines)

    def format_table(self, digits: int | None = None) -> DataFrame:
        """Returns `table` as text, with `digits` decimals or else four significant digits."""
        import pandas as pd

        if digits is None:
            smallest_scale = self.table["mean"].abs().groupby("case").max().min()
            digits = max(3 - math.floor(math.log10(smallest_scale)), 0) if smallest_scale > 0 else 3
        records = []
        for row in self.table.reset_index().itertuples():
            interval = (row.difference, row.difference_low, row.difference_high)
            record = {
                "learning rate": f"{row.learning_rate:.3g}",
                "seeds": row.seed_count,
                "diverged": row.diverged_count or None,
                self._score_title: statistics.format_mean(row.mean, row.std, digits),
                "difference (95% interval)": "best baseline"
                if row.activation == row.baseline
                else statistics.format_difference(*interval, digits),
                "trainable weights": None
                if pd.isna(row.weight_count)
                else f"{row.weight_count:,.0f}",
                "step, ms": None if pd.isna(row.step_ms) else f"{row.step_ms:.2f}",
            }
            records.append(record)
        return pd.DataFrame(records, self.table.index, dtype=object).dropna(axis=1, how="all")

    def plot(self) -> Any:
        """Returns a Matplotlib figure of each seed's score, and of the table's other columns."""
        from matplotlib import pyplot

        return self._draw(pyplot.figure())

    def save_report(self, directory: str | os.PathLike[str], title: str = "Activations") -> None:
        """Writes `table.md` and `plot.png` into `directory`."""
        from matplotlib.figure import Figure

        Path(directory).mkdir(parents=True, exist_ok=True)
        store.write_text_atomically(Path(directory, "table.md"), f"# {title}\n\n{self}")
        figure = self._draw(Figure())  # Not through pyplot, which would keep it.
        figure.suptitle(title, parse_math=False)
        figure.savefig(Path(directory, "plot.png"))

    def __repr__(self) -> str:
        return statistics.format_markdown(self.format_table())

    _repr_markdown_ = __repr__

    def _draw(self, figure: Any) -> Any:
        table, positions = self.table, range(len(self.table))
        titles = {"weight_count": "trainable weights", "step_ms": "step, ms"}
        cost_columns = [column for column in titles if table[column].notna().any()]
        figure.set_size_inches(9 + 2 * len(cost_columns), 1.4 + 0.28 * len(table))
        figure.set_layout_engine("constrained")
        width_ratios = [2, 2] + [1] * len(cost_columns)
        score_axes, difference_axes, *cost_axes = figure.subplots(
            1, len(width_ratios), sharey=True, width_ratios=width_ratios
        )
        groups = self._final_rows.groupby(["case", "activation"]).score
        for position, key in enumerate(table.index):
            scores = groups.get_group(key)
            score_axes.plot(scores, [position] * len(scores), ".", color="C0")
        score_axes.plot(table["mean"], positions, "|", color="black", markersize=12)
        has_one_case = len(table.index.unique("case")) == 1
        labels = [key[1] if has_one_case else ": ".join(key) for key in table.index]
        score_axes.set_yticks(positions, labels, parse_math=False)
        score_axes.set(xlabel=self._score_title, ylim=(len(table) - 0.5, -0.5))

        difference_axes.axvline(0, color="gray", linewidth=0.8)
        difference_axes.hlines(positions, table.difference_low, table.difference_high)
        difference_axes.plot(table.difference, positions, "o")
        difference_axes.set_xlabel("difference from the best baseline, 95% interval")
        difference_axes.locator_params("x", nbins=5)
        for axes, column in zip(cost_axes, cost_columns, strict=True):
            axes.barh(positions, table[column], color="gray")
            axes.set_xlabel(titles[column])
        return figure


def validate_baselines(baselines: Collection[str] | None, names: list[str]) -> None:
    if baselines is not None and (isinstance(baselines, str) or not set(baselines) <= set(names)):
        raise ValueError(
            f"`baselines` must be a list of names from {names}. Received: {baselines!r}"
        )
