"""The elementwise functions of `keras.ops` that are traced as several primitive ops."""

import math
from typing import Any

from keras_repsu._types import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class CompositeOps:
    """Each method has the signature of its namesake in `keras.ops`."""

    def __getattr__(self, op: str) -> Any:
        raise AttributeError(op)

    def zeros_like(self, x: Tensor) -> Tensor:
        return self.full_like(x, 0.0)

    def ones_like(self, x: Tensor) -> Tensor:
        return self.full_like(x, 1.0)

    def absolute(self, x: Tensor) -> Tensor:
        return self.abs(x)

    def true_divide(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.divide(x1, x2)

    def divide_no_nan(self, x1: Tensor, x2: Tensor) -> Tensor:
        is_zero = self.equal(x2, 0.0)
        return self.where(is_zero, 0.0, x1 / self.where(is_zero, 1.0, x2))

    def square(self, x: Tensor) -> Tensor:
        return self.multiply(x, x)

    def rsqrt(self, x: Tensor) -> Tensor:
        return self.reciprocal(self.sqrt(x))

    def clip(self, x: Tensor, x_min: Tensor, x_max: Tensor) -> Tensor:
        return self.minimum(self.maximum(x, x_min), x_max)

    def exp2(self, x: Tensor) -> Tensor:
        return self.exp(x * math.log(2))

    def log2(self, x: Tensor) -> Tensor:
        return self.log(x) * (1 / math.log(2))

    def log10(self, x: Tensor) -> Tensor:
        return self.log(x) * (1 / math.log(10))

    def logaddexp(self, x1: Tensor, x2: Tensor) -> Tensor:
        maximum = self.stop_gradient(self.maximum(x1, x2))
        return maximum + self.log(self.exp(x1 - maximum) + self.exp(x2 - maximum))

    def relu6(self, x: Tensor) -> Tensor:
        return self.where(x >= 6.0, 6.0, self.relu(x))

    def leaky_relu(self, x: Tensor, negative_slope: float = 0.2) -> Tensor:
        return self.where(x < 0.0, x * negative_slope, x)

    def elu(self, x: Tensor, alpha: float = 1.0) -> Tensor:
        return self.where(x > 0.0, x, self.expm1(self.where(x > 0.0, 0.0, x)) * alpha)

    def selu(self, x: Tensor) -> Tensor:
        return self.elu(x, _SELU_ALPHA) * _SELU_SCALE

    def celu(self, x: Tensor, alpha: float = 1.0) -> Tensor:
        return self.where(x > 0.0, x, self.expm1(self.where(x > 0.0, 0.0, x) / alpha) * alpha)

    def silu(self, x: Tensor) -> Tensor:
        return x * self.sigmoid(x)

    def gelu(self, x: Tensor, approximate: bool = True) -> Tensor:
        if approximate:
            return x * self.sigmoid(x * (1 + x * x * 0.044715) * math.sqrt(8 / math.pi))
        return x * (self.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)

    def log_sigmoid(self, x: Tensor) -> Tensor:
        return -self.softplus(-x)

    def softsign(self, x: Tensor) -> Tensor:
        return x / (1 + self.abs(x))

    def squareplus(self, x: Tensor, b: float = 4) -> Tensor:
        return (x + self.sqrt(x * x + b)) * 0.5

    def hard_sigmoid(self, x: Tensor) -> Tensor:
        return self.relu6(x + 3.0) * (1 / 6)

    def hard_silu(self, x: Tensor) -> Tensor:
        return x * self.hard_sigmoid(x)

    def hard_tanh(self, x: Tensor) -> Tensor:
        return self.clip(x, -1.0, 1.0)

    def tanh_shrink(self, x: Tensor) -> Tensor:
        return x - self.tanh(x)

    def soft_shrink(self, x: Tensor, threshold: float = 0.5) -> Tensor:
        return x - self.clip(x, -threshold, threshold)

    def hard_shrink(self, x: Tensor, threshold: float = 0.5) -> Tensor:
        return self.where(self.abs(x) <= threshold, 0.0, x)

    swish, hard_swish = silu, hard_silu
