"""One function for each layer's formula. Each can be the `activation` of a saved Keras layer."""

import numbers
from typing import Any

import numpy as np

from keras_repsu._execution import Formula
from keras_repsu._formulas import norm, smooth
from keras_repsu._formulas import pasa as pasa_family
from keras_repsu._formulas import repsu as repsu_family
from keras_repsu._formulas.parameter import Parameters, get_initial_values
from keras_repsu._registration import register
from keras_repsu._tensor_conversion import is_tensor
from keras_repsu._types import Shape, Tensor
from keras_repsu._validation import (
    Axis,
    validate_axis,
    validate_optional_positive,
    validate_positive,
)
from keras_repsu.ops._arguments import apply_function

_REPSU_DEFAULTS = get_initial_values(repsu_family.PARAMETERS)
_SMOOTH_DEFAULTS = get_initial_values(smooth.PARAMETERS)
_NORM_DEFAULTS = get_initial_values(norm.PARAMETERS)


@register
def repsu(
    x: Any,
    threshold: Any = _REPSU_DEFAULTS["threshold"],
    shift: Any = _REPSU_DEFAULTS["shift"],
    scale: Any = _REPSU_DEFAULTS["scale"],
    power: Any = _REPSU_DEFAULTS["power"],
    mix: Any = _REPSU_DEFAULTS["mix"],
    max_value: float | None = None,
) -> Tensor:
    """The function of `keras_repsu.RePSU`. A `mix` of 0 is RePSKU, and of 1 RePSHU.

    Each parameter is a number, an array or a tensor that broadcasts to the shape of `x`.
    """
    values = {"threshold": threshold, "shift": shift, "scale": scale, "mix": mix}
    if not (isinstance(power, numbers.Real) and power == 1):
        values["power"] = power
    formula = repsu_family.RePSUFormula(
        max_value=validate_optional_positive(max_value, "max_value")
    )
    return apply_function(lambda _: formula, repsu_family.PARAMETERS, x, values)


@register
def pswish(x: Any, sharpness: Any = _SMOOTH_DEFAULTS["sharpness"]) -> Tensor:
    """The function of `keras_repsu.PSwish`. `sharpness` broadcasts to the shape of `x`."""
    values = {"sharpness": sharpness}
    return apply_function(lambda _: smooth.PSwishFormula(), smooth.PARAMETERS, x, values)


@register
def pmish(x: Any, sharpness: Any = _SMOOTH_DEFAULTS["sharpness"]) -> Tensor:
    """The function of `keras_repsu.PMish`. `sharpness` broadcasts to the shape of `x`."""
    values = {"sharpness": sharpness}
    return apply_function(lambda _: smooth.PMishFormula(), smooth.PARAMETERS, x, values)


@register
def bayesian_pasa(x: Any, **values: Any) -> Tensor:
    """The function of `keras_repsu.BayesianPASA` for given statistics.

    Args:
        x: The input.
        **values: `noise_variance`, `local_entropy` and the layer's parameters, by name. Each
            broadcasts to the shape of `x`, and defaults to that of a new layer.
    """
    tables = pasa_family.BAYESIAN_PARAMETERS, pasa_family.BAYESIAN_STATISTICS
    return _apply_pasa(pasa_family.BayesianPASAFormula(), *tables, x, values)


@register
def gated_pasa(x: Any, **values: Any) -> Tensor:
    """The function of `keras_repsu.GatedPASA`. It takes the arguments of `bayesian_pasa`."""
    tables = pasa_family.BAYESIAN_PARAMETERS, pasa_family.BAYESIAN_STATISTICS
    return _apply_pasa(pasa_family.GatedPASAFormula(), *tables, x, values)


@register
def pasa(x: Any, **values: Any) -> Tensor:
    """The function of `keras_repsu.PASA`.

    It takes the arguments of `bayesian_pasa`, with `mean_abs` for `local_entropy` and `lambda3`.
    """
    tables = pasa_family.PASA_PARAMETERS, pasa_family.PASA_STATISTICS
    return _apply_pasa(pasa_family.PASAFormula(), *tables, x, values)


def _apply_pasa(
    formula: Formula,
    parameters: Parameters,
    statistics: dict[str, float],
    x: Any,
    values: dict[str, Any],
) -> Tensor:
    defaults = get_initial_values(parameters) | statistics
    if unknown_names := sorted(values.keys() - defaults.keys()):
        raise TypeError(f"The arguments must be among {tuple(defaults)}. Received: {unknown_names}")
    return apply_function(lambda _: formula, parameters, x, defaults | values)


@register
def bayesian_r_layer_norm(
    x: Any,
    gamma: Any = _NORM_DEFAULTS["gamma"],
    beta: Any = _NORM_DEFAULTS["beta"],
    sensitivity: Any = _NORM_DEFAULTS["sensitivity"],
    epsilon: float = norm.EPSILON,
    axis: Axis = -1,
    mask: Any = None,
) -> Tensor:
    """The function of `keras_repsu.BayesianRLayerNorm`.

    `gamma`, `beta` and `sensitivity` broadcast to the shape of `x`, and must not vary along
    a spatial axis. `mask` covers the leading axes of `x`.
    """
    values = {"gamma": gamma, "beta": beta, "sensitivity": sensitivity}

    def get_formula(shape: Shape) -> Formula:
        options = validate_axis(axis), validate_positive(epsilon, "epsilon")
        formula = norm.NormFormula.from_shape(shape, *options)
        for name, value in values.items():
            value_shape = tuple(value.shape) if is_tensor(value) else np.shape(value)
            aligned_shape = (1,) * (len(shape) - len(value_shape)) + value_shape
            if any(aligned_shape[a] != 1 for a in formula.spatial_axes):
                raise ValueError(
                    f"`{name}` must not vary along the spatial axes {formula.spatial_axes}. "
                    f"Received: {name} of shape {value_shape}"
                )
        return formula

    return apply_function(get_formula, norm.PARAMETERS, x, values, mask, uses_neighbors=True)
