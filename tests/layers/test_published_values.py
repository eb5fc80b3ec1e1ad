"""The values that the PASA author's own code computes; see fixtures/README.md."""

import numpy as np
import pytest

import keras_repsu as kr
from tests.utils import ROOT, assert_close, assert_close_to_scale, backpropagate

with np.load(ROOT / "tests/fixtures/pasa_values.npz") as file:
    VALUES = dict(file)


def assert_parameter_gradient(layer, gradients, name, expected):
    """Converts a weight's gradient to its parameter's, at an offset of zero, and compares it."""
    (parameter,) = (p for p in layer.PARAMETERS if p.name == name)
    initial_value = layer.get_parameters()[name] if parameter.is_positive else 1
    actual = np.asarray(gradients[name] / (parameter.offset_multiplier * initial_value))
    assert_close(actual, expected, name=name)
    assert_close_to_scale(actual, expected, 1e-4, name)


@pytest.mark.parametrize(("cls", "key"), [(kr.BayesianPASA, "bayesian_pasa"), (kr.PASA, "pasa")])
def test_pasa_matches_published_code(cls, key, execution_path):
    layer = cls(beta=2**0.5, per_channel=False)
    for x, expected in zip(VALUES["train_inputs"], VALUES[f"{key}/train_outputs"], strict=True):
        assert_close(layer(x, training=True), expected)
    for name, value in layer.get_statistics().items():
        assert_close(value, VALUES[f"{key}/{name}"])

    x = VALUES["test_input"]
    y, gradients = backpropagate(layer, x, VALUES["upstream"], training=False)
    assert_close(y, VALUES[f"{key}/test_output"])
    assert_close(layer.mixing_weights(x), VALUES[f"{key}/test_weights"])
    assert_close(gradients["x"], VALUES[f"{key}/grad_input"])
    for name in layer.learn:
        published_name = "tau_mix" if name == "temperature" else name
        assert_parameter_gradient(layer, gradients, name, VALUES[f"{key}/grad_{published_name}"])


@pytest.mark.parametrize(
    ("sensitivity", "key"), [(0.01, "r_layer_norm"), (0.5, "r_layer_norm_lambda_0.5")]
)
def test_norm_matches_published_code(sensitivity, key, execution_path):
    layer, x = kr.BayesianRLayerNorm(sensitivity), VALUES["test_input"]
    y, gradients = backpropagate(layer, x, VALUES["upstream"])
    assert_close(y, VALUES[f"{key}/test_output"])
    assert_close(layer.precision(x), VALUES[f"{key}/precision"])
    assert_close(gradients["x"], VALUES[f"{key}/grad_input"])
    assert_parameter_gradient(layer, gradients, "sensitivity", VALUES[f"{key}/grad_lambda"])
