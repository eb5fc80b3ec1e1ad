"""Runs a formula by the path that `select_path` returns."""

import functools
from collections.abc import Collection
from typing import Any

from keras_repsu._execution.backends import backend
from keras_repsu._execution.debugging import get_forced_path, record_path
from keras_repsu._execution.dispatch import CallDescription, Path, select_path
from keras_repsu._execution.export_ops import ExportOps, TFLiteOps
from keras_repsu._execution.formula import Formula, drop_input
from keras_repsu._execution.namespaces import KerasOps
from keras_repsu._execution.passes import Pass, trace_forward
from keras_repsu._execution.tensors import get_dtype_name
from keras_repsu._types import Tensor, Tensors

_KERAS_OPS, _EXPORT_OPS, _TFLITE_OPS = (
    cls(backend.cond_all_equal) for cls in (KerasOps, ExportOps, TFLiteOps)
)


@backend.disable_source_conversion
def apply_formula(
    formula: Formula,
    x: Tensor,
    inputs: Tensors,
    trainable_names: Collection[str],
    training: bool = False,
    fused: bool = True,
) -> Tensor:
    """Returns the formula's output, with the shape and the dtype of `x`.

    Args:
        formula: A formula that returns one tensor.
        x: The input.
        inputs: The formula's other inputs, in any float dtype.
        trainable_names: The inputs that need a gradient.
        training: Whether this is a training call, which no exporter of a model makes.
        fused: `False` selects the portable path.
    """
    inputs = backend.cast_inputs(x, inputs)
    if prepared := _prepare_fused_call(formula, x, inputs, training, fused):
        return backend.apply_pass(*prepared, (x, *inputs.values()), trainable_names)
    ops = None
    if backend.may_become_tflite(x) and (variant := formula.get_tflite_variant()):
        formula, ops = variant, _TFLITE_OPS
    return backend.ops.cast_like(compute_portably(formula, x, inputs, ops), x)


@backend.disable_source_conversion
def compute_scalars(formula: Formula, x: Tensor, inputs: Tensors, fused: bool) -> Tensors:
    """Runs a formula that returns a dict of scalars in a training call, with no gradient."""
    x, inputs = backend.ops.stop_gradient(x), backend.cast_inputs(x, inputs)
    if prepared := _prepare_fused_call(formula, x, inputs, True, fused):
        outputs = backend.run_pass(*prepared, (x, *inputs.values()))
        return dict(zip(prepared[0].output_names, outputs, strict=True))
    return compute_portably(formula, x, inputs)


def compute_portably(
    formula: Formula, x: Tensor, inputs: Tensors, ops: KerasOps | None = None
) -> Any:
    """Runs a formula with standard ops, and returns its result in at least float32."""
    ops = ops or (_EXPORT_OPS if backend.may_become_tflite(x) else _KERAS_OPS)
    x, inputs = ops.upcast(x), backend.cast_inputs(x, inputs)
    # On JAX and torch, several `keras.ops` silently downcast float64.
    if get_dtype_name(x) == "float64" and (forward := trace_forward(formula, tuple(inputs))):
        outputs = forward.program.function(backend.ops, x, *inputs.values())
        return dict(zip(forward.output_names, outputs, strict=False)) or outputs[0]
    compute = functools.partial(formula.compute, ops, x)
    if formula.specialization is None:
        return compute(inputs)
    name, value = formula.specialization
    return backend.cond_all_equal(
        inputs[name], value, lambda: compute(drop_input(inputs, name)), lambda: compute(inputs)
    )


def _prepare_fused_call(
    formula: Formula, x: Tensor, inputs: Tensors, training: bool, fused: bool
) -> tuple[Pass, CallDescription] | None:
    """Returns `None` if the call takes the portable path."""
    if backend.is_tracing_bytecode():
        return None
    call = backend.describe_call((x, *inputs.values()), training)
    call = call._replace(forced_path=get_forced_path() if fused else Path.PORTABLE)
    if select_path(call) is not Path.PORTABLE and (
        forward := trace_forward(formula, tuple(inputs))
    ):
        return forward, call
    record_path(formula.name, False, Path.PORTABLE)
    return None
