"""Records the ops of a formula, by running it on symbols."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_repsu._execution.composite_ops import CompositeOps
from keras_repsu._execution.derivatives import COMPARISONS, DERIVATIVES, LOGICAL_OPS
from keras_repsu._execution.program import REDUCTIONS, SHAPE_OPS, Node, Program

_MAX_UNROLLED_POWER = 8


class _SymbolDType:
    """It can be passed to `cast`. A formula that inspects it has no single trace."""

    def __repr__(self) -> str:
        raise TypeError("A traced tensor has no fixed dtype.")

    def __eq__(self, other: object) -> bool:
        raise TypeError("A traced tensor has no fixed dtype.")


def _define_operator(op: str, is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(symbol: Symbol, *others: Any) -> Symbol:
        operands = (*others, symbol) if is_reflected else (symbol, *others)
        return getattr(symbol.tracer, op)(*operands)

    return apply_operator


class Symbol:
    """A tensor while tracing: a node of a `Tracer`."""

    dtype = _SymbolDType()
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators.

    def __init__(self, tracer: Tracer, index: int) -> None:
        self.tracer, self.index, self.node = tracer, index, tracer.nodes[index]

    @property
    def operands(self) -> list[Symbol]:
        return [Symbol(self.tracer, index) for index in self.node.operands]

    @property
    def is_constant(self) -> bool:
        return self.node.op == "constant"

    def __bool__(self) -> bool:
        raise TypeError("A traced tensor has no truth value.")

    __add__, __radd__ = _define_operator("add"), _define_operator("add", True)
    __sub__, __rsub__ = _define_operator("subtract"), _define_operator("subtract", True)
    __mul__, __rmul__ = _define_operator("multiply"), _define_operator("multiply", True)
    __truediv__, __rtruediv__ = _define_operator("divide"), _define_operator("divide", True)
    __pow__, __rpow__ = _define_operator("power"), _define_operator("power", True)
    __neg__, __abs__ = _define_operator("negative"), _define_operator("abs")
    __lt__, __le__ = _define_operator("less"), _define_operator("less_equal")
    __gt__, __ge__ = _define_operator("greater"), _define_operator("greater_equal")
    __eq__, __ne__ = _define_operator("equal"), _define_operator("not_equal")
    __and__, __or__ = _define_operator("logical_and"), _define_operator("logical_or")
    __invert__ = _define_operator("logical_not")


Operand = Symbol | float


class Tracer(CompositeOps):
    """A namespace of ops that records each distinct op once.

    Whatever it cannot record raises `AttributeError` or `TypeError`.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[str, int] = {}

    def add_input(self, is_full: bool) -> Symbol:
        return self._append(Node("input", (), (len(self.nodes),), is_full))

    def build_program(self, outputs: Sequence[Symbol]) -> Program:
        input_count = sum(node.op == "input" for node in self.nodes)
        return Program(tuple(self.nodes), input_count, tuple(output.index for output in outputs))

    def __getattr__(self, op: str) -> Callable[..., Symbol]:
        if op not in DERIVATIVES:
            raise AttributeError(f"`ops.{op}` cannot be traced.")
        return functools.partial(self._record_elementwise, op)

    def where(self, condition: Operand, x1: Operand, x2: Operand) -> Symbol:
        branches = map(self.convert_to_number, (x1, x2))
        return self._record("where", self._convert_to_boolean(condition), *branches)

    def power(self, x1: Operand, x2: Operand) -> Symbol:
        if isinstance(x2, int | float) and x2 in range(1, _MAX_UNROLLED_POWER + 1):
            return functools.reduce(self.multiply, [self.convert_to_number(x1)] * int(x2))
        return self._record_elementwise("power", x1, x2)

    def cast(self, x: Operand, dtype: Any) -> Symbol:
        is_boolean = isinstance(x, Symbol) and _is_boolean(x)
        if not (dtype is Symbol.dtype or (is_boolean and dtype in ("float32", "float64"))):
            raise TypeError(f"A cast that may round is not traced. Received: dtype={dtype}")
        return self.convert_to_number(x)

    # These three let it trace a `Program.function` again.
    def upcast(self, x: Symbol) -> Symbol:
        return x

    def cast_like(self, x: Symbol, like: Symbol) -> Symbol:
        return x

    def constant(self, value: float, like: Symbol) -> Symbol:
        return self.convert_to_number(value)

    def apply_activation(self, x: Symbol, function: Callable[..., Any]) -> Symbol:
        """Records a function of `keras.activations`, which itself takes only real tensors."""
        name = getattr(function, "__name__", "")
        if getattr(keras.activations, name, None) is not function:
            raise TypeError(f"Only Keras's own activations are traced. Received: {function!r}")
        if name == "mish":
            # `tanh(softplus(x))` with one exponential. From 20 on it is 1, even in float64.
            exponential = self.exp(self.minimum(x, 20.0))
            numerator = exponential * (exponential + 2)
            return x * (numerator / (numerator + 2))
        if name == "gelu":
            return self.gelu(x, approximate=False)
        return x if name == "linear" else getattr(self, "exp" if name == "exponential" else name)(x)

    def full_like(self, x: Symbol, fill_value: float) -> Symbol:
        return self.broadcast_like(fill_value, x)

    def broadcast_like(self, x: Operand, like: Symbol) -> Symbol:
        x = self.convert_to_number(x)
        if x.node.is_full:
            return x
        return self._record("broadcast_like", x, Symbol(self, 0) if like.node.is_full else like)

    def sum_over(self, x: Symbol, axes: tuple[int, ...] | None) -> Symbol:
        return self._record("sum_over", self.convert_to_number(x), attributes=(axes,))

    def sum_like(self, x: Symbol, like: Symbol) -> Symbol:
        return self._record("sum_like", x, like)

    def count(self, x: Symbol, axes: tuple[int, ...] | None) -> Symbol:
        return self._record("count", Symbol(self, 0) if x.node.is_full else x, attributes=(axes,))

    def neighbor_mask(self, x: Symbol, axis: int, offset: int) -> Symbol:
        return self._record("neighbor_mask", Symbol(self, 0), attributes=(axis, offset))

    def shift(self, x: Symbol, axis: int, offset: int) -> Symbol:
        return self._record("shift", x, attributes=(axis, offset))

    def convert_to_number(self, x: Any) -> Symbol:
        if isinstance(x, numbers.Real):
            return self._append(Node("constant", (), (float(x),), False))
        if not isinstance(x, Symbol):
            raise TypeError(f"Only numbers and traced tensors are operands. Received: {x!r}")
        return self.where(x, 1.0, 0.0) if _is_boolean(x) else x

    def _convert_to_boolean(self, x: Any) -> Symbol:
        return x if isinstance(x, Symbol) and _is_boolean(x) else self.not_equal(x, 0.0)

    def _record_elementwise(self, op: str, *arguments: Operand) -> Symbol:
        if len(arguments) != len(DERIVATIVES[op]):
            raise TypeError(f"`ops.{op}` is traced with {len(DERIVATIVES[op])} arguments.")
        convert = self._convert_to_boolean if op in LOGICAL_OPS else self.convert_to_number
        operands = [convert(argument) for argument in arguments]
        if all(operand.is_constant for operand in operands):
            # As a tensor, so that the result has the precision of `x`.
            operands[0] = self._record("stop_gradient", operands[0])
        return self._record(op, *operands)

    def _record(self, op: str, *operands: Symbol, attributes: tuple[Any, ...] = ()) -> Symbol:
        is_full = op not in REDUCTIONS | SHAPE_OPS and any(x.node.is_full for x in operands)
        if op in DERIVATIVES and any(x.node.is_full and not _is_broadcast(x) for x in operands):
            # The op broadcasts anyway.
            operands = tuple(x.operands[0] if _is_broadcast(x) else x for x in operands)
        return self._append(Node(op, tuple(x.index for x in operands), attributes, is_full))

    def _append(self, node: Node) -> Symbol:
        # By its text, in which 0.0 differs from -0.0 and NaN equals itself.
        index = self._indices.setdefault(repr(node), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Symbol(self, index)


def _is_boolean(x: Symbol) -> bool:
    return x.node.op in COMPARISONS | LOGICAL_OPS


def _is_broadcast(x: Symbol) -> bool:
    return x.node.op == "broadcast_like"
