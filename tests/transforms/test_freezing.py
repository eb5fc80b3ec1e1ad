import keras
import numpy as np
import pytest
from keras import layers

import keras_repsu as kr
from tests.utils import flatten_layers, random_normal, to_numpy


def build_model():
    body = [layers.Dense(4, name="first"), layers.BatchNormalization(name="norm")]
    body += [kr.RePSU(name="unit"), layers.Dense(4, kr.PSwish(name="fused"), name="second")]
    head = [layers.Dense(2, name="head"), layers.Softmax()]
    model = keras.Sequential([keras.Input((3,)), keras.Sequential(body), *head])
    model(random_normal((1, 3)))
    return model


def find_weights_changed_by_fit(model):
    leaf_layers = [layer for layer in flatten_layers(model) if not isinstance(layer, keras.Model)]
    weights_by_id = {
        id(w): (f"{layer.name}.{w.name}", w) for layer in leaf_layers for w in layer.weights
    }
    initial_values = {name: to_numpy(weight) for name, weight in weights_by_id.values()}
    model.compile("adam", "mse")
    model.fit(random_normal((16, 3)), random_normal((16, 2), 1), batch_size=4, verbose=0)
    return {
        name
        for name, w in weights_by_id.values()
        if not np.array_equal(to_numpy(w), initial_values[name])
    }


ACTIVATION_WEIGHTS = {"unit.threshold", "unit.shift", "unit.scale", "unit.mix", "fused.sharpness"}


@pytest.mark.parametrize(
    ("options", "other_weights"),
    [
        ({}, set()),
        ({"head": True}, {"head.kernel", "head.bias"}),
        ({"norms": True}, {"norm.gamma", "norm.beta"}),
        ({"also": "fir*"}, {"first.kernel", "first.bias"}),
    ],
)
def test_fit_updates_only_selected_weights(options, other_weights):
    model = build_model()
    model.trainable = False
    assert (
        find_weights_changed_by_fit(kr.train_only_activations(model, **options))
        == ACTIVATION_WEIGHTS | other_weights
    )


def test_invalid_arguments_raise_before_freezing():
    model = build_model()
    trainable_count = len(model.trainable_weights)
    with pytest.raises(ValueError, match="`also` must match"):
        kr.train_only_activations(model, also="typo")
    assert len(model.trainable_weights) == trainable_count
    with pytest.raises(ValueError, match="contain a learnable activation"):
        kr.train_only_activations(keras.Sequential([keras.Input((3,)), layers.ReLU()]))
