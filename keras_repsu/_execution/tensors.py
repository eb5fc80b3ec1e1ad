"""The dtypes that formulas are computed in."""

import keras

from keras_repsu._types import Tensor


def get_dtype_name(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def get_accumulation_dtype(dtype: str) -> str:
    """Half precision is for storage only: squares and sums would overflow in it."""
    return "float64" if dtype == "float64" else "float32"
