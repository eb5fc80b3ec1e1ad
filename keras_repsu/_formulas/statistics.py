"""The batch statistics of the PASA family, and their running averages."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras_repsu._execution import MASK, Formula
from keras_repsu._formulas.window import (
    apply_mask,
    compute_local_variance_terms,
    count_valid,
    create_taps,
)
from keras_repsu._types import Ops, Tensor, Tensors

IS_INITIALIZED = "statistics_set"
"""The weight that is 0 until the first training batch has set the statistics, and then 1."""


@dataclass(frozen=True)
class BatchTotalsFormula(Formula):
    """The count, the mean and the sums from which one replica's statistics follow."""

    window_axes: tuple[int, ...]
    has_mean_abs: bool

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensors:
        mask = inputs.get(MASK)
        count, x = count_valid(ops, x, None, mask), apply_mask(ops, x, mask)
        inverse_count = 1 / ops.maximum(count, 1.0)
        center = ops.sum_over(x, None) * inverse_count
        deviation = apply_mask(ops, x - center, mask)
        rounding_error = ops.sum_over(deviation, None) * inverse_count
        square_sum = ops.sum_over(deviation * deviation, None) - rounding_error**2 * count
        totals = {"count": count, "mean": center + rounding_error, "square_sum": square_sum}
        if taps := create_taps(ops, x, self.window_axes, mask):
            totals["local_sum"] = ops.sum_over(
                compute_local_variance_terms(ops, deviation, taps), None
            )
            totals["neighbor_weight"] = sum(ops.sum_over(tap.before, None) for tap in taps)
        if self.has_mean_abs:
            totals["abs_sum"] = ops.sum_over(ops.abs(x), None)
        return totals


def all_reduce_totals(
    ops: Ops, totals: Tensors, replica_sum: Callable[[Tensor], Tensor]
) -> Tensors:
    """The totals of the concatenation of all replicas' batches."""
    count, mean = totals["count"], totals["mean"]
    global_sums = replica_sum(ops.stack([count, count * mean]))
    global_mean = global_sums[1] / ops.maximum(global_sums[0], ops.ones_like(count))
    addends = totals | {"square_sum": totals["square_sum"] + count * (mean - global_mean) ** 2}
    del addends["mean"]
    sums = replica_sum(ops.stack(list(addends.values())))
    return {name: sums[index] for index, name in enumerate(addends)} | {"mean": global_mean}


@dataclass(frozen=True)
class RunningAverageFormula(Formula):
    """Moves the running statistics toward a batch's, unless it is empty or not finite.

    Its inputs are the running statistics, `IS_INITIALIZED` and `"momentum"`. It returns the new
    state and the batch's totals. Without a `totals_formula`, the totals are inputs too.
    """

    names: tuple[str, ...]
    totals_formula: BatchTotalsFormula | None

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensors:
        if self.totals_formula:
            totals = self.totals_formula.compute(ops, x, inputs)
        else:
            other_names = (*self.names, IS_INITIALIZED, "momentum")
            totals = {name: tensor for name, tensor in inputs.items() if name not in other_names}
        count = ops.maximum(totals["count"], 1.0)
        variance = ops.relu(totals["square_sum"] / count)
        batch = {"noise_variance": variance, "local_entropy": variance}
        if "local_sum" in totals:
            local_variance = ops.relu(totals["local_sum"] / count)
            batch["local_entropy"] = ops.where(
                totals["neighbor_weight"] > 0, local_variance, variance
            )
        if "abs_sum" in totals:
            batch["mean_abs"] = totals["abs_sum"] / count

        is_valid = (ops.abs(sum(totals.values())) < math.inf) & (totals["count"] > 0)
        is_initialized = inputs[IS_INITIALIZED]
        decay = is_initialized * inputs["momentum"]
        updates = {name: decay * inputs[name] + (1 - decay) * batch[name] for name in self.names}
        updates[IS_INITIALIZED] = ops.ones_like(is_initialized)
        return totals | {
            name: ops.where(is_valid, new, inputs[name]) for name, new in updates.items()
        }
