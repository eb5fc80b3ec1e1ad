"""Selects the learnable layer for a fixed activation, and fits its initial values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_repsu._transforms.fixed_activations import FixedActivation
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.repsu import RePSU, RePSUFamily
from keras_repsu.layers.smooth import PMish, PSwish

_EQUIVALENT_LAYERS: dict[str, type[LearnableActivation]] = {
    "relu": RePSU,
    "silu": PSwish,
    "mish": PMish,
}
_GRID = np.linspace(-4, 4, 401, dtype="float32")
_ROUNDING_TOLERANCE = 1e-5
# Regularizes toward the defaults: at extreme values the gradients vanish.
_L2_PENALTY = 1e-4
_FINITE_DIFFERENCE_STEP = 0.02


class Replacement(NamedTuple):
    layer_class: type[LearnableActivation]
    config: dict[str, Any]
    max_abs_error: float  # against the fixed activation, on `_GRID`


def create_template(layer: Any) -> LearnableActivation:
    is_factory = callable(layer) and not isinstance(layer, keras.Layer)
    try:
        template = layer() if is_factory else layer
    except TypeError:
        template = None
    if not isinstance(template, LearnableActivation):
        raise TypeError(
            "`layer` must be one of keras_repsu's activations, such as `RePSU` or "
            f"`RePSU(per_channel=False)`. Received: layer={layer!r}"
        )
    return template


def has_equivalent_layer(activation: FixedActivation) -> bool:
    return activation.name in _EQUIVALENT_LAYERS and not activation.get_setting("negative_slope")


def fit_replacement(
    activation: FixedActivation, template: LearnableActivation | None
) -> Replacement:
    """Fits the initial values to `activation`, unless `template` overrides any of them."""
    layer_class: Any = _EQUIVALENT_LAYERS[activation.name] if template is None else type(template)
    defaults = layer_class().get_config()
    config = defaults if template is None else template.get_config()
    has_custom_initial_values = any(
        config[p.name] != defaults[p.name] for p in layer_class.PARAMETERS
    )
    if issubclass(layer_class, RePSUFamily):
        config["max_value"] = config["max_value"] or activation.get_setting("max_value")
        if activation.get_setting("threshold") and not has_custom_initial_values:
            # At `x == threshold`, ReLU returns 0 and RePSU passes `x` through.
            threshold = np.float32(activation.get_setting("threshold"))
            config["threshold"] = float(np.nextafter(threshold, np.float32("inf")))

    probe = layer_class.from_config(config | {"dtype": "float32", "axis": -1, "per_channel": False})
    probe.build((None, 1))
    target = keras.ops.convert_to_numpy(activation.function(keras.ops.convert_to_tensor(_GRID)))

    def compute_errors(**values: np.ndarray) -> np.ndarray:
        return probe.curves(_GRID, **values) - target[:, None]

    fitted_values: dict[str, Any] = {}
    if np.abs(compute_errors()).max() > _ROUNDING_TOLERANCE and not has_custom_initial_values:
        fitted_values = _fit_parameters(probe, compute_errors)
    max_abs_error = float(np.abs(compute_errors(**fitted_values)).max())
    initial_values = {name: float(value) for name, value in fitted_values.items()}
    return Replacement(
        layer_class,
        config | initial_values,
        max_abs_error if max_abs_error > _ROUNDING_TOLERANCE else 0.0,
    )


def _fit_parameters(
    probe: LearnableActivation, compute_errors: Callable[..., np.ndarray]
) -> dict[str, np.ndarray]:
    """Levenberg-Marquardt least squares. Each channel evaluates one finite difference."""
    # A power other than 1 would halve the layer's throughput.
    free_parameters = [p for p in probe.PARAMETERS if p.name != "power" or p.name in probe.learn]
    initial_values = probe.get_parameters()

    def decode_offsets(offsets: np.ndarray) -> dict[str, np.ndarray]:
        pairs = zip(free_parameters, offsets, strict=True)
        return {
            p.name: p.decode(np, initial_values[p.name], offset / p.offset_multiplier)
            for p, offset in pairs
        }

    def compute_residuals(offsets: np.ndarray) -> np.ndarray:
        errors = compute_errors(**decode_offsets(offsets)) / len(_GRID) ** 0.5
        return np.concatenate([errors, offsets * _L2_PENALTY**0.5])

    perturb = functools.partial(
        np.add, _FINITE_DIFFERENCE_STEP * np.eye(len(free_parameters), len(free_parameters) + 1)
    )
    best_offsets = np.zeros((len(free_parameters), 1))
    best_residuals, damping = compute_residuals(perturb(best_offsets)), 1e-2
    for _ in range(40):
        residuals = best_residuals[:, -1:]
        jacobian = (best_residuals[:, :-1] - residuals) / _FINITE_DIFFERENCE_STEP
        step = np.linalg.solve(
            jacobian.T @ jacobian + damping * np.eye(len(free_parameters)), -jacobian.T @ residuals
        )
        trial_residuals = compute_residuals(perturb(best_offsets + step))
        if np.linalg.norm(trial_residuals[:, -1]) < np.linalg.norm(residuals):
            best_offsets, best_residuals = best_offsets + step, trial_residuals
            damping /= 3
        else:
            damping *= 4
    return decode_offsets(best_offsets[:, 0])
