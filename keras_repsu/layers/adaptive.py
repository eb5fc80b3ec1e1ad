"""`AdaptiveActivation`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_repsu._execution import Formula, apply_formula, backend, get_dtype_name
from keras_repsu._formulas import adaptive
from keras_repsu._formulas.parameter import StoredFormula
from keras_repsu._registration import register
from keras_repsu._tensor_conversion import convert_mask
from keras_repsu._types import Shape, Tensor
from keras_repsu._validation import get_channel_axes, get_spatial_axes, validate_boolean
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.constructor import Option
from keras_repsu.layers.pasa import PASAFamily

_CONFIG_VERSION = 1
# Below this rank the positions are a sequence, whose statistics would leak future elements.
_MIN_DEFAULT_STATISTICS_RANK = 4


def _validate_activation(value: Any, name: str) -> Any:
    rule = "the name of a Keras activation, a function, or a layer such as `RePSU()`"
    try:
        activation = keras.activations.get(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be {rule}. Received: {name}={value!r}") from error
    if isinstance(activation, type | AdaptiveActivation):
        rule = f"{rule}, and neither a class nor another `AdaptiveActivation`"
        raise ValueError(f"`{name}` must be {rule}. Received: {name}={value!r}")
    return activation


def _validate_optional_boolean(value: Any, name: str) -> bool | None:
    return None if value is None else validate_boolean(value, name)


@register
class AdaptiveActivation(LearnableActivation):
    """Wraps an activation in a learned offset, gain and slope, which adapt to each sample.

    ```
    m, s = the mean and the standard deviation of a channel, over one sample's positions
    u, v = tanh(m), tanh(log(s))
    z = x + offset + offset_from_mean * u + offset_from_variance * v
    g = gain * 2 * sigmoid(gain_from_mean * u + gain_from_variance * v)
    y = g * (activation(z) + slope * z * sigmoid(-z))
    ```

    A new layer equals its `activation`. A sample's output never depends on its batch, training and
    inference compute the same, and masked positions take no part in `m` and `s`. This layer is this
    project's own, and is in neither paper.

    Args:
        activation: The name of a Keras activation, a function, a Keras activation layer without
            weights, or one of this package's activations, such as `RePSU()`.
        sample_statistics: Whether to use `m` and `s`. `None` does so from rank 4. `True` also pools
            a sequence, which is not causal.
        learn: The names of the parameters that train. Without sample statistics, only `offset`,
            `gain` and `slope` do.
        axis: The channel axis, or a tuple of axes. The others, after the batch, are positions.
        offset: Added to the input. Like the next six, an initial value: a number, a per-channel
            array or a Keras initializer.
        gain: Multiplies the output.
        slope: The slope that is added for negative inputs.
        offset_from_mean: The weight of `u` in the offset.
        offset_from_variance: The weight of `v` in the offset.
        gain_from_mean: The weight of `u` in the gain.
        gain_from_variance: The weight of `v` in the gain.
        per_channel: `False` gives one value of each parameter for the whole layer.
        regularizer: A Keras regularizer, or a dict of them by parameter name.
        fused: `False` always selects the portable path.
        **kwargs: The arguments of any Keras layer.

    Example:

    ```python
    layers = [keras.layers.Conv2D(16, 3), keras.layers.BatchNormalization(), AdaptiveActivation()]
    model = keras.Sequential([keras.Input((32, 32, 3)), *layers])
    ```
    """

    PARAMETERS = adaptive.PARAMETERS
    _OPTIONS = (
        Option("activation", "mish", _validate_activation),
        Option("sample_statistics", None, _validate_optional_boolean),
    )
    _LEADING_ARGUMENTS = ("activation", "sample_statistics", "learn", "axis")
    activation: Any
    sample_statistics: bool | None

    def get_formula(self, shape: Shape) -> adaptive.AdaptiveFormula:
        spatial_axes = get_spatial_axes(self.axis, shape) if self._uses_statistics else ()
        if self._uses_statistics and not spatial_axes:
            raise ValueError(
                f"Layer '{self.name}' uses sample statistics, so its input needs an axis besides "
                f"the batch and `axis`. Received: axis={self.axis!r} for an input of shape {shape}"
            )
        inner: Formula = adaptive.FunctionFormula(self.activation)
        if self._is_inner_formula_fused():
            inner = StoredFormula(self.activation.get_formula(shape), self.activation.PARAMETERS)
        return adaptive.AdaptiveFormula(inner, spatial_axes)

    def build(self, input_shape: Shape) -> None:
        self._get_weight_shape(input_shape)
        shape = tuple(input_shape)
        is_image = len(shape) >= _MIN_DEFAULT_STATISTICS_RANK and get_spatial_axes(self.axis, shape)
        self._uses_statistics = bool(
            is_image if self.sample_statistics is None else self.sample_statistics
        )
        if isinstance(self.activation, keras.Layer):
            self._build_activation(shape)
        self._configured_learn = self.learn
        if not self._uses_statistics:
            unused_names = [parameter.name for parameter in adaptive.SAMPLE_PARAMETERS]
            self.learn = tuple(name for name in self.learn if name not in unused_names)
        super().build(input_shape)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> Tensor:
        is_stateful = isinstance(self.activation, PASAFamily)

        def activate(x: Tensor, mask: Tensor) -> Tensor:
            formula, fused, names = self.get_formula(tuple(x.shape)), self.fused, list(self.learn)
            weights = self._read_weights(x) | convert_mask(
                mask if self._uses_statistics else None, x
            )
            if self._is_inner_formula_fused():
                inner_weights = self.activation._read_weights(x).items()
                weights |= {adaptive.INNER_PREFIX + name: tensor for name, tensor in inner_weights}
                names += [adaptive.INNER_PREFIX + name for name in self.activation.learn]
                fused = fused and self.activation.fused
            elif isinstance(self.activation, keras.Layer):
                options = {"training": training, "mask": mask} if is_stateful else {}
                inner = adaptive.FunctionFormula(
                    functools.partial(self._call_activation, **options)
                )
                formula, fused = adaptive.AdaptiveFormula(inner, formula.spatial_axes), False
            stored_formula = StoredFormula(formula, self.PARAMETERS)
            return apply_formula(stored_formula, x, weights, names, bool(training), fused)

        self._validate_input(inputs)
        return backend.apply_to_dense(activate, inputs, mask, self._uses_statistics or is_stateful)

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Keras would replace `activation` with a wrapper. The fused paths save only the input.
        return layer_call

    def curves(self, points: Any, **values: Any) -> np.ndarray:
        """As for any activation, and for a sample whose channels have mean 0 and variance 1."""
        inner: Formula = adaptive.FunctionFormula(self.activation)
        if isinstance(self.activation, LearnableActivation):
            inner = self.activation.get_formula((None, None))
            inner_values = self.activation.get_parameters() | self.activation.get_statistics()
            channel_count = max(map(np.size, (self.get_parameters() | values).values()))
            for name, value in inner_values.items():
                # `values` may be for every n-th channel, as in a plot.
                stride = -(-value.size // channel_count) if self.per_channel else 1
                values[adaptive.INNER_PREFIX + name] = value.ravel()[::stride]
        y = self._evaluate_on_points(adaptive.AdaptiveFormula(inner, ()), points, values)
        return keras.ops.convert_to_numpy(y)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "activation": keras.activations.serialize(self.activation),
            "learn": list(getattr(self, "_configured_learn", self.learn)),
            "version": _CONFIG_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AdaptiveActivation:
        arguments = dict(config)
        if (version := arguments.pop("version", _CONFIG_VERSION)) != _CONFIG_VERSION:
            raise ValueError(
                f"This release of keras_repsu reads version {_CONFIG_VERSION} of the config of "
                f"`AdaptiveActivation`. Upgrade keras_repsu. Received: version={version!r}"
            )
        return cls(**arguments)

    def _is_inner_formula_fused(self) -> bool:
        """Whether `activation` is a layer whose call does nothing but apply its formula."""
        return (
            isinstance(self.activation, LearnableActivation)
            and type(self.activation).call is LearnableActivation.call
            and self.activation.activity_regularizer is None
        )

    def _call_activation(self, z: Tensor, **options: Any) -> Tensor:
        return backend.ops.cast(self.activation(z, **options), get_dtype_name(z))

    def _build_activation(self, shape: Shape) -> None:
        inner = self.activation
        if isinstance(inner, LearnableActivation):
            has_other_axes = get_channel_axes(inner.axis, shape) != get_channel_axes(
                self.axis, shape
            )
            if has_other_axes and (inner.per_channel or isinstance(inner, PASAFamily)):
                raise ValueError(
                    f"`activation` must have the `axis` of layer '{self.name}', {self.axis!r}. "
                    f"Received: a `{type(inner).__name__}` with axis={inner.axis!r}"
                )
            inner.compute_output_shape(shape)  # It raises if it was built for another width.
        if not inner.built:
            inner.build(shape)
        if inner.weights and not isinstance(inner, LearnableActivation):
            raise ValueError(
                "`activation` must be a layer without weights, or one of keras_repsu's. "
                f"Received: a `{type(inner).__name__}`"
            )
