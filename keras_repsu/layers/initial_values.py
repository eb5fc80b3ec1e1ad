"""A parameter's initial value: a number, a per-channel array, or a Keras initializer."""

from typing import Any

import keras
import numpy as np

from keras_repsu._execution import backend
from keras_repsu._formulas.parameter import Parameter
from keras_repsu._tensor_conversion import is_tensor

InitialValue = Any


def validate_initial_value(parameter: Parameter, value: InitialValue) -> InitialValue:
    """Returns a validated array, or an initializer, whose output is validated by `build`."""
    if not (isinstance(value, str | dict) or callable(value)):
        return _validate_array(parameter, value)
    try:
        return keras.initializers.get(value)
    except (TypeError, ValueError) as error:
        raise _create_error(
            parameter, "a number, an array or a Keras initializer", value
        ) from error


def create_initial_array(
    parameter: Parameter, value: InitialValue, shape: tuple[int, ...], dtype: str
) -> np.ndarray:
    if callable(value):
        with backend.eager_scope():
            value = keras.ops.convert_to_numpy(value(shape, dtype=dtype))
    array = _validate_array(parameter, value)
    if array.shape not in ((), shape):
        rule = f"a number or an array of shape {shape}" if shape else "a single number"
        raise ValueError(
            f"`{parameter.name}` must be {rule}. Received: an array of shape {array.shape}"
        )
    return np.broadcast_to(array, shape).astype(dtype)


def serialize_initial_value(value: InitialValue) -> Any:
    return keras.initializers.serialize(value) if callable(value) else value.tolist()


def _validate_array(parameter: Parameter, value: Any) -> np.ndarray:
    try:
        array = np.asarray(keras.ops.convert_to_numpy(value) if is_tensor(value) else value)
        array = array.astype("float64", casting="same_kind")
    except (TypeError, ValueError) as error:
        raise _create_error(parameter, "a number or an array of numbers", value) from error
    float32 = np.finfo("float32")
    if not (np.abs(array) <= float32.max).all():
        raise _create_error(parameter, "finite", value)
    if parameter.limits and (np.clip(array, *parameter.limits) != array).any():
        raise _create_error(parameter, "from {} to {}".format(*parameter.limits), value)
    if parameter.is_positive and not (array >= float32.tiny).all():
        raise _create_error(parameter, "positive", value)
    return array


def _create_error(parameter: Parameter, rule: str, value: Any) -> ValueError:
    return ValueError(f"`{parameter.name}` must be {rule}. Received: {parameter.name}={value!r}")
