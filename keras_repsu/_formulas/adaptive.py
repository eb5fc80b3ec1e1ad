"""An activation with an offset and a gain that depend on each sample's channel statistics."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from keras_repsu._execution import MASK, Formula
from keras_repsu._formulas.moments import compute_moments
from keras_repsu._formulas.parameter import Parameter
from keras_repsu._types import Ops, Tensor, Tensors

SAMPLE_PARAMETERS = (
    Parameter("offset_from_mean"),
    Parameter("offset_from_variance"),
    Parameter("gain_from_mean", offset_multiplier=4.0),
    Parameter("gain_from_variance", offset_multiplier=4.0),
)
PARAMETERS = (Parameter("offset"), Parameter("gain", 1.0), Parameter("slope"), *SAMPLE_PARAMETERS)

INNER_PREFIX = "activation/"
"""Precedes the names of the wrapped formula's inputs."""


@dataclass(frozen=True, eq=False)
class FunctionFormula(Formula):
    """A function of `x` alone, such as one of `keras.activations`."""

    function: Callable[[Tensor], Tensor]

    def __hash__(self) -> int:
        return id(self.function)  # A callable need not be hashable.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionFormula) and other.function is self.function

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        return ops.apply_activation(x, self.function)

    def get_tflite_variant(self) -> Formula:
        return self


@dataclass(frozen=True)
class AdaptiveFormula(Formula):
    """Without `spatial_axes` it has only the static terms."""

    inner: Formula
    spatial_axes: tuple[int, ...]
    is_for_tflite: bool = False

    @property
    def specialization(self) -> tuple[str, float] | None:
        if self.inner.specialization is None:
            return None
        name, value = self.inner.specialization
        return INNER_PREFIX + name, value

    def get_tflite_variant(self) -> Formula | None:
        variant = self.inner.get_tflite_variant()
        return variant and replace(self, inner=variant, is_for_tflite=True)

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        offset, gain = inputs["offset"], inputs["gain"]
        if self.spatial_axes:
            mean, variance = self._compute_statistics(ops, x, inputs.get(MASK))
            # Both are from -1 to 1, whatever the input's scale. The second is `tanh(log(s))`.
            u, v = ops.tanh(mean), 1 - 2 * ops.reciprocal(variance + 1)
            offset_term, gain_logit = (
                self._combine(u, inputs[f"{name}_from_mean"], v, inputs[f"{name}_from_variance"])
                for name in ("offset", "gain")
            )
            offset, gain = offset + offset_term, (2 * gain) * ops.sigmoid(gain_logit)
        z = x + offset
        inner_inputs = {
            name.removeprefix(INNER_PREFIX): tensor
            for name, tensor in inputs.items()
            if name.startswith(INNER_PREFIX)
        }
        negative_part = z * ops.sigmoid(ops.negative(z))
        return (self.inner.compute(ops, z, inner_inputs) + negative_part * inputs["slope"]) * gain

    def _combine(self, u: Tensor, u_weight: Tensor, v: Tensor, v_weight: Tensor) -> Tensor:
        if self.is_for_tflite:
            # The converter folds a product with zero weights into a constant of batch size 0.
            return (u * (u_weight + 1) + v * (v_weight + 1)) - (u + v)
        return u * u_weight + v * v_weight

    def _compute_statistics(
        self, ops: Ops, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self.is_for_tflite and mask is None:  # In int8 a sum would saturate, and a mean not.
            mean = ops.mean(x, axis=self.spatial_axes, keepdims=True)
            return mean, ops.mean((x - mean) * (x - mean), axis=self.spatial_axes, keepdims=True)
        moments = compute_moments(ops, x, self.spatial_axes, mask)
        return moments.center + moments.mean_deviation, moments.variance
