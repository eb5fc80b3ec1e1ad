"""Compiles a stage into one native loop over memory."""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from llvmlite import binding, ir

from keras_repsu._execution.kernels.cpu.layout import TILE, Geometry, Task
from keras_repsu._execution.kernels.cpu.vector_ops import Vector, VectorOps
from keras_repsu._execution.kernels.stages import Stage
from keras_repsu._execution.program import Program

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_FEATURES = binding.get_host_cpu_features()
# On AVX2 this is two registers, whose independent instructions hide each other's latency.
_LANES = 16
_INDEX = ir.IntType(64)
_compiler_lock = threading.Lock()

Offsets = tuple[tuple[int, int], ...]
"""A displacement from the current element, as `(axis, offset)` pairs."""


class _Buffers(NamedTuple):
    """A kernel's first arguments. A `Geometry` and a `Task` follow."""

    first_input: Any
    last_input: Any
    output: Any
    strides: Any  # int64, for each axis
    table: Any  # float32, a line for each coefficient
    position_table: Any  # likewise, with `halo_size` zeros around each line
    sums: Any  # a line for each sum, added to in place
    halo_size: Any  # the maximum distance of a shifted read, in elements


class Kernel(NamedTuple):
    """`function` runs without the GIL. `halo` is the maximum shift along each shifted axis."""

    function: Callable[..., None]
    lanes: int
    halo: dict[int, int]
    engine: Any  # It owns the machine code.


def can_compile(program: Program) -> bool:
    # Older processors would need library calls for float16, which the JIT cannot link.
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    nodes = [program.nodes[index] for index in program.live_indices]
    ops = {node.op for node in nodes if node.is_full} - {"input", "shift"}
    return bool(is_arm or (_FEATURES.get("avx2") and _FEATURES.get("f16c"))) and all(
        hasattr(VectorOps, op) for op in ops
    )


def compile_stage(program: Program, stage: Stage, dtype: str) -> Kernel:
    argument_count = len(_Buffers._fields + Geometry._fields + Task._fields)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INDEX] * argument_count), "run")
    writer = _LoopWriter(function, program, stage, dtype)
    writer.write_loops()
    with _compiler_lock:
        machine = binding.Target.from_default_triple().create_target_machine(
            cpu=binding.get_host_cpu_name(), features=_FEATURES.flatten(), opt=3, jit=True
        )
        native_module = binding.parse_assembly(str(module))
        if writer.halo:  # Hoists the neighbors' addresses out of the loop.
            tuning = binding.create_pipeline_tuning_options(speed_level=2)
            pass_builder = binding.create_pass_builder(machine, tuning)
            pass_builder.getModulePassManager().run(native_module, pass_builder)
        engine = binding.create_mcjit_compiler(native_module, machine)
        engine.finalize_object()
        address = engine.get_function_address("run")
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)
    return Kernel(signature(address), _LANES, writer.halo, engine)


class _Cursor(NamedTuple):
    """The current element's index in the tensor, and its entries in the two tables."""

    index: ir.Value
    entry: ir.Value
    position_entry: ir.Value


