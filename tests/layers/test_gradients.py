"""Outputs and every gradient against the float64 reference and its finite differences."""

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests import reference
from tests.utils import (
    LAYERS,
    assert_close,
    assert_close_to_scale,
    backpropagate,
    build_layer,
    compute_gradients,
    compute_reference_output,
    every_layer,
    get_parameter_names,
    one_of_each_family,
    random_normal,
    to_numpy,
)

# Shapes and channel axes: an axis of size 1, channels first, and two channel axes.
LAYOUTS = [((3, 5, 1, 7), -1), ((2, 3, 2, 19), 1), ((1, 2, 3, 2, 3), (1, -1))]
# The layout affects only code that a family shares, so its other members get one layout each.
LAYOUT_CASES = [
    (cls, *layout)
    for index, cls in enumerate(LAYERS)
    for layout in (LAYOUTS if cls in one_of_each_family.args[1] else [LAYOUTS[index % 3]])
]


def estimate_reference_gradients(layer, x, upstream):
    """Finite differences of the reference, for the input and for each weights offset."""

    def compute_loss(point, **overrides):
        return (upstream * compute_reference_output(layer, point, x, **overrides)).sum()

    weights = {weight.name: to_numpy(weight) for weight in layer.weights}
    expected = {"x": reference.estimate_gradient(compute_loss, x)}
    for p in layer.PARAMETERS:
        if p.name in layer.learn:

            def compute_loss_at_offset(offset, p=p):
                value = reference.decode_parameter(p, weights[p.initial_weight_name], offset)
                return compute_loss(x, **{p.name: value})

            expected[p.name] = reference.estimate_gradient(compute_loss_at_offset, weights[p.name])
    return expected


def assert_matches_reference(layer, shape, tolerance=2e-5):
    x, upstream = 2 * random_normal(shape, 1, layer.dtype), random_normal(shape, 2, layer.dtype)
    y, gradients = backpropagate(layer, x, upstream)
    assert_close(y, compute_reference_output(layer, x), min(tolerance, 1e-5))
    expected = estimate_reference_gradients(layer, np.float64(x), np.float64(upstream))
    assert gradients.keys() == expected.keys()
    for name in expected:
        assert_close(gradients[name], expected[name], tolerance, name)
        # Some gradients, such as that of `lambda3`, are little larger than `tolerance`.
        assert_close_to_scale(gradients[name], expected[name], 1e-4, name)


@pytest.mark.parametrize(("cls", "shape", "axis"), LAYOUT_CASES)
def test_gradients_of_all_parameters_match_reference(cls, shape, axis, execution_path):
    assert_matches_reference(
        build_layer(cls, shape, axis=axis, learn=get_parameter_names(cls)), shape
    )


@one_of_each_family
def test_gradients_of_shared_parameters_match_reference(cls, execution_path):
    assert_matches_reference(build_layer(cls, (2, 9, 5), per_channel=False), (2, 9, 5))


@pytest.mark.parametrize(
    "options",
    [{"power": 0.5}, {"power": 2.0}, {"max_value": 1.5}, {"power": [1, 1, 0.7, 1, 3]}],
    ids=str,
)
def test_repsu_with_non_trainable_power_or_max_value_matches_reference(options, execution_path):
    assert_matches_reference(build_layer(kr.RePSU, (13, 5), mix=0.2, **options), (13, 5))


@pytest.mark.parametrize("name", get_parameter_names(kr.GatedPASA))
def test_gradient_of_single_trainable_parameter_matches_reference(name):
    assert_matches_reference(build_layer(kr.GatedPASA, (7, 3), learn=name), (7, 3))


def test_norm_with_high_sensitivity_matches_reference(execution_path):
    assert_matches_reference(
        build_layer(kr.BayesianRLayerNorm, (2, 4, 3, 2), sensitivity=0.6), (2, 4, 3, 2)
    )


@every_layer
@pytest.mark.parametrize("fused", [True, False])
def test_float64_is_not_downcast(cls, fused, float64):
    shape = (2, 3, 4, 3)
    layer = build_layer(cls, shape, learn=get_parameter_names(cls), dtype=float64, fused=fused)
    with kr.record_paths() as records:
        assert_matches_reference(layer, shape, tolerance=2e-8)
    assert {record.path != "portable" for record in records} == {fused}
    x = random_normal(shape, 3, float64)
    y = layer(keras.ops.convert_to_tensor(x, float64))
    assert_close(y, compute_reference_output(layer, x), 1e-13)


def test_derivative_below_shift_corrects_published_misprint(execution_path):
    layer = kr.RePSKU(threshold=-0.2, shift=1.0, scale=0.7)
    _, gradients = backpropagate(layer, [[0.3]], [[1.0]])
    assert gradients["x"].item() == pytest.approx(0.409379, abs=1e-6)


@pytest.mark.parametrize("learn", ["scale", "power"])
def test_derivative_at_shift_equals_its_limit(learn, execution_path):
    layer = kr.RePSKU(shift=1.0, scale=1.0, learn=learn)
    _, gradients = backpropagate(layer, [[1.0]], [[1.0]])
    assert gradients["x"].item() == pytest.approx(0.75)


@one_of_each_family
def test_second_order_gradients_match_reference(cls, execution_path):
    shape = (2, 4, 3)
    layer = build_layer(cls, shape, **({"momentum": 1.0} if cls is kr.GatedPASA else {}))
    x = random_normal(shape, 1)
    layer(x, training=True)
    weights = [keras.ops.convert_to_tensor(to_numpy(w), "float32") for w in layer.trainable_weights]
    state = [
        keras.ops.convert_to_tensor(to_numpy(v), "float32") for v in layer.non_trainable_weights
    ]

    def compute_penalty(x, *weights):
        def compute_energy(x):
            y, _ = layer.stateless_call(weights, state, x, training=True)
            return keras.ops.sum(abs(y**3))

        return keras.ops.sum(compute_gradients(compute_energy, [x])[0] ** 2)

    def compute_reference_penalty(point, **overrides):
        def compute_energy(point):
            return np.abs(compute_reference_output(layer, point, x, **overrides) ** 3).sum()

        return (reference.estimate_gradient(compute_energy, point, 1e-5) ** 2).sum()

    def compute_reference_penalty_at_offset(offset):
        parameter, initial_value = layer.PARAMETERS[0], to_numpy(layer.non_trainable_weights[0])
        value = reference.decode_parameter(parameter, initial_value, offset)
        return compute_reference_penalty(x, **{parameter.name: value})

    tensors = [keras.ops.convert_to_tensor(x), *weights]
    dx, weight_gradient, *_ = compute_gradients(compute_penalty, tensors)
    assert_close(dx, reference.estimate_gradient(compute_reference_penalty, x, 1e-4), 2e-4)
    offset = to_numpy(weights[0])
    expected = reference.estimate_gradient(compute_reference_penalty_at_offset, offset, 1e-4)
    assert_close(weight_gradient, expected, 2e-4)
