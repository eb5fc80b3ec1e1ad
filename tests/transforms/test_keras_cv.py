"""keras-cv models with random weights. keras-cv does not import on Keras 3.16 or later."""

import importlib

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests.utils import BACKEND, assert_close, calibrate_batch_norm, random_normal

pytestmark = [
    pytest.mark.skipif(not keras.version().startswith("3.15."), reason="requires Keras 3.15"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
IMAGES = random_normal((4, 32, 32, 3))


@pytest.fixture(scope="module")
def keras_cv():
    return importlib.import_module("keras_cv")


def build_resnet(keras_cv):
    return keras_cv.models.ResNetBackbone(
        stackwise_filters=[64, 16],
        stackwise_blocks=[1, 1],
        stackwise_strides=[1, 2],
        include_rescaling=False,
        block_type="basic_block",
    )


def test_backbone_preserves_outputs_and_pyramid_names(keras_cv):
    original = calibrate_batch_norm(build_resnet(keras_cv), IMAGES)
    adapted = kr.replace_activations(original)
    assert sum(isinstance(layer, kr.RePSU) for layer in adapted.layers) == 4
    assert_close(adapted(IMAGES), original(IMAGES))
    assert list(adapted.pyramid_level_inputs) == ["P2", "P3"]
    assert adapted.pyramid_level_inputs == original.pyramid_level_inputs
    assert set(adapted.pyramid_level_inputs.values()) <= {layer.name for layer in adapted.layers}


def test_layers_train_in_keras_cv_pipeline(keras_cv):
    import tensorflow as tf

    backbone = kr.replace_activations(build_resnet(keras_cv))
    extended = keras.Sequential([keras.Input((None, None, 3)), backbone, kr.GatedPASA()])
    model = keras_cv.models.ImageClassifier(keras.Model(extended.inputs[0], extended.outputs[0]), 3)
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=BACKEND == "jax")
    flip = keras_cv.layers.RandomFlip()
    batches = tf.data.Dataset.from_tensor_slices((IMAGES, np.arange(4) % 3)).batch(2)
    model.fit(batches.map(lambda x, label: (flip(x), label)), shuffle=False, verbose=0)
    activation = next(layer for layer in backbone.layers if isinstance(layer, kr.RePSU))
    # Unlike `!=`, these comparisons are false for NaN.
    assert np.abs(activation.get_parameters()["mix"] - 0.5).max() > 0
    assert np.abs(extended.layers[-1].get_statistics()["noise_variance"] - 1) > 0
