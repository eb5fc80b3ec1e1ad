"""The primitive ops as LLVM vector instructions. An op that is not here has no kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from llvmlite import ir

_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23
_BITS_OF_SQRT_HALF = 0x3F3504F3
_SMALLEST_NORMAL = 2.0**-126
# Adding this to a float32 rounds it to an integer, which is then in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
# ln 2 in two parts. The first is short, so its product with an exponent is exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = math.log(2) - _LN2_HEAD
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


@dataclass(frozen=True, eq=False)
class Vector:
    """Some float32 lanes, or the result of comparing them."""

    ops: VectorOps
    value: ir.Value

    def __add__(self, other: Operand) -> Vector:
        return self.ops.add(self, other)

    def __sub__(self, other: Operand) -> Vector:
        return self.ops.subtract(self, other)

    def __rsub__(self, other: Operand) -> Vector:
        return self.ops.subtract(other, self)

    def __mul__(self, other: Operand) -> Vector:
        return self.ops.multiply(self, other)

    def __truediv__(self, other: Operand) -> Vector:
        return self.ops.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Vector:
        return self.ops.divide(other, self)

    def __neg__(self) -> Vector:
        return self.ops.negative(self)

    def __lt__(self, other: Operand) -> Vector:
        return self.ops.less(self, other)

    def __gt__(self, other: Operand) -> Vector:
        return self.ops.greater(self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Vector | float
_BinaryOp = Callable[["VectorOps", Operand, Operand], Vector]


def _define_arithmetic(instruction: str) -> _BinaryOp:
    def emit(ops: VectorOps, a: Operand, b: Operand) -> Vector:
        operands = ops.get_value(a), ops.get_value(b)
        return Vector(ops, getattr(ops.builder, instruction)(*operands, flags=["contract"]))

    return emit


def _define_comparison(relation: str) -> _BinaryOp:
    def emit(ops: VectorOps, a: Operand, b: Operand) -> Vector:
        compare = ops.builder.fcmp_unordered if relation == "!=" else ops.builder.fcmp_ordered
        return Vector(ops, compare(relation, ops.get_value(a), ops.get_value(b)))

    return emit


def _define_intrinsic(name: str) -> Callable[[VectorOps, Vector], Vector]:
    def emit(ops: VectorOps, x: Vector) -> Vector:
        module, full_name = ops.builder.module, f"llvm.{name}.v{ops.lanes}f32"
        function = module.globals.get(full_name) or ir.Function(
            module, ir.FunctionType(x.value.type, [x.value.type]), full_name
        )
        return Vector(ops, ops.builder.call(function, [x.value]))

    return emit


class VectorOps:
    """LLVM has no vector `exp` or `log`, so they are series here, accurate to a few ulps."""

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes
        self._floats = ir.VectorType(ir.FloatType(), lanes)
        self._ints = ir.VectorType(ir.IntType(32), lanes)

    def load(self, address: ir.Value, dtype: str) -> Vector:
        """Reads consecutive elements of a Keras dtype, as float32."""
        build = self.builder
        value = build.load(self._cast_to_pointer(address, dtype), align=1)
        if dtype == "float16":
            value = build.fpext(value, self._floats)
        elif dtype == "bfloat16":
            return self._from_bits(build.shl(build.zext(value, self._ints), self._splat(16)))
        return Vector(self, value)

    def store(self, x: Vector, address: ir.Value, dtype: str) -> None:
        build, pointer, value = self.builder, self._cast_to_pointer(address, dtype), x.value
        if dtype == "float16":
            value = build.fptrunc(value, pointer.type.pointee)
        elif dtype == "bfloat16":
            # Round to nearest, ties to even. A NaN's payload must not carry into its sign.
            bits = self._to_bits(self.where(self.equal(x, x), x, math.nan))
            is_odd = build.and_(build.lshr(bits, self._splat(16)), self._splat(1))
            bits = build.add(bits, build.add(is_odd, self._splat(0x7FFF)))
            value = build.trunc(build.lshr(bits, self._splat(16)), pointer.type.pointee)
        build.store(value, pointer, align=1)

    def constant(self, number: float) -> Vector:
        return Vector(self, self.get_value(number))

    def get_value(self, x: Operand) -> ir.Value:
        return x.value if isinstance(x, Vector) else self._floats([float(x)] * self.lanes)

    add, subtract = _define_arithmetic("fadd"), _define_arithmetic("fsub")
    multiply, divide = _define_arithmetic("fmul"), _define_arithmetic("fdiv")
    less, less_equal = _define_comparison("<"), _define_comparison("<=")
    greater, greater_equal = _define_comparison(">"), _define_comparison(">=")
    equal, not_equal = _define_comparison("=="), _define_comparison("!=")
    abs, sqrt = _define_intrinsic("fabs"), _define_intrinsic("sqrt")
    floor, ceil = _define_intrinsic("floor"), _define_intrinsic("ceil")
    round = _define_intrinsic("roundeven")

    def logical_and(self, a: Vector, b: Vector) -> Vector:
        return Vector(self, self.builder.and_(self._as_condition(a), self._as_condition(b)))

    def logical_or(self, a: Vector, b: Vector) -> Vector:
        return Vector(self, self.builder.or_(self._as_condition(a), self._as_condition(b)))

    def logical_not(self, x: Vector) -> Vector:
        return Vector(self, self.builder.not_(self._as_condition(x)))

    def where(self, condition: Vector, a: Operand, b: Operand) -> Vector:
        branches = self.get_value(a), self.get_value(b)
        return Vector(self, self.builder.select(self._as_condition(condition), *branches))

    def stop_gradient(self, x: Vector) -> Vector:
        return x

    def broadcast_like(self, x: Vector, like: Vector) -> Vector:
        return x

    def negative(self, x: Vector) -> Vector:
        return Vector(self, self.builder.fneg(x.value))

    def reciprocal(self, x: Vector) -> Vector:
        return 1 / x

    def minimum(self, a: Vector, b: Operand) -> Vector:
        return self._propagate_nan(self.where(a > b, b, a), b)

    def maximum(self, a: Vector, b: Operand) -> Vector:
        return self._propagate_nan(self.where(a < b, b, a), b)

    def relu(self, x: Vector) -> Vector:
        return self.maximum(x, 0.0)

    def sign(self, x: Vector) -> Vector:
        return self.where(x > 0, 1.0, self.where(x < 0, -1.0, x))

    def exp(self, x: Vector) -> Vector:
        # At these bounds the power of two has the bits of 0 and of infinity.
        power_of_two, remainder = self._reduce_exponent(x, -88.0, 89.0)
        return _evaluate_polynomial(remainder, _list_exp_coefficients(0, 7)) * power_of_two

    def expm1(self, x: Vector) -> Vector:
        return self.where(x > 88.0, self.exp(x), self._compute_expm1(x, 88.0))

    def log(self, x: Vector) -> Vector:
        is_subnormal = x < _SMALLEST_NORMAL
        logarithm = self._compute_log(self.where(is_subnormal, x * 2.0**_MANTISSA_BITS, x))
        logarithm = logarithm - self.where(is_subnormal, _MANTISSA_BITS * math.log(2), 0.0)
        special = self.where(x < 0, math.nan, self.where(self.equal(x, 0.0), -math.inf, x))
        return self.where(self.logical_and(x > 0, x < math.inf), logarithm, special)

    def log1p(self, x: Vector) -> Vector:
        return self.where(self.abs(x) < 0.25, _compute_log_ratio(x / (x + 2), 4), self.log(1 + x))

    def softplus(self, x: Vector) -> Vector:
        decay = self.exp(-self.abs(x))
        return self.relu(x) + _compute_log_ratio(decay / (decay + 2), 7)

    def sigmoid(self, x: Vector) -> Vector:
        return 1 / (1 + self.exp(-x))

    def tanh(self, x: Vector) -> Vector:
        growth = self._compute_expm1(x + x, 40.0)
        return growth / (growth + 2)

    def erf(self, x: Vector) -> Vector:
        square, t = x * x, 1 / (1 + self.abs(x) * _ERF_SCALE)
        magnitude = 1 - t * _evaluate_polynomial(t, _ERF_COEFFICIENTS) * self.exp(-square)
        taylor = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(7)]
        near_zero = x * _evaluate_polynomial(-square, taylor)
        return self.where(square < 0.4, near_zero, self.where(x < 0, -magnitude, magnitude))

    def _propagate_nan(self, result: Vector, operand: Operand) -> Vector:
        if not isinstance(operand, Vector) or isinstance(operand.value, ir.Constant):
            return result
        is_nan = self.builder.sext(self.not_equal(operand, operand).value, self._ints)
        return self._from_bits(self.builder.or_(self._to_bits(result), is_nan))

    def _as_condition(self, x: Vector) -> ir.Value:
        """A comparison of coefficients arrives as a coefficient of 0 or 1."""
        return self.not_equal(x, 0.0).value if x.value.type == self._floats else x.value

    def _reduce_exponent(self, x: Vector, low: float, high: float) -> tuple[Vector, Vector]:
        """Returns `2**k` and `r`, where `x`, clipped to the bounds, is `k * log(2) + r`."""
        x = self.minimum(self.maximum(x, low), high)
        rounded = x * math.log2(math.e) + (_ROUNDER + _EXPONENT_BIAS)
        exponent = rounded - (_ROUNDER + _EXPONENT_BIAS)
        power_of_two = self.builder.shl(self._to_bits(rounded), self._splat(_MANTISSA_BITS))
        return self._from_bits(power_of_two), x - exponent * _LN2_HEAD - exponent * _LN2_TAIL

    def _compute_expm1(self, x: Vector, bound: float) -> Vector:
        power_of_two, remainder = self._reduce_exponent(x, -bound, bound)
        series = _evaluate_polynomial(remainder, _list_exp_coefficients(1, 7))
        return series * (remainder * power_of_two) + (power_of_two - 1)

    def _compute_log(self, x: Vector) -> Vector:
        """The logarithm of a positive, normal number."""
        build, bits, shift = self.builder, self._to_bits(x), self._splat(_MANTISSA_BITS)
        exponent = build.ashr(build.sub(bits, self._splat(_BITS_OF_SQRT_HALF)), shift)
        mantissa = self._from_bits(build.sub(bits, build.shl(exponent, shift)))
        series = _compute_log_ratio((mantissa - 1) / (mantissa + 1), 4)
        return Vector(self, build.sitofp(exponent, self._floats)) * math.log(2) + series

    def _splat(self, number: int) -> ir.Value:
        return self._ints([number] * self.lanes)

    def _to_bits(self, x: Vector) -> ir.Value:
        return self.builder.bitcast(x.value, self._ints)

    def _from_bits(self, bits: ir.Value) -> Vector:
        return Vector(self, self.builder.bitcast(bits, self._floats))

    def _cast_to_pointer(self, address: ir.Value, dtype: str) -> ir.Value:
        element = {"float32": ir.FloatType(), "float16": ir.HalfType(), "bfloat16": ir.IntType(16)}
        vector = ir.VectorType(element[dtype], self.lanes)
        return self.builder.inttoptr(address, vector.as_pointer())


def _list_exp_coefficients(first_degree: int, end_degree: int) -> list[float]:
    return [1 / math.factorial(degree) for degree in range(first_degree, end_degree)]


def _compute_log_ratio(r: Vector, term_count: int) -> Vector:
    """`log((1 + r) / (1 - r))`, for a small `r`."""
    return r * _evaluate_polynomial(r * r, [2 / (2 * n + 1) for n in range(term_count)])


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule in `x * x`, for a shorter dependency chain. The constant term comes first."""
    constant, *others = coefficients
    pairs = [x * p[1] + p[0] if len(p) == 2 else p[0] for p in batched(others, 2, strict=False)]
    square = x * x
    return x * functools.reduce(lambda total, pair: square * total + pair, pairs[::-1]) + constant
