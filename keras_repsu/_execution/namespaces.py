"""The namespaces of ops that run a formula on real tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_repsu._execution.tensors import get_accumulation_dtype, get_dtype_name
from keras_repsu._types import Tensor


class TensorOps:
    """The ops that `keras.ops` lacks, in terms of those that a subclass forwards to a library."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def upcast(self, x: Tensor) -> Tensor:
        dtype = get_dtype_name(x)
        return x if dtype == get_accumulation_dtype(dtype) else self.cast(x, "float32")

    def cast_like(self, x: Tensor, like: Tensor) -> Tensor:
        return x if x.dtype == like.dtype else self.cast(x, get_dtype_name(like))

    def broadcast_like(self, x: Tensor, like: Tensor) -> Tensor:
        return self.zeros_like(like) + x

    def sum_over(self, x: Tensor, axes: Sequence[int] | None) -> Tensor:
        """Keeps the summed axes, with size 1. With `axes=None` it returns a scalar."""
        return self.sum(x) if axes is None else self.sum(x, axis=axes, keepdims=True)

    def sum_like(self, x: Tensor, like: Tensor) -> Tensor:
        """Sums over the axes along which `like` is broadcast to `x`."""
        added_rank = len(x.shape) - len(like.shape)
        leading_axes = tuple(range(added_rank))
        axes = tuple(
            axis
            for axis, size in enumerate(like.shape, added_rank)
            if size == 1 and x.shape[axis] != 1
        )
        if axes:
            x = self.sum(x, axis=leading_axes + axes, keepdims=True)
        return self.sum(x, axis=leading_axes) if leading_axes else x

    def count(self, x: Tensor, axes: Sequence[int] | None) -> Tensor:
        """The number of elements that `sum_over` adds into each sum."""
        shape = self.shape(x)
        count = self.constant(1.0, x)
        for axis in range(len(x.shape)) if axes is None else axes:
            count = count * self.constant(shape[axis], x)
        return count

    def neighbor_mask(self, x: Tensor, axis: int, offset: int) -> Tensor:
        """1 where `shift` stays within `axis`, and otherwise 0. It broadcasts to `x`."""
        # Not a comparison with `arange`, which jax2onnx cannot convert for a symbolic size.
        is_inside = TensorOps.shift(self, self.create_ones(self.shape(x)[axis], x), 0, offset)
        return is_inside[tuple(slice(None) if a == axis else None for a in range(len(x.shape)))]

    def create_ones(self, size: Any, like: Tensor) -> Tensor:
        return self.cast_like(self.ones((size,)), like)

    def shift(self, x: Tensor, axis: int, offset: int) -> Tensor:
        """The element at `index + offset` along `axis`. Past the border it is arbitrary."""
        leading = (slice(None),) * axis
        head, tail = x[(*leading, slice(offset))], x[(*leading, slice(offset, None))]
        # TFLite has no built-in for `roll`, and XLA turns the zeros into a faster `pad`.
        parts = [tail, self.zeros_like(head)] if offset > 0 else [self.zeros_like(tail), head]
        return self.concatenate(parts, axis=axis)


class KerasOps(TensorOps):
    """`keras.ops`, which every exporter and every transform of the backend supports."""

    def __init__(self, cond_all_equal: Callable[..., Any]) -> None:
        self.cond_all_equal = cond_all_equal

    def __getattr__(self, name: str) -> Any:
        return getattr(keras.ops, name)

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return keras.ops.cast(value, get_dtype_name(like))

    def apply_activation(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)


class NumpyOps(TensorOps):
    """NumPy, for the small tensors between CPU kernels: an op costs a tenth of a backend's."""

    erf = staticmethod(np.vectorize(math.erf, otypes=["float32"]))

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, function := getattr(np, name))
        return function

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return np.float32(value)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.astype(dtype)

    def cast_like(self, x: Tensor, like: Tensor) -> Tensor:
        return x.astype("float32")

    def sum_like(self, x: Tensor, like: Tensor) -> Tensor:
        return x if x.shape == like.shape else super().sum_like(x, like)

    def broadcast_like(self, x: Tensor, like: Tensor) -> Tensor:
        return np.full(like.shape, x, "float32")

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x

    def relu(self, x: Tensor) -> Tensor:
        return np.maximum(x, 0)

    def sigmoid(self, x: Tensor) -> Tensor:
        return 1 / (1 + np.exp(-x))

    def softplus(self, x: Tensor) -> Tensor:
        return np.logaddexp(x, 0)
