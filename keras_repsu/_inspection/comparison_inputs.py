"""Validates the arguments of `compare_activations`, and digests them for the stored settings."""

import contextlib
import hashlib
import importlib.util
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

_REQUIRED_PACKAGES = ("filelock", "matplotlib", "pandas", "scipy")
_RESERVED_FIT_OPTIONS = (
    "self",
    "x",
    "y",
    "sample_weight",
    "validation_split",
    "validation_data",
    "verbose",
)
_METRIC_PATTERNS = {
    "min": r"loss|error|crossentropy|hinge|divergence|poisson|cosh|(\b|_)(r?mse|mae|mape|msle)$",
    "max": r"accuracy|precision|recall|sensitivity|specificity|similarity|correlation|io_?u|_score$"
    r"|(\b|_)(acc|auc)$",
}


def check_packages() -> None:
    if missing := [name for name in _REQUIRED_PACKAGES if not importlib.util.find_spec(name)]:
        raise ImportError(
            f"`compare_activations` needs {missing}. Install keras_repsu's `compare` extra."
        )


def get_factories(activations: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(activations, Mapping) or not activations:
        raise ValueError(
            "`activations` must be a non-empty dict from names to layer factories, such as "
            f'{{"ReLU": "relu", "RePSU": RePSU}}. Received: {activations!r}'
        )
    factories: dict[str, Callable[..., Any]] = {}
    for name, activation in activations.items():
        if not isinstance(name, str) or not name:
            raise ValueError(
                f"`activations` must have non-empty strings as keys. Received: {name!r}"
            )
        is_keras_function = (
            getattr(keras.activations, getattr(activation, "__name__", ""), None) is activation
        )
        if isinstance(activation, str) or (callable(activation) and is_keras_function):
            try:
                factories[name] = partial(
                    keras.layers.Activation, keras.activations.get(activation)
                )
            except ValueError as error:
                raise ValueError(
                    f"`activations[{name!r}]` must name a Keras activation. "
                    f"Received: {activation!r}"
                ) from error
        elif callable(activation) and not isinstance(activation, keras.Layer):
            factories[name] = activation
        else:
            raise TypeError(
                f"`activations[{name!r}]` must create a new layer on each call, as `RePSU` or "
                f"`lambda: RePSU(...)` does, or name a Keras activation. Received: {activation!r}"
            )
    return factories


def get_learning_rates(learning_rate: Any) -> float | list[float] | None:
    if learning_rate is None:
        return None
    is_grid = isinstance(learning_rate, list | tuple) or np.ndim(learning_rate) == 1
    rates = list(learning_rate) if is_grid else [learning_rate]
    if not rates or not all(
        isinstance(rate, numbers.Real) and 0 < float(rate) < math.inf for rate in rates
    ):
        raise ValueError(
            f"`learning_rate` must be a positive number or a list of them. "
            f"Received: {learning_rate!r}"
        )
    return [float(rate) for rate in rates] if is_grid else float(learning_rate)


def validate_fit_options(fit_options: Mapping[str, Any], has_train_model: bool) -> None:
    names = [
        name
        for name in inspect.signature(keras.Model.fit).parameters
        if name not in _RESERVED_FIT_OPTIONS
    ]
    for name, value in fit_options.items():
        if name not in names:
            raise TypeError(f"`fit_options` must be among {names}. Received: {name}={value!r}")
    if not has_train_model:
        validate_positive_integer("epochs", fit_options.get("epochs", 1))


def validate_positive_integer(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive integer. Received: {value!r}")


def unpack_data(data: Any, name: str) -> dict[str, Any]:
    """Returns the data arguments of `fit` and `evaluate`."""
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        lengths = {np.shape(leaf)[:1] for leaf in keras.tree.flatten(data) if leaf is not None}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = [np.shape(leaf) for leaf in keras.tree.flatten(data)[:6]]
            raise ValueError(
                f"`{name}` must hold arrays with one non-zero number of samples. "
                f"Received shapes: {shapes}"
            )
        return dict(zip(("x", "y", "sample_weight"), data, strict=False))
    is_dataset = isinstance(data, keras.utils.PyDataset) or hasattr(data, "__iter__")
    # An iterator would be exhausted by the first run.
    if (
        not is_dataset
        or isinstance(data, Iterator | Mapping | str | tuple | list)
        or hasattr(data, "shape")
    ):
        raise TypeError(
            f"`{name}` must be `(x, y)`, `(x, y, sample_weight)`, a `tf.data.Dataset`, a "
            f"`PyDataset` or a torch `DataLoader`. Received: {type(data).__name__}"
        )
    return {"x": data}


def strip_uid(metric_name: str) -> str:
    """Keras names the second `AUC()` of a process "auc_1"."""
    return re.sub(r"_\d+$", "", metric_name)


def select_metric(metric: str | None, available: list[str]) -> str:
    names = list(map(strip_uid, available))
    if metric is None:
        candidates = [name for name in names if not name.endswith("loss")] or ["loss"]
        if "accuracy" in candidates or len(candidates) == 1:
            return "accuracy" if "accuracy" in candidates else candidates[0]
    elif names.count(metric) == 1 or metric in available:
        return metric
    raise ValueError(
        f"`metric` must name one of the model's metrics, {names}. Received: {metric!r}"
    )


def select_mode(mode: str, metric: str) -> str:
    if mode in _METRIC_PATTERNS:
        return mode
    for candidate, pattern in _METRIC_PATTERNS.items():
        if mode == "auto" and re.search(pattern, metric.lower()):
            return candidate
    raise ValueError(f'`mode` must be "min" or "max" for the metric {metric!r}. Received: {mode!r}')


def compute_data_digest(data: Any) -> str:
    """Covers arrays' contents, but only the type and length of a dataset, which may shuffle."""
    hasher = hashlib.sha256()
    if isinstance(data, tuple | list):
        for leaf in keras.tree.flatten(data):
            array = np.asarray(
                keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else leaf
            )
            array = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
            hasher.update(f"{array.dtype} {array.shape}".encode())
            hasher.update(array.view("uint8").data)
    else:
        hasher.update(f"{type(data).__name__} {getattr(data, 'element_spec', '')}".encode())
        with contextlib.suppress(TypeError, NotImplementedError):  # infinite, or of unknown length
            hasher.update(str(len(data)).encode())
    return hasher.hexdigest()[:20]


def compute_model_digest(model: keras.Model) -> str:
    """Covers the types and options of the layers, the loss and the optimizer."""
    description = [
        _describe_layer(model),
        [tuple(weight.shape) for weight in model.trainable_weights],
        describe_object([model.loss, model.optimizer]),
    ]
    return hashlib.sha256(repr(description).encode()).hexdigest()[:20]


def _describe_layer(layer: keras.Layer) -> Any:
    if isinstance(layer, keras.Model):
        return [_describe_layer(sublayer) for sublayer in layer.layers]
    return describe_object(layer)


def describe_object(value: Any) -> Any:
    """A JSON form without what differs between processes: addresses and generated names."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [describe_object(item) for item in value]
    if isinstance(value, Mapping):
        volatile_keys = ("name", "shared_object_id", "code", "keras_history")
        return {
            str(key): describe_object(item)
            for key, item in value.items()
            if key not in volatile_keys
        }
    config = None
    if hasattr(value, "get_config") and not isinstance(value, type):
        with contextlib.suppress(NotImplementedError):
            config = describe_object(value.get_config())
    name = getattr(value, "__name__", type(value).__name__)
    return name if config is None else [name, config]
