"""The tables of int8 accuracy, uncertainty scores, transfer learning and `AdaptiveActivation`."""

import pandas as pd

from examples.common.corruptions import CORRUPTIONS
from examples.common.results import format_mean_and_std
from keras_repsu import ActivationComparison


def build_int8_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.set_index(["data", "layer"])
    table = rows[["float", "int8"]].assign(loss=rows["float"] - rows["int8"]).map("{:.2f}".format)
    return table.assign(**{"ops left in float": rows.float_ops})


def build_uncertainty_table(rows: pd.DataFrame) -> pd.DataFrame:
    kinds = list(CORRUPTIONS)
    groups = rows.assign(mean=rows[kinds].mean(axis=1)).groupby("score", sort=False)
    return groups[[*kinds, "mean", "mistakes"]].agg(format_mean_and_std, 2)


def select_tuned_transfer_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Only the learning rate selected on validation data was run with several seeds."""
    return rows[rows.groupby(["mode", "learning_rate"]).seed.transform("size") > 1]


def build_transfer_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = select_tuned_transfer_rows(rows).rename(columns={"mode": "trained"})
    groups = rows.groupby("trained", sort=False)
    return pd.DataFrame(
        {
            "trainable weights": groups.weights.first().map("{:,}".format),
            "learning rate": groups.learning_rate.first(),
            "test accuracy, %": groups.test.agg(format_mean_and_std, 1),
        }
    )


def build_adaptive_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(validation=100 * rows.validation).sort_values(
        ["case", "weights"], ascending=[False, True]
    )
    # The step times are from runs that shared the machine.
    return ActivationComparison(rows).format_table(digits=1).drop(columns="step, ms")


TABLES = {
    "adaptive": build_adaptive_table,
    "int8": build_int8_table,
    "uncertainty": build_uncertainty_table,
    "transfer": build_transfer_table,
}
