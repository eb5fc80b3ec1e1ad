"""The experiments' tables: measured accuracies beside the papers' figures."""

import json

import pandas as pd

from benchmarks import result_store
from examples.common import results
from examples.common.corruptions import CORRUPTIONS

_CNN1_ACTIVATIONS = ("ReLU", "Mish", "Swish", "PMish", "PSwish", "RePSKU-random")
_ENSEMBLE_ACTIVATIONS = ("ReLU", "PMish", "PSwish", "RePSKU-random")
_CNN2_ACTIVATIONS = ("ReLU", "Mish", "PMish", "Swish", "PSwish", "RePSKU-random", "RePSHU", "RePSU")
# Accuracies in %, by experiment and case.
_PUBLISHED = {
    ("sel", "SEL, shared rate"): (_ENSEMBLE_ACTIVATIONS, (86.78, 85.48, 83.31, 94.80)),
    ("sel_two_class", "SEL, shared rate"): (_ENSEMBLE_ACTIVATIONS, (93.97, 97.53, 97.54, 98.46)),
    ("del", "DEL"): (("RePSKU-random",), (94.59,)),
    ("cnn1", "10 filters of 3x3"): (_CNN1_ACTIVATIONS, (72.70, 75.13, 75.19, 66.60, 70.37, 76.92)),
    ("cnn1_grid", "50 filters of 7x7"): (
        _CNN1_ACTIVATIONS,
        (77.29, 84.93, 85.89, 67.55, 79.24, 90.55),
    ),
    ("cnn2", "CNN-2"): (
        _CNN2_ACTIVATIONS,
        (58.96, 66.25, 68.54, 60.73, 69.58, 72.40, 71.56, 74.27),
    ),
    ("resnet18", "ResNet-18"): (
        ("ReLU", "GELU", "Swish", "PASA", "BayesianPASA"),
        (75.68, 75.98, 75.82, 75.53, 76.38),
    ),
    ("norms", "LayerNorm"): (("ReLU", "BayesianPASA"), (52.66, 53.19)),
    ("norms", "BayesianRLayerNorm"): (("BayesianPASA",), (53.91,)),
}
_PUBLISHED_BY_CORRUPTION = {
    ("LayerNorm", "ReLU"): (52.02, 51.97, 53.21, 53.44),
    ("LayerNorm", "BayesianPASA"): (52.68, 52.92, 53.45, 53.71),
    ("BayesianRLayerNorm", "BayesianPASA"): (53.02, 53.84, 53.56, 54.21),
}

_SUMMARY_EXPERIMENTS = {
    "cifar10": "Small CNN, CIFAR-10",
    "cifar100": "Small CNN, CIFAR-100",
    "resnet18": "ResNet-18, CIFAR-100",
}
# The paper's network, the experiment, its case, and the layer that the paper proposes.
_PAPER_CLAIMS = (
    ("SEL, frozen features", "sel", "SEL, shared rate", "RePSKU-random"),
    ("CNN-1, 10 filters of 3x3", "cnn1", "10 filters of 3x3", "RePSKU-random"),
    ("CNN-1, 50 filters of 7x7", "cnn1_grid", "50 filters of 7x7", "RePSKU-random"),
    ("CNN-2, textures", "cnn2", "CNN-2", "RePSKU-random"),
    ("ResNet-18", "resnet18", "ResNet-18", "BayesianPASA"),
    ("EfficientCNN, corrupted", "norms", "LayerNorm", "BayesianPASA"),
)


def get_test_scores(rows: pd.DataFrame, column: str = "test") -> pd.DataFrame:
    """One case's scores, with a row for each seed and a column for each activation."""
    return results.select_test_rows(rows).pivot(index="seed", columns="activation", values=column)


def build_accuracy_summary(rows: pd.DataFrame) -> pd.DataFrame:
    activations = [*results.FIXED_ACTIVATIONS, "RePSU", "RePSKU", "GatedPASA"]
    table = {
        title: get_test_scores(rows[rows.experiment == experiment])[activations].mean()
        for experiment, title in _SUMMARY_EXPERIMENTS.items()
    }
    return pd.DataFrame(table).T.map("{:.1f}".format).rename_axis("test accuracy, %")


def build_claims_summary(rows: pd.DataFrame) -> pd.DataFrame:
    table = {}
    for title, experiment, case, layer in _PAPER_CLAIMS:
        published = dict(zip(*_PUBLISHED[experiment, case], strict=True))
        scores = get_test_scores(rows[(rows.experiment == experiment) & (rows.case == case)])
        table[title] = {
            "layer": layer,
            "published": f"{published[layer] - published['ReLU']:+.2f}",
            "measured (95% interval)": results.format_paired_difference(scores[layer], scores.ReLU),
        }
    return pd.DataFrame(table).T.rename_axis("network")


