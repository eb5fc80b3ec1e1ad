"""A layer's entry in a `.keras` or `.weights.h5` file.

Keras stores weights by position, which changes with what is trainable. These are stored by name.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_repsu._formulas.parameter import Parameters

FORMAT = 1


def save_weights(weights: Mapping[str, keras.Variable], store: Any) -> None:
    if weights:
        store["format"] = np.array(FORMAT)
    for name, weight in weights.items():
        store[name] = weight


def load_weights(
    weights: Mapping[str, keras.Variable], parameters: Parameters, store: Any, layer_name: str
) -> None:
    """Assigns every weight, or raises and assigns none."""
    arrays = {name: np.array(store[name]) for name in store.keys()}  # noqa: SIM118 - not iterable
    if not weights:
        if arrays:
            raise ValueError(
                f"Layer '{layer_name}' must be built before weights are loaded into it."
            )
        return
    version = arrays.pop("format", FORMAT)
    if version != FORMAT:
        raise ValueError(
            f"Layer '{layer_name}' was saved in format {version}, and this release of keras_repsu "
            f"reads format {FORMAT}. Upgrade keras_repsu."
        )
    for parameter in parameters:  # The file may come from a layer with another `learn`.
        name, initial_value = parameter.name, arrays.get(parameter.initial_weight_name)
        if initial_value is not None and name in weights:
            arrays.setdefault(name, np.zeros_like(initial_value))
        elif initial_value is not None and name in arrays:
            value = parameter.decode(np, initial_value, arrays.pop(name))
            arrays[parameter.initial_weight_name] = value

    expected_shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    saved_shapes = {name: array.shape for name, array in arrays.items()}
    if saved_shapes != expected_shapes:
        raise ValueError(
            f"Layer '{layer_name}' has the weights {expected_shapes}, "
            f"but the file has {saved_shapes}."
        )
    for name, weight in weights.items():
        weight.assign(np.asarray(arrays[name]))
