"""TensorFlow's private and experimental APIs."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from keras_repsu._compat.fallback import UPSTREAM_ERRORS, fall_back_to, iterate_callers

_KERAS_TRAINER = "keras.src.backend.tensorflow.trainer"
_STEP_NAME, _LOOP_NAME = "one_step_on_data", "multi_step_on_iterator"
_RECOMPUTATION_MODULE = "tensorflow.python.ops.custom_gradient"


@functools.cache
@fall_back_to(False)
def is_available() -> bool:
    """Whether everything that the fused paths need is there."""
    import tensorflow as tf
    from tensorflow.python.eager import forwardprop_util, record
    from tensorflow.python.framework.func_graph import FuncGraph

    required = (
        *(record.could_possibly_record, record.should_record_backprop, record.stop_recording),
        forwardprop_util.pack_tangents,
        *(FuncGraph.mark_as_unsaveable, tf.__internal__.get_enclosing_xla_context),
    )
    return all(map(callable, required))


@fall_back_to(False)
def is_recording() -> bool:
    """Whether a gradient tape or a forward accumulator is active."""
    from tensorflow.python.eager import record

    return record.could_possibly_record()


def is_watched(tensor: Any) -> bool:
    from tensorflow.python.eager import record

    return record.should_record_backprop([tensor])


def stop_recording() -> contextlib.AbstractContextManager[None]:
    from tensorflow.python.eager import record

    return record.stop_recording()


@fall_back_to(True)
def has_tangents(tensors: Sequence[Any]) -> bool:
    """Whether a `ForwardAccumulator` holds a tangent for one of the tensors."""
    from tensorflow.python.eager import forwardprop_util

    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


@fall_back_to(False)
def is_in_xla() -> bool:
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


@fall_back_to(False)
def is_in_keras_step() -> bool:
    """Whether the graph being traced is a step of `fit` or `evaluate`, which Keras never saves.

    A `tf.function` inside or around that step is a user's, and may be saved.
    """
    import tensorflow as tf

    graph = outer_graph = tf.compat.v1.get_default_graph()
    while getattr(outer_graph := outer_graph.outer_graph, "building_function", False):
        if outer_graph.name != _LOOP_NAME and not outer_graph.is_control_flow_graph:
            return False
    # A strategy's replicas have threads of their own, and never get a host callback.
    is_called_by_keras = tf.distribute.has_strategy() or any(
        module == _KERAS_TRAINER and name.endswith(_STEP_NAME) for module, name in iterate_callers()
    )
    return graph.name == _STEP_NAME and is_called_by_keras


def mark_as_unsaveable(message: str) -> None:
    """Makes `tf.saved_model.save` raise for the graph being traced."""
    import tensorflow as tf

    tf.compat.v1.get_default_graph().mark_as_unsaveable(message)


def get_recomputation_phase() -> str | None:
    """`"forward"` or `"backward"` inside `tf.recompute_grad`, and otherwise `None`."""
    names = [
        name
        for module, name in iterate_callers()
        if module == _RECOMPUTATION_MODULE and name.startswith("recompute_grad.")
    ]
    if not names:
        return None
    return "backward" if any("grad_wrapper" in name for name in names) else "forward"


def disable_autograph[Function](function: Function) -> Function:
    import tensorflow as tf

    try:
        return tf.autograph.experimental.do_not_convert(function)
    except UPSTREAM_ERRORS:
        return function
