"""Compares a layer's float32 gradients with exact derivatives of the float64 reference.

A gradient is a sum of terms, one for each element of the output. Its tolerance is the sum of:

- `_RELATIVE_TOLERANCE` of each term's magnitude, for the rounding of products and of the sum;
- `_CANCELLATION_TOLERANCE` of the operands that cancel, since a derivative such as `s * (1 - s)`
  has an absolute error, however small it is;
- each term's change when `x` changes by a few ulps. It is large where the problem is
  ill-conditioned: next to RePSU's shift, and where two of PASA's large energies cross.
"""

import keras
import numpy as np

import keras_repsu as kr
from tests import reference
from tests.utils import PASAS, compute_reference_output, to_numpy

_RELATIVE_TOLERANCE = 2e-5
_CANCELLATION_TOLERANCE = 1e-6
_INPUT_PERTURBATION = 2**-20
_MAX_UNSATURATED_LOGIT = 17  # Above it, a float32 sigmoid is exactly 1.
# The input's gradient is rounded to the compute dtype: one ulp, and the smallest subnormal.
_DOWNCAST_ERRORS = {"float32": (0, 0), "float16": (2**-10, 2**-24), "bfloat16": (2**-7, 0)}


def round_to_compute_dtype(layer, array):
    return to_numpy(keras.ops.cast(np.float32(array), layer.compute_dtype))


def assert_gradients_match_reference(layer, x, upstream, gradients):
    """`x` and `upstream` must be exact in the compute dtype, and no element of `x` at a kink."""
    x, upstream = np.float64(x), np.float64(upstream)
    assert list(gradients) == ["x", *layer.learn]
    for name, actual in gradients.items():
        terms, perturbed_terms = (
            _compute_terms(layer, name, point, x, upstream)
            for point in (x, x * (1 + _INPUT_PERTURBATION))
        )
        tolerances = (
            _RELATIVE_TOLERANCE * np.abs(terms)
            + _CANCELLATION_TOLERANCE * _estimate_operand_scale(layer, name, x, upstream)
            + np.abs(perturbed_terms - terms)
        )
        if name == "x":
            relative_error, absolute_error = _DOWNCAST_ERRORS[layer.compute_dtype]
            expected = terms
            tolerance = tolerances + relative_error * np.abs(terms) + absolute_error
        else:
            axes = (0, *get_spatial_axes(layer, x)) if actual.ndim else None
            slope = _compute_decoding_slope(layer, name)
            expected, tolerance = terms.sum(axes) * slope, tolerances.sum(axes) * np.abs(slope)
        assert actual.shape == expected.shape, name
        is_wrong = ~(np.abs(actual - expected) <= tolerance)
        assert not is_wrong.any(), (
            f"gradient of {name}: actual={actual[is_wrong]}, expected={expected[is_wrong]}, "
            f"tolerance={tolerance[is_wrong]}"
        )


def get_spatial_axes(layer, x):
    channel_axes = np.atleast_1d(layer.axis) % x.ndim
    return tuple(axis for axis in range(1, x.ndim) if axis not in channel_axes)


def _pools_positions(layer, x):
    if isinstance(layer, kr.AdaptiveActivation):
        return x.ndim >= 4 or layer.sample_statistics
    return isinstance(layer, kr.BayesianRLayerNorm)


def _compute_terms(layer, name, x, unperturbed_x, upstream):
    """Returns the gradient of `x`, or each output's term of the gradient of a parameter's value."""

    def compute_products(x, **overrides):
        return upstream * compute_reference_output(layer, x, unperturbed_x, **overrides)

    if name != "x":
        value = np.float64(layer.get_parameters()[name])
        return reference.differentiate(lambda value: compute_products(x, **{name: value}), value)
    if not _pools_positions(layer, x):
        return reference.differentiate(compute_products, x)
    # Samples and channels are independent, so one evaluation covers a position in all of them.
    axes, gradient = get_spatial_axes(layer, x), np.zeros(x.shape)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    for direction in np.eye(np.prod(shape)).reshape(-1, *shape):
        derivative = reference.differentiate(compute_products, x, direction)
        gradient += direction * derivative.sum(axes, keepdims=True)
    return gradient


def _estimate_operand_scale(layer, name, x, upstream):
    """Returns the magnitude of the operands that cancel in each term of a gradient."""
    parameters = layer.get_parameters()
    scale = np.abs(upstream) * (1 + np.abs(compute_reference_output(layer, x)))
    if type(layer) in PASAS and name in ("x", "temperature", "lambda1", "mu1", "tau_lin"):
        # A softmax's backward pass multiplies `branch - output` by the derivative of an energy.
        # The lowest energy is at most `abs(x) * slope`.
        slope = (1 / (parameters["tau_lin"] * parameters["temperature"])).max()
        if name != "x":
            return scale * (1 + slope * np.abs(x))
        # The rounding error of the noise branch's `1 - tanh**2` is multiplied by its inner slope.
        variance = max(layer.get_statistics()["noise_variance"], 0.01)
        return scale * (1 + slope + 1.4 / (parameters["beta"].min() * np.sqrt(variance)))
    if name in ("scale", "power"):
        # The rounding error of RePSU's `1 - s` is multiplied by the sigmoid's argument.
        return scale * _MAX_UNSATURATED_LOGIT
    if name != "x":
        return scale
    if not _pools_positions(layer, x):
        return np.abs(upstream)
    if isinstance(layer, kr.AdaptiveActivation):  # Each position gets a mean of the gain's terms.
        return scale.mean(get_spatial_axes(layer, x), keepdims=True)
    axes, gamma = get_spatial_axes(layer, x), np.abs(parameters["gamma"]).max()
    divisor = np.sqrt(x.var(axes, keepdims=True) + layer.epsilon)
    return np.abs(upstream).max(axes, keepdims=True) * gamma / divisor


def _compute_decoding_slope(layer, name):
    """Returns the derivative of a parameter's value with respect to its trainable weight."""
    (parameter,) = (p for p in layer.PARAMETERS if p.name == name)
    weights = {weight.name: to_numpy(weight) for weight in layer.weights}
    initial_value = weights[parameter.initial_weight_name]
    return reference.differentiate(
        lambda offset: reference.decode_parameter(parameter, initial_value, offset), weights[name]
    )
