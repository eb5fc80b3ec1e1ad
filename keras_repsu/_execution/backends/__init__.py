"""For each backend: describes a call, attaches the derived gradient, and passes buffers."""

import importlib

import keras

from keras_repsu._execution.backends.base import Backend


def _load_backend() -> Backend:
    name = keras.config.backend()
    if name not in ("jax", "tensorflow", "torch"):
        return Backend()
    return importlib.import_module(f"{__name__}.{name}").backend


backend = _load_backend()
