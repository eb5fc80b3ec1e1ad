"""Every op that the tracer records, and its derived derivative, against NumPy and SciPy."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
from scipy import special

import keras_repsu as kr
from keras_repsu._execution import Formula, apply_formula, backend
from keras_repsu._execution.composite_ops import CompositeOps
from keras_repsu._execution.derivatives import COMPARISONS, DERIVATIVES
from keras_repsu._execution.kernels.cpu import has_kernel
from keras_repsu._execution.passes import trace_forward
from tests.paths import require_path
from tests.utils import assert_close, compute_gradients, enable_x64, random_normal, to_numpy


def compute_elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


UNARY_OPS = {
    **{
        name: getattr(np, name)
        for name in (
            *("negative", "reciprocal", "abs", "absolute", "sqrt", "square", "exp", "exp2"),
            *("expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh"),
            *("tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "sign"),
            *("floor", "ceil", "round", "zeros_like", "ones_like"),
        )
    },
    "erf": special.erf,
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "softplus": special.softplus,
    "rsqrt": lambda x: x**-0.5,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "elu": compute_elu,
    "celu": compute_elu,
    "selu": lambda x: 1.0507009873554805 * compute_elu(x, 1.6732632423543772),
    **dict.fromkeys(("silu", "swish"), lambda x: x * special.expit(x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "softsign": lambda x: x / (1 + abs(x)),
    "squareplus": lambda x: (x + np.hypot(x, 2)) / 2,
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "tanh_shrink": lambda x: x - np.tanh(x),
    "soft_shrink": lambda x: np.sign(x) * np.maximum(abs(x) - 0.5, 0),
    "hard_shrink": lambda x: x * (abs(x) > 0.5),
}
BINARY_OPS = {
    name: getattr(np, name)
    for name in (
        *("add", "subtract", "multiply", "divide", "true_divide", "power", "minimum", "maximum"),
        *("arctan2", "logaddexp", *sorted(COMPARISONS), "logical_and", "logical_or"),
    )
} | {"divide_no_nan": np.divide}
DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "power", "reciprocal"), (0.1, 8)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh", "tan", "log1p"), (-0.9, 0.9)),
    "arccosh": (1.1, 8),
}


@dataclass(frozen=True)
class OpFormula(Formula):
    """Applies the op to `x`, and also to a coefficient, which is computed outside a kernel."""

    op: str

    def compute(self, ops, x, inputs):
        function, p, q = getattr(ops, self.op), inputs["p"], inputs["q"]
        if self.op in BINARY_OPS:
            return x * function(p, q) + p * function(x, q) + q * function(p, x)
        return x * function(p) + q * function(x)


def check_op(op, dtype, tolerance):
    rng, function = np.random.default_rng(0), (UNARY_OPS | BINARY_OPS)[op]
    low, high = DOMAINS.get(op, (-8, 8))
    arrays = [rng.uniform(low, high, shape).astype(dtype) for shape in ((7, 5), (5,), ())]
    if op == "power":
        arrays = [array / 4 for array in arrays]
    upstream = random_normal((7, 5), dtype=dtype)
    reference_ops = type("ReferenceOps", (), {op: staticmethod(function)})

    def compute_reference(x, p, q):
        return OpFormula(op).compute(reference_ops, x, {"p": p, "q": q})

    def compute(x, p, q):
        return apply_formula(OpFormula(op), x, {"p": p, "q": q}, ("p", "q"), training=True)

    tensors = [keras.ops.convert_to_tensor(array, dtype) for array in (*arrays, upstream)]
    arrays = [np.float64(array) for array in arrays]
    assert_close(compute(*tensors[:3]), compute_reference(*arrays), tolerance)
    gradients = compute_gradients(lambda *a: backend.ops.sum(compute(*a) * tensors[3]), tensors[:3])
    for index, gradient in enumerate(gradients):
        direction = random_normal(np.shape(arrays[index]), 1, "float64")
        ahead, behind = (
            compute_reference(*(a + step * direction * (i == index) for i, a in enumerate(arrays)))
            for step in (1e-6, -1e-6)
        )
        terms = (ahead - behind) / 2e-6 * upstream
        error = abs((to_numpy(gradient) * direction).sum() - terms.sum())
        assert error <= max(tolerance, 1e-7) * (1 + abs(terms).sum()), index


def test_every_traced_op_is_tested():
    traced = {*DERIVATIVES, *(name for name in vars(CompositeOps) if not name.startswith("_"))}
    assert traced - {*UNARY_OPS, *BINARY_OPS} == {"where", "clip", "stop_gradient", "logical_not"}
    assert all(hasattr(keras.ops, name) for name in traced)


@pytest.mark.parametrize("op", UNARY_OPS | BINARY_OPS)
def test_op_and_derivative_in_float32(op):
    if has_kernel(trace_forward(OpFormula(op), ("p", "q"))):
        with require_path("kernel"):
            check_op(op, "float32", 1e-5)
    else:
        with kr.force_path("interpreted"), kr.record_paths() as records:
            check_op(op, "float32", 1e-5)
        assert records[0].path != "portable"


@pytest.mark.parametrize("op", UNARY_OPS | BINARY_OPS)
def test_op_and_derivative_in_float64(op):
    with enable_x64(), kr.force_path("interpreted"):
        check_op(op, "float64", 1e-12)


@pytest.mark.parametrize("op", UNARY_OPS)
def test_reference_is_the_function_of_keras(op):
    x = np.linspace(*DOMAINS.get(op, (-8, 8)), 34, dtype="float32")
    assert_close(
        getattr(keras.ops, op)(keras.ops.convert_to_tensor(x)), UNARY_OPS[op](np.float64(x))
    )
