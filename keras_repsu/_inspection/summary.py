"""Prints a table of the learned parameters."""

from collections.abc import Callable

import keras
import numpy as np

from keras_repsu._formatting import format_table
from keras_repsu._inspection.layer_search import find_layers
from keras_repsu._name_matching import NamePatterns
from keras_repsu.layers.base import LearnableLayer


def summary(
    model: keras.Layer, where: NamePatterns | None = None, print_fn: Callable[[str], None] = print
) -> None:
    """Prints each trainable parameter's initial value, mean, range and change.

    The column "moved" is the RMS over channels of the current value minus the initial value.

    Args:
        model: Any Keras model that contains keras_repsu layers.
        where: The layers to show: names, paths, globs or compiled regexes.
        print_fn: Called with the table as one string.
    """
    rows = []
    for path, layer in find_layers(model, LearnableLayer, where).items():
        current, initial = layer.get_parameters(), layer.get_parameters(at_start=True)
        layer_cells = (path, type(layer).__name__)
        if not layer.learn:
            rows.append((*layer_cells, "none learned", *[""] * 5))
        for name in layer.learn:
            value, rms_change = (
                current[name],
                np.sqrt(np.mean(np.square(current[name] - initial[name]))),
            )
            statistics = (initial[name].mean(), value.mean(), value.min(), value.max(), rms_change)
            rows.append((*layer_cells, name, *(f"{statistic: .3f}" for statistic in statistics)))
            layer_cells = ("", "")
    header = ("layer", "type", "value", " start", " mean", " min", " max", " moved")
    print_fn(format_table(header, rows))
