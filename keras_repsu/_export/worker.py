"""Converts and runs one model, in a subprocess with the TensorFlow backend."""

import importlib
import pickle
import sys
import timeit
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_repsu._compat import keras_graph
from keras_repsu._export.verification import WorkerResult, run_in_batches


def main(work_directory: Path) -> None:
    job = pickle.loads((work_directory / "job").read_bytes())
    # Safe mode rejects `Lambda` layers. The file is trusted: the parent process wrote it.
    model = keras.saving.load_model(
        work_directory / "model.keras", job.custom_objects, compile=False, safe_mode=False
    )
    for _, layer in keras_graph.walk_layers(model):
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
    arrays = keras.tree.flatten(job.inputs)
    dtypes = [array.dtype for array in arrays]
    specs = map(tf.TensorSpec, job.input_shapes, dtypes, job.input_names, strict=True)
    signature = keras.tree.pack_sequence_as(job.inputs, list(specs))

    format_module = importlib.import_module(f"{__package__}.{job.module_name}")
    exported_path = work_directory / "exported"
    format_module.write_model(
        model, signature, exported_path, **({"calibration": arrays} if job.int8 else {})
    )
    runner = format_module.load_runner(exported_path, signature)
    outputs = run_in_batches(runner, arrays)
    single_sample = [array[:1] for array in arrays]
    latency_ms = 1000 * float(
        np.median(timeit.repeat(lambda: runner(single_sample), number=1, repeat=21))
    )
    result = WorkerResult(
        outputs, latency_ms, format_module.list_float_ops(exported_path) if job.int8 else ()
    )
    (work_directory / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
