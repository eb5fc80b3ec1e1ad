"""Runs a pass over NumPy arrays: its loops as kernels, and its small ops with NumPy."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from keras_repsu._execution.kernels.cpu.launch import Launcher, NonFiniteNeighborError, Shape
from keras_repsu._execution.kernels.stages import Stage, schedule_program
from keras_repsu._execution.namespaces import NumpyOps
from keras_repsu._execution.passes import Pass
from keras_repsu._execution.program import Program

_NUMPY_OPS = NumpyOps()
_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_MAX_CACHED_SHAPES = 1024


@functools.cache
def has_kernel(pass_: Pass) -> bool:
    """Whether this machine can generate every loop of the pass."""
    # A mask differs by sample and position, so its tables would be as large as `x`.
    if pass_.has_mask or importlib.util.find_spec("llvmlite") is None:
        return False
    from keras_repsu._execution.kernels.cpu import codegen

    return codegen.can_compile(pass_.program)


def run_pass(
    pass_: Pass,
    dtype: str,
    arguments: Sequence[np.ndarray],
    allocate_output: Callable[[], np.ndarray],
    thread_limit: int = 0,
) -> Sequence[np.ndarray]:
    """Returns the outputs of the pass.

    Args:
        pass_: A pass for which `has_kernel` is true.
        dtype: The Keras dtype of `x` and of its gradient. The arrays need only its item size.
        arguments: The pass's arguments. Those other than `x` and the gradient are float32.
        allocate_output: Returns a contiguous array like `x`, if the first output is one.
        thread_limit: The maximum number of threads. 0 defers to the environment.
    """
    program = pass_.select_program(arguments)
    runner = _get_runner(program, dtype, *((array.shape, array.dtype) for array in arguments))
    output = allocate_output() if program.nodes[program.outputs[0]].is_full else None
    with np.errstate(all="ignore"):
        return runner.run(arguments, output, thread_limit)


class _Runner:
    """Runs one program on arguments of fixed shapes and dtypes."""

    def __init__(self, program: Program, dtype: str, *types: tuple[Shape, np.dtype]) -> None:
        self.program, self.dtype, self.shape = program, dtype, types[0][0]
        self.schedule = schedule_program(program)
        self.full_indices = [index for index in range(len(types)) if program.nodes[index].is_full]
        # A kernel checks nothing, and would read past the end of a smaller array.
        item_size = np.dtype(_DTYPES[dtype]).itemsize
        for index, (shape, array_dtype) in enumerate(types):
            is_like_x = (shape, array_dtype.itemsize) == (self.shape, item_size)
            if not (is_like_x if index in self.full_indices else array_dtype == np.float32):
                raise ValueError(
                    f"The gradient must have the input's shape, {self.shape}, and dtype, {dtype}, "
                    f"and the parameters must be float32. Received: {shape} and {array_dtype}"
                )
        self.function, compute_static_nodes = _generate_functions(program)
        x = np.broadcast_to(np.float32(0), self.shape)
        self.static_values = compute_static_nodes(_NUMPY_OPS, *[x] * len(types))
        self.launchers: dict[int, Launcher] = {}

    def run(
        self, arguments: Sequence[np.ndarray], output: np.ndarray | None, thread_limit: int
    ) -> Sequence[np.ndarray]:
        if 0 in self.shape:
            return self._interpret(arguments, output)
        output_address = 0 if output is None else output.ctypes.data

        def launch(number: int, tensors: Any, small_tensors: Any) -> list[np.ndarray]:
            stage = self.schedule.stages[number]
            if number not in self.launchers:
                operands = zip(
                    _list_small_operands(self.program, stage), small_tensors, strict=True
                )
                shapes = {index: array.shape for index, array in operands}
                self.launchers[number] = Launcher(
                    self.program, stage, self.dtype, self.shape, shapes
                )
            coefficients = small_tensors[: len(stage.coefficients + stage.position_coefficients)]
            return self.launchers[number].launch(
                tensors, coefficients, output_address, thread_limit
            )

        arguments = list(arguments)
        for index in self.full_indices:
            arguments[index] = np.asarray(arguments[index], order="C")
        try:
            return self.function(_NUMPY_OPS, launch, output, self.static_values, *arguments)
        except NonFiniteNeighborError:
            return self._interpret(arguments, output)

    def _interpret(
        self, arguments: Sequence[np.ndarray], output: np.ndarray | None
    ) -> Sequence[np.ndarray]:
        arrays = list(arguments)
        for index in self.full_indices:
            arrays[index] = arrays[index].view(_DTYPES[self.dtype])
        results = self.program.function(_NUMPY_OPS, *arrays)
        if output is None:
            return results
        # By address, as a kernel writes: NumPy sees a TensorFlow tensor's memory as read-only.
        result = np.ascontiguousarray(results[0], _DTYPES[self.dtype])
        ctypes.memmove(output.ctypes.data, result.ctypes.data, output.nbytes)
        return (output, *results[1:])


_get_runner = functools.lru_cache(_MAX_CACHED_SHAPES)(_Runner)


@functools.cache
def _generate_functions(program: Program) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The program with a call of `launch` for each loop, and the function of its static nodes."""

    def write_tuple(indices: Sequence[int]) -> str:
        return f"({''.join(f'v{index}, ' for index in indices)})"

    nodes, (static_nodes, stages) = program.nodes, schedule_program(program)
    statements = [f"{write_tuple(static_nodes)} = static_values"]
    for number, stage in enumerate(stages):
        statements += program.write_statements(stage.prologue)
        if stage.body:
            tensors = write_tuple([index for index in stage.body if nodes[index].op == "input"])
            small_tensors = write_tuple(_list_small_operands(program, stage))
            statements.append(
                f"{write_tuple(stage.sums)} = launch({number}, {tensors}, {small_tensors})"
            )
    results = ["output" if nodes[index].is_full else f"v{index}" for index in program.outputs]
    static_results = [f"v{index}" for index in static_nodes]
    return (
        program.define_function(statements, results, "ops, launch, output, static_values"),
        program.define_function(program.write_statements(static_nodes), static_results),
    )


def _list_small_operands(program: Program, stage: Stage) -> list[int]:
    """The coefficients, and then the nodes whose shapes the sums have."""
    sums = [program.nodes[index] for index in stage.sums]
    templates = [node.operands[1] for node in sums if node.op == "sum_like"]
    return [*stage.coefficients, *stage.position_coefficients, *templates]
