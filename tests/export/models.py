"""Trained models to export."""

import functools

import keras
import numpy as np

import keras_repsu as kr
from tests.utils import LAYERS, perturb_weights, random_normal

VARIANTS = {
    **{cls.__name__: cls for cls in LAYERS},
    "power": functools.partial(kr.RePSU, mix=0.2, shift=0.5, learn=("threshold", "power")),
    "capped": functools.partial(kr.RePSU, max_value=6.0),
    "channels_first": functools.partial(kr.RePSKU, axis=1, per_channel=False),
}


def build_parallel_model(names=tuple(VARIANTS), image_size=(6, 5)):
    """Returns a model with one output per layer, perturbed weights and updated statistics."""
    inputs = keras.Input((*image_size, 3), name="image")
    model = perturb_weights(keras.Model(inputs, {name: VARIANTS[name]()(inputs) for name in names}))
    model(2 * random_normal((4, 6, 5, 3)), training=True)
    return model


def generate_wide_range_inputs(batch_size, image_size=(6, 5)):
    """Returns inputs in [-100, 100] that are dense near zero."""
    x = np.sinh(
        np.linspace(-5.3, 5.3, batch_size * image_size[0] * image_size[1] * 3, dtype="float32")
    )
    return np.random.default_rng(0).permutation(x).reshape(batch_size, *image_size, 3)
