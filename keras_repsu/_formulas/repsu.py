"""The rectified power sigmoid unit (Atto, Galichet, Pastor and Méger, Eqs. 5 to 7)."""

import functools
import math
from dataclasses import dataclass

import keras

from keras_repsu._execution import Formula
from keras_repsu._formulas.parameter import Parameter, replace_initial_values
from keras_repsu._types import Ops, Tensor, Tensors

# The multipliers were chosen on validation data. A gate that trains as fast as the other weights
# soon saturates. Then `mix` has no effect and no gradient, and the channel stays a ReLU.
GATE_PARAMETERS = (
    Parameter("threshold", 0.0, offset_multiplier=0.25),
    Parameter("shift", 0.0, offset_multiplier=0.25),
    Parameter("scale", 1.0, is_positive=True, offset_multiplier=0.25),
    # Far from 1 the gate becomes a step, with gradients that are zero or huge.
    Parameter(
        "power",
        1.0,
        is_positive=True,
        is_trainable=False,
        offset_multiplier=0.25,
        max_scale_factor=4.0,
    ),
)
PARAMETERS = (*GATE_PARAMETERS, Parameter("mix", 0.5, offset_multiplier=4.0))
REPSKU_PARAMETERS = replace_initial_values(GATE_PARAMETERS, shift=0.5, scale=0.25)

# An input nearer to the shift than this is treated as equal to it.
_MIN_DISTANCE = 1e-30
# The sigmoid is saturated long before, and the gradients' products cannot overflow.
_MAX_LOG_POWER_FACTOR = 40.0

# A step is two ramps of this slope, since a GPU may run the file in float16, which ends at 2**16.
_RAMP_SLOPE = 2.0**15
# Subtracting this fraction of its magnitude from a float32 gives the next one below it.
_HALF_ULP = 2.0**-24 * (1 + 2.0**-23)
# Outside this range of arguments the sigmoid is 0.5, or 1, to float32's precision.
_LOG_ARGUMENT_RANGE = (math.log(2e-7), math.log(17.0))


@dataclass(frozen=True)
class RePSUFormula(Formula):
    fixed_mix: float | None = None
    max_value: float | None = None
    has_fixed_power: bool = False

    @property
    def specialization(self) -> tuple[str, float] | None:
        # A power of 1 needs no logarithm and no second exponential.
        return ("power", 1.0) if self.has_fixed_power else None

    def get_tflite_variant(self) -> Formula:
        return _SelectFreeFormula(self.fixed_mix, self.max_value, self.has_fixed_power)

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        y = self._compute_uncapped(ops, x, inputs)
        return y if self.max_value is None else ops.minimum(y, self.max_value)

    def _compute_uncapped(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        threshold = inputs["threshold"]
        t = (x - inputs["shift"]) * (1 / inputs["scale"])
        if "power" in inputs:
            t = t * _compute_power_factor(ops, t, inputs["power"])
        y = (x - threshold) * ops.sigmoid(t)
        if self.fixed_mix != 0:
            # In this form a mix of 0.5 gives `x` to the last bit.
            linear_weight = self._get_linear_weight(inputs)
            y = x * linear_weight + y * (1 - linear_weight)
        return ops.where(x < threshold, ops.zeros_like(threshold), y)

    def _get_linear_weight(self, inputs: Tensors) -> Tensor:
        return 2 * (inputs["mix"] if self.fixed_mix is None else self.fixed_mix)


def _compute_power_factor(ops: Ops, t: Tensor, power: Tensor) -> Tensor:
    """`abs(t) ** (power - 1)`."""
    one, zero = ops.ones_like(power), ops.zeros_like(power)
    is_nonzero = ops.abs(t) > _MIN_DISTANCE
    log_distance = ops.log(ops.where(is_nonzero, ops.abs(t), one))
    factor = ops.exp(ops.minimum(log_distance * (power - 1), _MAX_LOG_POWER_FACTOR))
    # At the shift the gate's slope is zero for a power above 1. Below 1 it is infinite, and zero
    # is the finite slope that cannot destabilize training.
    return ops.where(is_nonzero, factor, ops.where(ops.equal(power, one), one, zero))


@dataclass(frozen=True)
class _SelectFreeFormula(RePSUFormula):
    """RePSU as a function of `relu(x - threshold)`, which a converter folds into a convolution.

    TFLite runs a comparison and a select outside XNNPACK, at seven times the cost of this
    step. Each tensor here also has a narrow range, which int8 needs.
    """

    @property
    def specialization(self) -> None:
        # Only the power is in a conditional: tf2onnx corrupts a constant that two branches use.
        return None

    def _compute_uncapped(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        threshold = inputs["threshold"]
        # Lowered by one ulp, so that an input at the threshold is past it.
        excess = keras.ops.relu(x - (threshold - ops.abs(threshold) * _HALF_ULP))
        t = (excess + (threshold - inputs["shift"])) * (1 / inputs["scale"])
        if "power" in inputs:
            compute_power = functools.partial(_compute_signed_power, ops, t, inputs["power"])
            if self.has_fixed_power:
                t = ops.cond_all_equal(inputs["power"], 1.0, lambda: t, compute_power)
            else:
                t = compute_power()
        if self.fixed_mix == 0:
            return excess * ops.sigmoid(t)
        linear_weight = self._get_linear_weight(inputs)
        step = ops.relu6(ops.tanh(excess * _RAMP_SLOPE) * _RAMP_SLOPE)
        jump = step * (linear_weight * threshold / 6)
        return excess * (ops.sigmoid(t) * (1 - linear_weight) + linear_weight) + jump


def _compute_signed_power(ops: Ops, t: Tensor, power: Tensor) -> Tensor:
    log_distance = ops.log(ops.maximum(ops.abs(t), _MIN_DISTANCE))
    # `abs` gives the branch a constant of its own, where layers with equal powers would share one.
    log_argument = ops.clip(log_distance * ops.abs(power), *_LOG_ARGUMENT_RANGE)
    return ops.tanh(ops.tanh(t * _RAMP_SLOPE) * _RAMP_SLOPE) * ops.exp(log_argument)
