"""The PASA family."""

from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np

from keras_repsu._execution import backend, compute_scalars, get_accumulation_dtype
from keras_repsu._formulas import pasa, statistics
from keras_repsu._formulas.parameter import Parameters
from keras_repsu._formulas.window import select_window_axes
from keras_repsu._registration import register
from keras_repsu._tensor_conversion import convert_mask
from keras_repsu._types import Shape, Tensor, Tensors
from keras_repsu._validation import get_spatial_axes, validate_number
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.constructor import Option
from keras_repsu.layers.statistics_history import StatisticsHistory


def _validate_fraction(value: Any, name: str) -> float:
    return validate_number(value, name, "from 0 to 1", lambda number: 0 <= number <= 1)


class PASAFamily(LearnableActivation):
    PARAMETERS: ClassVar[Parameters] = pasa.BAYESIAN_PARAMETERS
    STATISTICS: ClassVar[dict[str, float]] = pasa.BAYESIAN_STATISTICS
    FORMULA: ClassVar[pasa.BayesianPASAFormula]
    _OPTIONS = (Option("momentum", 0.99, _validate_fraction),)
    _LEADING_ARGUMENTS = (*(parameter.name for parameter in PARAMETERS), "momentum")
    momentum: float

    def get_formula(self, shape: Shape) -> pasa.BayesianPASAFormula:
        return self.FORMULA

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        dtype = get_accumulation_dtype(self.variable_dtype)
        for name, value in (self.STATISTICS | {statistics.IS_INITIALIZED: 0.0}).items():
            # Every replica computes the same update, from the sums of all of them.
            self._add_named_weight(
                name, np.array(value, dtype), trainable=False, aggregation="none"
            )
        self._history = StatisticsHistory()

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> Tensor:
        is_updating = bool(training and self.trainable)

        def activate(x: Tensor, mask: Tensor) -> Tensor:
            state = self._update_statistics(x, mask) if is_updating else self._snapshot_state()
            return self._apply_formula(x, training, state)

        self._validate_input(inputs)
        return backend.apply_to_dense(activate, inputs, mask, pad=is_updating)

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # No state can leave a rematerialized call, and the fused paths save only the input anyway.
        return layer_call

    def mixing_weights(self, inputs: Any) -> Tensor:
        """Returns the weights of the sigmoid, soft-linear and noise branches, in that order.

        They have the shape `inputs.shape + (3,)` and sum to 1. No statistic changes.
        """
        weights = self.evaluate_formula(pasa.MixingWeightsFormula(self.FORMULA), inputs)
        return backend.ops.stack(list(weights.values()), axis=-1)

    def mixing_curves(self, points: Any, **values: Any) -> np.ndarray:
        """Like `curves`, but the mixing weights, with the shape `(points, channels, 3)`."""
        weights = self._evaluate_on_points(pasa.MixingWeightsFormula(self.FORMULA), points, values)
        return keras.ops.convert_to_numpy(keras.ops.stack(list(weights.values()), axis=-1))

    def get_statistics(self) -> dict[str, np.ndarray]:
        """Returns the running statistics, by name."""
        self._require_built("get_statistics")
        weights = (self._named_weights[name] for name in self.STATISTICS)
        return {w.name: np.array(keras.ops.convert_to_numpy(w), w.dtype) for w in weights}

    def _snapshot_state(self) -> Tensors:
        names = (*self.STATISTICS, statistics.IS_INITIALIZED)
        return {name: backend.snapshot_variable(self._named_weights[name]) for name in names}

    def _update_statistics(self, x: Tensor, mask: Tensor) -> Tensors:
        """Returns the state that this call uses."""
        if not backend.can_assign_variables():
            raise ValueError(
                f"Layer '{self.name}' updates running statistics, so like `BatchNormalization` it "
                "cannot train inside a layer or model that Keras rematerializes on JAX. Select "
                "other layers with `keras.RematScope(mode='list_of_layers', layer_names=...)`."
            )
        shape, state = tuple(x.shape), self._snapshot_state()
        spatial_axes = get_spatial_axes(self.axis, shape) if "local_entropy" in state else ()
        totals_formula = statistics.BatchTotalsFormula(
            select_window_axes(spatial_axes, shape), "mean_abs" in state
        )
        shard, mask = backend.get_local_shard(x, mask)
        mask_input, context = convert_mask(mask, shard), backend.get_recomputation_context()
        if backend.is_recomputing():
            totals = compute_scalars(totals_formula, shard, mask_input, self.fused)
            return self._history.find(context, totals, state)

        # As an input, so that a schedule for it compiles nothing new.
        momentum = backend.ops.constant(self.momentum, state[statistics.IS_INITIALIZED])
        names, inputs = tuple(self.STATISTICS), state | {"momentum": momentum}
        if replica_sum := backend.get_replica_sum(x, self._named_weights):
            totals = compute_scalars(totals_formula, shard, mask_input, self.fused)
            inputs |= statistics.all_reduce_totals(backend.ops, totals, replica_sum)
            formula = statistics.RunningAverageFormula(names, None)
            results = compute_scalars(formula, totals["count"], inputs, self.fused)
        else:
            formula = statistics.RunningAverageFormula(names, totals_formula)
            results = totals = compute_scalars(formula, shard, mask_input | inputs, self.fused)
        state = {name: results[name] for name in state}
        for name, value in state.items():
            self._named_weights[name].assign(value)
        if context is not None:
            self._history.append(context, totals, state)
        return state


