"""One training or inference step of a layer, executed as each backend's `fit` executes it."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from unittest import mock

import keras

from keras_repsu._compat import tensorflow_internals

BACKEND = keras.config.backend()
StepFunction = Callable[[], Any]

if BACKEND == "jax":
    import jax

    ON_GPU = jax.default_backend() == "gpu"
elif BACKEND == "tensorflow":
    import tensorflow as tf

    ON_GPU = bool(tf.config.list_logical_devices("GPU"))
else:
    import torch

    ON_GPU = torch.cuda.is_available()


def wait_for(result: Any) -> None:
    if BACKEND == "jax":
        jax.block_until_ready(result)
    elif ON_GPU:
        tf.test.experimental.sync_devices() if BACKEND == "tensorflow" else torch.cuda.synchronize()


def _get_jax_state(layer: keras.Layer) -> list[list[Any]]:
    groups = (layer.trainable_variables, layer.non_trainable_variables)
    return [[variable.value for variable in group] for group in groups]


def _compute_jax_vjp(layer: keras.Layer, weights: Any, state: Any, x: Any) -> Any:
    def call(weights: Any, x: Any) -> Any:
        return layer.stateless_call(weights, state, x, training=True)

    return jax.vjp(call, weights, x, has_aux=True)


def _trace_as_in_fit(function: Any, *arguments: Any) -> Any:
    """A `tf.function` outside `fit` could be saved, so it would take the portable path."""
    with mock.patch.object(tensorflow_internals, "is_in_keras_step", return_value=True):
        return function.get_concrete_function(*arguments)


def build_training_step(
    layer: keras.Layer, x: Any, upstream: Any, jit_compile: bool = False
) -> StepFunction:
    """Computes the output, the statistics, and the gradients of the input and every weight.

    `jit_compile` applies XLA on TensorFlow and `torch.compile` on torch. JAX always compiles.
    """
    if BACKEND == "jax":

        @jax.jit
        def jax_step(weights: Any, state: Any, x: Any, upstream: Any) -> Any:
            y, pullback, state = _compute_jax_vjp(layer, weights, state, x)
            return y, pullback(upstream), state

        variables = _get_jax_state(layer)
        return lambda: jax_step(*variables, x, upstream)
    if BACKEND == "tensorflow":

        @tf.function(jit_compile=jit_compile or ON_GPU, autograph=False)
        def tf_step(x: Any, upstream: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True)
            return y, tape.gradient(y, [x, *layer.trainable_variables], upstream)

        trace_once = cache(lambda: _trace_as_in_fit(tf_step, x, upstream))  # in the first call
        return lambda: trace_once()(x, upstream)
    sources = [x.detach().requires_grad_(), *(weight.value for weight in layer.trainable_variables)]
    forward_pass = _compile_torch_call(layer) if jit_compile else partial(layer, training=True)
    return lambda: torch.autograd.grad(forward_pass(sources[0]), sources, upstream)


def _compile_torch_call(layer: keras.Layer) -> Callable[[Any], Any]:
    """Bypasses Keras's `__call__`, whose graph breaks would weaken a compiled baseline."""
    has_training = "training" in inspect.signature(layer.call).parameters
    call = partial(layer.call, training=True) if has_training else layer.call
    return torch.compile(call, fullgraph=True, dynamic=False)


def build_inference_step(layer: keras.Layer, x: Any, jit_compile: bool = False) -> StepFunction:
    if BACKEND == "jax":
        jitted, variables = (
            jax.jit(lambda *arguments: layer.stateless_call(*arguments)[0]),
            _get_jax_state(layer),
        )
        return lambda: jitted(*variables, x)
    if BACKEND == "tensorflow":
        traced = tf.function(lambda x: layer(x), jit_compile=jit_compile or ON_GPU, autograph=False)
        return lambda: traced(x)
    return torch.no_grad()(lambda: layer(x))


def measure_saved_bytes(layer: keras.Layer, x: Any) -> int:
    """The size of the tensors that the forward pass saves for the backward pass."""
    if BACKEND == "jax":
        _, pullback, _ = _compute_jax_vjp(layer, *_get_jax_state(layer), x)
        return sum(
            {
                tensor.unsafe_buffer_pointer(): tensor.nbytes
                for tensor in jax.tree.leaves(pullback)
            }.values()
        )
    if BACKEND == "tensorflow":
        return _measure_saved_bytes_in_graph(layer, x)
    saved_bytes = {}

    def record_tensor(tensor: Any) -> Any:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        layer(x.detach().requires_grad_(), training=True)
    return sum(saved_bytes.values())


def _measure_saved_bytes_in_graph(layer: keras.Layer, x: Any) -> int:
    saved_bytes = {}

    @tf.function(autograph=False)
    def trace(x: Any, upstream: Any) -> None:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        forward_ops = set(x.graph.get_operations())
        tape.gradient(y, [x, *layer.trainable_variables], upstream)
        backward_ops = [op for op in x.graph.get_operations() if op not in forward_ops]
        for tensor in (
            tensor for op in backward_ops if not op.type.startswith("Shape") for tensor in op.inputs
        ):
            while tensor.op.type in ("Identity", "IdentityN"):
                tensor = tensor.op.inputs[tensor.value_index]
            if tensor.op in forward_ops and tensor is not upstream and tensor.dtype != tf.resource:
                saved_bytes[tensor.name] = math.prod(tensor.shape) * tensor.dtype.size

    _trace_as_in_fit(trace, x, tf.identity(x))
    return sum(saved_bytes.values())
