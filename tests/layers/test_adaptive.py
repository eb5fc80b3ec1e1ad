"""What is particular to `AdaptiveActivation`. The contract tests cover its default form."""

import dataclasses
import functools

import keras
import numpy as np
import pytest

import keras_repsu as kr
from examples.custom_activation import Snake
from tests import reference
from tests.layers.reference_gradients import assert_gradients_match_reference
from tests.paths import require_path
from tests.utils import (
    assert_close,
    backpropagate,
    build_layer,
    compute_reference_output,
    enable_x64,
    perturb_weights,
    random_normal,
    require_backend,
    to_numpy,
)

SHAPE = (3, 4, 5, 6)
X, UPSTREAM = 2 * random_normal(SHAPE) + 0.5, random_normal(SHAPE, 1)
TRACED_NAMES = (
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("hard_silu", "hard_sigmoid", "sigmoid", "tanh", "softsign", "squareplus", "linear"),
    "exponential",
)


@keras.saving.register_keras_serializable()
def cube(x):
    return x * x * x


INNER_FACTORIES = {
    "RePSU": kr.RePSU,
    "RePSKU with a power": functools.partial(kr.RePSKU, power=1.5),
    "GatedPASA": kr.GatedPASA,
    "Snake": Snake,
    "ReLU layer": functools.partial(keras.layers.ReLU, 2.0),
    "function": lambda: cube,
    "sparse_plus": lambda: keras.activations.sparse_plus,
}
parametrize_inner = pytest.mark.parametrize(
    "create_inner", INNER_FACTORIES.values(), ids=INNER_FACTORIES
)


@pytest.mark.parametrize("name", TRACED_NAMES)
def test_new_layer_equals_keras_activation(name):
    control = keras.layers.Activation(name)
    np.testing.assert_array_equal(
        to_numpy(kr.AdaptiveActivation(name, fused=False)(X)), to_numpy(control(X))
    )
    with require_path("kernel"):
        y, gradients = backpropagate(kr.AdaptiveActivation(name), X, UPSTREAM)
    expected_y, expected = backpropagate(control, X, UPSTREAM)
    assert_close(y, expected_y, 2e-6)
    assert_close(gradients["x"], expected["x"], 5e-6)


@parametrize_inner
def test_new_layer_equals_wrapped_activation(create_inner):
    x = keras.ops.convert_to_tensor(X)
    assert_close(kr.AdaptiveActivation(create_inner())(x), create_inner()(x), 2e-6)


@pytest.mark.parametrize("cls", [kr.RePSKU, kr.GatedPASA])
def test_wrapped_layer_matches_reference_and_trains(cls):
    inner = cls()
    layer = build_layer(kr.AdaptiveActivation, SHAPE, activation=inner)
    with kr.force_path("kernel"), kr.record_paths() as records:
        y, gradients = backpropagate(layer, X, UPSTREAM)
    assert ("Adaptive" if cls is kr.RePSKU else "GatedPASA", "backward", "kernel") in records
    inputs = []

    def compute_inner(z):
        inputs.append(z)
        return compute_reference_output(inner, z)

    assert_close(
        y, reference.adaptive(np.float64(X), (1, 2), compute_inner, **layer.get_parameters())
    )
    if cls is kr.GatedPASA:
        assert inner.get_statistics()["noise_variance"] == pytest.approx(inputs[0].var(), 1e-5)
    with enable_x64():
        options = {"dtype": "float64", "fused": False}
        control = build_layer(kr.AdaptiveActivation, SHAPE, activation=cls(**options), **options)
        _, expected = backpropagate(control, np.float64(X), np.float64(UPSTREAM))
    assert set(gradients) == {"x", *layer.learn, *inner.learn}
    for name in expected:
        assert_close(gradients[name], expected[name], 5e-5, name)


@pytest.mark.parametrize("shape", [(2, 1, 1, 3), (2, 4, 4, 3)], ids=["1x1", "constant"])
def test_zero_variance_has_correct_gradients(shape, execution_path):
    layer = build_layer(kr.AdaptiveActivation, shape)
    x, upstream = np.full(shape, 0.75, "float32"), random_normal(shape)
    _, gradients = backpropagate(layer, x, upstream)
    assert_gradients_match_reference(layer, x, upstream, gradients)


