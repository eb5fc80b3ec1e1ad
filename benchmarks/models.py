"""Whole models with every ReLU replaced: `fit`, `predict`, and the replacement itself."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

import keras_repsu
from benchmarks import naive_layers
from benchmarks.harness import time_interleaved
from benchmarks.result_store import Row
from benchmarks.step_functions import ON_GPU, StepFunction
from examples.common.networks import LayerFactory, build_resnet18


def build_mlp(activation: LayerFactory) -> keras.Model:
    model = keras.Sequential([keras.Input((128,))])
    for _ in range(3):
        model.add(keras.layers.Dense(128))
        model.add(activation())
    model.add(keras.layers.Dense(10))
    return model


class StepTimer(keras.callbacks.Callback):
    """Times only the steps. On TensorFlow, `fit` can idle for hundreds of ms after the last."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0:
            self.start_time = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        keras.tree.map_structure(keras.ops.convert_to_numpy, logs)  # waits for the device
        self.step_seconds = (time.perf_counter() - self.start_time) / (batch + 1)

    on_predict_batch_begin, on_predict_batch_end = on_train_batch_begin, on_train_batch_end

    def time_step(self, step: StepFunction, repeat_count: int) -> float:
        step()
        return self.step_seconds


def measure_step_times(
    model_name: str,
    models: dict[str, keras.Model],
    batch_size: int,
    step_count: int,
    round_count: int,
) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch_size * step_count, *models["relu"].input_shape[1:]), "float32")
    labels = rng.integers(10, size=len(x))
    for model in models.values():
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.001, momentum=0.9), loss)
    timer = StepTimer()
    options = {"batch_size": batch_size, "verbose": 0, "callbacks": [timer]}
    for mode, data in (("fit", (x, labels)), ("predict", (x,))):
        steps = {
            implementation: functools.partial(getattr(model, mode), *data, **options)
            for implementation, model in models.items()
        }
        for implementation, timing in time_interleaved(steps, round_count, timer.time_step).items():
            yield {
                "model": model_name,
                "batch": batch_size,
                "mode": mode,
                "implementation": implementation,
            } | timing


def measure_models() -> Iterator[Row]:
    activations = {
        "relu": keras.layers.ReLU,
        "RePSU": keras_repsu.RePSU,
        "GatedPASA": keras_repsu.GatedPASA,
    }
    image_activations = {
        "Mish": functools.partial(keras.layers.Activation, "mish"),
        "AdaptiveActivation": keras_repsu.AdaptiveActivation,
    }
    resnets = {
        implementation: build_resnet18(activation, class_count=10)
        for implementation, activation in (activations | image_activations).items()
    }
    yield from measure_step_times(
        "ResNet-18",
        resnets,
        batch_size=64 if ON_GPU else 32,
        step_count=10 if ON_GPU else 2,
        round_count=5,
    )
    activations |= {"naive RePSU": naive_layers.RePSU, "naive GatedPASA": naive_layers.GatedPASA}
    mlps = {
        implementation: build_mlp(activation) for implementation, activation in activations.items()
    }
    yield from measure_step_times("MLP", mlps, batch_size=32, step_count=100, round_count=7)


def measure_replacement() -> Iterator[Row]:
    for name in ("ResNet50", "NASNetMobile"):
        model = getattr(keras.applications, name)(weights=None)

        def clone_with_weights(model: keras.Model = model) -> None:
            keras.models.clone_model(model).set_weights(model.get_weights())

        steps = {
            "clone_model": clone_with_weights,
            "replace_activations": functools.partial(keras_repsu.replace_activations, model),
        }
        for implementation, timing in time_interleaved(steps, round_count=3).items():
            yield {
                "model": name,
                "layers": len(model.layers),
                "implementation": implementation,
            } | timing
