"""A formula's forward and backward passes: the units that a fused path runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_repsu._execution.differentiation import differentiate
from keras_repsu._execution.formula import MASK, Formula, drop_input
from keras_repsu._execution.program import Program
from keras_repsu._execution.tracing import Symbol, Tracer

_MAX_CACHED_PASSES = 1024


class Specialization(NamedTuple):
    """A shorter program, which is right while every element of one input equals `value`."""

    input_index: int
    value: float
    program: Program


@dataclass(frozen=True, eq=False)
class Pass:
    """A traced function of `(x, *inputs)`, or of `(x, *inputs, upstream)` if it is backward.

    Attributes:
        formula: The formula that was traced.
        input_names: The names of the formula's inputs, in their order as arguments.
        program: The ops.
        specialization: A faster program for some inputs.
        gradient_indices: For a backward pass, the arguments whose gradients it returns.
        output_names: The keys of the outputs, for a formula that returns a dict.
    """

    formula: Formula
    input_names: tuple[str, ...]
    program: Program
    specialization: Specialization | None
    gradient_indices: tuple[int, ...] = ()
    output_names: tuple[str, ...] = ()

    @property
    def has_mask(self) -> bool:
        return MASK in self.input_names

    def select_program(self, arguments: Sequence[Any]) -> Program:
        """The shortest program that is right for these concrete arguments."""
        if self.specialization:
            index, value, program = self.specialization
            if (arguments[index] == value).all():
                return program
        return self.program

    @functools.cached_property
    def has_stencil(self) -> bool:
        """Whether it returns a tensor like `x`, and reads neighboring elements."""
        nodes = [self.program.nodes[index] for index in self.program.live_indices]
        return not self.output_names and any(node.op == "shift" for node in nodes)

    @functools.cached_property
    def output_templates(self) -> tuple[int | None, ...]:
        """For each output, the argument whose shape and dtype it has, or `None` for a scalar."""
        return self.gradient_indices or (None,) * len(self.output_names) or (0,)

    def __repr__(self) -> str:
        direction = "backward" if self.gradient_indices else "forward"
        return f"{self.formula.name} {direction}"


@functools.lru_cache(_MAX_CACHED_PASSES)
def trace_forward(formula: Formula, input_names: tuple[str, ...]) -> Pass | None:
    """Returns `None` if the formula does anything that the tracer does not record."""
    output_names: list[str] = []

    def trace(dropped_name: str) -> Program:
        tracer, arguments = _create_tracer(input_names)
        result = _call_formula(formula, input_names, arguments, dropped_name)
        if not isinstance(result, Mapping):
            return tracer.build_program([tracer.broadcast_like(result, arguments[0])])
        output_names[:] = result
        return tracer.build_program(list(result.values()))

    try:
        programs = _trace_variants(trace, formula, input_names, ())
    # Any library may raise anything for a symbol. If the formula has a bug, the portable path
    # raises that error again.
    except Exception:
        return None
    return Pass(formula, input_names, *programs, output_names=tuple(output_names))


@functools.lru_cache(_MAX_CACHED_PASSES)
def trace_backward(forward: Pass, gradient_indices: tuple[int, ...]) -> Pass:
    """It recomputes what it needs from the arguments, so the forward pass saves nothing else."""
    formula, input_names = forward.formula, forward.input_names

    def trace(dropped_name: str) -> Program:
        tracer, arguments = _create_tracer(input_names)
        upstream = tracer.add_input(is_full=True)
        result = _call_formula(formula, input_names, arguments, dropped_name)
        output = tracer.broadcast_like(result, arguments[0])
        sources = [arguments[index] for index in gradient_indices]
        return tracer.build_program(differentiate(output, upstream, sources))

    programs = _trace_variants(trace, formula, input_names, gradient_indices)
    return Pass(formula, input_names, *programs, gradient_indices)


def _create_tracer(input_names: Sequence[str]) -> tuple[Tracer, list[Symbol]]:
    tracer = Tracer()
    return tracer, [tracer.add_input(is_full=index == 0) for index in range(len(input_names) + 1)]


def _call_formula(
    formula: Formula, input_names: Sequence[str], arguments: list[Symbol], dropped_name: str
) -> Symbol:
    x, *inputs = arguments
    named_inputs = dict(zip(input_names, inputs, strict=True))
    return formula.compute(x.tracer, x, drop_input(named_inputs, dropped_name))


def _trace_variants(
    trace: Callable[[str], Program],
    formula: Formula,
    input_names: tuple[str, ...],
    gradient_indices: tuple[int, ...],
) -> tuple[Program, Specialization | None]:
    if formula.specialization:
        name, value = formula.specialization
        if (index := input_names.index(name) + 1) not in gradient_indices:
            return trace(""), Specialization(index, value, trace(name))
    return trace(""), None