def build_comparison_table(rows: pd.DataFrame) -> pd.DataFrame:
    table = results.build_table(rows)
    published = {
        (case, activation): f"{accuracy:.2f}"
        for (experiment, case), accuracies in _PUBLISHED.items()
        for activation, accuracy in zip(*accuracies, strict=True)
        if experiment == rows.experiment.iloc[0]
    }
    if published:
        table["published"] = [published.get(key, "") for key in table.index]
    return table if len(table.index.unique("case")) > 1 else table.droplevel("case")


def build_corruption_table(rows: pd.DataFrame) -> pd.DataFrame:
    groups = results.select_test_rows(rows).groupby(["case", "activation"], sort=False)
    table = groups[list(CORRUPTIONS)].agg(results.format_mean_and_std, 1)
    published = pd.DataFrame(_PUBLISHED_BY_CORRUPTION, index=CORRUPTIONS).T.map("{:.2f}".format)
    published.index.names = table.index.names
    return pd.concat({"measured": table, "published": published}, names=["source"])


def build_robustness_table(rows: pd.DataFrame) -> pd.DataFrame:
    """GatedPASA's accuracy minus ReLU's, on clean and on corrupted images."""
    conditions = {
        ("clean", "clean"): ("", "test"),
        ("corrupted", "corrupted"): ("_corrupted", "test"),
        ("clean", "corrupted"): ("", "corrupted"),
    }
    table: dict[str, dict] = {"CIFAR-10": {}, "CIFAR-100": {}}
    for dataset, cells in table.items():
        for condition, (suffix, score) in conditions.items():
            experiment = dataset.lower().replace("-", "") + suffix
            scores = get_test_scores(rows[rows.experiment == experiment], score)
            cells[condition] = results.format_paired_difference(scores.GatedPASA, scores.ReLU)
    return pd.DataFrame(table).rename_axis(["trained on", "tested on"])


def build_placement_table(rows: pd.DataFrame) -> pd.DataFrame:
    """The runs with one learnable block, against the fixed activations in all three."""
    is_fixed = (rows.experiment == "cifar10") & rows.activation.isin(results.FIXED_ACTIVATIONS)
    block_rows = rows[rows.experiment.str.endswith("_block")]
    labels = block_rows.activation + ", " + block_rows.experiment.str.replace("_", " ")
    table = results.build_table(pd.concat([rows[is_fixed], block_rows.assign(activation=labels)]))
    return table.droplevel("case").drop(list(results.FIXED_ACTIVATIONS), errors="ignore")


def build_branches_table(rows: pd.DataFrame) -> pd.DataFrame:
    """ResNet-18 with a layer only inside its residual branches, against one at every site."""
    runs = results.select_test_rows(rows[rows.experiment.str.startswith("resnet18")])
    scores = runs.pivot(index="seed", columns=["experiment", "activation"], values="test")
    table = {}
    for name, activation_runs in runs[runs.experiment == "resnet18_branches"].groupby("activation"):
        branch_scores = scores["resnet18_branches", name]
        table[name] = {
            "learning rate": f"{activation_runs.rate.iloc[0]:.3g}",
            "accuracy, %": results.format_mean_and_std(branch_scores),
            "against itself at every site": results.format_paired_difference(
                branch_scores, scores["resnet18", name]
            ),
            "against ReLU": results.format_paired_difference(
                branch_scores, scores["resnet18", "ReLU"]
            ),
        }
    return pd.DataFrame(table).T.rename_axis("in the branches")


def build_protocol_table(rows: pd.DataFrame) -> pd.DataFrame:
    table = {}
    for name, runs in rows.groupby("experiment", sort=False):
        settings = json.loads(
            (result_store.EXPERIMENTS_DIRECTORY / name / "settings.json").read_text("utf-8")
        )
        keys = ("training images", "test images", "epochs", "batch", "optimizer", "schedule")
        table[name] = {key: settings[key] for key in keys}
        table[name]["core minutes"] = round(runs.seconds.sum() / 60)
    return pd.DataFrame(table).T.rename_axis("name")


TABLES = {
    "accuracy_summary": build_accuracy_summary,
    "claims_summary": build_claims_summary,
    "comparison": build_comparison_table,
    "corruptions": build_corruption_table,
    "robustness": build_robustness_table,
    "placement": build_placement_table,
    "branches": build_branches_table,
    "protocols": build_protocol_table,
}
