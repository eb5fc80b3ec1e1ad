"""Reads and replays a model's graph, through private attributes of Keras."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from keras_repsu._types import Tensor


class Call(NamedTuple):
    """One invocation of a layer or an op in a graph."""

    op: keras.Operation
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]

    @property
    def key(self) -> int:
        return id(self.outputs[0])


def is_graph(layer: Any) -> bool:
    """Whether `layer` is a built Sequential or Functional model that does not override `call`."""
    if not isinstance(layer, keras.Model):
        return False
    if isinstance(layer, keras.Sequential) and layer._functional is None:
        return False
    return type(layer).call.__qualname__ in ("Functional.call", "Sequential.call")


def validate_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")


def validate_graph(model: Any) -> None:
    validate_model(model)
    if isinstance(model, keras.Sequential) and not model.built:
        raise ValueError(
            f"`model` must be built, but '{model.name}' is not. "
            "Add `keras.Input(shape)` as its first layer."
        )
    if not is_graph(model):
        raise ValueError(
            "`model` must be a Sequential or Functional model, because a custom `call` cannot be "
            f"inspected. Received: '{model.name}', a {type(model).__name__}. Pass each of its "
            "Sequential or Functional submodels separately."
        )


def _get_functional(model: keras.Model) -> keras.Model:
    return model._functional if isinstance(model, keras.Sequential) else model


def get_input_structure(model: keras.Model) -> Any:
    return _get_functional(model)._inputs_struct


def list_calls(model: keras.Model) -> list[Call]:
    """Returns the calls of one graph in topological order."""
    nodes_by_depth = _get_functional(model)._nodes_by_depth
    return [
        Call(
            node.operation,
            (node.arguments.args, node.arguments.kwargs),
            node.input_tensors,
            node.outputs,
        )
        for depth in sorted(nodes_by_depth, reverse=True)
        for node in nodes_by_depth[depth]
        if not isinstance(node.operation, keras.layers.InputLayer)
    ]


class GraphReplay:
    """Retraces a graph on new inputs. `run_call(call, *args, **kwargs)` executes each call."""

    def __init__(self, model: keras.Model, run_call: Callable[..., Any]) -> None:
        self._tensors = {id(x): clone_input(x) for x in model.inputs}
        for call in list_calls(model):
            args, kwargs = self.map_tensors(call.arguments)
            outputs = keras.tree.flatten(run_call(call, *args, **kwargs))
            self._tensors.update(zip(map(id, call.outputs), outputs, strict=True))
        self.inputs = self.map_tensors(get_input_structure(model))
        self.outputs = self.map_tensors(_get_functional(model)._outputs_struct)

    def map_tensors(self, structure: Any) -> Any:
        """Returns `structure` with each tensor of the source graph mapped to the new graph."""
        return keras.tree.map_structure(lambda x: self._tensors.get(id(x), x), structure)


def clone_input(x: Tensor) -> Tensor:
    return keras.layers.InputLayer.from_config(x._keras_history.operation.get_config()).output


def get_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model) and is_graph(layer):
        return list(layer.layers)
    return list(layer._flatten_layers(include_self=False, recursive=False))


def walk_layers(layer: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """Yields `layer` and each of its descendants once, with its path, in pre-order."""
    visited_ids, stack = set(), [(layer.name, layer)]
    while stack:
        path, current = stack.pop()
        if id(current) not in visited_ids:
            visited_ids.add(id(current))
            yield path, current
            prefix = "" if current is layer else f"{path}/"
            stack += [(prefix + child.name, child) for child in reversed(get_sublayers(current))]


def get_own_variables(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def is_from_keras(obj: Any) -> bool:
    return str(getattr(obj, "__module__", "")).startswith("keras.")


def collect_custom_objects(model: keras.Layer) -> dict[str, Any]:
    """Returns the custom classes and functions in the layers' configs, registered or not."""
    objects: list[Any] = []
    for _, layer in walk_layers(model):
        for obj in (layer, *vars(layer).values()):
            if inspect.isfunction(obj):
                # Keras's wrapper of `build` refers to the layer, which pickling would then save.
                is_method_wrapper = inspect.ismethod(getattr(obj, "__wrapped__", None))
                objects += [] if is_method_wrapper else [obj]
            elif hasattr(type(obj), "get_config"):
                objects.append(type(obj))
    return {keras.saving.get_registered_name(obj): obj for obj in objects if not is_from_keras(obj)}


def clone_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    """Clones by reference, because a `Lambda` config loses the globals of its function."""
    base_config = keras.Layer.get_config(layer)
    options = {key: base_config[key] for key in ("name", "trainable", "dtype")}
    return type(layer)(layer.function, layer._output_shape, layer.mask, layer.arguments, **options)
