"""The RePSU family."""

from typing import ClassVar

from keras_repsu._formulas import repsu
from keras_repsu._registration import register
from keras_repsu._types import Shape
from keras_repsu._validation import validate_optional_positive
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.constructor import Option


class RePSUFamily(LearnableActivation):
    _OPTIONS = (Option("max_value", None, validate_optional_positive),)
    _FIXED_MIX: ClassVar[float | None] = None
    max_value: float | None

    def get_formula(self, shape: Shape) -> repsu.RePSUFormula:
        return repsu.RePSUFormula(self._FIXED_MIX, self.max_value, "power" not in self.learn)


@register
class RePSU(RePSUFamily):
    """Rectified power sigmoid unit: a ReLU that learns to shrink or stretch small inputs.

    ```
    s = sigmoid(sign(x - shift) * (abs(x - shift) / scale) ** power)
    y = 2 * mix * x + (1 - 2 * mix) * (x - threshold) * s    # 0 where x < threshold
    ```

    A new `RePSU()` is exactly ReLU, so it changes nothing in a pretrained network. The curve
    jumps by `2 * mix * threshold` at the threshold. Training and inference compute the same.

    Args:
        threshold: Inputs below it give 0. Like the next four, an initial value: a number, a
            per-channel array or a Keras initializer.
        shift: The sigmoid's center.
        scale: The sigmoid's width. Positive.
        power: The sigmoid's exponent. Positive.
        mix: 0 is `RePSKU`, 0.5 is ReLU and 1 is `RePSHU`.
        learn: The names of the parameters that train.
        axis: The channel axis, or a tuple of axes.
        per_channel: `False` gives one value of each parameter for the whole layer.
        max_value: A cap on the output, as in `keras.layers.ReLU`.
        regularizer: A Keras regularizer, or a dict of them by parameter name.
        fused: `False` always selects the portable path.
        **kwargs: The arguments of any Keras layer.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16), RePSU()])
    model.layers[-1].get_parameters()["mix"]  # 16 elements of 0.5
    ```

    Reference: Atto, Galichet, Pastor and Méger, 2021, https://arxiv.org/abs/2101.09948.
    """

    PARAMETERS = repsu.PARAMETERS


@register
class RePSKU(RePSUFamily):
    """The shrinking unit, `(x - threshold) * s`: `RePSU` with `mix` fixed at 0.

    It takes the arguments of `RePSU`, apart from `mix`. Its initial `shift` and `scale` suit the
    output of a norm layer.
    """

    PARAMETERS = repsu.REPSKU_PARAMETERS
    _FIXED_MIX = 0.0


@register
class RePSHU(RePSUFamily):
    """The stretching unit, `2 * x - (x - threshold) * s`: `RePSU` with `mix` fixed at 1.

    It takes the arguments of `RePSU`, apart from `mix`.
    """

    PARAMETERS = repsu.GATE_PARAMETERS
    _FIXED_MIX = 1.0
