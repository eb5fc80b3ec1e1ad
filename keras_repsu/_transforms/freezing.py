"""Freezes every layer of a model except its learnable activations."""

import keras
from keras import layers

from keras_repsu._compat import keras_graph
from keras_repsu._name_matching import NamePatterns, select_paths
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.norm import BayesianRLayerNorm

_NORMALIZATION_LAYERS = (
    *(layers.BatchNormalization, layers.LayerNormalization, layers.GroupNormalization),
    *(layers.RMSNormalization, BayesianRLayerNorm),
)


def train_only_activations(
    model: keras.Model, head: bool = False, norms: bool = False, also: NamePatterns = ()
) -> keras.Model:
    """Freezes all layers except the learnable activations, in place. Compile the model afterwards.

    Batch norm's statistics are frozen too, so it runs in inference mode.

    Args:
        model: Any Keras model that contains learnable activations.
        head: Whether to also train the last layer with weights before each output.
        norms: Whether to also train the normalization layers' scale and offset. A `.keras` file
            cannot record this for a frozen layer, so call this again after loading one.
        also: Other layers to train: names, paths, globs or compiled regexes.

    Returns:
        The same model.
    """
    keras_graph.validate_model(model)
    layers_by_path = dict(keras_graph.walk_layers(model))
    trainable_layers = [
        layer for layer in layers_by_path.values() if isinstance(layer, LearnableActivation)
    ]
    if not trainable_layers or not model.built:
        raise ValueError(
            "`model` must be built and contain a learnable activation. "
            f"Received: '{model.name}'. Pass the model that `replace_activations` returned."
        )
    trainable_layers += [
        layers_by_path[path] for path in select_paths(list(layers_by_path), also, "also")
    ]
    if head:
        keras_graph.validate_graph(model)
        trainable_layers += _find_heads(model)

    model.trainable = True
    _freeze_except(model, set(map(id, trainable_layers)))
    for layer in layers_by_path.values():
        if norms and isinstance(layer, _NORMALIZATION_LAYERS) and not layer.trainable:
            layer.trainable = True
            scale_and_offset = layer.trainable_weights
            layer.trainable = False
            for weight in scale_and_offset:
                weight.trainable = True
    model.train_function = None  # An earlier `fit` traced it with the old trainable weights.
    return model


def _freeze_except(layer: keras.Layer, trainable_ids: set[int]) -> None:
    if id(layer) in trainable_ids:
        return
    if trainable_ids.isdisjoint(id(descendant) for _, descendant in keras_graph.walk_layers(layer)):
        layer.trainable = False
        return
    for weight in keras_graph.get_own_variables(layer):
        weight.trainable = False
    for child in keras_graph.get_sublayers(layer):
        _freeze_except(child, trainable_ids)


def _find_heads(model: keras.Model) -> list[keras.Layer]:
    heads, pending_tensor_ids = [], set(map(id, model.outputs))
    for call in reversed(keras_graph.list_calls(model)):
        if pending_tensor_ids.isdisjoint(map(id, call.outputs)):
            continue
        if keras_graph.is_graph(call.op):
            call_heads = _find_heads(call.op)
        else:
            is_skipped = isinstance(call.op, (LearnableActivation, *_NORMALIZATION_LAYERS))
            call_heads = [call.op] if getattr(call.op, "weights", ()) and not is_skipped else []
        heads += call_heads
        if not call_heads:
            pending_tensor_ids.update(map(id, call.inputs))
    return heads
