"""Identifies Keras's fixed activations, as layers, as ops and inside other layers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import layers

from keras_repsu._compat import keras_graph
from keras_repsu._types import Tensor

RECTIFIERS = (
    *("relu", "silu", "mish", "gelu", "elu", "selu", "celu"),
    *("leaky_relu", "hard_silu", "softplus", "squareplus", "sparse_plus"),
)
SATURATING_ACTIVATIONS = ("sigmoid", "hard_sigmoid", "softmax", "log_softmax", "tanh", "softsign")

# These layers apply `activation` last, so it can be split into a separate layer.
_LAYERS_WITH_ACTIVATION = (
    *(layers.Dense, layers.EinsumDense, layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)
_SETTING_NAMES = ("max_value", "threshold", "negative_slope", "alpha", "approximate", "b")


@dataclass(frozen=True)
class FixedActivation:
    """A fixed activation. Two are equal if they compute the same function."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    function: Callable[[Tensor], Tensor] = field(compare=False)

    def get_setting(self, key: str) -> Any:
        return dict(self.settings).get(key)

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value:g}" for key, value in self.settings)
        return f"{self.name}({settings})" if settings else self.name


def has_fused_activation(op: Any) -> bool:
    return type(op) in _LAYERS_WITH_ACTIVATION


def identify_activation(op: Any) -> FixedActivation | None:
    """Returns the fixed activation that `op` computes or applies last, if any."""
    if has_fused_activation(op) or type(op) is layers.Activation:
        function = op.activation
        if isinstance(function, keras.Layer):
            return identify_activation(function)
        if not keras_graph.is_from_keras(function):
            return FixedActivation("custom", (), function)
        return (
            None
            if function.__name__ == "linear"
            else _create_activation(function.__name__, {}, function)
        )
    if not keras_graph.is_from_keras(type(op)):
        return None
    class_name = type(op).__name__.replace("ReLU", "Relu").replace("ELU", "Elu")
    name = re.sub(r"(?<=.)([A-Z])", r"_\1", class_name).lower()
    if name not in (*RECTIFIERS, *SATURATING_ACTIVATIONS, "relu6"):
        return None
    settings = {key: getattr(op, key, None) for key in _SETTING_NAMES}
    return _create_activation(
        name, {key: float(value) for key, value in settings.items() if value}, op.call
    )


def _create_activation(
    name: str, settings: dict[str, float], function: Callable[[Tensor], Tensor]
) -> FixedActivation:
    if name == "relu6":
        name, settings = "relu", {"max_value": 6.0}
    return FixedActivation(name, tuple(settings.items()), function)


def get_opaque_reason(op: Any) -> str | None:
    """Returns why `op` may contain activations that cannot be replaced, or `None`."""
    wrapper_classes = (layers.Lambda, layers.TorchModuleWrapper, layers.JaxLayer, layers.TFSMLayer)
    if not isinstance(op, keras.Layer):
        return None
    for _, layer in keras_graph.walk_layers(op):
        is_from_keras_repsu = type(layer).__module__.startswith("keras_repsu.")
        if isinstance(layer, wrapper_classes) or not (
            is_from_keras_repsu or keras_graph.is_from_keras(type(layer))
        ):
            return f"the code of {type(layer).__name__} cannot be inspected"
        activation = identify_activation(layer)
        if activation and activation.name in (*RECTIFIERS, "custom"):
            return f"{activation} is inside a {type(op).__name__}"
    return None