@pytest.mark.parametrize("scale", [1e3, 1e18])
def test_sample_terms_are_bounded(scale, execution_path):
    layer = kr.AdaptiveActivation("relu", gain_from_mean=1e3, gain_from_variance=1e3)
    y, gradients = backpropagate(layer, scale * X, UPSTREAM)
    assert (to_numpy(y) <= 2 * np.maximum(scale * X, 0)).all()
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_output_is_independent_of_the_batch_and_of_training():
    layer = build_layer(kr.AdaptiveActivation, SHAPE)
    assert_close(layer(X[:1]), to_numpy(layer(X, training=True))[:1], 1e-6)


@pytest.mark.parametrize(("sample_statistics", "is_causal"), [(None, True), (True, False)])
def test_sequence_is_causal_by_default(sample_statistics, is_causal):
    x = X[:, 0]
    layer = build_layer(kr.AdaptiveActivation, x.shape, sample_statistics=sample_statistics)
    assert len(layer.trainable_weights) == (3 if is_causal else 7)
    assert len(layer.get_config()["learn"]) == 7
    assert np.allclose(to_numpy(layer(x))[:, :2], to_numpy(layer(x[:, :2])), atol=1e-5) == is_causal


def test_masked_positions_take_no_part():
    layer = build_layer(kr.AdaptiveActivation, SHAPE)
    padding = ((0, 0), (1, 2), (0, 3), (0, 0))
    mask = keras.ops.convert_to_tensor(np.pad(np.ones(SHAPE[:-1], bool), padding[:-1]))
    y, expected = backpropagate(layer, X, UPSTREAM)
    padded = np.pad(X, padding, constant_values=50), np.pad(UPSTREAM, padding)
    masked_y, gradients = backpropagate(layer, *padded, mask=mask)
    assert_close(to_numpy(masked_y)[:, 1:5, :5], y)
    expected["x"] = np.pad(expected["x"], padding)
    for name in expected:
        assert_close(gradients[name], expected[name], name=name)


@parametrize_inner
def test_saves_reloads_and_plots(create_inner, tmp_path):
    def build_model():
        return keras.Sequential([keras.Input(SHAPE[1:]), kr.AdaptiveActivation(create_inner())])

    model, other_model = perturb_weights(build_model()), build_model()
    model(X, training=True)
    model.save(tmp_path / "a.keras")
    model.save_weights(tmp_path / "a.weights.h5")
    other_model.load_weights(tmp_path / "a.weights.h5")
    for loaded in (other_model, keras.saving.load_model(tmp_path / "a.keras")):
        assert_close(loaded(X), model(X), 0)

    (layer,), points = model.layers, np.float32([-1, 1])  # Their mean is 0 and their variance 1.
    x = np.broadcast_to(points[:, None, None], (1, 2, 1, SHAPE[-1]))
    assert_close(layer.curves(points), to_numpy(layer(x.copy()))[0, :, 0])
    assert kr.plot_activations(model, X).axes[0].lines


@require_backend("tensorflow")
def test_untrained_terms_export_to_tflite(tmp_path):
    layers = [
        kr.AdaptiveActivation(),
        kr.AdaptiveActivation(kr.RePSU(), offset=0.5, gain_from_mean=1),
    ]
    model = keras.Sequential([keras.Input(SHAPE[1:]), keras.layers.Conv2D(4, 1), *layers])
    assert kr.export(model, tmp_path / "a.tflite", X).max_error < 1e-5


def test_unhashable_callable():
    @dataclasses.dataclass
    class Scale:
        factor: float

        def __call__(self, x):
            return self.factor * x

    assert_close(kr.AdaptiveActivation(Scale(2.0))(X), 2 * X)


def test_curves_of_every_other_channel():
    layer = build_layer(kr.AdaptiveActivation, SHAPE, activation=kr.RePSKU())
    values = {name: value[::2] for name, value in layer.get_parameters().items()}
    assert_close(layer.curves([-1, 1], **values), layer.curves([-1, 1])[:, ::2])


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"activation": "swoosh"}, SHAPE, "`activation` must be the name.*'swoosh'"),
        ({"activation": kr.RePSU}, SHAPE, "neither a class"),
        ({"sample_statistics": "yes"}, SHAPE, "`sample_statistics` must be True or False"),
        ({"sample_statistics": True}, (2, 3), r"needs an axis besides the batch.*\(2, 3\)"),
        ({"activation": keras.layers.PReLU()}, SHAPE, "without weights.*PReLU"),
        ({"activation": kr.RePSU(), "axis": 1}, SHAPE, "must have the `axis`.*axis=-1"),
        ({"version": 2}, SHAPE, "reads version 1.*version=2"),
    ],
)
def test_invalid_argument_raises(options, shape, message):
    with pytest.raises(ValueError, match=message):
        kr.AdaptiveActivation.from_config(options).build(shape)
