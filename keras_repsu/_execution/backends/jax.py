"""JAX: a `custom_jvp` over two primitives, which select their path when they are lowered."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_repsu._compat import jax_internals
from keras_repsu._execution.backends.base import Arguments, Backend, ReplicaSum
from keras_repsu._execution.dispatch import CallDescription, Path, Serialization, select_path
from keras_repsu._execution.kernels import cpu
from keras_repsu._execution.namespaces import TensorOps
from keras_repsu._execution.passes import Pass, trace_backward
from keras_repsu._execution.tensors import get_dtype_name
from keras_repsu._types import Tensor


class _JaxOps(TensorOps):
    sigmoid = staticmethod(jax.nn.sigmoid)
    relu = staticmethod(jax.nn.relu)
    softplus = staticmethod(jax.nn.softplus)
    erf = staticmethod(jax.lax.erf)
    stop_gradient = staticmethod(jax.lax.stop_gradient)

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else jnp.astype(x, dtype)

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return jnp.asarray(value, like.dtype)


class JaxBackend(Backend):
    def describe_call(self, arguments: Arguments, training: bool) -> CallDescription:
        x = arguments[0]
        is_traced = any(map(_is_traced, arguments))
        meshes = {jax.sharding.get_abstract_mesh()}
        meshes |= {
            jax.typeof(tensor).sharding.mesh for tensor in arguments[: None if is_traced else 1]
        }
        return CallDescription(
            backend="jax",
            device=jax.default_backend() if jax.default_backend() in ("cpu", "gpu") else "other",
            dtype=get_dtype_name(x),
            element_count=x.size if isinstance(x.size, int) else 0,
            # The primitives have no typing rule for manual and explicit mesh axes.
            is_plain=_define_primitives() is not None
            and not any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes),
            # jax2onnx converts the traced ops without lowering them, and takes inference calls.
            serialization=Serialization.UNKNOWN
            if is_traced and not training
            else Serialization.NEVER,
            mode="xla",
        )

    def apply_pass(
        self,
        forward: Pass,
        call: CallDescription,
        arguments: Arguments,
        trainable_names: Collection[str],
    ) -> Tensor:
        if any(map(_is_traced, arguments)):
            return _apply_forward(forward, call, *arguments)
        return self.run_pass(forward, call, arguments)[0]

    def run_kernel(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        return _bind_pass(pass_, call, *arguments)

    def run_compiled(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        return _compute_with_xla(pass_, call, *arguments)

    def cond_all_equal(
        self, tensor: Tensor, value: float, if_equal: Callable[[], Any], general: Callable[[], Any]
    ) -> Any:
        if jax.default_backend() != "cpu":  # See `should_specialize`.
            return general()
        is_equal = jnp.all(tensor == value)
        if _is_traced(is_equal):
            return jax.lax.cond(is_equal, if_equal, general)
        return if_equal() if is_equal else general()

    def apply_to_dense(
        self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, mask: Tensor, pad: bool
    ) -> Tensor:
        is_dense = isinstance(x, jax.Array)
        return function(x if is_dense else keras.ops.convert_to_tensor(x, sparse=False), mask)

    def eager_scope(self) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def get_replica_sum(
        self, x: Tensor, weights: Mapping[str, keras.Variable]
    ) -> ReplicaSum | None:
        # Outside `shard_map` and `pmap`, `x` is the whole batch however it is sharded.
        if not (manual_axes := jax.sharding.get_abstract_mesh().manual_axes):
            return None
        state = [weight.value for weight in weights.values()]
        if varying_axes := jax_internals.get_varying_axes(x):
            # Along an axis where the scalar state varies too, the models are independent.
            scalars = (tensor for tensor in state if tensor.ndim == 0)
            varying_axes = varying_axes.difference(*map(jax_internals.get_varying_axes, scalars))
            axes = tuple(axis for axis in manual_axes if axis in varying_axes)
            return functools.partial(jax.lax.psum, axis_name=axes) if axes else None
        # `pmap` has no such types. There, replicas of one model are those with equal weights.
        values = jax.lax.stop_gradient(jnp.concatenate([jnp.ravel(t) for t in state]))
        is_one_model = (
            jax.lax.pmax(values, manual_axes) == jax.lax.pmin(values, manual_axes)
        ).all()
        return lambda tensor: jnp.where(is_one_model, jax.lax.psum(tensor, manual_axes), tensor)

    def can_assign_variables(self) -> bool:
        return not jax_internals.is_in_keras_checkpoint()


backend = JaxBackend(_JaxOps())


def _is_traced(x: Tensor) -> bool:
    return isinstance(x, jax.core.Tracer)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_with_xla(pass_: Pass, call: CallDescription, *arguments: Tensor) -> Arguments:
    return backend.interpret(pass_, call, arguments)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _apply_forward(forward: Pass, call: CallDescription, *arguments: Tensor) -> Tensor:
    # JAX runs this body only when it takes no derivative.
    return _compute_with_xla(forward, call, *arguments)[0]


@functools.partial(_apply_forward.defjvp, symbolic_zeros=True)
def _differentiate_forward(
    forward: Pass, call: CallDescription, arguments: Arguments, tangents: Arguments
) -> tuple[Tensor, Tensor]:
    """A `custom_vjp` would be shorter, but JAX cannot differentiate one in forward mode."""
    is_zero = [isinstance(tangent, jax.custom_derivatives.SymbolicZero) for tangent in tangents]
    indices = tuple(index for index in range(len(tangents)) if not is_zero[index])
    (y,) = backend.run_pass(forward, call, arguments)
    bind_tangent = _define_primitives()[1]
    operands = (*arguments, *(tangents[index] for index in indices))
    return y, bind_tangent(*operands, forward=forward, call=call, indices=indices)[0]


def _compute_tangent(
    *operands: Tensor, forward: Pass, call: CallDescription, indices: tuple[int, ...]
) -> Arguments:
    arguments, tangents = operands[: -len(indices)], operands[-len(indices) :]

    def compute_output(*perturbed: Tensor) -> Arguments:
        merged = dict(enumerate(arguments)) | dict(zip(indices, perturbed, strict=True))
        return forward.program.function(backend.ops, *merged.values())

    return jax.jvp(compute_output, tuple(arguments[index] for index in indices), tangents)[1]


def _transpose_tangent(
    cotangents: Arguments,
    *operands: Tensor,
    forward: Pass,
    call: CallDescription,
    indices: tuple[int, ...],
) -> list[Tensor]:
    arguments = operands[: -len(indices)]
    gradients = backend.run_pass(trace_backward(forward, indices), call, (*arguments, *cotangents))
    return [*[None] * len(arguments), *gradients]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_pass(pass_: Pass, call: CallDescription, *arguments: Tensor) -> Arguments:
    return _define_primitives()[0](*arguments, pass_=pass_, call=call)


def _compute_pass(*arguments: Tensor, pass_: Pass, call: CallDescription) -> Arguments:
    return backend.interpret(pass_, call, arguments)


def _get_output_types(*types: Any, pass_: Pass, call: CallDescription) -> list[Any]:
    scalar_type = jax.typeof(np.float32(0))
    return [scalar_type if index is None else types[index] for index in pass_.output_templates]


def _lower_pass(
    target: jax_internals.LoweringTarget, *arguments: Tensor, pass_: Pass, call: CallDescription
) -> Arguments:
    """Only now are the devices known, and whether the program is for export."""
    call = call._replace(
        device="cpu" if target.is_cpu else "other",
        is_distributed=target.is_distributed,
        serialization=Serialization.CERTAIN if target.is_export else call.serialization,
    )
    if select_path(call) is not Path.KERNEL:
        return backend.interpret(pass_, call, arguments)

    def run_on_host(context: Any, output_buffers: Any, *input_buffers: Any) -> None:
        inputs, outputs = ([np.asarray(b) for b in bs] for bs in (input_buffers, output_buffers))
        results = cpu.run_pass(pass_, call.dtype, inputs, lambda: outputs[0])
        for output, result in zip(outputs, results, strict=True):
            if result is not output:
                output[...] = result

    types = _get_output_types(*map(jax.typeof, arguments), pass_=pass_, call=call)
    return target.create_callback(run_on_host, types)(*arguments)


@functools.cache
def _define_primitives() -> Any:
    """The functions that bind a pass and a tangent, or `None` if JAX's internals have changed."""
    bind_pass = jax_internals.define_primitive(
        "keras_repsu_pass", _compute_pass, _get_output_types, lower=_lower_pass
    )
    bind_tangent = jax_internals.define_primitive(
        "keras_repsu_tangent",
        _compute_tangent,
        lambda x, *_, **__: [x],
        transpose=_transpose_tangent,
    )
    return (bind_pass, bind_tangent) if bind_pass and bind_tangent else None
