"""Splits a program into loops over `x`, and the ops on small tensors between them."""

import functools
from typing import NamedTuple

from keras_repsu._execution.program import REDUCTIONS, SHAPE_OPS, Program


class Stage(NamedTuple):
    """Ops on small tensors, then one loop over `x`. Every field holds node indices.

    Attributes:
        prologue: The small nodes to compute first.
        body: The nodes of the shape of `x` that the loop computes and never stores.
        coefficients: The small nodes that the loop reads, apart from `position_coefficients`.
        position_coefficients: Those that depend on the position within a sample.
        sums: The reductions that the loop accumulates.
        output: The node that it stores, if any.
    """

    prologue: tuple[int, ...]
    body: tuple[int, ...]
    coefficients: tuple[int, ...]
    position_coefficients: tuple[int, ...]
    sums: tuple[int, ...]
    output: int | None


class Schedule(NamedTuple):
    """`static_nodes` depend on the shape of `x` alone. The last stage may have no loop."""

    static_nodes: tuple[int, ...]
    stages: tuple[Stage, ...]


@functools.cache
def schedule_program(program: Program) -> Schedule:
    """A stage ends where an op needs a sum over `x`."""
    nodes = program.nodes
    levels: dict[int, int] = {}
    static_indices: set[int] = set()
    position_indices: set[int] = set()
    sums: list[int] = []
    for index in program.live_indices:
        op, operands, *_ = nodes[index]
        levels[index] = max((levels[operand] for operand in operands), default=0)
        if op in REDUCTIONS and nodes[operands[0]].is_full:
            levels[index] += 1
            sums.append(index)
            continue
        if op == "neighbor_mask" or not position_indices.isdisjoint(operands):
            position_indices.add(index)
        is_shape_op = op in SHAPE_OPS and operands == (0,)
        if is_shape_op or (op != "input" and static_indices.issuperset(operands)):
            static_indices.add(index)

    small_indices = [
        i for i in levels if not (nodes[i].is_full or i in static_indices or i in sums)
    ]
    stages = []
    for level in range(max(levels.values()) + 1):
        stage_sums = [index for index in sums if levels[index] == level + 1]
        outputs = [i for i in program.outputs if levels[i] == level and nodes[i].is_full]
        loop_nodes = _find_loop_nodes(program, outputs + [nodes[i].operands[0] for i in stage_sums])
        coefficients = [i for i in loop_nodes if not nodes[i].is_full and nodes[i].op != "constant"]
        stages.append(
            Stage(
                tuple(index for index in small_indices if levels[index] == level),
                tuple(index for index in loop_nodes if nodes[index].is_full),
                tuple(index for index in coefficients if index not in position_indices),
                tuple(index for index in coefficients if index in position_indices),
                tuple(stage_sums),
                outputs[0] if outputs else None,
            )
        )
    static_nodes = (index for index in sorted(static_indices) if nodes[index].op != "constant")
    return Schedule(tuple(static_nodes), tuple(stages))


def _find_loop_nodes(program: Program, roots: list[int]) -> list[int]:
    """The full nodes that the roots depend on, and the small nodes that those read."""
    indices = set(roots)
    for index in reversed(program.live_indices):
        if index in indices and program.nodes[index].is_full:
            indices.update(program.nodes[index].operands)
    return sorted(indices)
