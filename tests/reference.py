"""Every formula in float64 NumPy, as published. It shares no code with the package.

Each formula also accepts complex arguments, for `differentiate`. NumPy orders complex numbers by
their real parts first, so a comparison selects the same branch as for real arguments.
"""

import numpy as np
from scipy.special import softmax


def _abs(x):
    return np.where(x < 0, -x, x)


def _sigmoid(x):
    decay = np.exp(-_abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-_abs(x)))


def _compute_variance(x, axes, keepdims=False):
    return ((x - x.mean(axes, keepdims=True)) ** 2).mean(axes, keepdims=keepdims)


def repsu(
    x, threshold=0.0, shift=0.0, scale=1.0, power=1.0, mix=0.5, max_value=np.inf, zero_mask=None
):
    """`zero_mask` overrides `x < threshold`, since the gradients ignore the discontinuity."""
    gate = _sigmoid(np.where(x < shift, -1, 1) * (_abs(x - shift) / scale) ** power)
    repsku = (x - threshold) * gate
    repshu = 2 * x - repsku
    y = mix * repshu + (1 - mix) * repsku
    return np.minimum(np.where(x < threshold if zero_mask is None else zero_mask, 0, y), max_value)


def pswish(x, sharpness=1.0):
    return x * _sigmoid(sharpness * x)


def pmish(x, sharpness=1.0):
    return x * np.tanh(_softplus(sharpness * x) / sharpness)


def psi(t):
    return np.log1p(t) - t / (1 + t)


def pasa_parts(x, variant, **p):
    """Returns the mixing weights and the branches, each stacked on a last axis."""
    v = np.clip(p["noise_variance"], 0.01, 100)
    if variant == "pasa":
        signal, noise = p["mean_abs"], np.sqrt(v)
        e1, e3 = -p["lambda1"] * (x - p["mu1"]) ** 2, -(x**2) / (2 * v) - np.log(v)
    else:
        signal = psi(p["lambda3"] * np.maximum(p["local_entropy"], 0.01))
        noise = np.sqrt(v) * np.exp(signal / 2)
        e1 = -p["lambda1"] * (x - p["mu1"]) ** 2 / 2
        e3 = -(x**2) / (2 * v) - np.log(v) / 2 - signal / 2
    sigmoid = _sigmoid((p["alpha0"] + p["alpha1"] * np.tanh(p["kappa"] * signal)) * x)
    linear = x / (1 + _abs(x) / p["tau"])
    branches = (sigmoid, linear, np.tanh(1.4 * x / (p["beta"] * noise)))
    if variant == "gated":
        gate = _sigmoid(2.8 * (x / (p["beta"] * noise) - 1))
        branches = (x * sigmoid, np.maximum(x - linear, 0), x * gate)
    evidence = [e / p["temperature"] for e in (e1, -_abs(x) / p["tau_lin"], e3)]
    return softmax(np.stack(evidence, -1), -1), np.stack(branches, -1)


def pasa(x, variant, **p):
    weights, branches = pasa_parts(x, variant, **p)
    return (weights * branches).sum(-1)


def local_variance(x, spatial_axes):
    axes = [axis for axis in spatial_axes if x.shape[axis] > 1]
    padded = np.pad(x, [(1, 1) if axis in axes else (0, 0) for axis in range(x.ndim)], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, [3] * len(axes), axes)
    return _compute_variance(windows, tuple(range(x.ndim, windows.ndim)))


def compute_statistics(x, spatial_axes):
    has_window = any(x.shape[axis] > 1 for axis in spatial_axes)
    return {
        "noise_variance": x.var(),
        "local_entropy": local_variance(x, spatial_axes).mean() if has_window else x.var(),
        "mean_abs": np.abs(x).mean(),
    }


def norm(x, spatial_axes, gamma=1.0, beta=0.0, sensitivity=0.01, epsilon=1e-5):
    m, v = x.mean(spatial_axes, keepdims=True), _compute_variance(x, spatial_axes, keepdims=True)
    e = local_variance(x, spatial_axes).mean(spatial_axes, keepdims=True)
    d = np.sqrt(v + epsilon) * np.exp(psi(np.clip(sensitivity, 0.001, 1) * e / (v + epsilon)) / 2)
    return gamma * (x - m) / (d + epsilon) + beta


def adaptive(x, spatial_axes, function=pmish, **p):
    """Without `spatial_axes`, the sample statistics are those of a standard normal input."""
    mean = x.mean(spatial_axes, keepdims=True) if spatial_axes else 0
    variance = _compute_variance(x, spatial_axes, keepdims=True) if spatial_axes else 1
    u, v = np.tanh(mean), (variance - 1) / (variance + 1)
    z = x + p["offset"] + p["offset_from_mean"] * u + p["offset_from_variance"] * v
    gain = p["gain"] * 2 * _sigmoid(p["gain_from_mean"] * u + p["gain_from_variance"] * v)
    return gain * (function(z) + p["slope"] * z * _sigmoid(-z))


def decode_parameter(parameter, initial_value, offset):
    """Returns the value that a parameter's two stored weights represent."""
    offset = parameter.offset_multiplier * offset
    if parameter.is_positive:
        factor = parameter.max_scale_factor
        value = initial_value * factor ** np.tanh(offset / np.log(factor))
    else:
        value = initial_value + offset
    return np.clip(value, *parameter.limits) if parameter.limits else value


def differentiate(function, point, direction=1.0, step=1e-100):
    """Returns a directional derivative by the complex-step method.

    It subtracts nothing, so `step` can be too small to cross a discontinuity, and the result has
    float64's precision at any magnitude. At a kink it is the one-sided derivative.
    """
    return np.imag(function(point + 1j * step * direction)) / step


def estimate_gradient(function, point, step=1e-6):
    """Returns the gradient of a scalar function by central differences."""
    point = np.asarray(point, "float64")
    deltas = (step * np.eye(1, point.size, k).reshape(point.shape) for k in range(point.size))
    slopes = [(function(point + delta) - function(point - delta)) / (2 * step) for delta in deltas]
    return np.reshape(slopes, point.shape)
