"""Maps a tensor and its coefficients onto a kernel's loops, and splits those into tasks."""

import math
from typing import NamedTuple

import numpy as np

from keras_repsu._execution.dispatch import MIN_ELEMENTS_PER_TASK

# Columns that are processed for all rows before the next ones, so their coefficients stay in L1.
TILE = 512
_MAX_TASKS = 64
# A longer row gains nothing, and its table takes longer to fill.
_MAX_ROW_SIZE_WITH_COPIES = 256
# A channel with a shorter run of elements would spend its time in the scalar loop.
_MIN_RUN_LENGTH = 128
# The coefficient table has at most this fraction of a group's elements, if it can.
_MIN_ROWS_PER_GROUP = 16


class Geometry(NamedTuple):
    """A kernel sees a tensor as groups of rows. The last row of a group may be short.

    The entry of an element in a line of the coefficient table, or of the sums, is
    `(group % period) * group_stride + column * column_stride`. In a line of the position table
    it is `index % position_period`, where `index` is the element's index in the tensor.
    """

    element_count: int
    group_size: int
    row_size: int
    rows_per_tile: int
    line_size: int
    period: int
    group_stride: int
    column_stride: int
    position_period: int


class Task(NamedTuple):
    first_group: int
    end_group: int
    first_row: int
    end_row: int
    first_column: int
    end_column: int


class Layout(NamedTuple):
    """How one stage runs on one shape.

    Attributes:
        geometry: The sizes that the kernel is called with.
        line_shape: The shape of a line of the coefficient table: that of `x`, with a last axis
            added, with 1 where no coefficient varies, and with copies that fill whole vectors.
        copy_axes: The axes of `line_shape` that hold those copies.
        position_shape: The shape that a line of the position table is broadcast to.
        tasks: They depend on the shapes alone, so the sums do not change with the thread count.
        partial_count: The number of separate tables of sums: one for each task, if they overlap.
        strides: The distance between neighboring elements along each axis.
    """

    geometry: Geometry
    line_shape: tuple[int, ...]
    copy_axes: tuple[int, ...]
    position_shape: tuple[int, ...]
    tasks: list[Task]
    partial_count: int
    strides: np.ndarray


def compute_layout(
    lanes: int,
    shape: tuple[int, ...],
    coefficient_shapes: list[tuple[int, ...]],
    position_shapes: list[tuple[int, ...]],
) -> Layout:
    """`coefficient_shapes` includes the shapes of the sums."""
    rank = len(shape)
    varying_axes = _find_varying_axes(shape, coefficient_shapes)
    end_axis = varying_axes[-1] + 1 if varying_axes else rank
    run_length = math.prod(shape[end_axis:])
    # The leading axes that all vary: the batch axis, if there are coefficients for each sample.
    outer_rank = next((a for a in range(rank) if shape[a] > 1 and a not in varying_axes), rank)

    copy_axes: tuple[int, ...]
    is_long_run = run_length >= _MIN_RUN_LENGTH or (run_length > lanes and run_length % lanes == 0)
    if is_long_run or (run_length > 1 and outer_rank >= end_axis):
        # Channels first: a group is one row of one channel, whose coefficients fill a vector.
        group_rank, row_size, column_stride, group_stride = end_axis, run_length, 0, lanes
        block = [shape[a] if varying_axes[0] <= a < end_axis else 1 for a in range(rank)]
        line_shape, copy_axes, period = (*block, lanes), (rank,), math.prod(block)
    else:
        # Channels last: a row is the trailing block of coefficients, repeated to whole vectors.
        outer_rank = 0 if outer_rank == rank else outer_rank
        inner_axis = next((axis for axis in varying_axes if axis >= outer_rank), rank)
        group_rank = max(outer_rank, min(inner_axis, 1) if position_shapes else 0)
        block_size = math.prod(shape[inner_axis:])
        copy_count = lanes // math.gcd(block_size, lanes) if block_size < TILE else 1
        max_row_size = min(
            _MAX_ROW_SIZE_WITH_COPIES, math.prod(shape[group_rank:]) // _MIN_ROWS_PER_GROUP
        )
        copy_count *= max(1, max_row_size // (block_size * copy_count))
        row_size = group_stride = copy_count * block_size
        column_stride, period = 1, math.prod(shape[:outer_rank])
        block = [1 if outer_rank <= axis < inner_axis else shape[axis] for axis in range(rank)]
        copy_axes = (outer_rank,) if outer_rank < inner_axis else ()
        if copy_axes:
            block[outer_rank] = copy_count
        else:
            row_size = group_stride = block_size
        line_shape = (*block, 1)

    element_count, group_size = math.prod(shape), math.prod(shape[group_rank:])
    row_count, group_count = -(-group_size // row_size), element_count // group_size
    position_rank = min([group_rank, *_find_varying_axes(shape, position_shapes)])
    geometry = Geometry(
        element_count=element_count,
        group_size=group_size,
        row_size=row_size,
        rows_per_tile=-(-TILE // row_size) if position_shapes else row_count,
        line_size=math.prod(line_shape),
        period=period,
        group_stride=group_stride,
        column_stride=column_stride,
        position_period=math.prod(shape[position_rank:]),
    )
    tasks, partial_count = _split_into_tasks(geometry, group_count, row_count, lanes)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(rank)], "int64")
    position_shape = (1,) * position_rank + shape[position_rank:]
    return Layout(geometry, line_shape, copy_axes, position_shape, tasks, partial_count, strides)


def _find_varying_axes(shape: tuple[int, ...], shapes: list[tuple[int, ...]]) -> list[int]:
    joint_shape = np.broadcast_shapes((1,) * len(shape), *shapes)
    if np.broadcast_shapes(joint_shape, shape) != shape:
        raise ValueError(
            f"The parameters must broadcast to the input's shape, {shape}. "
            f"Received: parameters of shape {joint_shape}"
        )
    return [axis for axis, size in enumerate(joint_shape) if size > 1]


def _split_into_tasks(
    geometry: Geometry, group_count: int, row_count: int, lanes: int
) -> tuple[list[Task], int]:
    """Returns the tasks, and the number of tables of sums that they need."""
    count = max(1, min(geometry.element_count // MIN_ELEMENTS_PER_TASK, _MAX_TASKS))
    groups, rows, columns = [(0, group_count)], [(0, row_count)], [(0, geometry.row_size)]
    if geometry.column_stride and geometry.row_size >= count * TILE:
        columns, are_disjoint = _split_range(geometry.row_size, count, lanes), True
    elif group_count >= min(count, row_count):
        groups, are_disjoint = _split_range(group_count, count), geometry.period == group_count
    else:
        rows, are_disjoint = _split_range(row_count, count), False
    tasks = [Task(*group, *row, *column) for group in groups for row in rows for column in columns]
    return tasks, 1 if are_disjoint else len(tasks)


def _split_range(length: int, count: int, multiple: int = 1) -> list[tuple[int, int]]:
    step = multiple * -(-length // (count * multiple))
    return [(start, min(start + step, length)) for start in range(0, length, step)]
