"""The tables of time and memory. A cell is empty where its rows are missing."""

import pandas as pd

from benchmarks.suites import HEADLINE_LAYERS

_TITLES = {
    "relu": "ReLU",
    "naive": "naive",
    "naive_compiled": "compiled naive",
    "torch_activation": "torch-activation",
    "portable": "portable",
    "portable_compiled": "compiled portable",
    "fused": "fused",
}


def _format_numbers(table: pd.DataFrame, specification: str) -> pd.DataFrame:
    return table.map(lambda number: format(number, specification), na_action="ignore")


def _pivot(rows: pd.DataFrame, index: list[str], column: str = "ms") -> pd.DataFrame:
    """One column for each implementation, in the order of measurement."""
    table = rows.pivot_table(column, index, "implementation", sort=False, dropna=False)
    return table.reindex(rows.set_index(index).index.unique())


def _unstack_backends(values: pd.Series) -> pd.DataFrame:
    return values.unstack("backend").reindex(values.index.droplevel("backend").unique())


def get_layer_times(rows: pd.DataFrame) -> pd.DataFrame:
    """Milliseconds by input, mode, layer and backend, with a column for every implementation."""
    axis_note, dtype_note = rows.axis.map({-1: "", 1: ", axis 1"}), ", " + rows.dtype
    rows = rows.assign(
        input=rows["shape"].map(str) + axis_note + dtype_note.replace(", float32", "")
    )
    index = ["input", "mode", "layer", "backend"]
    times = _pivot(rows, index).reindex(columns=list(_TITLES)).astype(float)
    keys = times.index.to_frame()
    is_jitted = keys.backend.str.startswith("jax") & (keys["mode"] != "call")
    is_compiled = is_jitted | (keys["mode"] == "infer_xla")
    return times.assign(naive_compiled=times.naive_compiled.mask(is_compiled, times.naive))


def get_training_times(rows: pd.DataFrame) -> pd.DataFrame:
    return get_layer_times(rows[rows["mode"] == "train"]).droplevel(["input", "mode"])


def get_model_ratios(rows: pd.DataFrame) -> pd.DataFrame:
    times = _pivot(rows, ["model", "mode", "backend"])
    return times.drop(columns="relu").div(times.relu, axis=0)


def build_layer_table(rows: pd.DataFrame) -> pd.DataFrame:
    times = get_layer_times(rows)
    ratios = pd.DataFrame(
        {
            "fused / ReLU": times.fused / times.relu,
            "naive / fused": times.naive / times.fused,
            "compiled naive / fused": times.naive_compiled / times.fused,
        }
    )
    times = _format_numbers(times.rename(columns=_TITLES).add_suffix(", ms"), ".4g")
    table = times.join(_format_numbers(ratios, ".1f")).dropna(axis=1, how="all")
    levels = ["mode", "layer", "input"]
    table = table.reset_index().sort_values(levels, key=lambda keys: keys.factorize()[0])
    return table.set_index([*levels, "backend"])


def build_memory_table(rows: pd.DataFrame) -> pd.DataFrame:
    titles = {
        "saved_activations": "saved / input",
        "peak_memory": "peak / input",
        "first_call_s": "first call, s",
        "gb_per_s": "GB/s",
    }
    rows = rows[rows["mode"] == "train"].set_index(["layer", "backend", "implementation"])
    return _format_numbers(rows[list(titles)].rename(columns=titles), ".1f")


def build_model_table(rows: pd.DataFrame) -> pd.DataFrame:
    times = _pivot(rows, ["model", "mode", "backend"]).relu.rename("ReLU, ms")
    return _format_numbers(pd.concat([times, get_model_ratios(rows)], axis=1), ".2f")


def build_model_summary(rows: pd.DataFrame) -> pd.DataFrame:
    ratios = get_model_ratios(rows)[list(HEADLINE_LAYERS)].rename_axis(columns="layer").stack()
    return _format_numbers(_unstack_backends(ratios), ".2f")


def build_speedup_summary(rows: pd.DataFrame) -> pd.DataFrame:
    times = get_training_times(rows[rows.layer.isin(HEADLINE_LAYERS)])
    speedups = times[["naive_compiled", "naive", "relu"]].div(times.fused, axis=0)
    speedups = speedups.rename(columns=_TITLES).rename_axis(columns="baseline").stack()
    return _format_numbers(_unstack_backends(speedups), ".1f")


def build_replacement_table(rows: pd.DataFrame) -> pd.DataFrame:
    seconds = _pivot(rows, ["model", "layers", "backend"]) / 1000
    ratio = seconds.replace_activations / seconds.clone_model
    return seconds.add_suffix(", s").assign(ratio=ratio).round(2)


def get_latency_ratios(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds the column `ratio`, relative to the first row of each model and precision."""
    baseline = rows.groupby(["model", "precision"]).ms.transform("first")
    return rows.assign(ratio=rows.ms / baseline).set_index(["model", "precision", "implementation"])


def build_latency_table(rows: pd.DataFrame) -> pd.DataFrame:
    table = get_latency_ratios(rows)
    checks = {
        "ops outside XNNPACK": table.outside_xnnpack,
        "GPU check": table.gpu_check.map({True: "passes", False: "fails"}),
    }
    return table[["ms", "ratio"]].round(2).assign(**checks)


def build_machine_table(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.groupby("backend")[["hardware", "versions"]].first()


TABLES = {
    "times": build_layer_table,
    "memory": build_memory_table,
    "models": build_model_table,
    "model_summary": build_model_summary,
    "speedup_summary": build_speedup_summary,
    "surgery": build_replacement_table,
    "latency": build_latency_table,
    "machines": build_machine_table,
}
