"""A user's `compute_activation` as a formula."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from keras_repsu._execution import Formula, trace_forward
from keras_repsu._types import Ops, Tensor, Tensors


@dataclass(frozen=True)
class CustomFormula(Formula):
    class_name: str
    function: Callable[..., Tensor]
    parameter_names: tuple[str, ...]
    traced_function: Callable[..., tuple[Tensor, ...]] | None = None

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        if self.traced_function is None:
            return self.function(ops, x, **inputs)
        return self.traced_function(ops, x, *(inputs[name] for name in self.parameter_names))[0]

    @property
    def name(self) -> str:
        return self.class_name


@functools.cache
def create_custom_formula(
    class_name: str, function: Callable[..., Tensor], parameter_names: tuple[str, ...]
) -> CustomFormula:
    """Every path runs the trace, if there is one.

    The backends' own operators disagree with each other: on TensorFlow, `x * (x > 0)` is boolean.
    """
    formula = CustomFormula(class_name, function, parameter_names)
    forward = trace_forward(formula, parameter_names)
    return replace(formula, traced_function=forward.program.function) if forward else formula
