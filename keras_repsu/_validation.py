"""Argument checks that the functional API, the layers and the tools share."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from keras_repsu._types import Shape

Axis = int | Sequence[int]

_FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


def validate_float_dtype(dtype: str, subject: str) -> None:
    if dtype not in _FLOAT_DTYPES:
        raise ValueError(f"{subject} must be one of {_FLOAT_DTYPES}. Received: {dtype}")


def validate_boolean(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return value


def validate_number(value: Any, name: str, rule: str, predicate: Callable[[Any], Any]) -> float:
    """Returns `value` as a float, if it is a real number that satisfies `predicate`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not predicate(value):
        raise ValueError(f"`{name}` must be {rule}. Received: {name}={value!r}")
    return float(value)


def validate_positive(value: Any, name: str) -> float:
    return validate_number(value, name, "a positive, finite number", lambda v: 0 < v < math.inf)


def validate_optional_positive(value: Any, name: str) -> float | None:
    return None if value is None else validate_positive(value, name)


def validate_axis(axis: Any) -> int | tuple[int, ...]:
    is_sequence = isinstance(axis, list | tuple)
    axes = tuple(axis) if is_sequence else (axis,)
    if not axes or any(isinstance(a, bool) or not isinstance(a, numbers.Integral) for a in axes):
        raise ValueError(f"`axis` must be an integer or a tuple of them. Received: axis={axis!r}")
    if 0 in axes:
        raise ValueError(f"`axis` must not be the batch axis. Received: axis={axis!r}")
    return tuple(map(int, axes)) if is_sequence else int(axis)


def get_channel_axes(axis: Axis, shape: Shape) -> tuple[int, ...]:
    """The axes that a validated `axis` names in an input of this shape, ascending."""
    rank = len(shape)
    if rank < 2:
        raise ValueError(
            f"The input needs a batch axis and a channel axis. Received: shape={shape}"
        )
    axes = (axis,) if isinstance(axis, int) else axis
    channel_axes = sorted({a % rank for a in axes if -rank < a < rank})
    if len(channel_axes) < len(axes):
        raise ValueError(
            "`axis` must name distinct axes of the input, other than the batch axis. "
            f"Received: axis={axis!r} for an input of shape {shape}"
        )
    return tuple(channel_axes)


def get_spatial_axes(axis: Axis, shape: Shape) -> tuple[int, ...]:
    channel_axes = get_channel_axes(axis, shape)
    return tuple(a for a in range(1, len(shape)) if a not in channel_axes)
