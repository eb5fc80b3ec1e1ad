"""Finds keras_repsu's layers in a model."""

import keras

from keras_repsu._compat import keras_graph
from keras_repsu._name_matching import NamePatterns, select_paths
from keras_repsu.layers.base import LearnableLayer


def find_layers[LayerType: LearnableLayer](
    model: keras.Layer, layer_class: type[LayerType], where: NamePatterns | None
) -> dict[str, LayerType]:
    """Returns the built instances of `layer_class` at any depth, by path. Raises if none exist."""
    keras_graph.validate_model(model)
    layers = {
        path: layer
        for path, layer in keras_graph.walk_layers(model)
        if isinstance(layer, layer_class) and layer.built
    }
    if not layers:
        raise ValueError(
            f"`model` must contain a built keras_repsu layer, but '{model.name}' contains none. "
            "Build the model, or pass the one that `replace_activations` returned."
        )
    selected = layers if where is None else select_paths(list(layers), where, "where")
    return {path: layer for path, layer in layers.items() if path in selected}
