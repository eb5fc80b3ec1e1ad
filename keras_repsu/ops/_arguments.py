"""Validates the arguments of a function, and applies its formula."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_repsu._execution import (
    Formula,
    apply_formula,
    backend,
    get_accumulation_dtype,
    get_dtype_name,
)
from keras_repsu._formulas.parameter import Parameters
from keras_repsu._tensor_conversion import (
    are_sizes_different,
    convert_input,
    convert_mask,
    is_tensor,
)
from keras_repsu._types import Shape, Tensor


@backend.disable_source_conversion
def apply_function(
    get_formula: Callable[[Shape], Formula],
    parameters: Parameters,
    x: Any,
    values: dict[str, Any],
    mask: Any = None,
    uses_neighbors: bool = False,
) -> Tensor:
    """`values` are numbers, arrays or tensors, by name. The tensors get a gradient."""

    def apply_to_dense(x: Tensor, mask: Tensor) -> Tensor:
        formula = get_formula(tuple(x.shape))
        inputs = {
            name: _convert_value(name, value, x, parameters) for name, value in values.items()
        }
        for parameter in parameters:
            if parameter.limits:
                inputs[parameter.name] = backend.ops.clip(inputs[parameter.name], *parameter.limits)
        trainable_names = [name for name, value in values.items() if is_tensor(value)]
        return apply_formula(formula, x, inputs | convert_mask(mask, x), trainable_names)

    return backend.apply_to_dense(apply_to_dense, convert_input(x), mask, uses_neighbors)


def _convert_value(name: str, value: Any, x: Tensor, parameters: Parameters) -> Tensor:
    if is_tensor(value):
        tensor = backend.read_variable(value)
    else:
        is_positive = any(p.name == name and p.is_positive for p in parameters)
        if is_positive and not np.all(np.asarray(value) > 0):
            raise ValueError(f"`{name}` must be positive. Received: {name}={value!r}")
        tensor = keras.ops.convert_to_tensor(value, get_accumulation_dtype(get_dtype_name(x)))
    shape, input_shape = tuple(tensor.shape), tuple(x.shape)
    sizes = zip(reversed(shape), reversed(input_shape), strict=False)
    if len(shape) > len(input_shape) or any(a != 1 and are_sizes_different(a, b) for a, b in sizes):
        raise ValueError(
            f"`{name}` must broadcast to the input's shape, {input_shape}. "
            f"Received: {name} of shape {shape}"
        )
    return tensor
