"""Runs a formula on each backend. Nothing here knows a formula: each is an argument."""

from keras_repsu._execution.backends import backend
from keras_repsu._execution.entry_points import apply_formula, compute_portably, compute_scalars
from keras_repsu._execution.export_ops import FLOAT_SCOPE
from keras_repsu._execution.formula import MASK, Formula
from keras_repsu._execution.passes import trace_forward
from keras_repsu._execution.tensors import get_accumulation_dtype, get_dtype_name

__all__ = [
    "FLOAT_SCOPE",
    "MASK",
    "Formula",
    "apply_formula",
    "backend",
    "compute_portably",
    "compute_scalars",
    "get_accumulation_dtype",
    "get_dtype_name",
    "trace_forward",
]
