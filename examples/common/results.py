"""An experiment's rows as a comparison with the fixed activations."""

import pandas as pd

from keras_repsu import ActivationComparison
from keras_repsu._inspection import comparison_statistics as statistics

FIXED_ACTIVATIONS = ("ReLU", "Swish", "GELU", "Mish")


def select_test_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.stage == "test"]


def build_comparison(rows: pd.DataFrame) -> ActivationComparison:
    tested_activations = set(select_test_rows(rows).activation)
    baselines = [name for name in FIXED_ACTIVATIONS if name in tested_activations]
    return ActivationComparison(rows.assign(metric="accuracy, %", mode="max"), baselines)


def build_table(rows: pd.DataFrame) -> pd.DataFrame:
    return build_comparison(rows).format_table(digits=2)


def format_paired_difference(scores: pd.Series, baseline_scores: pd.Series) -> str:
    return statistics.format_difference(
        *statistics.compute_paired_difference(scores, baseline_scores)
    )


def format_mean_and_std(values: pd.Series, digits: int = 2) -> str:
    return statistics.format_mean(values.mean(), values.std(), digits)
