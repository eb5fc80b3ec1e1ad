"""The papers' equations op by op in `keras.ops`: the baseline for the fused layers.

Each has the same per-channel trainable parameters as its namesake. None is slowed on purpose.
"""

from typing import Any

import keras
from keras import ops

import keras_repsu


class NaiveLayer(keras.layers.Layer):
    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis
        self.fused_class = getattr(keras_repsu, type(self).__name__)

    def build(self, shape: tuple[int, ...]) -> None:
        axis = self.axis % len(shape)
        self.spatial_axes = tuple(a for a in range(1, len(shape)) if a != axis)
        weight_shape = (shape[axis],) + (1,) * (len(shape) - axis - 1)
        self.parameter_weights = [
            self.add_constant_weight(
                () if parameter.is_shared else weight_shape, parameter.initial_value
            )
            for parameter in self.fused_class.PARAMETERS
            if parameter.is_trainable
        ]

    def add_constant_weight(
        self, shape: tuple[int, ...], initial_value: float, **options: Any
    ) -> keras.Variable:
        return self.add_weight(shape, keras.initializers.Constant(initial_value), **options)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def read_parameters(self) -> list[Any]:
        return [ops.cast(weight.value, self.compute_dtype) for weight in self.parameter_weights]

    def compute_local_variance(self, x: Any) -> Any:
        # TensorFlow pools only channels-last on a CPU; torch reflect-pads it only at rank 4.
        pooling_axes = {"tensorflow": -1, "torch": self.axis if len(x.shape) == 4 else 1}
        axis = pooling_axes.get(keras.config.backend(), self.axis)
        x = x if axis == self.axis else ops.moveaxis(x, self.axis, axis)
        padding = [(1, 1)] * len(x.shape)
        padding[0] = padding[axis] = (0, 0)
        padded = ops.pad(x, padding, mode="reflect")

        def compute_local_mean(values: Any) -> Any:
            data_format = "channels_first" if axis == 1 else "channels_last"
            return ops.average_pool(values, 3, 1, data_format=data_format)

        variance = compute_local_mean(padded * padded) - ops.square(compute_local_mean(padded))
        return variance if axis == self.axis else ops.moveaxis(variance, axis, self.axis)


def compute_psi(t: Any) -> Any:
    return ops.log1p(t) - t / (1 + t)


class RePSU(NaiveLayer):
    """The power is the paper's fixed 1, so the sigmoid needs no `sign`, `abs` or `power`."""

    def call(self, x: Any) -> Any:
        threshold, shift, scale, *mix = self.read_parameters()
        gated_input = (x - threshold) * ops.sigmoid((x - shift) / scale)
        return ops.where(x < threshold, ops.zeros_like(x), self.mix_branches(x, gated_input, *mix))

    def mix_branches(self, x: Any, gated_input: Any, *mix: Any) -> Any:
        return mix[0] * (2 * x - gated_input) + (1 - mix[0]) * gated_input


class RePSKU(RePSU):
    def mix_branches(self, x: Any, gated_input: Any, *mix: Any) -> Any:
        return gated_input


class RePSHU(RePSU):
    def mix_branches(self, x: Any, gated_input: Any, *mix: Any) -> Any:
        return 2 * x - gated_input


class PSwish(NaiveLayer):
    def call(self, x: Any) -> Any:
        (sharpness,) = self.read_parameters()
        return x * ops.sigmoid(sharpness * x)


class PMish(PSwish):
    def call(self, x: Any) -> Any:
        (sharpness,) = self.read_parameters()
        return x * ops.tanh(ops.softplus(sharpness * x) / sharpness)


