"""Running statistics and mixing weights."""

import itertools

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests import reference
from tests.utils import (
    assert_close,
    assert_close_to_scale,
    backpropagate,
    build_layer,
    every_pasa,
    random_normal,
    require_backend,
    to_numpy,
)


def assert_statistics(layer, expected, tolerance=1e-5):
    for name, value in layer.get_statistics().items():
        assert value == pytest.approx(expected[name], rel=tolerance, abs=1e-7), name


# `PASA` has no local variance, so its statistics do not depend on the spatial axes.
@pytest.mark.parametrize(
    ("cls", "shape", "axis", "spatial_axes"),
    [
        (kr.GatedPASA, (37, 5), -1, ()),
        (kr.GatedPASA, (1, 1), -1, ()),
        (kr.GatedPASA, (3, 1, 1, 4), -1, (1, 2)),
        (kr.GatedPASA, (1, 2, 4), -1, (1,)),
        (kr.GatedPASA, (11, 9, 7, 32), -1, (1, 2)),
        (kr.GatedPASA, (11, 3, 13, 17), 1, (2, 3)),
        (kr.GatedPASA, (2, 4, 1, 5, 3), -1, (1, 2, 3)),
        (kr.GatedPASA, (9, 4, 6, 5, 3), -1, (1, 2, 3)),
        (kr.PASA, (1, 1), -1, ()),
        (kr.PASA, (11, 3, 13, 17), 1, (2, 3)),
    ],
)
def test_first_batch_initializes_statistics(cls, shape, axis, spatial_axes, execution_path):
    layer, x = cls(axis=axis), 3 * random_normal(shape) + 1
    with kr.record_paths() as records:
        backpropagate(layer, x, x)
    # The fixture alone would be satisfied by the activation's pass.
    assert {record.path for record in records} == {execution_path}
    assert_statistics(layer, reference.compute_statistics(np.float64(x), spatial_axes))


@every_pasa
def test_later_batches_update_statistics_with_momentum(cls):
    layer = cls(momentum=0.75)
    first, second = random_normal((4, 6, 3)), 5 * random_normal((1, 6, 3), 1)
    layer(first, training=True)
    layer(second, training=True)
    old, new = (reference.compute_statistics(np.float64(x), (1,)) for x in (first, second))
    assert_statistics(layer, {name: 0.75 * old[name] + 0.25 * new[name] for name in old})


def test_variance_is_stable_with_large_mean(execution_path):
    layer, x = kr.GatedPASA(), random_normal((16, 6, 6, 3)) + 1e4
    layer(x, training=True)
    assert_statistics(layer, reference.compute_statistics(np.float64(x), (1, 2)))


@every_pasa
def test_statistics_exclude_masked_elements(cls):
    x = random_normal((3, 6, 2))
    padded = np.pad(x, ((0, 1), (0, 4), (0, 0)), constant_values=np.nan)
    layer = cls()
    layer(padded, training=True, mask=np.zeros((4, 10), bool))
    assert_statistics(layer, cls.STATISTICS)
    layer(padded, training=True, mask=np.isfinite(padded[..., 0]))
    assert_statistics(layer, reference.compute_statistics(np.float64(x), (1,)))


@pytest.mark.parametrize(
    ("trainable", "training", "nested"), list(itertools.product([True, False], repeat=3))
)
def test_statistics_update_only_when_trainable_and_training(trainable, training, nested):
    layer = model = kr.GatedPASA()
    if nested:
        inputs = keras.Input((5, 3))
        model = keras.Model(inputs, keras.Sequential([layer])(inputs))
    model.trainable = trainable
    model(3 * random_normal((4, 5, 3)), training=training)
    assert (layer.get_statistics()["noise_variance"] != 1) == (trainable and training)


@every_pasa
def test_mixing_weights_match_reference_and_preserve_statistics(cls):
    layer, x = build_layer(cls, (2, 3, 5), axis=1), 3 * random_normal((2, 3, 5))
    layer(x, training=True)
    statistics = layer.get_statistics()
    values = {name: value[:, None] for name, value in layer.get_parameters().items()}
    variant = "pasa" if cls is kr.PASA else "bayesian"
    expected, _ = reference.pasa_parts(np.float64(2 * x), variant, **values, **statistics)
    assert_close(layer.mixing_weights(2 * x), expected)
    assert layer.get_statistics() == statistics


def test_shared_layer_backpropagates_with_statistics_of_each_call():
    def compute_gradient(fused):
        layer = build_layer(kr.GatedPASA, x.shape, fused=fused, learn="lambda3", momentum=0.5)
        inputs = keras.Input((3,))
        model = keras.Model(inputs, layer(layer(inputs)))
        with kr.record_paths() as records:
            _, gradients = backpropagate(model, x, x)
        assert {record.path != "portable" for record in records} == {fused}
        return gradients["lambda3"]

    x = 3 * random_normal((4, 3))
    assert_close_to_scale(compute_gradient(fused=True), compute_gradient(fused=False), 1e-4)


@require_backend("jax")
@every_pasa
def test_jitted_stateless_call_returns_statistics_without_assigning(cls):
    import jax

    layer, x = build_layer(cls, (4, 5, 3)), 2 * random_normal((4, 5, 3))
    previous_weights = layer.get_weights()
    weights = [w.value for w in layer.trainable_variables]
    state = [v.value for v in layer.non_trainable_variables]
    step = jax.jit(lambda state, x: layer.stateless_call(weights, state, x, training=True)[1])
    with jax.checking_leaks():
        for _ in range(2):
            state = step(state, x)
    np.testing.assert_equal(layer.get_weights(), previous_weights)
    variables = layer.non_trainable_variables
    new_state = {v.name: to_numpy(s) for v, s in zip(variables, state, strict=True)}
    assert new_state["noise_variance"] == pytest.approx(x.var(), rel=1e-5)
