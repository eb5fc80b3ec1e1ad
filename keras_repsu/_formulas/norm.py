"""Bayesian R-LayerNorm, as its author's code computes it."""

import functools
from dataclasses import dataclass

import keras

from keras_repsu._execution import FLOAT_SCOPE, MASK, Formula
from keras_repsu._formulas import window
from keras_repsu._formulas.moments import Moments, clip_negative, compute_moments
from keras_repsu._formulas.parameter import Parameter
from keras_repsu._formulas.pasa import psi
from keras_repsu._types import Ops, Shape, Tensor, Tensors
from keras_repsu._validation import Axis, get_spatial_axes

SENSITIVITY_RANGE = (0.001, 1.0)
PARAMETERS = (
    Parameter("gamma", 1.0),
    Parameter("beta", 0.0),
    Parameter("sensitivity", 0.01, is_positive=True, is_shared=True, limits=SENSITIVITY_RANGE),
)
EPSILON = 1e-5


@dataclass(frozen=True)
class NormFormula(Formula):
    spatial_axes: tuple[int, ...]
    window_axes: tuple[int, ...]
    epsilon: float

    @classmethod
    def from_shape(cls, shape: Shape, axis: Axis, epsilon: float) -> NormFormula:
        spatial_axes = get_spatial_axes(axis, shape)
        if not spatial_axes:
            raise ValueError(
                "The input needs a spatial axis to normalize over, besides the batch and `axis`. "
                f"Received: axis={axis!r} for an input of shape {shape}"
            )
        return cls(spatial_axes, window.select_window_axes(spatial_axes, shape), epsilon)

    def get_tflite_variant(self) -> Formula:
        return _TapFreeFormula(self.spatial_axes, self.window_axes, self.epsilon)

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        moments, divisor = self.compute_terms(ops, x, inputs)
        scale = inputs["gamma"] / (divisor + self.epsilon)
        correction = window.apply_mask(ops, moments.mean_deviation * scale, inputs.get(MASK))
        return moments.deviation * scale + (inputs["beta"] - correction)

    def compute_terms(self, ops: Ops, x: Tensor, inputs: Tensors) -> tuple[Moments, Tensor]:
        """Returns the moments of `x`, and the divisor `d`."""
        mask = inputs.get(MASK)
        moments = compute_moments(ops, x, self.spatial_axes, mask)
        local_variance = ops.zeros_like(moments.variance)
        if taps := window.create_taps(ops, x, self.window_axes, mask):
            terms = window.compute_local_variance_terms(ops, moments.deviation, taps)
            local_variance = ops.sum_over(terms, self.spatial_axes) * moments.inverse_count
        variances = moments.variance, clip_negative(ops, local_variance)
        return moments, self._compute_divisor(ops, inputs, *variances)

    def _compute_divisor(self, ops: Ops, inputs: Tensors, *variances: Tensor) -> Tensor:
        variance, local_variance = variances[0] + self.epsilon, variances[1]
        penalty = psi(ops, inputs["sensitivity"] * (local_variance / variance))
        return ops.sqrt(variance) * ops.exp(penalty * 0.5)


@dataclass(frozen=True)
class _TapFreeFormula(NormFormula):
    """Without a mask the window needs no taps, whose creation takes broadcast ops."""

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        with keras.name_scope(FLOAT_SCOPE):
            if MASK in inputs:
                return super().compute(ops, x, inputs)
            compute_mean = functools.partial(ops.mean, axis=self.spatial_axes, keepdims=True)
            deviation = x - compute_mean(x)
            local_variances = window.compute_mirrored_variance(ops, deviation, self.window_axes)
            variances = compute_mean(deviation * deviation), compute_mean(local_variances)
            divisor = self._compute_divisor(ops, inputs, *variances)
            return deviation * (inputs["gamma"] / (divisor + self.epsilon)) + inputs["beta"]


@dataclass(frozen=True)
class PrecisionFormula(Formula):
    formula: NormFormula

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensors:
        _, divisor = self.formula.compute_terms(ops, x, inputs)
        return {"precision": 1 / (divisor * divisor + self.formula.epsilon)}
