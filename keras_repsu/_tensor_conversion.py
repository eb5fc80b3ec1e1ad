"""Converts a user's input and mask to the tensors that a formula takes."""

from typing import Any

import keras

from keras_repsu._execution import MASK, backend, get_accumulation_dtype, get_dtype_name
from keras_repsu._types import Tensor, Tensors
from keras_repsu._validation import validate_float_dtype


def is_tensor(value: Any) -> bool:
    return isinstance(value, keras.Variable) or keras.ops.is_tensor(value)


def are_sizes_different(first: Any, second: Any) -> bool:
    """Whether two sizes are both known, and unequal."""
    return isinstance(first, int) and isinstance(second, int) and first != second


def convert_input(x: Any) -> Tensor:
    if keras.backend.is_keras_tensor(x):
        raise ValueError(
            "`x` must be a concrete tensor, not a symbolic one. In a Functional model, use the "
            f"layer of the same name. Received: x={x}"
        )
    if isinstance(x, keras.Variable):
        x = backend.read_variable(x)
    # Converting a tensor again would downcast float64 on some backends.
    x = x if keras.ops.is_tensor(x) else keras.ops.convert_to_tensor(x)
    validate_float_dtype(get_dtype_name(x), "The dtype of the input")
    return x


def convert_mask(mask: Any, x: Tensor) -> Tensors:
    """A Keras mask, which covers the leading axes, as a formula's input of the rank of `x`."""
    if mask is None:
        return {}
    mask = keras.ops.cast(keras.ops.cast(mask, "bool"), get_accumulation_dtype(get_dtype_name(x)))
    missing_rank = len(x.shape) - len(mask.shape)
    if missing_rank < 0 or any(map(are_sizes_different, mask.shape, x.shape, strict=False)):
        raise ValueError(
            "`mask` must have the shape of the input's leading axes. "
            f"Received: a mask of shape {tuple(mask.shape)} for an input of shape {tuple(x.shape)}"
        )
    return {MASK: mask[(..., *[None] * missing_rank)]}
