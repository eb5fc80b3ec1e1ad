"""The PASA family: three branches, mixed by a softmax of their evidence (Mostafa, 2026)."""

from dataclasses import dataclass
from typing import NamedTuple

from keras_repsu._execution import Formula
from keras_repsu._formulas.parameter import Parameter
from keras_repsu._types import Ops, Tensor, Tensors

PASA_PARAMETERS = (
    Parameter("alpha0", 1.0),
    Parameter("alpha1", 0.5),
    Parameter("kappa", 0.1),
    Parameter("temperature", 1.0, is_positive=True),
    Parameter("tau", 5.0, is_positive=True, is_trainable=False),
    Parameter("beta", 1.0, is_positive=True, is_trainable=False),
    Parameter("lambda1", 0.5, is_positive=True, is_trainable=False),
    Parameter("mu1", 0.0, is_trainable=False),
    Parameter("tau_lin", 2.0, is_positive=True, is_trainable=False),
)
BAYESIAN_PARAMETERS = (
    *PASA_PARAMETERS,
    Parameter("lambda3", 0.1, is_positive=True, is_trainable=False),
)
# The running statistics' initial values. `local_entropy` is the paper's name for a local variance.
PASA_STATISTICS = {"noise_variance": 1.0, "mean_abs": 0.5}
BAYESIAN_STATISTICS = {"noise_variance": 1.0, "local_entropy": 1.0}

_VARIANCE_RANGE = (0.01, 100.0)
_MIN_LOCAL_VARIANCE = 0.01
# tanh(1.4 x) is the paper's approximation of the error function.
_ERF_SLOPE = 1.4


def psi(ops: Ops, t: Tensor) -> Tensor:
    return ops.log1p(t) - t / (1 + t)


class _NoiseTerms(NamedTuple):
    """The terms in which the family's members differ."""

    slope_signal: Tensor
    sigmoid_curvature: Tensor
    log_noise_variance: Tensor
    noise_energy_offset: Tensor


@dataclass(frozen=True)
class BayesianPASAFormula(Formula):
    def get_tflite_variant(self) -> Formula:
        return self

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        (e1, e2, e3), (f1, f2, f3) = self.compute_terms(ops, x, inputs)
        return ops.divide(e1 * f1 + e2 * f2 + e3 * f3, e1 + e2 + e3)

    def compute_terms(
        self, ops: Ops, x: Tensor, inputs: Tensors
    ) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        """The unnormalized mixing weights, whose sum is from 1 to 3, and the branches."""
        variance = ops.clip(inputs["noise_variance"], *_VARIANCE_RANGE)
        noise = self._compute_noise_terms(ops, inputs, ops.log(variance))
        inverse_temperature, distance = 1 / inputs["temperature"], x - inputs["mu1"]
        # Negative logits. In this order of factors the gradients are finite if a square overflows.
        energies = (
            distance * (noise.sigmoid_curvature * inverse_temperature) * distance,
            ops.abs(x) * (inverse_temperature / inputs["tau_lin"]),
            x * (inverse_temperature * (0.5 / variance)) * x
            + inverse_temperature * noise.noise_energy_offset,
        )
        min_energy = ops.minimum(ops.minimum(energies[1], energies[0]), energies[2])
        min_energy = ops.stop_gradient(min_energy)  # The softmax does not depend on it.
        weights = [ops.exp(min_energy - energy) for energy in energies]

        slope = inputs["alpha0"] + inputs["alpha1"] * ops.tanh(inputs["kappa"] * noise.slope_signal)
        noise_scale = _ERF_SLOPE * ops.exp(noise.log_noise_variance * -0.5) / inputs["beta"]
        damping = ops.reciprocal(1 + ops.abs(x) * (1 / inputs["tau"]))
        return weights, self._compute_branches(ops, x, ops.sigmoid(x * slope), damping, noise_scale)

    def _compute_noise_terms(self, ops: Ops, inputs: Tensors, log_variance: Tensor) -> _NoiseTerms:
        local_variance = ops.maximum(inputs["local_entropy"], _MIN_LOCAL_VARIANCE)
        penalty = psi(ops, inputs["lambda3"] * local_variance)
        log_noise_variance = log_variance + penalty
        return _NoiseTerms(
            penalty, inputs["lambda1"] * 0.5, log_noise_variance, log_noise_variance * 0.5
        )

    def _compute_branches(
        self, ops: Ops, x: Tensor, sigmoid: Tensor, damping: Tensor, noise_scale: Tensor
    ) -> tuple[Tensor, ...]:
        return sigmoid, x * damping, ops.tanh(x * noise_scale)


@dataclass(frozen=True)
class PASAFormula(BayesianPASAFormula):
    def _compute_noise_terms(self, ops: Ops, inputs: Tensors, log_variance: Tensor) -> _NoiseTerms:
        return _NoiseTerms(inputs["mean_abs"], inputs["lambda1"], log_variance, log_variance)


@dataclass(frozen=True)
class GatedPASAFormula(BayesianPASAFormula):
    """Each branch shrinks small inputs and passes large ones."""

    def _compute_branches(
        self, ops: Ops, x: Tensor, sigmoid: Tensor, damping: Tensor, noise_scale: Tensor
    ) -> tuple[Tensor, ...]:
        # The gate is 0.5 at one standard deviation of the noise.
        gate = ops.tanh(x * noise_scale - _ERF_SLOPE) * 0.5 + 0.5
        return x * sigmoid, ops.relu(x) * (1 - damping), x * gate


@dataclass(frozen=True)
class MixingWeightsFormula(Formula):
    formula: BayesianPASAFormula

    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensors:
        (e1, e2, e3), _ = self.formula.compute_terms(ops, x, inputs)
        normalizer = ops.reciprocal(e1 + e2 + e3)
        return {"sigmoid": e1 * normalizer, "linear": e2 * normalizer, "noise": e3 * normalizer}
