"""The generated CPU kernels, on NumPy arrays."""

import os
import threading
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from keras_repsu._execution import Formula
from keras_repsu._execution.kernels.cpu import run_pass, threads
from keras_repsu._execution.passes import trace_backward, trace_forward
from keras_repsu._formulas.norm import NormFormula
from tests import reference
from tests.paths import spy_on_kernels
from tests.utils import random_normal, require_backend

pytestmark = require_backend("jax")  # The same on every backend, so they run once.


@dataclass(frozen=True)
class ScaledFormula(Formula):
    op: str = "stop_gradient"

    def compute(self, ops, x, inputs):
        return (x if self.op == "stop_gradient" else getattr(ops, self.op)(x)) * inputs["factor"]


@dataclass(frozen=True)
class MaximumFormula(Formula):
    def compute(self, ops, x, inputs):
        return ops.maximum(inputs["factor"], x) + ops.minimum(0.0, -x)


def run_kernel(pass_, *arguments, output=None, thread_limit=0):
    x = arguments[0]
    output = np.empty_like(x) if output is None else output
    with spy_on_kernels() as kernel_calls:
        results = run_pass(pass_, x.dtype.name, arguments, lambda: output, thread_limit)
    assert kernel_calls.called
    return results


def run_forward(formula, x, factor=1.0):
    return run_kernel(trace_forward(formula, ("factor",)), x, np.array(factor, "float32"))[0]


def get_product_backward():
    return trace_backward(trace_forward(ScaledFormula(), ("factor",)), (0, 1))


SMALL_AND_LARGE = np.concatenate([np.logspace(-30, 1.9, 50_000), -np.logspace(-30, 1.9, 50_000)])
EXACT_FUNCTIONS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sigmoid": special.expit,
    "softplus": special.softplus,
    "tanh": np.tanh,
    "erf": special.erf,
    "sign": np.sign,
    "relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize(
    ("op", "points", "relative_tolerance"),
    [
        ("exp", np.linspace(-87, 88, 100_001), 3e-7),
        ("log", np.logspace(-44, 38, 100_001), 3e-7),
        ("sigmoid", np.linspace(-87, 100, 100_001), 4e-7),
        ("log1p", SMALL_AND_LARGE[SMALL_AND_LARGE > -1], 6e-7),
        *((op, SMALL_AND_LARGE, 8e-7) for op in ("expm1", "softplus", "tanh", "erf")),
    ],
)
def test_series_has_small_relative_error(op, points, relative_tolerance):
    x = np.float32(points)
    expected = EXACT_FUNCTIONS[op](np.float64(x))
    np.testing.assert_allclose(run_forward(ScaledFormula(op), x), expected, relative_tolerance)


@pytest.mark.parametrize("op", EXACT_FUNCTIONS)
def test_special_values_equal_numpy(op):
    x = np.float32([-np.inf, -1e30, -1, 0, 1e30, np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = EXACT_FUNCTIONS[op](np.float64(x)).astype("float32")
    np.testing.assert_allclose(run_forward(ScaledFormula(op), x), expected, 5e-7)


def test_maximum_propagates_nan_from_either_operand():
    assert np.isnan(run_forward(MaximumFormula(), np.float32([np.nan]))).all()
    assert np.isnan(run_forward(MaximumFormula(), np.float32([1]), np.nan)).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_rounded_as_in_numpy(dtype):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        expected = (x.astype("float32") * np.float32(1.5)).astype(dtype)
    actual = run_forward(ScaledFormula(), x, 1.5)
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


def draw_shape(rng, min_rank, max_size):
    sizes = [1, 2, 3, 7, 16, 32, 45, 129, 1000]
    while np.prod(shape := rng.choice(sizes, rng.integers(min_rank, 6))) > max_size:
        pass
    return tuple(shape.tolist())


@pytest.mark.parametrize("seed", range(150))
def test_any_broadcast_pattern_and_thread_count(seed):
    rng = np.random.default_rng(seed)
    shape = draw_shape(rng, 1, 3e6)
    summed_axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.6))
    x, upstream = random_normal(shape, 1), random_normal(shape, 2)
    factor = random_normal([1 if a in summed_axes else size for a, size in enumerate(shape)], 3)
    guarded = np.full(x.size + 64, 7.0, "float32")
    arguments = get_product_backward(), x, factor, upstream

    dx, total = run_kernel(*arguments, output=guarded[32:-32].reshape(shape), thread_limit=3)
    np.testing.assert_array_equal(dx, upstream * factor)
    assert (guarded[np.r_[:32, -32:0]] == 7).all()
    terms = np.float64(upstream) * x
    error = np.abs(total - terms.sum(summed_axes, keepdims=True))
    assert (error <= 1e-6 * np.abs(terms).sum(summed_axes, keepdims=True)).all()
    np.testing.assert_array_equal(run_kernel(*arguments, thread_limit=1)[1], total)


@pytest.mark.parametrize("seed", range(30))
def test_stencil_with_per_sample_sums_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    while len(shape := draw_shape(rng, 3, 6e5)) > 4 or np.prod(shape) < 50:
        pass
    formula = NormFormula.from_shape(shape, int(rng.integers(1, len(shape))), 1e-5)
    forward = trace_forward(formula, ("gamma", "beta", "sensitivity"))
    x, upstream, direction = (random_normal(shape, index) for index in range(3))
    x = x + np.indices(shape).sum(0, "float32") % 2 * 8  # No variance is near zero.
    parameters = [np.array(value, "float32") for value in (1.5, 0.5, 0.7)]

    def compute_reference(x):
        return reference.norm(np.float64(x), formula.spatial_axes, *parameters)

    np.testing.assert_allclose(
        run_kernel(forward, x, *parameters)[0], compute_reference(x), 0, 1e-5
    )
    (dx,) = run_kernel(trace_backward(forward, (0,)), x, *parameters, upstream)
    step = 1e-6 * np.float64(direction)
    terms = (compute_reference(x + step) - compute_reference(x - step)) / 2e-6 * upstream
    for sample in range(len(x)):
        error = np.sum(np.float64(dx[sample]) * direction[sample]) - terms[sample].sum()
        assert abs(error) <= 1e-5 * (1 + np.linalg.norm(terms[sample]))


def test_mismatched_arrays_raise():
    x, backward = random_normal((4, 3)), get_product_backward()
    with pytest.raises(ValueError, match="gradient must have the input's shape"):
        run_kernel(backward, x, x[0], x[:2])
    with pytest.raises(ValueError, match="parameters must be float32"):
        run_kernel(backward, x, x[0].view("int32"), x)
    with pytest.raises(ValueError, match="must broadcast"):
        run_kernel(backward, x[:1], x, x[:1])


@pytest.mark.parametrize(
    ("setting", "argument", "expected"),
    [("1", 0, 1), ("2,1", 0, 2), ("", 0, 3), ("1", 2, 2), ("x", 9, 3)],
)
def test_thread_count(setting, argument, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    barrier, thread_ids = threading.Barrier(expected, timeout=30), set()

    def run_task():
        thread_ids.add(threading.get_ident())
        barrier.wait()

    threads.run_tasks(run_task, [()] * 12, argument)
    assert len(thread_ids) == expected
