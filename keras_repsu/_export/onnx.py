"""ONNX, run by onnxruntime."""

from pathlib import Path
from typing import Any

import keras
import onnx
import onnxruntime

from keras_repsu._export.verification import Runner


def write_model(model: keras.Model, signature: Any, path: Path) -> None:
    model.export(str(path), "onnx", verbose=False, input_signature=[signature])
    onnx.checker.check_model(path)


def load_runner(path: Path, signature: Any) -> Runner:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    input_names = [model_input.name for model_input in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(input_names, arrays, strict=True)))
