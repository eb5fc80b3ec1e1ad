"""Swish and Mish with a learned sharpness."""

from keras_repsu._formulas import smooth
from keras_repsu._registration import register
from keras_repsu._types import Shape
from keras_repsu.layers.activation import LearnableActivation


@register
class PSwish(LearnableActivation):
    """`x * sigmoid(sharpness * x)`. A new one is exactly Swish.

    Args:
        sharpness: Its positive initial value: a number, a per-channel array or a Keras initializer.
        learn: The names of the parameters that train.
        axis: The channel axis, or a tuple of axes.
        per_channel: `False` gives one sharpness for the whole layer.
        regularizer: A Keras regularizer, or a dict of them by parameter name.
        fused: `False` always selects the portable path.
        **kwargs: The arguments of any Keras layer.

    Reference: Atto et al., 2021, https://arxiv.org/abs/2101.09948, Eq. 18.
    """

    PARAMETERS = smooth.PARAMETERS

    def get_formula(self, shape: Shape) -> smooth.PSwishFormula:
        return smooth.PSwishFormula()


@register
class PMish(LearnableActivation):
    """`x * tanh(softplus(sharpness * x) / sharpness)`. A new one is exactly Mish.

    It takes the arguments of `PSwish`.

    Reference: Atto et al., 2021, https://arxiv.org/abs/2101.09948, Eq. 17.
    """

    PARAMETERS = smooth.PARAMETERS

    def get_formula(self, shape: Shape) -> smooth.PMishFormula:
        return smooth.PMishFormula()
