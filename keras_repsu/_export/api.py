"""The `export` function: validates the arguments, runs the worker and verifies the result."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_repsu._compat import keras_graph
from keras_repsu._export import verification
from keras_repsu._validation import validate_positive


class _FormatSpec(NamedTuple):
    suffix: str
    module_name: str  # defines `write_model` and `load_runner`
    required_packages: tuple[str, ...]


_FORMATS = {
    "tf_saved_model": _FormatSpec("", "saved_model", ()),
    "litert": _FormatSpec(".tflite", "tflite", ("ai_edge_litert",)),
    "onnx": _FormatSpec(".onnx", "onnx", ("tf2onnx", "onnx", "onnxruntime")),
}


class ExportJob(NamedTuple):
    module_name: str
    inputs: Any  # arrays, in the structure that the model takes
    input_shapes: list[tuple[int | None, ...]]
    input_names: list[str]
    int8: bool
    custom_objects: dict[str, Any]


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    sample: Any,
    format: str | None = None,
    int8: bool = False,
    tolerance: float | None = None,
) -> verification.ExportReport:
    """Exports a model from any backend, and verifies the file in its target runtime.

    TensorFlow converts the model in a subprocess, so the model must be serializable to `.keras`.
    A mixed-precision model is exported in float32. `path` is written only if the file's outputs
    match the model's.

    Args:
        model: A built Keras model.
        path: A `.tflite` file, an `.onnx` file, or a directory for a SavedModel.
        sample: Representative inputs, as arrays with a batch axis. They are used for
            verification and for int8 calibration, which needs a few hundred.
        format: `"litert"`, `"onnx"` or `"tf_saved_model"`. By default it is inferred from `path`.
        int8: Whether to quantize weights and activations. TFLite only. The file's inputs and
            outputs stay float32, and so do `BayesianRLayerNorm` and uncertainty scores.
        tolerance: The allowed error, as a fraction of an output's maximum magnitude. The default
            is 1e-4; 0.02 for half precision or a discontinuous RePSU; and 0.25 for int8.

    Returns:
        An `ExportReport`: the maximum error, the size, the latency, and any op left in float.

    Raises:
        ImportError: If a package of the `export` extra is missing.
        RuntimeError: If the converter fails, or the file's outputs exceed `tolerance`.
    """
    path = Path(path)
    format = _validate_arguments(model, path, format, int8)
    if tolerance is not None:
        validate_positive(tolerance, "tolerance")
    job = _create_job(model, sample, _FORMATS[format].module_name, int8)
    expected = verification.compute_outputs(model, job.inputs)

    # On the file system of `path`, so that the last step is an atomic rename.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as temporary_directory:
        work_directory = Path(temporary_directory).resolve()
        model.save(work_directory / "model.keras")
        result = _run_worker(job, work_directory)
        max_error = verification.verify_outputs(model, expected, result.outputs, int8, tolerance)
        exported_path = work_directory / "exported"
        size = sum(
            file.stat().st_size
            for file in (exported_path, *exported_path.rglob("*"))
            if file.is_file()
        )
        if path.is_dir():  # A rename cannot replace a non-empty directory.
            path.rename(work_directory / "previous")
        try:
            exported_path.replace(path)
        except BaseException:
            if (work_directory / "previous").exists():
                (work_directory / "previous").rename(path)
            raise
    return verification.ExportReport(
        path, format, max_error, size, result.latency_ms, result.float_ops
    )


def _validate_arguments(model: keras.Model, path: Path, format: str | None, int8: bool) -> str:
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"`model` must be a built Keras model. Received: model={model!r}")
    formats_by_suffix = {spec.suffix: name for name, spec in _FORMATS.items()}
    if format is None and path.suffix.lower() not in formats_by_suffix:
        raise ValueError(
            "`path` must end in .tflite or .onnx, or have no suffix for a SavedModel; or pass "
            f"`format`. Received: path='{path}'"
        )
    format = formats_by_suffix[path.suffix.lower()] if format is None else format
    if format not in _FORMATS:
        raise ValueError(f"`format` must be one of {tuple(_FORMATS)}. Received: format={format!r}")
    if int8 and format != "litert":
        raise ValueError(f"`int8=True` requires a .tflite file. Received: format={format!r}")
    if not path.parent.is_dir():
        raise ValueError(f"`path` must be in an existing directory. Received: path='{path}'")
    if path.exists() and not _can_overwrite(path, is_saved_model=format == "tf_saved_model"):
        expected_type = "SavedModel directory" if format == "tf_saved_model" else "file"
        raise ValueError(f"`path` exists and is not a {expected_type}. Received: path='{path}'")
    packages = ("tensorflow", "cloudpickle", *_FORMATS[format].required_packages)
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"Exporting to {format} requires {', '.join(missing)}. "
            "Install keras_repsu's `export` extra."
        )
    return format


def _can_overwrite(path: Path, is_saved_model: bool) -> bool:
    if not (is_saved_model and path.is_dir()):
        return not is_saved_model and path.is_file()
    names = {entry.name for entry in path.iterdir()}
    saved_model_entries = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    return not names or ("saved_model.pb" in names and names <= saved_model_entries)


def _create_job(model: keras.Model, sample: Any, module_name: str, int8: bool) -> ExportJob:
    arrays = [
        np.asarray(keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x)
        for x in keras.tree.flatten(sample)
    ]
    received = f"Received: shapes {[array.shape for array in arrays]}"
    batch_sizes = {len(array) if array.ndim else 0 for array in arrays}
    if len(batch_sizes) != 1 or 0 in batch_sizes:
        raise ValueError(f"`sample` must be non-empty arrays with the same batch size. {received}")
    if keras_graph.is_graph(model):
        specs = model.inputs
        sample = keras_graph.get_input_structure(model) if len(specs) == 1 else sample
    else:
        specs = [
            keras.KerasTensor(
                x.shape, "float32" if x.dtype.kind == "f" else x.dtype, name=f"input_{index}"
            )
            for index, x in enumerate(arrays)
        ]
    shapes = [(None, *spec.shape[1:]) for spec in specs]
    if len(shapes) != len(arrays) or not all(map(_matches_shape, arrays, shapes, strict=True)):
        raise ValueError(
            f"`sample` must have the shapes of the model's inputs, {shapes}. {received}"
        )
    arrays = [array.astype(spec.dtype) for array, spec in zip(arrays, specs, strict=True)]
    inputs = keras.tree.pack_sequence_as(sample, arrays)
    return ExportJob(
        module_name,
        inputs,
        shapes,
        [spec.name for spec in specs],
        int8,
        keras_graph.collect_custom_objects(model),
    )


def _matches_shape(array: np.ndarray, shape: tuple[int | None, ...]) -> bool:
    sizes = zip(shape, array.shape, strict=False)
    return array.ndim == len(shape) and all(
        size in (None, actual_size) for size, actual_size in sizes
    )


def _run_worker(job: ExportJob, work_directory: Path) -> verification.WorkerResult:
    """Uses a subprocess: a converter can abort, and Keras has one backend per process."""
    import cloudpickle

    (work_directory / "job").write_bytes(cloudpickle.dumps(job))
    environment = {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path),
    }
    completed_process = subprocess.run(
        [sys.executable, "-m", f"{__package__}.worker", work_directory],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if completed_process.returncode:
        code = completed_process.returncode
        status = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise RuntimeError(
            f"The export subprocess {status}, and no file was written. stderr:\n"
            + completed_process.stderr[-3000:]
        )
    return pickle.loads((work_directory / "result").read_bytes())
