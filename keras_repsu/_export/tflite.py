"""TFLite with built-in ops only, run by LiteRT."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_repsu._compat import litert
from keras_repsu._execution import FLOAT_SCOPE
from keras_repsu._export import saved_model
from keras_repsu._export.verification import Runner


def write_model(
    model: keras.Model, signature: Any, path: Path, calibration: list[np.ndarray] | None = None
) -> None:
    with tempfile.TemporaryDirectory() as saved_model_directory:
        saved_model.write_model(model, signature, Path(saved_model_directory))
        converter = tf.lite.TFLiteConverter.from_saved_model(
            saved_model_directory, ["serving_default"]
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        if calibration is None:
            path.write_bytes(converter.convert())
            return
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            _name_inputs(signature, [x[None] for x in sample])
            for sample in zip(*calibration, strict=True)
        )
        if FLOAT_SCOPE.encode() in Path(saved_model_directory, "saved_model.pb").read_bytes():
            path.write_bytes(litert.quantize_with_denylist(converter, _list_float_scope_tensors))
        else:
            path.write_bytes(converter.convert())


def _list_float_scope_tensors(model_content: bytes) -> list[str]:
    """Returns the names of the tensors that are computed under `FLOAT_SCOPE`."""
    interpreter = Interpreter(model_content=model_content)
    names = {tensor["index"]: tensor["name"] for tensor in interpreter.get_tensor_details()}
    float_indices = {index for index, name in names.items() if FLOAT_SCOPE in name}
    # The converter renames the model's outputs, which drops their scope.
    output_indices = {output["index"] for output in interpreter.get_output_details()}
    for op in litert.get_op_details(interpreter):
        if not float_indices.isdisjoint(op["inputs"]):
            float_indices |= output_indices.intersection(op["outputs"])
    return [names[index] for index in float_indices]


def load_runner(path: Path, signature: Any) -> Runner:
    runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()

    def run_batch(arrays: list[np.ndarray]) -> list[np.ndarray]:
        outputs = runner(**_name_inputs(signature, arrays))
        # Dict outputs keep their keys. List outputs are named output_0, output_1, ...
        positional_names = [f"output_{index}" for index in range(len(outputs))]
        return [
            outputs[name]
            for name in (
                positional_names if set(positional_names) == set(outputs) else sorted(outputs)
            )
        ]

    return run_batch


def list_float_ops(path: Path) -> tuple[str, ...]:
    interpreter = Interpreter(model_content=path.read_bytes())
    dtypes = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    return tuple(
        op["op_name"]
        for op in litert.get_op_details(interpreter)
        if op["op_name"] not in ("QUANTIZE", "DEQUANTIZE")
        and any(dtypes.get(index) == np.float32 for index in (*op["inputs"], *op["outputs"]))
    )


def _name_inputs(signature: Any, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {spec.name: x for spec, x in zip(keras.tree.flatten(signature), arrays, strict=True)}
