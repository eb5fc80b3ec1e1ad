"""The measured figures that the docs quote in prose. A range is over backends unless stated."""

import pandas as pd

from benchmarks import accuracy_tables, paper_tables, timing_tables
from benchmarks.result_store import read_rows


def format_range(values: pd.Series, digits: int = 1) -> str:
    """Says so if a value is missing, since the range of the others could understate it."""
    if values.isna().all():
        return "(not measured)"
    low, high = (f"{value:.{digits}f}" for value in (values.min(), values.max()))
    suffix = " (partly measured)" if values.isna().any() else ""
    return (low if low == high else f"{low} to {high}") + suffix


def _read_cpu_rows(suite: str) -> pd.DataFrame:
    rows = read_rows(suite)
    return rows[~rows.backend.str.endswith("-cuda")]


def format_step_ratio(model: str, mode: str, *layers: str) -> str:
    ratios = timing_tables.get_model_ratios(_read_cpu_rows("models"))
    return format_range(ratios.sort_index().xs((model, mode))[list(layers)].stack(), 2)


def format_batch_size(model: str) -> str:
    rows = _read_cpu_rows("models")
    return format_range(rows[rows.model == model].batch, 0)


def format_training_speedup(layer: str, baseline: str) -> str:
    times = timing_tables.get_training_times(_read_cpu_rows("layers")).xs(layer)
    return format_range(times[baseline] / times.fused)


def format_tensorflow_slowdown(layer: str, implementation: str) -> str:
    times = timing_tables.get_training_times(read_rows("layers")).loc[[(layer, "tensorflow")]]
    return format_range(times[implementation] / times.fused)


def format_adaptive_step_ratio(mode: str) -> str:
    ratios = timing_tables.get_model_ratios(_read_cpu_rows("models")).sort_index()
    ratios = ratios.xs(("ResNet-18", mode)).reindex(columns=["AdaptiveActivation", "Mish"])
    return format_range(ratios.AdaptiveActivation / ratios.Mish, 2)


def format_relu_ratio(suite: str, mode: str, layer: str) -> str:
    """The range is over backends and inputs."""
    times = timing_tables.get_layer_times(_read_cpu_rows(suite))
    times = times.xs((mode, layer), level=["mode", "layer"])
    return format_range(times.fused / times.relu)


def format_small_input_overhead() -> str:
    times = timing_tables.get_layer_times(_read_cpu_rows("small"))
    return f"{(times.fused - times.naive).max():.1f}"


def format_memory(column: str, implementation: str) -> str:
    """The range is over backends and activation layers."""
    rows = _read_cpu_rows("layers")
    rows = rows[(rows.implementation == implementation) & (rows.layer != "BayesianRLayerNorm")]
    return format_range(rows[column].dropna())


def format_tflite_ratio(precision: str) -> str:
    ratios = timing_tables.get_latency_ratios(read_rows("latency")).ratio
    return f"{ratios['MobileNetV2', precision, 'all RePSU']:.1f}"


def format_max_int8_loss() -> str:
    rows = read_rows("int8")
    return f"{(rows['float'] - rows['int8']).max():.2f}"


def format_transfer_accuracy(mode: str) -> str:
    rows = accuracy_tables.select_tuned_transfer_rows(read_rows("transfer"))
    return f"{rows.groupby('mode').test.mean()[mode]:.1f}"


def format_noise_auroc(score: str) -> str:
    """The range is over the two kinds of noise."""
    means = read_rows("uncertainty").groupby("score")[["gaussian", "shot"]].mean()
    return format_range(means.loc[score], 2)


def format_accuracy_difference(experiment: str, activation: str, baseline: str) -> str:
    scores = paper_tables.get_test_scores(read_rows(f"experiments/{experiment}"))
    return f"{(scores[activation] - scores[baseline]).mean():.1f}"


FIGURES = {
    "step_ratio": format_step_ratio,
    "batch_size": format_batch_size,
    "speedup": format_training_speedup,
    "tensorflow_slowdown": format_tensorflow_slowdown,
    "adaptive_step_ratio": format_adaptive_step_ratio,
    "relu_ratio": format_relu_ratio,
    "small_input_overhead": format_small_input_overhead,
    "memory": format_memory,
    "tflite_ratio": format_tflite_ratio,
    "int8_loss": format_max_int8_loss,
    "transfer": format_transfer_accuracy,
    "noise_auroc": format_noise_auroc,
    "difference": format_accuracy_difference,
}
