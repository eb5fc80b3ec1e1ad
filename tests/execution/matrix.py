"""The layers and the oracle of the matrix of transforms, which has one file for each backend."""

import functools

import keras
import numpy as np
import pytest

from examples.custom_activation import Snake
from keras_repsu._execution import dispatch
from tests.paths import spy_on_kernels
from tests.utils import (
    LAYERS,
    assert_close,
    backpropagate,
    compute_reference_output,
    perturb_weights,
    random_normal,
    to_numpy,
)

SHAPE = (4, 3, 5, 4)
X, UPSTREAM, TANGENT = (random_normal(SHAPE, seed) for seed in range(3))
X[2:] = 2 * X[2:] + 1  # Shards of the batch then differ in their statistics.

parametrize_layers = pytest.mark.parametrize("cls", [*LAYERS, Snake])


def remove_size_thresholds(monkeypatch):
    """Unlike a forced path, this leaves every other rule of the default selection in place."""
    for name in ("_KERNEL_MIN_ELEMENTS", "_STENCIL_KERNEL_MIN_ELEMENTS"):
        monkeypatch.setattr(dispatch, name, {})


def create_layer(cls, **options):
    """A layer with trained weights. With this momentum, a second update is easy to detect."""
    layer = cls(**options, **{"momentum": 0.5} if hasattr(cls, "STATISTICS") else {})
    layer.build(SHAPE)
    for weight in layer.weights:
        if weight.name == "statistics_set":
            weight.assign(1.0)
    return perturb_weights(layer)


def read_state(layer):
    return [to_numpy(weight) for weight in layer.non_trainable_weights]


@functools.cache
def compute_plain_step(cls):
    """`(y, dx, weight gradients, new state)` of one unfused step, under no other transform."""
    layer = create_layer(cls, fused=False)
    y, gradients = backpropagate(layer, X, UPSTREAM)
    return to_numpy(y), gradients.pop("x"), list(gradients.values()), read_state(layer)


def assert_trees_close(actual, expected, tolerance=2e-5):
    actual, expected = (
        list(map(to_numpy, keras.tree.flatten(tree))) for tree in (actual, expected)
    )
    assert any(leaf.any() for leaf in expected)
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, f"leaf {index}")


def run_cell(transform, cls, runs_kernel):
    with spy_on_kernels() as kernel_calls:
        result = keras.tree.map_structure(to_numpy, transform(create_layer(cls)))
    assert kernel_calls.called == (runs_kernel and cls is not Snake)  # No kernel has `sin`.
    return result


def check_step(transform, cls, runs_kernel):
    """For a transform that must not change the result of a training step."""
    assert_trees_close(run_cell(transform, cls, runs_kernel), compute_plain_step(cls))


def check_against_unfused(transform, cls, runs_kernel, tolerance=5e-5):
    expected = transform(create_layer(cls, fused=False))
    assert_trees_close(run_cell(transform, cls, runs_kernel), expected, tolerance)


def fit_one_step(layer, model_class=keras.Model, **compile_options):
    """Returns the weights after one step. The first layer makes the input's gradient count."""
    inputs = keras.Input(SHAPE[1:])
    with keras.RematScope(None):
        dense = keras.layers.Dense(SHAPE[-1], kernel_initializer="identity")
        model = model_class(inputs, layer(dense(inputs)))
    model.compile(keras.optimizers.SGD(1.0), "mse", **compile_options)
    model.fit(X, UPSTREAM, batch_size=len(X), shuffle=False, verbose=0)
    return model.get_weights()


@functools.cache
def compute_plain_fit(cls):
    return fit_one_step(create_layer(cls, fused=False))


def call_twice(layer, call):
    """The second call moves the statistics before the first call's backward pass."""
    return lambda x: call(layer, 2 * call(layer, x) - 1)


def compute_directional_derivative(cls):
    """Central differences of the inference function along `TANGENT`, in the float64 reference."""
    layer, x, step = create_layer(cls), np.float64(X), 1e-6 * np.float64(TANGENT)
    if cls is Snake:
        frequency = layer.get_parameters()["frequency"]
        return TANGENT * (1 + np.sin(2 * frequency * x))
    ahead, behind = (compute_reference_output(layer, x + sign * step) for sign in (1, -1))
    return (ahead - behind) / 2e-6


REMAT_SCOPES = {
    "full": {},
    "activations": {},
    "larger_than": {"output_size_threshold": 1},
    "list_of_layers": {"layer_names": ["tested"]},
}


def check_keras_remat(cls, mode):
    with keras.RematScope(mode, **REMAT_SCOPES[mode]):
        layer = create_layer(cls, name="tested")
    assert_trees_close(fit_one_step(layer), compute_plain_fit(cls))
