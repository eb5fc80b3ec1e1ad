"""SavedModel, run by TensorFlow."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_repsu._export.verification import Runner


def write_model(model: keras.Model, signature: Any, path: Path) -> None:
    model.export(str(path), "tf_saved_model", verbose=False, input_signature=[signature])


def load_runner(path: Path, signature: Any) -> Runner:
    loaded = tf.saved_model.load(str(path))
    return lambda x: keras.tree.flatten(loaded.serve(keras.tree.pack_sequence_as(signature, x)))
