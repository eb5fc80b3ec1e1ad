"""`keras.ops`, with equivalents for the ops that TFLite and tf2onnx convert badly."""

from collections.abc import Callable

import keras

from keras_repsu._execution.namespaces import KerasOps
from keras_repsu._types import Tensor

FLOAT_SCOPE = "keras_repsu_keep_float"
"""`export` leaves the ops under this name in float. Int8 rounds a small variance to zero."""

# Below this magnitude, `log(1 + x)` is less exact than four terms of its series.
_LOG1P_SERIES_LIMIT = 0.03


class ExportOps(KerasOps):
    """For any formula. tf2onnx has no `log1p` or `expm1`, and TFLite's `softplus` overflows."""

    def log1p(self, x: Tensor) -> Tensor:
        # Clipped, since tf2onnx passes an infinity in the unselected branch through.
        t = keras.ops.clip(x, -_LOG1P_SERIES_LIMIT, _LOG1P_SERIES_LIMIT)
        series = t * (1 + t * (-1 / 2 + t * (1 / 3 - t / 4)))
        return keras.ops.where(keras.ops.abs(x) < _LOG1P_SERIES_LIMIT, series, keras.ops.log(1 + x))

    def expm1(self, x: Tensor) -> Tensor:
        return keras.ops.tanh(x * 0.5) * (keras.ops.exp(x) + 1)

    def softplus(self, x: Tensor) -> Tensor:
        # Unlike `-abs(x)`, this minimum gives TensorFlow the right derivative at 0.
        return keras.ops.relu(x) + self.log1p(keras.ops.exp(keras.ops.minimum(x, x * -1.0)))


class TFLiteOps(ExportOps):
    """Fast and exact in int8, on restricted domains. A formula opts in: `get_tflite_variant`."""

    def negative(self, x: Tensor) -> Tensor:
        return x * -1.0  # NEG would stay in float.

    def abs(self, x: Tensor) -> Tensor:
        return keras.ops.relu(x + x) - x  # In int8, ABS takes 20 times as long.

    def relu(self, x: Tensor) -> Tensor:
        return keras.ops.relu(x + x) * 0.5  # Likewise RELU, unless it is fused into another op.

    def minimum(self, x: Tensor, y: Tensor) -> Tensor:
        """Exact where `x` is the smaller. In int8, MINIMUM clips its inputs for all their users."""
        return keras.ops.minimum(x, y) if isinstance(y, float) else x - keras.ops.relu(x - y)

    def reciprocal(self, x: Tensor) -> Tensor:
        """For positive `x`. In int8 these ops are tables, and DIV takes 50 times as long."""
        return keras.ops.exp(keras.ops.log(x) * -1.0)

    def divide(self, x: Tensor, y: Tensor) -> Tensor:
        return x * self.reciprocal(y)

    def log1p(self, x: Tensor) -> Tensor:
        return keras.ops.log(1 + x)

    def softplus(self, x: Tensor) -> Tensor:
        return self.relu(x) + self.log1p(keras.ops.exp(self.negative(self.abs(x))))

    def apply_activation(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        if function is keras.activations.mish:
            return x * keras.ops.tanh(self.softplus(x))
        return self.softplus(x) if function is keras.activations.softplus else function(x)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x
