"""Clones single layers. A clone shares no weight with its source."""

import inspect
import tempfile
from typing import Any

import keras
import numpy as np

from keras_repsu._compat import keras_graph


def clone_op(op: keras.Operation, **overrides: Any) -> keras.Operation:
    """Returns an unbuilt layer or op with the config of `op`, updated with `overrides`."""
    if isinstance(op, keras.layers.Lambda):
        return keras_graph.clone_lambda(op)
    if not isinstance(op, keras.Layer):
        return type(op).from_config(op.get_config())
    try:
        config = op.get_config()
        if "activation" in config and inspect.isfunction(getattr(op, "activation", None)):
            is_custom = not keras_graph.is_from_keras(op.activation)
            config["activation"] = op.activation if is_custom else config["activation"]
        with keras.saving.custom_object_scope(keras_graph.collect_custom_objects(op)):
            return type(op).from_config(config | overrides)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Layer '{op.name}' cannot be cloned, because {type(op).__name__} cannot be "
            "reconstructed from its config. Implement `get_config` and `from_config`."
        ) from error


class StateCopier:
    """Copies weights, assets and `trainable` flags, and checks that tied weights stay tied."""

    def __init__(self) -> None:
        self._variable_clones: dict[int, keras.Variable] = {}

    def copy_state(self, source: keras.Layer, clone: keras.Layer) -> None:
        if source.built and not clone.built and source.get_build_config():
            clone.build_from_config(source.get_build_config())
        clone.trainable = source.trainable
        store: dict[str, Any] = {}
        source.save_own_variables(store)
        # Deep copies: JAX's `fit` donates the weights' buffers.
        clone.load_own_variables({key: _copy_value(value) for key, value in store.items()})
        if hasattr(source, "save_assets"):
            with tempfile.TemporaryDirectory() as asset_directory:
                source.save_assets(asset_directory)
                clone.load_assets(asset_directory)

        for source_variable, clone_variable in zip(
            keras_graph.get_own_variables(source), keras_graph.get_own_variables(clone), strict=True
        ):
            clone_variable.trainable = source_variable.trainable
            if (
                self._variable_clones.setdefault(id(source_variable), clone_variable)
                is not clone_variable
            ):
                raise ValueError(
                    f"The weight '{source_variable.path}' is shared through a custom layer, and "
                    "cloning would untie it. Share it by calling one layer twice in the model."
                )
        # The clone has one sublayer fewer if its activation layer was split off.
        for pair in zip(
            keras_graph.get_sublayers(source), keras_graph.get_sublayers(clone), strict=False
        ):
            self.copy_state(*pair)


def _copy_value(value: Any) -> Any:
    is_tensor = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return np.array(keras.ops.convert_to_numpy(value)) if is_tensor else value
