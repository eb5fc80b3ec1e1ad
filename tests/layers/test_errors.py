"""An invalid argument raises an error that names it, and leaves the layer's state unchanged."""

import h5py
import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests.utils import build_layer, every_layer, random_normal, require_backend


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (kr.RePSU, {"scale": 0}, "`scale` must be positive.*scale=0"),
        (kr.RePSU, {"power": [1, -1]}, "`power` must be positive"),
        (kr.RePSU, {"mix": np.nan}, "`mix` must be finite"),
        (kr.RePSU, {"shift": None}, "`shift` must be a number"),
        (kr.RePSU, {"shift": "left"}, "`shift` must be a number, an array or a Keras initializer"),
        (kr.RePSU, {"learn": ["scale", "slope"]}, "`learn` must name parameters among.*slope"),
        (kr.RePSU, {"learn": None}, "`learn` must name"),
        (kr.RePSU, {"max_value": -1}, "`max_value` must be a positive"),
        (kr.RePSU, {"axis": 0}, "`axis` must not be the batch axis"),
        (kr.RePSU, {"axis": 1.5}, "`axis` must be an integer"),
        (kr.RePSU, {"per_channel": "no"}, "`per_channel` must be True or False"),
        (kr.RePSU, {"dtype": "int32"}, "`dtype` must be one of.*int32"),
        (kr.RePSU, {"regularizer": {"power": "l2"}}, "`regularizer` must name parameters among"),
        (kr.RePSU, {"regularizer": 3}, "`regularizer` must be a Keras regularizer"),
        (kr.RePSKU, {"mix": 0.3}, "mix"),
        (kr.RePSKU, {"learn": "mix"}, "`learn` must name"),
        (kr.PSwish, {"sharpness": -1}, "`sharpness` must be positive"),
        (kr.GatedPASA, {"temperature": 0}, "`temperature` must be positive"),
        (kr.GatedPASA, {"momentum": 1.5}, "`momentum` must be from 0 to 1.*1.5"),
        (kr.PASA, {"lambda3": 0.5}, "lambda3"),
        (kr.BayesianRLayerNorm, {"sensitivity": 2}, "`sensitivity` must be from 0.001 to 1"),
        (kr.BayesianRLayerNorm, {"epsilon": 0}, "`epsilon` must be a positive"),
    ],
)
def test_invalid_argument_raises(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(**options)


@every_layer
@pytest.mark.parametrize(
    ("shape", "axis", "message"),
    [
        ((None, 4, None), -1, "size of axis -1 must be known"),
        ((None, 4, 3), 3, "`axis` must name distinct axes.*axis=3"),
        ((None, 4, 3), -3, "other than the batch axis"),
        ((None, 4, 3), (2, -1), "distinct"),
        ((None,), -1, "needs a batch axis and a channel axis"),
        ([(None, 4, 3), (None, 4, 3)], -1, "a single tensor"),
    ],
)
def test_invalid_input_shape_raises(cls, shape, axis, message):
    with pytest.raises(ValueError, match=message):
        cls(axis=axis).build(shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": [1, 2]}, r"`scale` must be a number or an array of shape \(3,\)"),
        ({"scale": "zeros"}, "`scale` must be positive"),
    ],
)
def test_invalid_initial_value_raises_before_creating_weights(options, message):
    layer = kr.RePSU(**options)
    with pytest.raises(ValueError, match=message):
        layer(keras.Input((3,)))
    assert layer.weights == []


@every_layer
def test_integer_input_raises(cls):
    for inputs in (keras.Input((4, 3), dtype="int32"), np.ones((2, 4, 3), "int32")):
        with pytest.raises(ValueError, match=r"dtype of the input.*int32"):
            cls()(inputs, training=True)


@every_layer
def test_call_with_other_channel_count_raises(cls):
    layer = build_layer(cls, (2, 4, 3))
    previous_weights = layer.get_weights()
    for inputs in (keras.Input((4, 1)), random_normal((2, 4, 5))):
        with pytest.raises(ValueError, match=rf"built for \(3,\) channels.*new `{cls.__name__}"):
            layer(inputs, training=True)
    np.testing.assert_equal(layer.get_weights(), previous_weights)


@every_layer
def test_class_as_activation_raises_with_corrected_call(cls):
    x, message = random_normal((2, 4, 3)), rf"`activation={cls.__name__}\(\)`"
    for layer in (keras.layers.Dense(3, activation=cls), keras.layers.Activation(cls)):
        with pytest.raises(TypeError, match=message):
            layer(x)
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.Conv1D(3, 1, activation=cls)])
    model.compile("sgd", "mse")
    # Keras may wrap the error of its symbolic build.
    with pytest.raises((TypeError, RuntimeError), match=message):
        model.fit(x, x, verbose=0)


@every_layer
def test_class_called_on_symbolic_input_raises_with_corrected_call(cls):
    with pytest.raises(TypeError, match=rf"`{cls.__name__}\(\)\(x\)`"):
        cls(keras.Input((4, 3)))


def test_mask_with_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"`mask` must have.*\(2, 5\)"):
        kr.GatedPASA()(random_normal((2, 4, 3)), training=True, mask=np.ones((2, 5), bool))


def test_invalid_set_parameters_raises_and_preserves_weights():
    layer = build_layer(kr.RePSU, (2, 3))
    previous_weights = layer.get_weights()
    for values in (
        {"shift": 1, "scale": -1},
        {"shift": 1, "slope": 1},
        {"shift": 1, "mix": [1, 2]},
    ):
        with pytest.raises(ValueError, match=list(values)[1]):
            layer.set_parameters(**values)
    np.testing.assert_equal(layer.get_weights(), previous_weights)
    with pytest.raises(ValueError, match="needs a built layer"):
        kr.RePSU().get_parameters()


def test_incompatible_weights_file_raises_and_preserves_weights(tmp_path):
    file = tmp_path / "a.weights.h5"
    keras.Sequential([keras.Input((3,)), kr.RePSU(mix=0.1)]).save_weights(file)
    model = keras.Sequential([keras.Input((4,)), kr.RePSU()])
    previous_weights = model.get_weights()
    with pytest.raises(ValueError, match="but the file has"):
        model.load_weights(file)
    with h5py.File(file, "r+") as h5_file:
        h5_file["layers/re_psu/vars/format"][()] = 2
    with pytest.raises(ValueError, match="saved in format 2"):
        model.load_weights(file)
    np.testing.assert_equal(model.get_weights(), previous_weights)


@require_backend("jax")
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_float64_without_x64_mode_raises():
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        kr.RePSU(dtype="float64").build((2, 3))
