"""Rebuilds a model with learnable activations."""

import itertools
import warnings
from typing import Any

import keras

from keras_repsu._compat import keras_graph
from keras_repsu._transforms.activation_search import Site, SiteList, SiteSelector, find_activations
from keras_repsu._transforms.layer_cloning import StateCopier, clone_op

_LOOP_METHODS = ("fit", "predict", "train_step", "test_step", "predict_step", "compute_loss")
_MAX_TABLE_ROWS = 12


def replace_activations(
    model: keras.Model, layer: Any = None, where: SiteSelector = None
) -> keras.Model:
    """Returns a clone of a model with learnable activations, which computes the same outputs.

    At any depth, ReLU is replaced with `RePSU`, Swish with `PSwish` and Mish with `PMish`. Gates,
    the model's output activations and recurrent cells are skipped. The clone preserves weights,
    names, weight sharing, dtype policies and `trainable` flags; the new layers are trainable. It
    is not compiled, and shares no weight with `model`.

    Warnings list the layers that cannot be inspected, and the new layers whose initial function
    differs from the original activation. `find_activations` is the dry run.

    Args:
        model: A built Sequential or Functional model.
        layer: The replacement for every site: a class, or an instance to clone. Unless it has
            custom initial values, each clone is fitted to the original activation.
        where: The sites to replace: a name, a path, a glob, a compiled regex, a list of those,
            or a predicate on a `Site`. A gate or an output is replaced only by its exact name.

    Raises:
        ValueError: If no site would be replaced.

    Example:

    ```python
    model = keras.applications.MobileNet(weights=None, alpha=0.25, input_shape=(32, 32, 3))
    adaptable = replace_activations(model, where="conv_pw_*")
    ```
    """
    sites = find_activations(model, layer, where)
    if not any(site.replaceable for site in sites):
        details = (
            f"Its activation sites are:\n{_format_sites(sites)}"
            if sites
            else "It has no activation sites."
        )
        raise ValueError(f"No activation of '{model.name}' can be replaced. {details}")
    overridden_methods = [
        name for name in _LOOP_METHODS if not keras_graph.is_from_keras(getattr(type(model), name))
    ]
    if overridden_methods and _get_clone_class(model) is not type(model):
        raise ValueError(
            f"A clone of '{model.name}' would lose the `{overridden_methods[0]}` override of "
            f"{type(model).__name__}, and any preprocessing in it. Pass its backbone, or "
            "`keras.Model(model.input, model.output)`."
        )
    new_model = _ModelRebuilder(model, sites).build_model()
    if unsupported_sites := [site for site in sites if site.is_unsupported]:
        warnings.warn(
            f"{len(unsupported_sites)} activation site(s) were not replaced:\n"
            f"{_format_sites(unsupported_sites)}",
            stacklevel=2,
        )
    if inexact_sites := [site for site in sites if site.gap]:
        warnings.warn(
            "The outputs have changed: the initial function of these layers differs from the "
            "original activation. `gap` is the maximum absolute error on [-4, 4].\n"
            f"{_format_sites(inexact_sites)}",
            stacklevel=2,
        )
    return new_model


def _format_sites(sites: list[Site]) -> str:
    omitted_count = len(sites) - _MAX_TABLE_ROWS
    footer = f"\nand {omitted_count} more; see `find_activations`." if omitted_count > 0 else ""
    return f"{SiteList(sites[:_MAX_TABLE_ROWS])}{footer}"


def _get_clone_class(model: keras.Model) -> type[keras.Model]:
    if keras_graph.is_from_keras(type(model).__init__):
        return type(model)
    return keras.Sequential if isinstance(model, keras.Sequential) else keras.Model


