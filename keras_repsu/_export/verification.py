"""Compares an exported file's outputs with the model's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_repsu._compat import keras_graph
from keras_repsu.layers.repsu import RePSHU, RePSU

Runner = Callable[[list[np.ndarray]], list[Any]]
"""Maps flat inputs to flat outputs, for a model or an exported file."""

_BATCH_SIZE = 32


@dataclass(frozen=True)
class ExportReport:
    """The result of `export`.

    Attributes:
        path: The exported file or directory.
        format: `"litert"`, `"onnx"` or `"tf_saved_model"`.
        max_error: The maximum absolute error against the Keras model, over the sample.
        size_bytes: The size on disk.
        latency_ms: The median time for one sample, on this machine's CPU.
        float_ops: The ops of an int8 file that were left in float.
    """

    path: Path
    format: str
    max_error: float
    size_bytes: int
    latency_ms: float
    float_ops: tuple[str, ...]


class WorkerResult(NamedTuple):
    outputs: list[np.ndarray]
    latency_ms: float
    float_ops: tuple[str, ...]


def run_in_batches(runner: Runner, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The first batch has one sample, so that two batch sizes are tested."""
    split_indices = range(1, len(arrays[0]), _BATCH_SIZE)
    batches = zip(*(np.split(array, split_indices) for array in arrays), strict=True)
    results = [[np.atleast_1d(y) for y in runner(list(batch))] for batch in batches]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def compute_outputs(model: keras.Model, inputs: Any) -> list[np.ndarray]:
    def run_model(batch: list[np.ndarray]) -> list[Any]:
        outputs = model(keras.tree.pack_sequence_as(inputs, batch), training=False)
        return [keras.ops.convert_to_numpy(y) for y in keras.tree.flatten(outputs)]

    outputs = run_in_batches(run_model, keras.tree.flatten(inputs))
    if not all(np.isfinite(y.astype("float64")).all() for y in outputs):
        raise ValueError("`sample` must produce finite outputs, but the model returned NaN or inf.")
    return outputs


def verify_outputs(
    model: keras.Model,
    expected: list[np.ndarray],
    actual: list[np.ndarray],
    int8: bool,
    tolerance: float | None,
) -> float:
    """Returns the maximum absolute error. Raises if a shape differs or `tolerance` is exceeded."""
    expected_shapes, actual_shapes = [y.shape for y in expected], [y.shape for y in actual]
    if actual_shapes != expected_shapes:
        raise RuntimeError(
            f"The exported file's outputs have the shapes {actual_shapes}. "
            f"Expected: {expected_shapes}"
        )
    is_exact = not int8 and not any(
        _amplifies_rounding(layer) for _, layer in keras_graph.walk_layers(model)
    )
    tolerance = tolerance or (1e-4 if is_exact else 0.25 if int8 else 0.02)
    max_error = 0.0
    for index, (expected_output, actual_output) in enumerate(zip(expected, actual, strict=True)):
        expected_output = expected_output.astype("float64")
        errors = (
            np.abs(actual_output.astype("float64") - expected_output)
            .reshape(len(expected_output), -1)
            .max(axis=1)
        )
        # The median ignores outliers that rounding alone causes, but would also ignore NaN.
        uses_max = is_exact or not np.isfinite(errors).all()
        error_statistic = errors.max() if uses_max else np.median(errors)
        if not error_statistic <= (max_allowed_error := tolerance * np.abs(expected_output).max()):
            description = "max absolute error" if uses_max else "median of the per-sample max error"
            raise RuntimeError(
                f"Export verification failed, and no file was written. Output {index}: "
                f"{description} {error_statistic:.3g} exceeds {max_allowed_error:.3g} "
                f"(`tolerance={tolerance}`)."
            )
        max_error = max(max_error, float(errors.max()))
    return max_error


def _amplifies_rounding(layer: keras.Layer) -> bool:
    if isinstance(layer, RePSU | RePSHU) and layer.built:
        parameters = layer.get_parameters()
        if np.any(
            parameters["threshold"] * parameters.get("mix", 1)
        ):  # the size of the discontinuity
            return True
    return str(layer.compute_dtype).endswith("16")
