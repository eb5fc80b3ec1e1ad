"""The base of the activations, and the extension point."""

import inspect
from typing import Any

import keras
import numpy as np

from keras_repsu._execution import Formula, backend, compute_portably
from keras_repsu._formulas.custom import create_custom_formula
from keras_repsu._types import Ops, Shape, Tensor
from keras_repsu.layers.base import LearnableLayer


class LearnableActivation(LearnableLayer):
    """The base of every activation here. Subclass it to define your own.

    A subclass lists its `PARAMETERS`, and defines the static method
    `compute_activation(ops, x, **parameters)`, where `ops` has the elementwise functions of
    `keras.ops`. Its constructor, config, storage and backward pass are derived. The constructor
    takes each parameter's initial value (a number, a per-channel array or a Keras initializer),
    and then these arguments, which mean the same for every layer.

    Args:
        learn: The names of the parameters that train.
        axis: The channel axis, or a tuple of axes. Weights never depend on other axes' sizes.
        per_channel: `False` gives one value of each parameter for the whole layer.
        regularizer: A Keras regularizer, or a dict of them by parameter name. It acts on the
            offset from the initial value, and so pulls toward the initial function.
        fused: `False` always selects the portable path, which is slower and gives the same result.
        **kwargs: The arguments of any Keras layer.

    Example:

    ```python
    @keras.saving.register_keras_serializable()
    class Snake(LearnableActivation):
        PARAMETERS = (Parameter("frequency", initial_value=1.0, is_positive=True),)

        @staticmethod
        def compute_activation(ops, x, frequency):
            return x + ops.square(ops.sin(frequency * x)) / frequency


    Snake(frequency=2.0)(keras.random.normal((2, 4)))
    ```
    """

    @staticmethod
    def compute_activation(ops: Ops, x: Tensor, **parameters: Tensor) -> Tensor:
        """Returns the output for `x`, elementwise. It must depend on its arguments alone."""
        raise NotImplementedError

    def get_formula(self, shape: Shape) -> Formula:
        return self._custom_formula

    def build(self, input_shape: Shape) -> None:
        cls = type(self)
        if cls.get_formula is LearnableActivation.get_formula:
            self._validate_compute_activation()
            # Here and not in `call`, where `torch.compile` would interpret the tracer itself.
            self._custom_formula = create_custom_formula(
                cls.__name__, cls.compute_activation, tuple(self._get_names())
            )
        elif cls.compute_activation is not LearnableActivation.compute_activation:
            raise TypeError(
                "A class with `compute_activation` must derive from `LearnableActivation`, not "
                f"from a layer with a formula of its own. Received: `{cls.__name__}`"
            )
        super().build(input_shape)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        self._validate_input(inputs)
        return backend.apply_to_dense(
            lambda x, _: self._apply_formula(x, training, {}), inputs, None, pad=False
        )

    def get_statistics(self) -> dict[str, np.ndarray]:
        """Returns the running statistics, by name."""
        return {}

    def curves(self, points: Any, **values: Any) -> np.ndarray:
        """Returns each channel's output at some inputs, with the shape `(points, channels)`.

        `values` override the layer's parameters, and may have another number of channels.
        """
        self._require_built("curves")
        formula = self.get_formula((None, None))
        return keras.ops.convert_to_numpy(self._evaluate_on_points(formula, points, values))

    def _evaluate_on_points(self, formula: Formula, points: Any, overrides: dict[str, Any]) -> Any:
        values = self.get_parameters() | self.get_statistics() | overrides
        inputs = {
            name: keras.ops.convert_to_tensor(np.ravel(value), "float32")
            for name, value in values.items()
        }
        x = keras.ops.convert_to_tensor(np.reshape(points, (-1, 1)), "float32")
        return compute_portably(formula, x, inputs)

    def _validate_compute_activation(self) -> None:
        function, names = type(self).compute_activation, self._get_names()
        rule = (
            f"`{type(self).__name__}` must define the static method "
            f"`compute_activation({', '.join(['ops', 'x', *names])})`."
        )
        if function is LearnableActivation.compute_activation:
            raise TypeError(f"{rule} It defines none.")
        try:
            inspect.signature(function).bind(None, None, **dict.fromkeys(names))
        except TypeError as error:
            received = f"compute_activation{inspect.signature(function)}"
            raise TypeError(f"{rule} Received: `{received}`") from error
