"""Helpers that hide the backend from the tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_repsu as kr
from keras_repsu._execution.debugging import get_forced_path
from tests import reference

BACKEND = keras.config.backend()
ROOT = Path(__file__).parents[1]

REFERENCES = {
    kr.RePSU: reference.repsu,
    kr.RePSKU: lambda x, **p: reference.repsu(x, mix=0, **p),
    kr.RePSHU: lambda x, **p: reference.repsu(x, mix=1, **p),
    kr.PSwish: reference.pswish,
    kr.PMish: reference.pmish,
    kr.BayesianPASA: lambda x, **p: reference.pasa(x, "bayesian", **p),
    kr.PASA: lambda x, **p: reference.pasa(x, "pasa", **p),
    kr.GatedPASA: lambda x, **p: reference.pasa(x, "gated", **p),
    kr.BayesianRLayerNorm: reference.norm,
    kr.AdaptiveActivation: reference.adaptive,
}
LAYERS = list(REFERENCES)
PASAS = [kr.BayesianPASA, kr.PASA, kr.GatedPASA]
ACTIVATIONS = [cls for cls in LAYERS if cls is not kr.BayesianRLayerNorm]

every_layer = pytest.mark.parametrize("cls", LAYERS)
one_of_each_family = pytest.mark.parametrize(
    "cls", [kr.RePSU, kr.PMish, kr.GatedPASA, kr.BayesianRLayerNorm, kr.AdaptiveActivation]
)
every_pasa = pytest.mark.parametrize("cls", PASAS)


def require_backend(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"requires {' or '.join(backends)}")


def enable_x64():
    return sys.modules["jax"].enable_x64() if BACKEND == "jax" else contextlib.nullcontext()


def clear_jit_caches():
    if BACKEND == "jax":
        sys.modules["jax"].clear_caches()


def random_normal(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def to_numpy(tensor):
    return np.array(keras.ops.convert_to_numpy(tensor)).astype("float64")


def assert_close(actual, expected, tolerance=1e-5, name=""):
    """Asserts an error of at most `tolerance * (1 + abs(expected))` in each element."""
    actual, expected = (x if isinstance(x, np.ndarray) else to_numpy(x) for x in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, False, name)


def assert_close_to_scale(actual, expected, tolerance=1e-5, name=""):
    """Like `assert_close` in units of the largest expected magnitude, for values far below 1."""
    actual, expected = (x if isinstance(x, np.ndarray) else to_numpy(x) for x in (actual, expected))
    scale = np.abs(expected).max()
    assert scale > 0, name
    assert_close(np.asarray(actual / scale), np.asarray(expected / scale), tolerance, name)


def get_parameter_names(cls):
    return [parameter.name for parameter in cls.PARAMETERS]


def perturb_weights(model, seed=0, size=0.3):
    """Adds uniform noise to each trainable weight, and returns the model."""
    rng = np.random.default_rng(seed)
    multipliers = {p.name: p.offset_multiplier for cls in LAYERS for p in cls.PARAMETERS}
    for weight in model.trainable_weights:
        step = rng.uniform(-size, size, weight.shape) / multipliers.get(weight.name, 1)
        weight.assign(to_numpy(weight) + step)
    return model


def flatten_layers(model):
    return model._flatten_layers()


def calibrate_batch_norm(model, x):
    """Sets batch norm's statistics from `x`, so that no signal vanishes with random weights."""
    for layer in flatten_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    model(x, training=True)
    return model


def build_layer(cls, shape, seed=0, **options):
    layer = cls(**options)
    layer.build(shape)
    return perturb_weights(layer, seed)


def compute_reference_output(layer, x, unperturbed_x=None, **overrides):
    """Returns the reference's output for a layer's parameters and statistics, or `overrides`.

    If `unperturbed_x` is set, RePSU's output is zero where that is below the layer's own threshold.
    """
    axes = sorted(axis % x.ndim for axis in np.atleast_1d(layer.axis))
    shape = [x.shape[axis] if axis in axes else 1 for axis in range(x.ndim)]

    def upcast(array):
        return np.asarray(array, "complex128" if np.iscomplexobj(array) else "float64")

    def align_with_x(values):
        return {k: upcast(v).reshape(shape if np.ndim(v) else ()) for k, v in values.items()}

    parameters = align_with_x(layer.get_parameters())
    arguments = parameters | align_with_x(overrides)
    if type(layer) in PASAS:
        arguments |= align_with_x(layer.get_statistics())
    if isinstance(layer, kr.BayesianRLayerNorm):
        arguments["spatial_axes"] = tuple(axis for axis in range(1, x.ndim) if axis not in axes)
        arguments["epsilon"] = layer.epsilon
    if isinstance(layer, kr.AdaptiveActivation):
        is_pooled = x.ndim >= 4 if layer.sample_statistics is None else layer.sample_statistics
        arguments["spatial_axes"] = tuple(
            a for a in range(1, x.ndim) if is_pooled and a not in axes
        )
    if "threshold" in arguments:
        arguments["max_value"] = layer.max_value or np.inf
        if unperturbed_x is not None:
            arguments["zero_mask"] = unperturbed_x < parameters["threshold"]
    return REFERENCES[type(layer)](upcast(x), **arguments)


def compute_gradients(function, tensors):
    """Returns the differentiable gradients of a scalar function, one for each tensor."""
    if BACKEND == "jax":
        import jax

        return list(jax.grad(function, range(len(tensors)))(*tensors))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(tensors)
            value = function(*tensors)
        return tape.gradient(value, list(tensors), unconnected_gradients="zero")
    import torch

    tensors = [t if t.requires_grad else t.clone().requires_grad_() for t in tensors]
    return list(torch.autograd.grad(function(*tensors), tensors, create_graph=True))


def backpropagate(layer, x, upstream, **options):
    """Runs one pass as `fit` does. Returns the output, and the gradients by weight name and "x"."""
    options.setdefault("training", True)
    x, upstream = (keras.ops.convert_to_tensor(t, layer.compute_dtype) for t in (x, upstream))
    if not layer.built:
        layer.build(tuple(x.shape))
    weights = layer.trainable_variables
    if BACKEND == "jax":
        import jax

        def run_step(x, values, state):
            def call(x, values):
                return layer.stateless_call(values, state, x, **options)

            y, pull_back, state = jax.vjp(call, x, values, has_aux=True)
            return y, *pull_back(upstream), state

        state = layer.non_trainable_variables
        values = [w.value for w in weights], [v.value for v in state]
        y, dx, weight_gradients, new_state = jax.jit(run_step)(x, *values)
        for variable, value in zip(state, new_state, strict=True):
            variable.assign(value)
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        def run_step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, **options)
            return y, tape.gradient(y, [x, *weights], upstream)

        # A graph other than that of `fit` takes a fused path only if it is forced.
        function = tf.function(run_step, autograph=False) if get_forced_path() else run_step
        y, (dx, *weight_gradients) = function(x)
    else:
        import torch

        y = layer(x.requires_grad_(), **options)
        dx, *weight_gradients = torch.autograd.grad(y, [x, *(w.value for w in weights)], upstream)
    return y, {"x": to_numpy(dx)} | {
        w.name: to_numpy(g) for w, g in zip(weights, weight_gradients, strict=True)
    }


def run_python(*arguments, backend=BACKEND, **environment):
    """Runs Python in a new process, and returns its stdout."""
    environment = os.environ | {"KERAS_BACKEND": backend} | environment
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process.stdout
