"""TensorFlow: a `custom_gradient`, in eager calls and in the graph of Keras's `fit`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_repsu._compat import tensorflow_internals as internals
from keras_repsu._execution import dispatch
from keras_repsu._execution.backends.base import Arguments, Backend, ReplicaSum
from keras_repsu._execution.dispatch import CallDescription, Serialization
from keras_repsu._execution.kernels import cpu
from keras_repsu._execution.namespaces import TensorOps
from keras_repsu._execution.passes import Pass, trace_backward
from keras_repsu._types import Tensor

_RENAMED_OPS = {
    "sum": "reduce_sum",
    "power": "pow",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_UNSAVEABLE_MESSAGE = (
    "This function calls a keras_repsu CPU kernel through Python, so it cannot run in another "
    "process. Save a `tf.function` of your own, traced outside `force_path`."
)


class _TensorFlowOps(TensorOps):
    concatenate = staticmethod(tf.concat)
    relu = staticmethod(tf.nn.relu)
    clip = staticmethod(tf.clip_by_value)
    shape = staticmethod(keras.ops.shape)

    def __getattr__(self, name: str) -> Any:
        name = _RENAMED_OPS.get(name, name)
        return getattr(tf.math if hasattr(tf.math, name) else tf, name)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else tf.cast(x, dtype)

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return tf.cast(value, like.dtype) if tf.is_tensor(value) else tf.constant(value, like.dtype)


class TensorFlowBackend(Backend):
    def describe_call(self, arguments: Arguments, training: bool) -> CallDescription:
        x, is_eager = arguments[0], tf.executing_eagerly()
        if is_eager:
            device = tf.DeviceSpec.from_string(x.device).device_type if x.device else ""
            mode = "eager"
        else:
            device = "GPU" if _has_accelerator() else "CPU"
            mode = "xla" if internals.is_in_xla() else "graph"
        is_transient = is_eager or internals.is_in_keras_step()
        sizes = (dispatch.ASSUMED_AXIS_SIZE if size is None else size for size in x.shape)
        return CallDescription(
            backend="tensorflow",
            device=device.lower(),
            dtype=x.dtype.name,
            element_count=math.prod(sizes),
            # Any other device is a DTensor's, or a plug-in's.
            is_plain=device in ("CPU", "GPU")
            and internals.is_available()
            and not internals.has_tangents(arguments),
            serialization=Serialization.NEVER if is_transient else Serialization.UNKNOWN,
            is_distributed=tf.distribute.has_strategy(),
            mode=mode,
            can_compile=is_eager or x.shape[1:].is_fully_defined(),
        )

    def disable_source_conversion[Function](self, function: Function) -> Function:
        return internals.disable_autograph(function)

    def may_become_tflite(self, x: Tensor) -> bool:
        is_inference_graph = not (tf.executing_eagerly() or internals.is_recording())
        return is_inference_graph and not internals.is_in_xla() and x.dtype != tf.float64

    def apply_pass(
        self,
        forward: Pass,
        call: CallDescription,
        arguments: Arguments,
        trainable_names: Collection[str],
    ) -> Tensor:
        if call.mode == "eager" and not internals.is_recording():
            return self.run_pass(forward, call, arguments)[0]
        indices = tuple(
            index
            for index, name in enumerate(("x", *forward.input_names))
            if index == 0 or name in trainable_names or internals.is_watched(arguments[index])
        )
        if not all(arguments[index].shape.is_fully_defined() for index in indices[1:]):
            # The backward pass could not tell along which axes a parameter is broadcast.
            return self.run_pass(forward, call._replace(is_plain=False), arguments)[0]
        backward = trace_backward(forward, indices)

        def merge(sources: Arguments) -> Arguments:
            merged = dict(enumerate(arguments)) | dict(zip(indices, sources, strict=True))
            return tuple(merged.values())

        @tf.custom_gradient
        def run_forward(*sources: Tensor) -> Any:
            with internals.stop_recording():
                (y,) = self.run_pass(forward, call, merge(sources))
            return y, lambda upstream: dispatch_backward(tf.convert_to_tensor(upstream), *sources)

        def dispatch_backward(upstream: Tensor, *sources: Tensor) -> Arguments:
            # The context can differ from the forward pass's: a Jacobian traces a graph of its own.
            backward_arguments = (*merge(sources), upstream)
            context = self.describe_call(backward_arguments, training=True)
            if context.mode == call.mode:
                context = context._replace(forced_path=call.forced_path)
            if internals.is_recording():  # A higher derivative differentiates the ops themselves.
                context = context._replace(is_plain=False)
            return self.run_pass(backward, context, backward_arguments)

        return run_forward(*(arguments[index] for index in indices))

    def run_kernel(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        if call.mode == "eager":
            return _run_on_host(pass_, *arguments)
        internals.mark_as_unsaveable(_UNSAVEABLE_MESSAGE)
        specs = [
            tf.TensorSpec(()) if index is None else tf.TensorSpec.from_tensor(arguments[index])
            for index in pass_.output_templates
        ]

        @tf.custom_gradient
        def call_host(*arguments: Tensor) -> Any:
            def differentiate(*upstreams: Tensor) -> Any:  # For `tf.gradients`, which has no tape.
                with tf.GradientTape() as tape:
                    tape.watch(arguments)
                    outputs = self.interpret(pass_, call, arguments)
                return tape.gradient(list(outputs), list(arguments), list(upstreams), "zero")

            # Unlike `numpy_function`, `py_function` does not copy its inputs.
            run = functools.partial(_run_on_host, pass_)
            outputs = tf.py_function(run, arguments, [spec.dtype for spec in specs])
            for output, spec in zip(outputs, specs, strict=True):
                output.set_shape(spec.shape)
            return outputs, differentiate

        return call_host(*arguments)

    def run_compiled(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        if call.mode == "xla":
            return self.interpret(pass_, call, arguments)
        function, shapes = _get_xla_function(pass_, call.device)
        if call.mode == "eager":
            if len(shapes) < dispatch.MAX_COMPILED_SHAPES:
                shapes.add(tuple(arguments[0].shape))
            if tuple(arguments[0].shape) not in shapes:
                return self.interpret(pass_, call, arguments)
        return function(*arguments)

    def cond_all_equal(
        self, tensor: Tensor, value: float, if_equal: Callable[[], Any], general: Callable[[], Any]
    ) -> Any:
        is_in_xla = internals.is_in_xla()
        if is_in_xla and _has_accelerator():  # See `should_specialize`.
            return general()
        is_equal = tf.reduce_all(tf.equal(tensor, value))
        if is_in_xla:  # It would turn a `cond` into a select, and run both branches.
            return tf.switch_case(tf.cast(is_equal, "int32"), [general, if_equal])
        return tf.cond(is_equal, if_equal, general)

    def read_variable(self, source: keras.Variable | Tensor) -> Tensor:
        return tf.convert_to_tensor(super().read_variable(source))

    def apply_to_dense(
        self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, mask: Tensor, pad: bool
    ) -> Tensor:
        if isinstance(x, tf.SparseTensor):
            return function(keras.ops.convert_to_tensor(x, sparse=False), mask)
        if not isinstance(x, tf.RaggedTensor):
            return function(self.read_variable(x), mask)
        if not pad:  # The leading axes keep the rank, which `axis` may refer to.
            leading_axes = (None,) * x.ragged_rank
            return x.with_flat_values(
                function(x.flat_values[leading_axes], None)[(0,) * x.ragged_rank]
            )
        is_present = x.with_flat_values(tf.ones(tf.shape(x.flat_values)[:1], "bool")).to_tensor()
        valid = is_present
        if mask is not None:
            valid &= tf.cast(
                mask.to_tensor() if isinstance(mask, tf.RaggedTensor) else mask, "bool"
            )
        flat_values = tf.boolean_mask(function(x.to_tensor(), valid), is_present)
        return x.with_flat_values(flat_values)

    def eager_scope(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def get_replica_sum(
        self, x: Tensor, weights: Mapping[str, keras.Variable]
    ) -> ReplicaSum | None:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return None
        return functools.partial(context.all_reduce, "sum")

    def is_recomputing(self) -> bool:
        return internals.get_recomputation_phase() == "backward"

    def get_recomputation_context(self) -> object | None:
        if internals.get_recomputation_phase() is None:
            return None
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        replica = tf.distribute.get_replica_context()
        return graph, replica if tf.distribute.has_strategy() else None


backend = TensorFlowBackend(_TensorFlowOps())


@functools.cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


@functools.cache
def _get_xla_function(pass_: Pass, device: str) -> tuple[Any, set[tuple[int, ...]]]:
    """The compiled pass, and the shapes that eager calls have compiled it for."""

    def run_fused_pass(*arguments: Tensor) -> Arguments:
        return backend.interpret(pass_, CallDescription(device=device), arguments)

    return tf.function(run_fused_pass, jit_compile=True, autograph=False), set()


def _run_on_host(pass_: Pass, *arguments: Tensor) -> list[Tensor]:
    dtype = arguments[0].dtype
    buffer_dtype = tf.int16 if dtype.size == 2 else dtype
    allocated: list[Tensor] = []

    def allocate_output() -> np.ndarray:
        # From TensorFlow's memory pool: a large new NumPy array costs more in page faults.
        allocated.append(tf.raw_ops.Empty(shape=arguments[0].shape, dtype=buffer_dtype))
        return np.asarray(memoryview(allocated[0]))

    thread_limit = tf.config.threading.get_intra_op_parallelism_threads() or cpu.read_thread_limit(
        os.environ.get("TF_NUM_INTRAOP_THREADS")
    )
    arrays = [_view_as_array(tensor) for tensor in arguments]
    results = cpu.run_pass(pass_, dtype.name, arrays, allocate_output, thread_limit)
    with tf.device(arguments[0].device) if _has_accelerator() else contextlib.nullcontext():
        outputs = [y if y.dtype == dtype else tf.bitcast(y, dtype) for y in allocated]
        return [*outputs, *map(tf.constant, results[len(outputs) :])]


def _view_as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's memory, without a copy. The buffer protocol has no bfloat16."""
    return np.asarray(memoryview(tf.bitcast(tensor, "int16") if tensor.dtype.size == 2 else tensor))
