"""The activations' initial functions, and their outputs and gradients at extreme inputs."""

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests.layers.reference_gradients import assert_gradients_match_reference
from tests.utils import (
    ACTIVATIONS,
    assert_close,
    backpropagate,
    compute_reference_output,
    get_parameter_names,
    random_normal,
    to_numpy,
)

EXTREME_INPUTS = [0, 100, -100, 1e4, -1e4, 1e-20, -1e-38]


@pytest.mark.parametrize(
    ("options", "max_value"),
    [({}, None), ({}, 6.0), ({"shift": 0.7, "scale": 0.3, "power": 2.5}, None)],
    ids=str,
)
def test_initial_repsu_equals_relu_bitwise(options, max_value, execution_path):
    x, upstream = (
        random_normal((64, 9)) * np.logspace(-4, 4, 9, dtype="float32"),
        random_normal((64, 9), 1),
    )
    layer = kr.RePSU(max_value=max_value, **options)
    y, gradients = backpropagate(layer, x, upstream)
    np.testing.assert_array_equal(to_numpy(y), np.clip(x, 0, max_value))
    np.testing.assert_array_equal(to_numpy(layer(x)), np.clip(x, 0, max_value))
    np.testing.assert_array_equal(
        gradients.pop("x"), upstream * (x > 0) * (x < (max_value or np.inf))
    )
    assert [name for name, value in gradients.items() if value.any()] == ["mix"]


@pytest.mark.parametrize(("cls", "name"), [(kr.PSwish, "swish"), (kr.PMish, "mish")])
def test_default_matches_keras_activation(cls, name):
    x = 4 * random_normal((50, 3))
    assert_close(cls()(x), keras.layers.Activation(name)(x), 1e-6)


def assert_extreme_inputs_match_reference(layer, extra_inputs=(), kinks=()):
    """Each input has its own channel, so that no gradient is lost in a sum with a larger one."""
    x = np.float32([[*EXTREME_INPUTS, *extra_inputs, *kinks]])
    y, gradients = backpropagate(layer, x, np.ones(x.shape))
    assert_close(y, compute_reference_output(layer, x))
    assert all(np.isfinite(value).all() for value in gradients.values()), gradients
    # No derivative exists at a kink, and a backend may flush a subnormal input to the one at 0.
    is_smooth = ~np.isin(x[0], kinks) & (np.abs(x[0]) >= np.finfo("float32").tiny)
    gradients = {name: value * is_smooth for name, value in gradients.items()}
    assert_gradients_match_reference(layer, x, is_smooth[None], gradients)


@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize(("threshold", "shift"), [(0, 0), (-0.25, 0.5)])
def test_repsu_matches_reference_at_extreme_inputs(power, threshold, shift, execution_path):
    layer = kr.RePSU(threshold, shift, 0.5, power, 0.2, learn=get_parameter_names(kr.RePSU))
    assert_extreme_inputs_match_reference(layer, [1e30], kinks=[threshold, shift])


@pytest.mark.parametrize("cls", [cls for cls in ACTIVATIONS if cls is not kr.RePSU])
def test_activation_matches_reference_at_extreme_inputs(cls, execution_path):
    assert_extreme_inputs_match_reference(cls(learn=get_parameter_names(cls)))


def test_norm_matches_reference_at_extreme_inputs(execution_path):
    layer, x = kr.BayesianRLayerNorm(), np.float32(EXTREME_INPUTS).reshape(1, -1, 1)
    upstream = random_normal(x.shape)
    y, gradients = backpropagate(layer, x, upstream)
    assert_close(y, compute_reference_output(layer, x))
    assert_gradients_match_reference(layer, x, upstream, gradients)


def test_non_trainable_power_set_after_tracing_takes_effect():
    layer, x = kr.RePSU(mix=0.1), random_normal((4, 3))
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    for power in (1.0, 2.0):
        layer.set_parameters(power=power)
        expected = compute_reference_output(layer, x)
        assert_close(model.predict(x, verbose=0), expected)
        model.reset_metrics()
        assert model.train_on_batch(x, np.float32(expected)) < 1e-12
