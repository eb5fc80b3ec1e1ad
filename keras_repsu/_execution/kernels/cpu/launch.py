"""Runs one loop over NumPy arrays: fills its tables, and reduces its sums."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_repsu._execution.kernels.cpu.layout import compute_layout
from keras_repsu._execution.kernels.cpu.threads import run_tasks
from keras_repsu._execution.kernels.stages import Stage
from keras_repsu._execution.program import Program

Shape = tuple[int, ...]
_CACHE_LINE_BYTES = 64


class NonFiniteNeighborError(Exception):
    """A kernel weighs elements past a border by zero, which does not cancel a NaN there."""


@functools.cache
def _compile(program: Program, stage: Stage, dtype: str) -> Any:
    from keras_repsu._execution.kernels.cpu import codegen  # It imports llvmlite.

    return codegen.compile_stage(program, stage, dtype)


class Launcher:
    """A stage's kernel, with all that follows from the shapes of its operands."""

    def __init__(
        self, program: Program, stage: Stage, dtype: str, shape: Shape, shapes: dict[int, Shape]
    ) -> None:
        """`shapes` has the shape of each small node that the loop reads or sums to."""
        self.kernel = _compile(program, stage, dtype)
        self.sum_shapes = [_get_sum_shape(program, index, shape, shapes) for index in stage.sums]
        self.layout = layout = compute_layout(
            self.kernel.lanes,
            shape,
            [*(shapes[index] for index in stage.coefficients), *self.sum_shapes],
            [shapes[index] for index in stage.position_coefficients],
        )
        self.halo_size = sum(int(layout.strides[a]) * n for a, n in self.kernel.halo.items())
        self.strides_address = layout.strides.ctypes.data
        self.coefficient_count = len(stage.coefficients)
        # One allocation holds the coefficients' lines, and then each partial table of sums.
        line_count = self.coefficient_count + layout.partial_count * len(stage.sums)
        self.table_shape = (line_count, *layout.line_shape)
        line_bytes = 4 * layout.geometry.line_size
        self.tasks = [
            (
                (self.coefficient_count + number % layout.partial_count * len(stage.sums))
                * line_bytes,
                (self.halo_size, *layout.geometry, *task),
            )
            for number, task in enumerate(layout.tasks)
        ]
        self.copy_axes = tuple(axis + 1 for axis in layout.copy_axes)
        self.total_shape = tuple(
            1 if axis in layout.copy_axes else size for axis, size in enumerate(layout.line_shape)
        )[:-1]

    def launch(
        self,
        tensors: Sequence[np.ndarray],
        coefficients: Sequence[np.ndarray],
        output_address: int,
        thread_limit: int,
    ) -> list[np.ndarray]:
        """Returns the sums. `tensors` are contiguous; the position coefficients come last."""
        table, table_address = _allocate_aligned(self.table_shape)
        table[self.coefficient_count :] = 0
        for line in range(self.coefficient_count):
            table[line] = coefficients[line][..., None]
        position_table = self._create_position_table(coefficients[self.coefficient_count :])
        first_input = tensors[0].ctypes.data
        addresses = (
            first_input,
            tensors[1].ctypes.data if len(tensors) > 1 else first_input,
            output_address,
            self.strides_address,
            table_address,
            0 if position_table is None else position_table.ctypes.data,
        )
        tasks = [(*addresses, table_address + offset, *sizes) for offset, sizes in self.tasks]
        run_tasks(self.kernel.function, tasks, thread_limit)
        if not self.sum_shapes:
            return []

        totals = table[self.coefficient_count :]
        if self.layout.partial_count > 1:
            totals = totals.reshape(self.layout.partial_count, -1, *self.table_shape[1:]).sum(0)
        totals = totals.sum(self.copy_axes).reshape(-1, *self.total_shape)
        if self.kernel.halo and not np.isfinite(totals).all():
            raise NonFiniteNeighborError
        return [_reduce_to_shape(*pair) for pair in zip(totals, self.sum_shapes, strict=True)]

    def _create_position_table(self, coefficients: Sequence[np.ndarray]) -> np.ndarray | None:
        """Before and after each line are `halo_size` zeros, for the reads past its ends."""
        if not coefficients:
            return None
        start, shape = self.halo_size, self.layout.position_shape
        end = start + math.prod(shape)
        table = np.empty((len(coefficients), start + end), "float32")
        table[:, :start] = table[:, end:] = 0
        for line, coefficient in zip(table, coefficients, strict=True):
            line[start:end].reshape(shape)[...] = coefficient
        return table


def _allocate_aligned(shape: Shape) -> tuple[np.ndarray, int]:
    """Returns a float32 array and its address. No vector in it straddles a cache line."""
    size = math.prod(shape)
    buffer = np.empty(size + _CACHE_LINE_BYTES // 4, "float32")
    address = buffer.ctypes.data
    start = -address % _CACHE_LINE_BYTES // 4
    return buffer[start : start + size].reshape(shape), address + 4 * start


def _get_sum_shape(program: Program, index: int, shape: Shape, shapes: dict[int, Shape]) -> Shape:
    node = program.nodes[index]
    if node.op == "sum_like":
        return shapes[node.operands[1]]
    (axes,) = node.attributes
    return () if axes is None else tuple(1 if a in axes else size for a, size in enumerate(shape))


def _reduce_to_shape(total: np.ndarray, shape: Shape) -> np.ndarray:
    if total.size != math.prod(shape):
        aligned_shape = (1,) * (total.ndim - len(shape)) + shape
        total = total.sum(tuple(axis for axis, size in enumerate(aligned_shape) if size == 1))
    return total.reshape(shape)
