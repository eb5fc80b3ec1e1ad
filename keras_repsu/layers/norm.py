"""Bayesian R-LayerNorm."""

from typing import Any

from keras_repsu._execution import backend
from keras_repsu._formulas import norm
from keras_repsu._registration import register
from keras_repsu._tensor_conversion import convert_input, convert_mask
from keras_repsu._types import Shape, Tensor
from keras_repsu._validation import validate_positive
from keras_repsu.layers.base import LearnableLayer
from keras_repsu.layers.constructor import Option


@register
class BayesianRLayerNorm(LearnableLayer):
    """Normalizes each channel of each sample over the spatial axes, and damps noisy ones.

    ```
    m, v = the mean and the variance over the spatial axes
    e = the variance within each 3x3 window, averaged over the spatial axes
    d = sqrt(v + epsilon) * exp(psi(sensitivity * e / (v + epsilon)) / 2)
    y = gamma * (x - m) / (d + epsilon) + beta    # psi(t) = log(1 + t) - t / (1 + t)
    ```

    There are no running statistics, so training and inference compute the same. Masked
    positions take no part, and give `beta`.

    Args:
        sensitivity: How strongly local variance damps a channel: one number, which is clipped
            to 0.001 to 1.
        epsilon: Keeps the divisor away from zero.
        axis: The channel axis, or a tuple of axes. The input needs another after the batch.
        gamma: The initial scale: a number, a per-channel array or a Keras initializer.
        beta: The initial offset, likewise.
        learn: The names of the parameters that train.
        per_channel: `False` gives one `gamma` and one `beta` for the whole layer.
        regularizer: A Keras regularizer, or a dict of them by parameter name.
        fused: `False` always selects the portable path.
        **kwargs: The arguments of any Keras layer.

    Example:

    ```python
    layer = BayesianRLayerNorm()
    x = keras.random.normal((2, 8, 8, 4))
    y = layer(x)
    layer.precision(x).shape  # (2, 1, 1, 4)
    ```

    Reference: Mostafa, 2026, https://doi.org/10.20944/preprints202603.0740.v2.
    """

    PARAMETERS = norm.PARAMETERS
    _OPTIONS = (Option("epsilon", norm.EPSILON, validate_positive),)
    _LEADING_ARGUMENTS = ("sensitivity", "epsilon", "axis")
    epsilon: float

    def get_formula(self, shape: Shape) -> norm.NormFormula:
        return norm.NormFormula.from_shape(shape, self.axis, self.epsilon)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> Tensor:
        def normalize(x: Tensor, mask: Tensor) -> Tensor:
            return self._apply_formula(x, training, convert_mask(mask, x))

        self._validate_input(inputs)
        return backend.apply_to_dense(normalize, inputs, mask, pad=True)

    def precision(self, inputs: Any, mask: Any = None) -> Tensor:
        """Returns `1 / (d**2 + epsilon)`, shaped like `inputs` with 1 on each spatial axis."""
        x = convert_input(inputs)
        formula = norm.PrecisionFormula(self.get_formula(tuple(x.shape)))
        return self.evaluate_formula(formula, x, mask)["precision"]