@register
class BayesianPASA(PASAFamily):
    """Bayesian PASA as published: a sigmoid, a soft-linear and a noise branch, mixed by evidence.

    **It is a poor replacement for ReLU**, because it is nearly odd and does not rectify. Use
    `GatedPASA` for that, and this layer to study the paper.

    ```
    p = psi(lambda3 * local_entropy)    # psi(t) = log(1 + t) - t / (1 + t)
    v = noise_variance
    S = sigmoid((alpha0 + alpha1 * tanh(kappa * p)) * x)  E1 = -lambda1 * (x - mu1)**2 / 2
    L = x / (1 + abs(x) / tau)                            E2 = -abs(x) / tau_lin
    N = tanh(1.4 * x / (beta * sqrt(v) * exp(p / 2)))     E3 = -(x**2 / v + log(v) + p) / 2
    w = softmax([E1, E2, E3] / temperature)
    y = w1 * S + w2 * L + w3 * N
    ```

    A training call first updates the two running statistics from the batch's unmasked elements,
    then uses them. Inference, and a frozen layer, only read them.

    Args:
        alpha0: The sigmoid's base slope. Like the next nine, an initial value: a number, a
            per-channel array or a Keras initializer.
        alpha1: The maximum that the noise adds to that slope.
        kappa: The scale of the noise in that term.
        temperature: The softmax's temperature. Positive.
        tau: The level at which the soft-linear branch saturates. Positive.
        beta: The noise branch's width. Positive; `2**0.5` reproduces the author's code.
        lambda1: The curvature of the sigmoid branch's evidence. Positive.
        mu1: The center of that evidence.
        tau_lin: The width of the soft-linear branch's evidence. Positive.
        lambda3: The weight of the local variance. Positive.
        momentum: The weight of the previous running statistics in each update.
        learn: The names of the parameters that train.
        axis: The channel axis, or a tuple of axes. The others, after the batch, are spatial.
        per_channel: `False` gives one value of each parameter for the whole layer, as in the paper.
        regularizer: A Keras regularizer, or a dict of them by parameter name.
        fused: `False` always selects the portable path.
        **kwargs: The arguments of any Keras layer.

    Example:

    ```python
    layer = BayesianPASA()
    x = keras.random.normal((2, 8, 8, 4))
    y = layer(x, training=True)
    layer.mixing_weights(x).shape  # (2, 8, 8, 4, 3)
    ```

    Reference: Mostafa, 2026, https://doi.org/10.20944/preprints202603.0740.v2.
    """

    FORMULA = pasa.BayesianPASAFormula()


@register
class GatedPASA(PASAFamily):
    """The rectifying form of `BayesianPASA`, and the one to use in place of ReLU.

    ```
    G = (1 + tanh(1.4 * (x / (beta * sqrt(v) * exp(p / 2)) - 1))) / 2
    y = w1 * x * S + w2 * max(x - L, 0) + w3 * x * G
    ```

    Each branch shrinks small inputs and passes large ones, and `G` opens where the input
    exceeds its noise. The other symbols, the statistics and the arguments are those of
    `BayesianPASA`.
    """

    FORMULA = pasa.GatedPASAFormula()


@register
class PASA(PASAFamily):
    """The earlier form of `BayesianPASA`, and like it a poor replacement for ReLU.

    It tracks `mean_abs` in place of `local_entropy`, and differs only in:

    ```
    S = sigmoid((alpha0 + alpha1 * tanh(kappa * mean_abs)) * x)  E1 = -lambda1 * (x - mu1)**2
    N = tanh(1.4 * x / (beta * sqrt(v)))                         E3 = -x**2 / (2 * v) - log(v)
    ```

    It takes the arguments of `BayesianPASA`, apart from `lambda3`.
    """

    PARAMETERS = pasa.PASA_PARAMETERS
    STATISTICS = pasa.PASA_STATISTICS
    FORMULA = pasa.PASAFormula()
    _LEADING_ARGUMENTS = (*(parameter.name for parameter in PARAMETERS), "momentum")