class _LoopWriter:
    def __init__(self, function: ir.Function, program: Program, stage: Stage, dtype: str) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.nodes, self.stage, self.dtype = program.nodes, stage, dtype
        arguments = iter(function.args)
        self.buffers = _Buffers._make(islice(arguments, len(_Buffers._fields)))
        self.geometry = Geometry._make(islice(arguments, len(Geometry._fields)))
        self.task = Task._make(arguments)
        input_indices = [index for index in stage.body if self.nodes[index].op == "input"]
        self.inputs = dict(zip(input_indices, self.buffers[:2], strict=False))
        self.halo: dict[int, int] = {}
        shifted_axes = {
            self.nodes[i].attributes[0] for i in stage.body if self.nodes[i].op == "shift"
        }
        strides = self.builder.inttoptr(self.buffers.strides, _INDEX.as_pointer())
        self.strides = {
            axis: self.builder.load(self.builder.gep(strides, [_INDEX(axis)]))
            for axis in shifted_axes
        }

    def write_loops(self) -> None:
        build, geometry, task = self.builder, self.geometry, self.task
        with (
            self._loop(task.first_column, task.end_column, _INDEX(TILE)) as first_column,
            self._loop(task.first_row, task.end_row, geometry.rows_per_tile) as first_row,
            self._loop(task.first_group, task.end_group, _INDEX(1)) as group,
        ):
            group_start = build.mul(group, geometry.group_size)
            first_entry = build.mul(build.urem(group, geometry.period), geometry.group_stride)
            first_position = build.urem(group_start, geometry.position_period)
            end_row = self._emit_min(build.add(first_row, geometry.rows_per_tile), task.end_row)
            with self._loop(first_row, end_row, _INDEX(1)) as row:
                row_offset = build.mul(row, geometry.row_size)
                start, position = (
                    build.add(base, row_offset) for base in (group_start, first_position)
                )
                end_column = self._emit_min(build.add(first_column, _INDEX(TILE)), task.end_column)
                end_column = self._emit_min(end_column, build.sub(geometry.group_size, row_offset))
                self._write_row(_Cursor(start, first_entry, position), first_column, end_column)
        build.ret_void()

    def _write_row(self, start: _Cursor, column: ir.Value, end_column: ir.Value) -> None:
        """The scalar loop takes the tail, and rows with neighbors outside the tensor."""
        build, halo_size = self.builder, self.buffers.halo_size
        last_read = build.add(build.add(start.index, end_column), halo_size)
        is_inside = build.and_(
            build.icmp_signed(">=", build.add(start.index, column), halo_size),
            build.icmp_signed("<=", last_read, self.geometry.element_count),
        )
        vector_end = build.select(is_inside, build.sub(end_column, _INDEX(_LANES - 1)), column)
        for lanes, end in ((_LANES, vector_end), (1, end_column)):
            with self._loop(column, end, _INDEX(lanes)) as column:
                cursor = _Cursor(
                    build.add(start.index, column),
                    build.add(start.entry, build.mul(column, self.geometry.column_stride)),
                    build.add(start.position_entry, column),
                )
                self._write_body(VectorOps(build, lanes), cursor)

    def _write_body(self, ops: VectorOps, cursor: _Cursor) -> None:
        values: dict[tuple[int, Offsets], Vector] = {}

        def emit(index: int, offsets: Offsets = ()) -> Vector:
            node = self.nodes[index]
            if node.op == "constant" or index in self.stage.coefficients:
                offsets = ()  # A formula shifts only along axes on which these are constant.
            if (index, offsets) not in values:
                if node.op == "constant":
                    value = ops.constant(*node.attributes)
                elif node.op == "input" or not node.is_full:
                    value = self._load(ops, index, cursor, offsets)
                elif node.op == "shift":
                    value = emit(node.operands[0], self._add_offset(offsets, *node.attributes))
                else:
                    value = getattr(ops, node.op)(*(emit(i, offsets) for i in node.operands))
                values[index, offsets] = value
            return values[index, offsets]

        # Everything is computed before the first store, which could alias a load.
        terms = [emit(self.nodes[index].operands[0]) for index in self.stage.sums]
        output = None if self.stage.output is None else emit(self.stage.output)
        for line, term in enumerate(terms):
            address = self._get_table_address(self.buffers.sums, line, cursor.entry)
            ops.store(ops.load(address, "float32") + term, address, "float32")
        if output is not None:
            ops.store(
                output, self._get_address(self.buffers.output, cursor.index, self.dtype), self.dtype
            )

    def _load(self, ops: VectorOps, index: int, cursor: _Cursor, offsets: Offsets) -> Vector:
        build, stage = self.builder, self.stage
        if index in stage.coefficients:
            line = stage.coefficients.index(index)
            return ops.load(
                self._get_table_address(self.buffers.table, line, cursor.entry), "float32"
            )
        distance = _INDEX(0)
        for axis, offset in offsets:
            distance = build.add(distance, build.mul(self.strides[axis], _INDEX(offset)))
        if index in stage.position_coefficients:
            line, halo_size = stage.position_coefficients.index(index), self.buffers.halo_size
            entry = build.mul(self.geometry.position_period, _INDEX(line))
            entry = build.add(entry, build.mul(halo_size, _INDEX(2 * line + 1)))
            entry = build.add(build.add(entry, distance), cursor.position_entry)
            return ops.load(self._get_address(self.buffers.position_table, entry), "float32")
        element = build.add(cursor.index, distance)
        if offsets and ops.lanes == 1:
            is_inside = build.icmp_unsigned("<", element, self.geometry.element_count)
            element = build.select(is_inside, element, cursor.index)
        return ops.load(self._get_address(self.inputs[index], element, self.dtype), self.dtype)

    def _add_offset(self, offsets: Offsets, axis: int, offset: int) -> Offsets:
        totals = dict(offsets)
        totals[axis] = totals.get(axis, 0) + offset
        self.halo[axis] = max(self.halo.get(axis, 0), abs(totals[axis]))
        return tuple(sorted(item for item in totals.items() if item[1]))

    def _get_table_address(self, table: ir.Value, line: int, entry: ir.Value) -> ir.Value:
        line_start = self.builder.mul(self.geometry.line_size, _INDEX(line))
        return self._get_address(table, self.builder.add(line_start, entry))

    def _get_address(self, base: ir.Value, index: ir.Value, dtype: str = "float32") -> ir.Value:
        item_size = _INDEX(4 if dtype == "float32" else 2)
        return self.builder.add(base, self.builder.mul(index, item_size))

    def _emit_min(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    @contextlib.contextmanager
    def _loop(self, start: ir.Value, end: ir.Value, step: ir.Value) -> Iterator[ir.Value]:
        """`for index in range(start, end, step)`. Afterwards `index` is the first one not run."""
        build, entry_block = self.builder, self.builder.block
        test_block, body_block, exit_block = (build.append_basic_block() for _ in range(3))
        build.branch(test_block)
        build.position_at_end(test_block)
        index = build.phi(_INDEX)
        index.add_incoming(start, entry_block)
        build.cbranch(build.icmp_signed("<", index, end), body_block, exit_block)
        build.position_at_end(body_block)
        yield index
        index.add_incoming(build.add(index, step), build.block)
        build.branch(test_block)
        build.position_at_end(exit_block)
