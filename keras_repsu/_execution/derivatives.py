"""The primitive elementwise ops, each with its derivative for every operand."""

import math
from collections.abc import Callable
from typing import Any

COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
LOGICAL_OPS = frozenset({"logical_and", "logical_or", "logical_not"})


def _split_at_tie(ops: Any, g: Any, a: Any, b: Any) -> Any:
    """Equal operands share the gradient, so that neither is stuck. A constant needs no share."""
    return g if a.is_constant or b.is_constant else ops.where(a == b, g * 0.5, g)


# A rule maps `(ops, g, y, *operands)` to an operand's gradient, where `y` is the op's result and
# `g` its gradient. `None` is a derivative of zero. `g` is always the first factor: see
# `differentiation._add_terms`.
DERIVATIVES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda ops, g, y, a, b: g, lambda ops, g, y, a, b: g),
    "subtract": (lambda ops, g, y, a, b: g, lambda ops, g, y, a, b: -g),
    "multiply": (lambda ops, g, y, a, b: g * b, lambda ops, g, y, a, b: g * a),
    "divide": (lambda ops, g, y, a, b: g / b, lambda ops, g, y, a, b: g / b * -y),
    "power": (
        lambda ops, g, y, a, b: g * ops.where(b == 0, 0.0, b * a ** ops.where(b == 0, 1.0, b - 1)),
        lambda ops, g, y, a, b: g * (y * ops.log(ops.where(a > 0, a, 1.0))),
    ),
    "minimum": (
        lambda ops, g, y, a, b: ops.where(a > b, 0.0, _split_at_tie(ops, g, a, b)),
        lambda ops, g, y, a, b: ops.where(a < b, 0.0, _split_at_tie(ops, g, a, b)),
    ),
    "maximum": (
        lambda ops, g, y, a, b: ops.where(a < b, 0.0, _split_at_tie(ops, g, a, b)),
        lambda ops, g, y, a, b: ops.where(a > b, 0.0, _split_at_tie(ops, g, a, b)),
    ),
    "where": (
        None,
        lambda ops, g, y, condition, a, b: ops.where(condition, g, 0.0),
        lambda ops, g, y, condition, a, b: ops.where(condition, 0.0, g),
    ),
    "arctan2": (
        lambda ops, g, y, a, b: g * (b / (a * a + b * b)),
        lambda ops, g, y, a, b: g * (-a / (a * a + b * b)),
    ),
    "negative": (lambda ops, g, y, x: -g,),
    # Not `y * y`, which underflows where the product with `g` does not.
    "reciprocal": (lambda ops, g, y, x: -(g * y * y),),
    "abs": (lambda ops, g, y, x: g * ops.sign(x),),
    "relu": (lambda ops, g, y, x: ops.where(x > 0, g, 0.0),),
    "sqrt": (lambda ops, g, y, x: g * (0.5 / y),),
    "exp": (lambda ops, g, y, x: g * y,),
    "expm1": (lambda ops, g, y, x: g * (y + 1),),
    "log": (lambda ops, g, y, x: g / x,),
    "log1p": (lambda ops, g, y, x: g / (1 + x),),
    "sigmoid": (lambda ops, g, y, x: g * (y * (1 - y)),),
    "softplus": (lambda ops, g, y, x: g * ops.sigmoid(x),),
    "tanh": (lambda ops, g, y, x: g * (1 - y * y),),
    "erf": (lambda ops, g, y, x: g * (ops.exp(-(x * x)) * (2 / math.sqrt(math.pi))),),
    "sin": (lambda ops, g, y, x: g * ops.cos(x),),
    "cos": (lambda ops, g, y, x: g * -ops.sin(x),),
    "tan": (lambda ops, g, y, x: g * (1 + y * y),),
    "sinh": (lambda ops, g, y, x: g * ops.cosh(x),),
    "cosh": (lambda ops, g, y, x: g * ops.sinh(x),),
    "arcsin": (lambda ops, g, y, x: g / ops.sqrt(1 - x * x),),
    "arccos": (lambda ops, g, y, x: -g / ops.sqrt(1 - x * x),),
    "arctan": (lambda ops, g, y, x: g / (1 + x * x),),
    "arcsinh": (lambda ops, g, y, x: g / ops.sqrt(x * x + 1),),
    "arccosh": (lambda ops, g, y, x: g / ops.sqrt(x * x - 1),),
    "arctanh": (lambda ops, g, y, x: g / (1 - x * x),),
    **dict.fromkeys(("sign", "floor", "ceil", "round", "stop_gradient", "logical_not"), (None,)),
    **dict.fromkeys((*COMPARISONS, "logical_and", "logical_or"), (None, None)),
}
