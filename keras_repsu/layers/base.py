"""What every layer shares: named parameters, channel axes, config and storage."""

import inspect
from typing import Any, ClassVar

import keras
import numpy as np

from keras_repsu import _validation
from keras_repsu._execution import (
    Formula,
    apply_formula,
    backend,
    compute_portably,
    get_accumulation_dtype,
    get_dtype_name,
)
from keras_repsu._formulas.parameter import Parameters, StoredFormula, decode_weights
from keras_repsu._tensor_conversion import convert_input, convert_mask
from keras_repsu._types import Shape, Tensor, Tensors
from keras_repsu.layers import constructor, serialization
from keras_repsu.layers.initial_values import (
    InitialValue,
    create_initial_array,
    serialize_initial_value,
    validate_initial_value,
)


class LearnableLayer(keras.layers.Layer):
    """The base of every layer here. Its constructor is derived from `PARAMETERS` and `_OPTIONS`."""

    PARAMETERS: ClassVar[Parameters] = ()
    _OPTIONS: ClassVar[tuple[constructor.Option, ...]] = ()
    _LEADING_ARGUMENTS: ClassVar[tuple[str, ...]] = ()

    __signature__ = constructor.ConstructorSignature()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        constructor.validate_parameter_table(cls.PARAMETERS)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        constructor.check_not_called_as_function(type(self).__name__, args, kwargs)
        bound_arguments = self._get_signature().bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        arguments = bound_arguments.arguments
        super().__init__(**arguments["kwargs"])
        _validation.validate_float_dtype(self.compute_dtype, "`dtype`")
        self.per_channel = _validation.validate_boolean(arguments["per_channel"], "per_channel")
        self.fused = _validation.validate_boolean(arguments["fused"], "fused")
        self.axis = _validation.validate_axis(arguments["axis"])
        self.learn = constructor.validate_names(arguments["learn"], "learn", self._get_names())
        self.regularizers = constructor.validate_regularizers(arguments["regularizer"], self.learn)
        for name, _, validate in self._OPTIONS:
            setattr(self, name, validate(arguments[name], name))
        self.supports_masking = True
        self._initial_values = {
            parameter.name: validate_initial_value(parameter, arguments[parameter.name])
            for parameter in self.PARAMETERS
        }
        self._named_weights: dict[str, keras.Variable] = {}

    def get_formula(self, shape: Shape) -> Formula:
        """The formula for an input of this shape."""
        raise NotImplementedError

    def build(self, input_shape: Shape) -> None:
        shape = self._get_weight_shape(input_shape)
        self.get_formula(tuple(input_shape))  # It may raise for the shape.
        dtype = get_accumulation_dtype(self.variable_dtype)
        if dtype == "float64" and get_dtype_name(keras.ops.cast(0.0, dtype)) != dtype:
            raise ValueError(
                "`dtype='float64'` needs the backend's 64-bit mode. On JAX, set the environment "
                "variable JAX_ENABLE_X64=1."
            )
        # All are validated before the first weight is created, so that an error leaves none.
        initial_arrays = [
            create_initial_array(
                p, self._initial_values[p.name], () if p.is_shared else shape, dtype
            )
            for p in self.PARAMETERS
        ]
        self._channel_sizes = list(shape)
        for parameter, array in zip(self.PARAMETERS, initial_arrays, strict=True):
            self._add_named_weight(parameter.initial_weight_name, array, trainable=False)
            if parameter.name in self.learn:
                regularizer = self.regularizers.get(parameter.name)
                self._add_named_weight(
                    parameter.name, np.zeros_like(array), regularizer=regularizer
                )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._get_weight_shape(input_shape)
        return input_shape

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        self._validate_input(inputs)
        layout = (
            {"ragged": True, "ragged_rank": inputs.ragged_rank}
            if getattr(inputs, "ragged", False)
            else {}
        )
        return keras.KerasTensor(inputs.shape, self.compute_dtype, **layout)

    def get_parameters(self, at_start: bool = False) -> dict[str, np.ndarray]:
        """Returns the parameters by name: their current values, or their initial ones."""
        self._require_built("get_parameters")
        weights = {
            name: np.asarray(keras.ops.convert_to_numpy(weight), weight.dtype)
            for name, weight in self._named_weights.items()
            if not (at_start and name in self.learn)
        }
        values = decode_weights(np, self.PARAMETERS, weights)
        return {name: np.array(values[name]) for name in self._get_names()}

    def set_parameters(self, **values: InitialValue) -> None:
        """Sets parameters by name, to numbers or per-channel arrays.

        Each becomes the parameter's initial value: the one that weight decay pulls toward.
        """
        self._require_built("set_parameters")
        constructor.validate_names(list(values), "set_parameters", self._get_names())
        arrays = {}
        for parameter in self.PARAMETERS:
            if parameter.name in values:
                weight = self._named_weights[parameter.initial_weight_name]
                value = validate_initial_value(parameter, values[parameter.name])
                array = create_initial_array(parameter, value, tuple(weight.shape), weight.dtype)
                arrays[parameter.initial_weight_name] = array
                if parameter.name in self.learn:
                    arrays[parameter.name] = np.zeros_like(array)
        for name, array in arrays.items():
            self._named_weights[name].assign(array)

    def evaluate_formula(self, formula: Formula, inputs: Any, mask: Any = None) -> Any:
        """Runs another formula of this layer's parameters and statistics, in full precision."""
        x = convert_input(inputs)
        if not self.built:
            self.build(tuple(x.shape))
        self._validate_input(x)
        x = backend.ops.cast(x, get_accumulation_dtype(self.variable_dtype))
        weights = self._read_weights(x) | convert_mask(mask, x)
        return compute_portably(StoredFormula(formula, self.PARAMETERS), x, weights)

    def save_own_variables(self, store: Any) -> None:
        serialization.save_weights(self._named_weights, store)

    def load_own_variables(self, store: Any) -> None:
        serialization.load_weights(self._named_weights, self.PARAMETERS, store, self.name)

    def get_config(self) -> dict[str, Any]:
        regularizers = {
            name: keras.regularizers.serialize(regularizer)
            for name, regularizer in self.regularizers.items()
        }
        return {
            **super().get_config(),
            **{
                name: serialize_initial_value(value) for name, value in self._initial_values.items()
            },
            "learn": list(self.learn),
            "axis": self.axis if isinstance(self.axis, int) else list(self.axis),
            "per_channel": self.per_channel,
            "regularizer": regularizers or None,
            "fused": self.fused,
            **{option.name: getattr(self, option.name) for option in self._OPTIONS},
        }

    @classmethod
    def _get_signature(cls) -> inspect.Signature:
        return constructor.create_signature(cls.PARAMETERS, cls._OPTIONS, cls._LEADING_ARGUMENTS)

    def _get_names(self) -> list[str]:
        return [parameter.name for parameter in self.PARAMETERS]

    def _apply_formula(self, x: Tensor, training: bool, other_inputs: Tensors) -> Tensor:
        """`x` is validated and dense. `other_inputs` override the weights of the same names."""
        formula = StoredFormula(self.get_formula(tuple(x.shape)), self.PARAMETERS)
        inputs = self._read_weights(x) | other_inputs
        return apply_formula(formula, x, inputs, self.learn, bool(training), self.fused)

    def _read_weights(self, x: Tensor) -> Tensors:
        """The weights by name, as tensors that broadcast to `x`."""
        rank = len(x.shape)
        axes = _validation.get_channel_axes(self.axis, tuple(x.shape))
        weights = {name: backend.read_variable(w) for name, w in self._named_weights.items()}
        if axes[0] == rank - len(axes):
            return weights
        index = tuple(slice(None) if axis in axes else None for axis in range(axes[0], rank))
        return {name: w[index] if len(w.shape) else w for name, w in weights.items()}

    def _validate_input(self, x: Tensor) -> None:
        _validation.validate_float_dtype(get_dtype_name(x), "The dtype of the input")
        self._get_weight_shape(tuple(x.shape))

    def _get_weight_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """The shape of a weight for this input, which must be that of the existing ones."""
        if any(isinstance(size, list | tuple | dict) for size in input_shape):
            raise ValueError(f"The input must be a single tensor. Received: shapes {input_shape}")
        axes = _validation.get_channel_axes(self.axis, tuple(input_shape))
        sizes: Any = [input_shape[axis] for axis in axes] if self.per_channel else []
        if None in sizes:
            raise ValueError(
                f"Layer '{self.name}' has parameters for each channel, so the size of axis "
                f"{self.axis} must be known. Received: an input of shape {tuple(input_shape)}"
            )
        if self._named_weights and sizes != list(self._channel_sizes):
            raise ValueError(
                f"Layer '{self.name}' was built for {tuple(self._channel_sizes)} channels on axis "
                f"{self.axis}. Received: an input of shape {tuple(input_shape)}. "
                f"Create a new `{type(self).__name__}()` for each call site in the model."
            )
        return tuple(sizes)

    def _add_named_weight(self, name: str, array: np.ndarray, **options: Any) -> None:
        self._named_weights[name] = self.add_weight(
            name=name,
            shape=array.shape,
            dtype=array.dtype.name,
            initializer=lambda shape, dtype: keras.ops.convert_to_tensor(array, dtype),
            autocast=False,
            **options,
        )

    def _require_built(self, method: str) -> None:
        if not self.built:
            raise ValueError(
                f"`{method}` needs a built layer, and '{self.name}' is not built. Call it first."
            )