class _ModelRebuilder:
    def __init__(self, model: keras.Model, sites: SiteList) -> None:
        self.model = model
        self.sites = {site.call.key: site for site in sites}
        self.split_op_ids = {
            id(site.call.op) for site in sites if site.replaceable and site.kind == "fused"
        }
        # A replacement inherits the original layer's name, unless a call of that layer remains.
        retained_op_ids = {
            id(site.call.op) for site in sites if not site.replaceable or site.kind == "fused"
        }
        layer_op_ids = {id(site.call.op) for site in sites if site.kind == "layer"}
        self.name_donor_ids = layer_op_ids - retained_op_ids
        self.used_names = {layer.name for _, layer in keras_graph.walk_layers(model)}
        self.clones: dict[int, keras.Operation] = {}
        self.activations: dict[Any, keras.Layer] = {}
        self.layer_pairs: list[tuple[keras.Layer, keras.Layer]] = []

    def build_model(self) -> keras.Model:
        new_model, copier = self._clone_op(self.model), StateCopier()
        for source, clone in self.layer_pairs:
            copier.copy_state(source, clone)
            # The new model stays trainable for the new layers, so freeze each clone instead.
            if not self.model.trainable:
                clone.trainable = False
        return new_model

    def _clone_op(self, op: keras.Operation) -> keras.Operation:
        if id(op) not in self.clones:
            if keras_graph.is_graph(op):
                clone = self._rebuild_graph(op)
            else:
                linear_overrides = {"activation": None, "activity_regularizer": None}
                clone = clone_op(op, **(linear_overrides if id(op) in self.split_op_ids else {}))
                if isinstance(op, keras.Layer):
                    self.layer_pairs.append((op, clone))
            self.clones[id(op)] = clone
        return self.clones[id(op)]

    def _rebuild_graph(self, model: keras.Model) -> keras.Model:
        if isinstance(model, keras.Sequential):
            new_layers = itertools.chain.from_iterable(
                map(self._get_replacement_ops, keras_graph.list_calls(model))
            )
            new_model = _get_clone_class(model)(
                [keras_graph.clone_input(model.inputs[0]), *new_layers], name=model.name
            )
        else:
            replay = keras_graph.GraphReplay(model, self._replay_call)
            new_model = _get_clone_class(model)(replay.inputs, replay.outputs, name=model.name)
            for attribute in ("pyramid_outputs", "pyramid_level_inputs"):  # KerasHub, keras-cv
                if feature_maps := getattr(model, attribute, None):
                    setattr(new_model, attribute, replay.map_tensors(dict(feature_maps)))
        new_model.dtype_policy = model.dtype_policy
        return new_model

    def _replay_call(self, call: keras_graph.Call, /, *args: Any, **kwargs: Any) -> Any:
        site = self.sites.get(call.key)
        if site and site.replaceable and site.kind != "fused":
            args, kwargs = tuple(keras.tree.flatten((args, kwargs))[:1]), {}
        first_op, *remaining_ops = self._get_replacement_ops(call)
        y = first_op(*args, **kwargs)
        return remaining_ops[0](y) if remaining_ops else y

    def _get_replacement_ops(self, call: keras_graph.Call) -> list[keras.Operation]:
        """Returns the ops that replace `call`, in execution order."""
        site = self.sites.get(call.key)
        if site and id(call.op) in self.split_op_ids:
            return [self._clone_op(call.op), self._get_activation_layer(site)]
        if site and site.replaceable:
            return [self._get_activation_layer(site)]
        return [self._clone_op(call.op)]

    def _get_activation_layer(self, site: Site) -> keras.Layer:
        """Calls of one layer share one replacement if their channel counts are equal."""
        op, channel_count = site.call.op, site.shape[site.axis]
        key = (id(op), site.replaceable, site.axis, channel_count)
        if key not in self.activations:
            options = {
                "name": self._allocate_name(site),
                "dtype": _get_dtype_policy(op, site.call.outputs[0].dtype),
                "activity_regularizer": getattr(op, "activity_regularizer", None),
            }
            if site.fitted_layer is None:  # It was split off for another call of this layer.
                self.activations[key] = keras.layers.Activation(op.activation, **options)
                return self.activations[key]
            layer_class, config, _ = site.fitted_layer
            if config["axis"] == -1:
                per_channel = config["per_channel"] and channel_count is not None
                options |= {"axis": site.axis, "per_channel": per_channel}
            self.activations[key] = layer_class.from_config(config | options)
        return self.activations[key]

    def _allocate_name(self, site: Site) -> str:
        if id(site.call.op) in self.name_donor_ids:
            self.name_donor_ids.remove(id(site.call.op))
            return site.name
        stem = f"{site.name}_activation" if site.kind == "fused" else site.name
        candidates = itertools.chain([stem], (f"{stem}_{index}" for index in itertools.count(1)))
        name = next(name for name in candidates if name not in self.used_names)
        self.used_names.add(name)
        return name


def _get_dtype_policy(op: keras.Operation, output_dtype: str) -> Any:
    if isinstance(op, keras.Layer) and not op.quantization_mode:
        return op.dtype_policy
    return f"mixed_{output_dtype}" if output_dtype.endswith("16") else output_dtype