class BayesianPASA(NaiveLayer):
    def build(self, shape: tuple[int, ...]) -> None:
        super().build(shape)
        self.running_statistics = [
            self.add_constant_weight((), initial_value, trainable=False, autocast=False)
            for initial_value in self.fused_class.STATISTICS.values()
        ]

    def call(self, x: Any, training: bool = False) -> Any:
        if training:
            values = ops.cast(ops.stop_gradient(x), "float32")
            batch_statistics = (ops.var(values), self.compute_second_statistic(values))
            for statistic, value in zip(self.running_statistics, batch_statistics, strict=True):
                statistic.assign(0.99 * statistic.value + 0.01 * value)
        variance, second = (
            ops.cast(statistic.value, x.dtype) for statistic in self.running_statistics
        )
        alpha0, alpha1, kappa, temperature = self.read_parameters()
        signal, noise, first, third = self.compute_evidence(
            x, ops.clip(variance, 0.01, 100), second
        )
        s = ops.sigmoid((alpha0 + alpha1 * ops.tanh(kappa * signal)) * x)
        f1, f2, f3 = self.compute_branches(x, s, x / (1 + ops.abs(x) / 5), 1.4 * x / noise)
        # A softmax over three elements is far faster on the first axis than on the last.
        evidence = ops.stack([first, -ops.abs(x) / 2, third]) / temperature
        if len(evidence.shape) > 5:  # exceeds the maximum rank of TensorFlow's softmax
            w = ops.reshape(ops.softmax(ops.reshape(evidence, (3, -1)), 0), ops.shape(evidence))
        else:
            w = ops.softmax(evidence, axis=0)
        w1, w2, w3 = ops.unstack(w)
        return w1 * f1 + w2 * f2 + w3 * f3

    def compute_second_statistic(self, x: Any) -> Any:
        return ops.mean(self.compute_local_variance(x)) if self.spatial_axes else ops.var(x)

    def compute_evidence(self, x: Any, v: Any, entropy: Any) -> tuple[Any, ...]:
        p = compute_psi(0.1 * ops.maximum(entropy, 0.01))
        third = -x * x / (2 * v) - ops.log(v) / 2 - p / 2
        return p, ops.sqrt(v) * ops.exp(p / 2), -0.25 * x * x, third

    def compute_branches(self, x: Any, s: Any, linear: Any, scaled: Any) -> tuple[Any, ...]:
        return s, linear, ops.tanh(scaled)


class GatedPASA(BayesianPASA):
    def compute_branches(self, x: Any, s: Any, linear: Any, scaled: Any) -> tuple[Any, ...]:
        return x * s, ops.relu(x - linear), x * (1 + ops.tanh(scaled - 1.4)) / 2


class PASA(BayesianPASA):
    def compute_second_statistic(self, x: Any) -> Any:
        return ops.mean(ops.abs(x))

    def compute_evidence(self, x: Any, v: Any, entropy: Any) -> tuple[Any, ...]:
        return entropy, ops.sqrt(v), -0.5 * x * x, -x * x / (2 * v) - ops.log(v)


class BayesianRLayerNorm(NaiveLayer):
    def call(self, x: Any) -> Any:
        gamma, beta, sensitivity = self.read_parameters()
        mean, variance = ops.moments(x, self.spatial_axes, keepdims=True)
        e = ops.mean(self.compute_local_variance(x), self.spatial_axes, keepdims=True)
        t = ops.clip(sensitivity, 0.001, 1) * e / (variance + 1e-5)
        d = ops.sqrt(variance + 1e-5) * ops.exp(compute_psi(t) / 2)
        return gamma * (x - mean) / (d + 1e-5) + beta


class AdaptiveActivation(NaiveLayer):
    def build(self, shape: tuple[int, ...]) -> None:
        super().build(shape)
        self.uses_statistics = len(shape) >= 4
        # Unused weights would have no gradient.
        for weight in self.parameter_weights[3:]:
            weight.trainable = self.uses_statistics

    def call(self, x: Any) -> Any:
        offset, gain, slope, a, b, c, d = self.read_parameters()
        if self.uses_statistics:
            mean, variance = ops.moments(x, self.spatial_axes, keepdims=True)
            u, v = ops.tanh(mean), (variance - 1) / (variance + 1)
            offset, gain = offset + a * u + b * v, gain * 2 * ops.sigmoid(c * u + d * v)
        z = x + offset
        return gain * (keras.activations.mish(z) + slope * z * ops.sigmoid(-z))
