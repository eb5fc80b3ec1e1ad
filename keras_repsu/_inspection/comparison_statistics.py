"""The statistics of a comparison, from its rows, and their text form."""

import math
from collections.abc import Collection
from typing import Any

# pandas is imported on first use.
type DataFrame = Any
type Series = Any


def compute_paired_difference(
    scores: Series, baseline_scores: Series
) -> tuple[float, float, float]:
    """The mean difference over the seeds that both have, and the ends of its 95% t interval."""
    from scipy import stats

    differences = (scores - baseline_scores).dropna()
    mean = differences.mean()
    if len(differences) < 2:
        return mean, math.nan, math.nan
    margin_of_error = stats.t.ppf(0.975, len(differences) - 1) * differences.sem()
    return mean, mean - margin_of_error, mean + margin_of_error


def format_difference(mean: float, low: float, high: float, digits: int = 2) -> str:
    if math.isnan(mean):
        return ""
    interval = "" if math.isnan(low) else f" ({low:+.{digits}f} to {high:+.{digits}f})"
    return f"{mean:+.{digits}f}{interval}"


def format_mean(mean: float, std: float, digits: int = 2) -> str:
    if math.isnan(mean):
        return ""
    return f"{mean:.{digits}f}" + ("" if math.isnan(std) else f" ± {std:.{digits}f}")


def format_markdown(table: DataFrame) -> str:
    table = table.reset_index().astype(object).fillna("").map(str)
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def select_final_rows(rows: DataFrame) -> DataFrame:
    """The rows after the search, with the reported score in the column `score`."""
    import pandas as pd

    selected = []
    for case, runs in rows[rows.stage != "search"].groupby("case", sort=False):
        activations = runs.groupby("stage").activation.unique().map(sorted).to_dict()
        stages = [
            stage
            for stage in ("test", "validation")
            if len(activations.get(stage, ())) == runs.activation.nunique()
        ]
        if not stages:
            raise ValueError(
                f"`rows` must score every activation of {case!r} on the same split. "
                f"Received: {activations}"
            )
        runs = runs[runs.stage == stages[0]]
        duplicates = runs[runs.duplicated(["activation", "seed"])].activation
        if len(duplicates):
            raise ValueError(
                f"`rows` must have one final run for each activation and seed of {case!r}. "
                f"Received several for: {sorted(set(duplicates))}"
            )
        selected.append(runs.assign(score=runs[stages[0]].astype(float)))
    if not selected:
        raise ValueError(
            f"`rows` must include a run after the search. Received: {len(rows)} search rows"
        )
    return pd.concat(selected)


def summarize_case(runs: DataFrame, baselines: Collection[str] | None) -> list[dict[str, Any]]:
    """One record for each activation in `runs`, the baselines first."""
    runs = runs.reindex(columns=runs.columns.union(["weights", "step_ms"]))
    scores = runs.pivot(index="seed", columns="activation", values="score")
    groups = runs.groupby("activation", sort=False)
    weight_counts = groups.weights.max()
    if baselines is None:
        baselines = list(weight_counts.index[weight_counts == weight_counts.min()])
    means = scores.filter(list(baselines)).mean().dropna()
    signed_means = means if runs["mode"].iloc[0] == "max" else -means
    best_baseline = signed_means.idxmax() if len(means) else None
    records = []
    for name, group in sorted(groups, key=lambda item: item[0] not in baselines):
        baseline_scores = math.nan if best_baseline is None else scores[best_baseline]
        difference, low, high = compute_paired_difference(scores[name], baseline_scores)
        records.append(
            {
                "case": group.case.iloc[0],
                "activation": name,
                "learning_rate": group.rate.iloc[0],
                "seed_count": len(group),
                "diverged_count": group.score.isna().sum(),
                "mean": group.score.mean(),
                "std": group.score.std(),
                "baseline": best_baseline,
                "difference": difference,
                "difference_low": low,
                "difference_high": high,
                "weight_count": weight_counts[name],
                "step_ms": group.step_ms.dropna().median(),
            }
        )
    return records
