"""Derives a layer's constructor from its tables of parameters and options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_repsu._execution import MASK
from keras_repsu._formulas.parameter import Parameter, get_initial_values
from keras_repsu._tensor_conversion import is_tensor

# The arguments of `compute_activation`, and the keys of a config and of a weights file.
_RESERVED_NAMES = frozenset(
    {"ops", "x", MASK, "format", "learn", "axis", "per_channel", "regularizer", "fused"}
    | {"name", "dtype", "trainable", "autocast", "activity_regularizer", "kwargs", "self"}
)


class Option(NamedTuple):
    """An argument that is no parameter. The layer has it as an attribute, and in its config."""

    name: str
    default: Any
    validate: Callable[[Any, str], Any]


def validate_parameter_table(parameters: Any) -> None:
    is_valid = isinstance(parameters, tuple) and all(isinstance(p, Parameter) for p in parameters)
    if not is_valid:
        raise TypeError(
            "`PARAMETERS` must be a tuple of `Parameter`s, with a trailing comma if there is one. "
            f"Received: PARAMETERS={parameters!r}"
        )
    weight_names = [name for p in parameters for name in (p.name, p.initial_weight_name)]
    for name in weight_names:
        if name in _RESERVED_NAMES or weight_names.count(name) > 1:
            raise ValueError(
                f"The names in `PARAMETERS` must be unique, and not among "
                f"{sorted(_RESERVED_NAMES)}. Received: {name!r}"
            )


def create_signature(
    parameters: Sequence[Parameter], options: Sequence[Option], leading_names: Sequence[str]
) -> inspect.Signature:
    """`leading_names` come first, and the other arguments follow in their default order."""
    defaults = get_initial_values(parameters) | {
        "learn": tuple(parameter.name for parameter in parameters if parameter.is_trainable),
        "axis": -1,
        "per_channel": True,
    }
    defaults |= {option.name: option.default for option in options}
    argument = inspect.Parameter
    positional_arguments = (
        argument(name, argument.POSITIONAL_OR_KEYWORD, default=defaults[name])
        for name in dict.fromkeys([*leading_names, *defaults])
    )
    return inspect.Signature(
        [
            *positional_arguments,
            argument("regularizer", argument.KEYWORD_ONLY, default=None),
            argument("fused", argument.KEYWORD_ONLY, default=True),
            argument("kwargs", argument.VAR_KEYWORD),
        ]
    )


class ConstructorSignature:
    """As `__signature__`, it shows the derived constructor to `help` and `inspect.signature`."""

    def __get__(self, instance: Any, owner: Any) -> inspect.Signature:
        defining_class = next(cls for cls in owner.__mro__ if "__init__" in vars(cls))
        if instance is not None or "__signature__" not in vars(defining_class):
            raise AttributeError("__signature__")
        return owner._get_signature()


def check_not_called_as_function(class_name: str, args: Sequence[Any], kwargs: Any) -> None:
    """Keras takes a class as an `activation`, and then calls the constructor with the input."""
    if len(args) == 1 and not kwargs:
        is_input = is_tensor(args[0]) or keras.backend.is_keras_tensor(args[0])
        if is_input and len(args[0].shape) >= 2:
            raise TypeError(
                f"`{class_name}` is a class, and was called with an input tensor of shape "
                f"{tuple(args[0].shape)}. Create the layer first: `activation={class_name}()`, "
                f"or `{class_name}()(x)`."
            )


def validate_names(value: Any, argument: str, allowed_names: Sequence[str]) -> tuple[str, ...]:
    """Returns the names in the order of `allowed_names`."""
    names = [value] if isinstance(value, str) else value
    is_collection = isinstance(names, list | tuple | set | frozenset)
    if not is_collection or any(name not in allowed_names for name in names):
        raise ValueError(
            f"`{argument}` must name parameters among {tuple(allowed_names)}. Received: {value!r}"
        )
    return tuple(name for name in allowed_names if name in names)


def validate_regularizers(regularizer: Any, trainable_names: Sequence[str]) -> dict[str, Any]:
    if regularizer is None:
        return {}
    if not isinstance(regularizer, Mapping) or "class_name" in regularizer:
        regularizer = dict.fromkeys(trainable_names, regularizer)
    validate_names(list(regularizer), "regularizer", trainable_names)
    try:
        return {name: keras.regularizers.get(value) for name, value in regularizer.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`regularizer` must be a Keras regularizer. Received: {regularizer!r}"
        ) from error
