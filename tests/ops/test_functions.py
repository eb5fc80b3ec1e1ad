"""The functional API, `keras_repsu.ops`."""

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests import reference
from tests.utils import assert_close, build_layer, compute_gradients, random_normal

FUNCTIONS = {
    kr.RePSU: kr.ops.repsu,
    kr.PSwish: kr.ops.pswish,
    kr.PMish: kr.ops.pmish,
    kr.BayesianPASA: kr.ops.bayesian_pasa,
    kr.PASA: kr.ops.pasa,
    kr.GatedPASA: kr.ops.gated_pasa,
    kr.BayesianRLayerNorm: kr.ops.bayesian_r_layer_norm,
}


@pytest.mark.parametrize("cls", FUNCTIONS)
def test_function_matches_its_layer(cls):
    x = random_normal((2, 5, 3))
    assert_close(FUNCTIONS[cls](x), cls()(x), 1e-6)
    layer = build_layer(cls, x.shape)
    y = layer(x, training=True)
    statistics = layer.get_statistics() if hasattr(layer, "get_statistics") else {}
    assert_close(FUNCTIONS[cls](x, **layer.get_parameters(), **statistics), y, 2e-6)


def test_every_exported_function_is_covered():
    assert {getattr(kr.ops, name) for name in kr.ops.__all__} == set(FUNCTIONS.values())


@pytest.mark.parametrize("name", kr.ops.__all__)
def test_function_as_activation_reloads_from_keras_file(name, tmp_path):
    function, x = getattr(kr.ops, name), random_normal((2, 5, 3))
    layers = [keras.layers.Dense(4, activation=function), keras.layers.Activation(function)]
    model = keras.Sequential([keras.Input((5, 3)), *layers])
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert [layer.activation for layer in loaded.layers] == [function, function]
    kernel, bias = model.get_weights()
    assert_close(loaded.predict(x, verbose=0), function(function(x @ kernel + bias)))


@pytest.mark.parametrize("shape", [(), (3,), (4, 1), (2, 1, 3), (2, 4, 3)], ids=str)
def test_gradient_of_broadcast_parameter_matches_reference(shape):
    x, power = random_normal((2, 4, 3)), np.ones(shape, "float32")
    to_tensor = keras.ops.convert_to_tensor
    (actual,) = compute_gradients(
        lambda power: keras.ops.sum(kr.ops.repsu(to_tensor(x), power=power, mix=0)),
        [to_tensor(power)],
    )
    expected = reference.estimate_gradient(
        lambda power: reference.repsu(np.float64(x), power=power, mix=0).sum(), power
    )
    assert_close(actual, expected)


def test_variables_are_accepted_as_arguments():
    x = random_normal((2, 3))
    y = kr.ops.pswish(keras.Variable(x), keras.Variable(np.float32([1, 2, 3])))
    assert_close(y, reference.pswish(x, np.array([1, 2, 3])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kr.ops.repsu(x, scale=0), "`scale` must be positive"),
        (lambda x: kr.ops.repsu(x, shift=[1, 2]), r"`shift` must broadcast.*\(2,\)"),
        (lambda x: kr.ops.pmish(x.astype("int32")), "dtype of the input"),
        (lambda x: kr.ops.pmish(keras.Input((3,))), "use the layer"),
        (lambda x: kr.ops.pasa(x, lambda3=1), "lambda3"),
        (lambda x: kr.ops.bayesian_r_layer_norm(x, gamma=x), "`gamma` must not vary"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(random_normal((2, 4, 3)))
