"""The private and experimental APIs of LiteRT and its converter."""

from collections.abc import Callable
from typing import Any


def get_op_details(interpreter: Any) -> list[dict[str, Any]]:
    """Returns each op's `op_name`, and the tensor indices of its `inputs` and `outputs`."""
    return interpreter._get_ops_details()


def quantize_with_denylist(
    converter: Any, list_float_tensors: Callable[[bytes], list[str]]
) -> bytes:
    """Converts to int8, except for the tensors that `list_float_tensors(calibrated_model)` names.

    The quantization debugger is the converter's only interface for excluding single ops.
    """
    import tensorflow as tf

    debugger = tf.lite.experimental.QuantizationDebugger(converter=converter)
    debugger.options = tf.lite.experimental.QuantizationDebugOptions(
        denylisted_nodes=list_float_tensors(debugger.calibrated_model)
    )
    return debugger.get_nondebug_quantized_model()
