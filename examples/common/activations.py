"""The activations and normalization layers that an experiment can select by name."""

from functools import partial

import keras
import numpy as np
from keras import layers

import keras_repsu as kr
from examples.common.networks import LayerFactory, create_batch_norm


class PReLU(layers.PReLU):
    """One slope for each channel, as He et al. define it. Keras's has one for each pixel."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.shared_axes = list(range(1, len(input_shape) - 1))
        super().build(input_shape)


def _create_random_repsku() -> kr.RePSKU:
    # Seeded from NumPy, so that the other layers' initial weights don't depend on the activation.
    initializers = [
        keras.initializers.RandomUniform(0.01, 1, np.random.randint(2**31)) for _ in range(3)
    ]
    return kr.RePSKU(*initializers)


ACTIVATIONS: dict[str, LayerFactory] = {
    "ReLU": layers.ReLU,
    "Swish": partial(layers.Activation, "silu"),
    "GELU": partial(layers.Activation, "gelu"),
    "Mish": partial(layers.Activation, "mish"),
    "PReLU": lambda: PReLU(keras.initializers.Constant(0.25)),
    "RePSU": kr.RePSU,
    "RePSU-power": partial(kr.RePSU, learn=("threshold", "shift", "scale", "power", "mix")),
    "RePSKU": kr.RePSKU,
    "RePSKU-random": _create_random_repsku,  # the paper's initialization
    "RePSKU-frozen": partial(kr.RePSKU, learn=()),  # the initial function, as a control
    "RePSHU": kr.RePSHU,
    "PSwish": kr.PSwish,
    "PMish": kr.PMish,
    "GatedPASA": kr.GatedPASA,
    # As in the author's code.
    "BayesianPASA": partial(kr.BayesianPASA, beta=2**0.5, per_channel=False),
    "PASA": partial(kr.PASA, beta=2**0.5, per_channel=False),
}
NORMS: dict[str, LayerFactory] = {
    "LayerNorm": partial(layers.GroupNormalization, groups=-1, epsilon=1e-5),  # as in the paper
    "BayesianRLayerNorm": kr.BayesianRLayerNorm,
    "BatchNorm": create_batch_norm,
}
