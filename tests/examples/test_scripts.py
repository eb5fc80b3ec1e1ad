"""Each example, run as the docs say."""

import json
import re

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

import keras_repsu as kr
from tests.utils import flatten_layers, require_backend, run_python

pytestmark = require_backend("torch")


def parse_percentages(stdout):
    return [float(number) for number in re.findall(r"([\d.]+)%", stdout)]


def test_digits_trains_every_activation():
    accuracies = parse_percentages(run_python("examples/digits.py", "--epochs", 4))
    assert len(accuracies) == 5
    assert min(accuracies) > 85


def test_export_tflite_preserves_accuracy(tmp_path):
    keras_accuracy, *tflite_accuracies = parse_percentages(
        run_python("-m", "examples.export_tflite", "--out", tmp_path)
    )
    assert keras_accuracy > 95
    assert tflite_accuracies == pytest.approx([keras_accuracy] * 2, abs=1)


def test_transfer_learning_trains_activations_and_freezes_backbone(tmp_path):
    pixels, labels = load_digits(return_X_y=True)
    x = np.uint8(15 * pixels).reshape(-1, 8, 8)
    np.savez(
        tmp_path / "a.npz", x_train=x[99:], y_train=labels[99:], x_test=x[:99], y_test=labels[:99]
    )
    backbone_layers = [
        keras.layers.Rescaling(1 / 64),
        keras.layers.Conv2D(64, 7, activation="relu"),
    ]
    backbone_layers += [keras.layers.BatchNormalization()]
    backbone = keras.Sequential([keras.Input((8, 8, 3)), *backbone_layers])
    backbone.save(tmp_path / "backbone.keras")

    options = ["--backbone", tmp_path / "backbone.keras", "--size", 8, "--out", tmp_path / "out"]
    stdout = run_python("-m", "examples.transfer_learning", tmp_path / "a.npz", *options)
    assert parse_percentages(stdout)[-1] > 60
    assert json.loads((tmp_path / "out/classes.json").read_text()) == list("0123456789")
    assert {path.name for path in tmp_path.glob("out/*.png")} == {"curves.png", "history.png"}
    layers = {
        type(layer): layer
        for layer in flatten_layers(keras.saving.load_model(tmp_path / "out/model.keras"))
    }
    assert np.abs(layers[kr.RePSU].get_parameters()["mix"] - 0.5).max() > 0.05
    np.testing.assert_equal(
        layers[keras.layers.Conv2D].get_weights(), backbone_layers[1].get_weights()
    )
