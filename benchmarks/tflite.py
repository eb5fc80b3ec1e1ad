"""Exported files in LiteRT: latency against the same model with ReLU, and accuracy in int8."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_repsu
from benchmarks import naive_layers
from benchmarks.harness import time_interleaved
from benchmarks.result_store import Row
from benchmarks.step_functions import StepFunction
from keras_repsu._export import tflite
from keras_repsu._export.verification import run_in_batches


def list_ops_outside_xnnpack(path: Path) -> list[str]:
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    # The delegate's nodes come last, so they overwrite the ops that they replace.
    producers = {index: op for op in interpreter._get_ops_details() for index in op["outputs"]}
    pending_tensors, names = [output["index"] for output in interpreter.get_output_details()], set()
    while pending_tensors:
        if op := producers.pop(pending_tensors.pop(), None):
            names.add(op["op_name"])
            pending_tensors.extend(op["inputs"])
    return sorted(names - {"DELEGATE"})


def is_gpu_delegate_compatible(path: Path) -> bool:
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        tf.lite.experimental.Analyzer.analyze(str(path), gpu_compatibility=True)
    return "looks compatible with GPU delegate" in stdout.getvalue()


def _get_signature(x: np.ndarray) -> tf.TensorSpec:
    return tf.TensorSpec((None, *x.shape[1:]), name="x")


def _build_invoker(path: Path, x: np.ndarray) -> StepFunction:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x[:1])
    return interpreter.invoke


def _time_exported_models(
    model_name: str, models: dict[str, keras.Model], x: np.ndarray
) -> Iterator[Row]:
    for precision in ("float", "int8"):
        with tempfile.TemporaryDirectory() as directory:
            paths = {
                implementation: Path(directory, f"{index}.tflite")
                for index, implementation in enumerate(models)
            }
            for implementation, path in paths.items():
                tflite.write_model(
                    models[implementation],
                    _get_signature(x),
                    path,
                    [x] if precision == "int8" else None,
                )
            steps = {
                implementation: _build_invoker(path, x) for implementation, path in paths.items()
            }
            for implementation, timing in time_interleaved(steps, round_count=15).items():
                yield timing | {
                    "model": model_name,
                    "precision": precision,
                    "implementation": implementation,
                    "outside_xnnpack": " ".join(list_ops_outside_xnnpack(paths[implementation]))
                    or "-",
                    "gpu_check": is_gpu_delegate_compatible(paths[implementation]),
                }


def _perturb_and_calibrate(model: keras.Model, x: np.ndarray) -> keras.Model:
    """A converter would drop the terms that are initially zero."""
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(rng.uniform(-0.03, 0.03, weight.shape))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)
    return model


def measure_latency() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x, relu_model = (
        rng.standard_normal((2, 224, 224, 3), "float32"),
        keras.applications.MobileNetV2(weights=None),
    )
    fixed_threshold = keras_repsu.RePSU(learn=("shift", "scale", "mix"))
    models = {
        "relu": relu_model,
        "one RePSU, the last": keras_repsu.replace_activations(relu_model, where="out_relu"),
        "one RePSU, the first": keras_repsu.replace_activations(relu_model, where="Conv1_relu"),
        "all RePSU": keras_repsu.replace_activations(relu_model),
        "all RePSU, threshold fixed": keras_repsu.replace_activations(relu_model, fixed_threshold),
    }
    yield from _time_exported_models(
        "MobileNetV2", {name: _perturb_and_calibrate(model, x) for name, model in models.items()}, x
    )

    x = rng.standard_normal((2, 56, 56, 32), "float32")
    for layer_name in ("BayesianPASA", "PASA", "GatedPASA"):
        layers = {
            "naive": getattr(naive_layers, layer_name)(),
            "keras_repsu": getattr(keras_repsu, layer_name)(),
        }
        models = {
            name: keras.Sequential([keras.Input(x.shape[1:]), layer])
            for name, layer in layers.items()
        }
        yield from _time_exported_models(
            layer_name,
            {name: _perturb_and_calibrate(model, x) for name, model in models.items()},
            x,
        )


def measure_adaptive_latency() -> Iterator[Row]:
    x = np.random.default_rng(0).standard_normal((2, 224, 224, 3), "float32")
    template = keras.applications.MobileNetV2(weights=None)

    def build_model(factory: Callable[[str], keras.Layer], activation: str) -> keras.Model:
        def clone_layer(layer: keras.Layer) -> keras.Layer:
            is_activation = isinstance(layer, keras.layers.ReLU)
            return factory(activation) if is_activation else layer.from_config(layer.get_config())

        return _perturb_and_calibrate(keras.models.clone_model(template, None, clone_layer), x)

    for activation in ("relu6", "mish"):
        factories = {"base": keras.layers.Activation, "adaptive": keras_repsu.AdaptiveActivation}
        models = {name: build_model(factory, activation) for name, factory in factories.items()}
        yield from _time_exported_models(f"MobileNetV2, {activation}", models, x)


def measure_accuracy(
    model: keras.Model, calibration: np.ndarray, x: np.ndarray, labels: np.ndarray
) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "a.tflite")
        tflite.write_model(model, _get_signature(x), path, [calibration])
        (quantized,) = run_in_batches(tflite.load_runner(path, _get_signature(x)), [x])
        float_op_count = len(tflite.list_float_ops(path))
    logits = {"float": model.predict(x, batch_size=250, verbose=0), "int8": quantized}
    return {precision: 100 * np.mean(y.argmax(1) == labels) for precision, y in logits.items()} | {
        "float_ops": float_op_count
    }
