"""The mean and the variance of each channel of each sample."""

from typing import NamedTuple

from keras_repsu._formulas.window import apply_mask, count_valid
from keras_repsu._types import Ops, Tensor


class Moments(NamedTuple):
    """The mean is `center + mean_deviation`.

    Attributes:
        center: The rounded mean, without a gradient.
        deviation: `x - center`, and 0 at masked positions.
        mean_deviation: Its mean.
        variance: The biased variance.
        inverse_count: 1 over the number of unmasked positions.
    """

    center: Tensor
    deviation: Tensor
    mean_deviation: Tensor
    variance: Tensor
    inverse_count: Tensor


def compute_moments(ops: Ops, x: Tensor, axes: tuple[int, ...], mask: Tensor | None) -> Moments:
    inverse_count = 1 / ops.maximum(count_valid(ops, x, axes, mask), 1.0)
    # The moments are the same for any center, so its gradient, a pass over `x`, is not needed.
    center = ops.stop_gradient(ops.sum_over(apply_mask(ops, x, mask), axes) * inverse_count)
    deviation = apply_mask(ops, x - center, mask)
    mean_deviation = ops.sum_over(deviation, axes) * inverse_count
    mean_square = ops.sum_over(deviation * deviation, axes) * inverse_count
    variance = clip_negative(ops, mean_square - mean_deviation * mean_deviation)
    return Moments(center, deviation, mean_deviation, variance, inverse_count)


def clip_negative(ops: Ops, variance: Tensor) -> Tensor:
    """Rounding can make a variance negative."""
    # A literal 0.0 would break a `torch.compile` graph.
    return ops.maximum(variance, ops.zeros_like(variance))
