"""Scores of how unusual the input of a PASA layer is."""

from dataclasses import dataclass

from keras_repsu._execution import MASK, Formula
from keras_repsu._formulas import window
from keras_repsu._formulas.pasa import BayesianPASAFormula, MixingWeightsFormula
from keras_repsu._types import Ops, Tensor, Tensors
from keras_repsu._validation import get_spatial_axes

# Keeps logarithms finite, for a constant sample too.
_EPSILON = 1e-6


@dataclass(frozen=True)
class UncertaintyFormula(Formula):
    """Returns a `"score"` for each sample, and a `"map"` with a value for each position."""

    formula: BayesianPASAFormula
    score: str
    channel_axes: tuple[int, ...]

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensors:
        if self.score == "local_variance":
            return self._compare_variances(ops, x, inputs)
        weights = MixingWeightsFormula(self.formula).compute(ops, x, inputs).values()
        if self.score == "entropy":
            scores = sum(weight * ops.log(weight + _EPSILON) for weight in weights) * -1.0
        else:
            pairs = list(zip(weights, self.formula.compute_terms(ops, x, inputs)[1], strict=True))
            y = sum(weight * branch for weight, branch in pairs)
            scores = sum(weight * ops.square(branch - y) for weight, branch in pairs)
        return self._average(ops, scores, inputs.get(MASK))

    def _average(self, ops: Ops, scores: Tensor, mask: Tensor | None) -> Tensors:
        return {
            "score": ops.reshape(_compute_sample_mean(ops, scores, mask), (-1,)),
            "map": ops.mean(window.apply_mask(ops, scores, mask), axis=self.channel_axes),
        }

    def _compare_variances(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensors:
        """The distance from the running statistics, and a map of the ratio of local variances."""
        mask, shape = inputs.get(MASK), tuple(x.shape)
        deviation = window.apply_mask(ops, x - _compute_sample_mean(ops, x, mask), mask)
        local_variance = square = deviation * deviation
        running_local_variance = running_variance = inputs["noise_variance"] + _EPSILON
        axes = window.select_window_axes(get_spatial_axes(self.channel_axes, shape), shape)
        # `PASA` tracks no local variance, so only the total variance is compared.
        if "local_entropy" in inputs and axes:
            if mask is None:
                local_variance = window.compute_mirrored_variance(ops, deviation, axes)
            else:
                taps = window.create_taps(ops, x, axes, mask)
                local_mean = window.compute_local_mean(ops, deviation, taps)
                local_variance = window.compute_local_mean(ops, square, taps) - ops.square(
                    local_mean
                )
            local_variance = ops.relu(local_variance)
            running_local_variance = inputs["local_entropy"] + _EPSILON

        local_ratios = self._average(ops, local_variance / running_local_variance, mask)
        total_ratio = ops.reshape(_compute_sample_mean(ops, square, mask), (-1,)) / running_variance
        # Contrast changes both variances. Noise and blur change the local one against the total.
        log_local, log_total = (ops.log(r + _EPSILON) for r in (local_ratios["score"], total_ratio))
        return local_ratios | {"score": ops.abs(log_local) + ops.abs(log_local - log_total)}


def _compute_sample_mean(ops: Ops, x: Tensor, mask: Tensor | None) -> Tensor:
    def compute_mean(tensor: Tensor) -> Tensor:
        return ops.mean(tensor, axis=tuple(range(1, len(tensor.shape))), keepdims=True)

    if mask is None:
        return compute_mean(x)
    return compute_mean(window.apply_mask(ops, x, mask)) / ops.maximum(compute_mean(mask), _EPSILON)
