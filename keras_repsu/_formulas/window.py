"""Masking, and the mean over a window of length 3 on each spatial axis, with mirrored borders.

The window is represented as weights on each position's two neighbors. A border and a masked
neighbor are then the same case, and sizes need not be known while tracing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras_repsu._execution import get_dtype_name
from keras_repsu._types import Ops, Shape, Tensor


class Taps(NamedTuple):
    """The weights of the previous and the next element along one axis."""

    axis: int
    before: Tensor
    after: Tensor


def apply_mask(ops: Ops, x: Tensor, mask: Tensor | None) -> Tensor:
    # Not a product: padding may contain NaN.
    return x if mask is None else ops.where(mask > 0, x, ops.zeros_like(mask))


def count_valid(ops: Ops, x: Tensor, axes: tuple[int, ...] | None, mask: Tensor | None) -> Tensor:
    """The number of unmasked elements in each sum of `x` over `axes`."""
    if mask is None:
        return ops.count(x, axes)
    return ops.sum_over(mask, axes) * (ops.count(x, axes) / ops.maximum(ops.count(mask, axes), 1.0))


def select_window_axes(spatial_axes: Sequence[int], shape: Shape) -> tuple[int, ...]:
    return tuple(a for a in spatial_axes if not (isinstance(shape[a], int) and shape[a] == 1))


def create_taps(ops: Ops, x: Tensor, axes: Sequence[int], mask: Tensor | None) -> list[Taps]:
    taps = []
    for axis in axes:
        before, after = ops.neighbor_mask(x, axis, -1), ops.neighbor_mask(x, axis, 1)
        if mask is not None:
            is_valid = mask * ops.ones_like(before)
            before = before * is_valid * ops.shift(is_valid, axis, -1)
            after = after * is_valid * ops.shift(is_valid, axis, 1)
        # The weight of a missing neighbor goes to the opposite one; with neither, to the center.
        taps.append(Taps(axis, before * (2 - after) / 3, after * (2 - before) / 3))
    return taps


def compute_local_mean(ops: Ops, x: Tensor, taps: Sequence[Taps]) -> Tensor:
    for axis, before, after in taps:
        previous, following = ops.shift(x, axis, -1), ops.shift(x, axis, 1)
        x = x * (1 - before - after) + previous * before + following * after
    return x


def compute_local_variance_terms(ops: Ops, x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Terms with the same sum as the windows' variances. They need one local mean, not two."""
    total_weights = ops.ones_like(taps[0].before)  # of each position, over all windows
    for axis, before, after in reversed(taps):
        from_next = ops.shift(total_weights * before, axis, 1)
        from_previous = ops.shift(total_weights * after, axis, -1)
        total_weights = total_weights * (1 - before - after) + from_next + from_previous
    local_mean = compute_local_mean(ops, x, taps)
    return x * x * total_weights - local_mean * local_mean


def compute_mirrored_variance(ops: Ops, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The variance in each window, with no mask and no taps. It holds for a length of 1 too."""

    def slice_axis(x: Tensor, axis: int, start: int | None, end: int | None) -> Tensor:
        return x[(*[slice(None)] * axis, slice(start, end))]

    def compute_window_mean(x: Tensor) -> Tensor:
        if len(x.shape) == 4 and tuple(axes) == (1, 2) and get_dtype_name(x) == "float32":
            return ops.average_pool(x, 3, 1, data_format="channels_last")
        for axis in axes:
            bounds = ((None, -2), (1, -1), (2, None))
            previous, center, following = (slice_axis(x, axis, *pair) for pair in bounds)
            x = (previous + center + following) * (1 / 3)
        return x

    for axis in axes:
        second = slice_axis(slice_axis(x, axis, None, 2), axis, -1, None)
        second_last = slice_axis(slice_axis(x, axis, -2, None), axis, None, 1)
        x = ops.concatenate([second, x, second_last], axis=axis)
    local_mean = compute_window_mean(x)
    return compute_window_mean(x * x) - local_mean * local_mean
