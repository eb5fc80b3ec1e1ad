"""How a parameter is stored: as an initial value, and a trainable offset from it.

An offset of zero is the initial function, so weight decay pulls toward that function. A
positive parameter is positive for every offset, so no optimizer needs a constraint.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from keras_repsu._execution import Formula
from keras_repsu._types import Ops, Tensor, Tensors
from keras_repsu._validation import validate_boolean, validate_number, validate_positive


@dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter of a `LearnableActivation`.

    `is_positive`, `offset_multiplier` and `max_scale_factor` define what a saved weight means,
    so changing one changes the function of the models that are already saved.

    Args:
        name: Its name as an argument of the constructor and of `compute_activation`.
        initial_value: The constructor's default: a number, or a Keras initializer.
        is_positive: Whether it stays positive, whatever the optimizer does.
        is_trainable: Whether it is in the default of `learn`.
        is_shared: Whether it is one number even in a layer with `per_channel=True`.
        offset_multiplier: Its change for a unit of its trainable weight; for a positive
            parameter, the change of its logarithm. It scales the learning rate.
        max_scale_factor: The maximum factor by which training can multiply or divide a positive
            parameter.
        limits: A closed range `(low, high)`. An initial value must be in it, and the parameter is
            clipped to it.
    """

    name: str
    initial_value: Any = 0.0
    _: KW_ONLY
    is_positive: bool = False
    is_trainable: bool = True
    is_shared: bool = False
    offset_multiplier: float = 1.0
    max_scale_factor: float = 1000.0
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f"`name` must be a Python identifier. Received: name={self.name!r}")
        for flag in ("is_positive", "is_trainable", "is_shared"):
            validate_boolean(getattr(self, flag), flag)
        validate_positive(self.offset_multiplier, "offset_multiplier")
        rule = "a finite number above 1"
        validate_number(self.max_scale_factor, "max_scale_factor", rule, lambda v: 1 < v < math.inf)
        if self.limits is not None and not (
            len(self.limits) == 2 and self.limits[0] < self.limits[1]
        ):
            raise ValueError(f"`limits` must be `(low, high)`. Received: limits={self.limits!r}")

    @property
    def initial_weight_name(self) -> str:
        return f"{self.name}_start"

    def decode(self, ops: Ops, initial_value: Tensor, offset: Tensor) -> Tensor:
        """The parameter's value, before it is clipped to `limits`."""
        if not self.is_positive:
            multiplier = self.offset_multiplier
            return initial_value + (offset if multiplier == 1 else offset * multiplier)
        # A soft bound: nothing overflows, and the gradient is never exactly zero.
        bound = math.log(self.max_scale_factor)
        return initial_value * ops.exp(ops.tanh(offset * (self.offset_multiplier / bound)) * bound)


Parameters = tuple[Parameter, ...]


def get_initial_values(parameters: Sequence[Parameter]) -> dict[str, Any]:
    return {parameter.name: parameter.initial_value for parameter in parameters}


def replace_initial_values(parameters: Parameters, **initial_values: float) -> Parameters:
    return tuple(
        replace(p, initial_value=initial_values.get(p.name, p.initial_value)) for p in parameters
    )


def decode_weights(ops: Ops, parameters: Parameters, weights: Tensors) -> Tensors:
    """Replaces each parameter's weights with its value. Other tensors pass through."""
    values = dict(weights)
    for parameter in parameters:
        if (value := values.pop(parameter.initial_weight_name, None)) is not None:
            if parameter.name in values:
                value = parameter.decode(ops, value, values[parameter.name])
            values[parameter.name] = (
                ops.clip(value, *parameter.limits) if parameter.limits else value
            )
    return values


@dataclass(frozen=True)
class StoredFormula(Formula):
    """A formula as a function of a layer's weights."""

    formula: Formula
    parameters: Parameters

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Any:
        return self.formula.compute(ops, x, decode_weights(ops, self.parameters, inputs))

    @property
    def name(self) -> str:
        return self.formula.name

    @property
    def specialization(self) -> tuple[str, float] | None:
        if self.formula.specialization is None:
            return None
        name, value = self.formula.specialization
        return next((p.initial_weight_name for p in self.parameters if p.name == name), name), value

    def get_tflite_variant(self) -> Formula | None:
        variant = self.formula.get_tflite_variant()
        return variant and StoredFormula(variant, self.parameters)
