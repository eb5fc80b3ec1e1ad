"""A traced formula as a list of ops, and the Python function that runs the list."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

REDUCTIONS = frozenset({"sum_over", "sum_like"})
SHAPE_OPS = frozenset({"count", "neighbor_mask"})
"""These read only the shape of their operand."""

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


class Node(NamedTuple):
    """One op: `getattr(ops, op)(*operands, *attributes)`, an `"input"` or a `"constant"`.

    Attributes:
        op: The function's name in a namespace of ops.
        operands: The indices of earlier nodes.
        attributes: Its arguments that are not tensors.
        is_full: Whether it has the shape of `x`. The other nodes broadcast to that shape.
    """

    op: str
    operands: tuple[int, ...]
    attributes: tuple[Any, ...]
    is_full: bool


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes in topological order. The first `input_count` are the inputs, and node 0 is `x`."""

    nodes: tuple[Node, ...]
    input_count: int
    outputs: tuple[int, ...]

    @functools.cached_property
    def live_indices(self) -> list[int]:
        """The nodes that an output depends on."""
        live = set(self.outputs)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].operands)
        return sorted(live)

    @functools.cached_property
    def function(self) -> Callable[..., tuple[Any, ...]]:
        """`function(ops, *inputs)` runs op by op. Outputs of the shape of `x` get its dtype."""
        full_inputs = [index for index in range(self.input_count) if self.nodes[index].is_full]
        statements = ["x = v0", *(f"v{index} = ops.upcast(v{index})" for index in full_inputs)]
        last_uses = {
            operand: index for index in self.live_indices for operand in self.nodes[index].operands
        }
        for index in self.live_indices:
            statements += self.write_statements([index])
            # An eager backend would otherwise hold every intermediate tensor until the end.
            statements += [
                f"del v{operand}"
                for operand in set(self.nodes[index].operands) - {0, *self.outputs}
                if last_uses[operand] == index and self.nodes[operand].is_full
            ]
        results = [
            f"ops.cast_like(v{index}, x)" if self.nodes[index].is_full else f"v{index}"
            for index in self.outputs
        ]
        return self.define_function(statements, results)

    def write_statements(self, indices: Iterable[int]) -> list[str]:
        """Python that assigns node `n` to the variable `vn`."""
        return [
            f"v{index} = {self._write_expression(self.nodes[index])}"
            for index in indices
            if self.nodes[index].op not in ("input", "constant")
        ]

    def define_function(
        self, statements: Sequence[str], results: Sequence[str], first_parameters: str = "ops"
    ) -> Callable[..., tuple[Any, ...]]:
        """Straight-line code costs an interpreter nothing per op, and `torch.compile` traces it."""
        parameters = ", ".join(f"v{index}" for index in range(self.input_count))
        lines = [*statements, f"return ({''.join(f'{result}, ' for result in results)})"]
        source = "\n    ".join([f"def run_program({first_parameters}, {parameters}):", *lines])
        namespace: dict[str, Any] = {"__name__": __name__, "inf": math.inf, "nan": math.nan}
        exec(compile(source, f"<keras_repsu program {id(self)}>", "exec"), namespace)
        return namespace["run_program"]

    def _write_expression(self, node: Node) -> str:
        def write_operand(index: int) -> str:
            if self.nodes[index].op != "constant":
                return f"v{index}"
            literal = f"({self.nodes[index].attributes[0]})"
            # Not every library's functions take a number, or give it the dtype of `x`.
            return literal if node.op in _OPERATORS else f"ops.constant({literal}, v0)"

        operands = [write_operand(index) for index in node.operands]
        if node.op in _OPERATORS:
            return f" {_OPERATORS[node.op]} ".join(operands)
        return f"ops.{node.op}({', '.join([*operands, *map(repr, node.attributes)])})"
