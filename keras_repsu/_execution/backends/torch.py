"""PyTorch: an `autograd.Function`, for eager calls on plain tensors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np
import torch

from keras_repsu._compat import torch_internals as internals
from keras_repsu._execution.backends.base import Arguments, Backend, ReplicaSum
from keras_repsu._execution.dispatch import CallDescription, Serialization, should_specialize
from keras_repsu._execution.kernels import cpu
from keras_repsu._execution.namespaces import TensorOps
from keras_repsu._execution.passes import Pass, trace_backward
from keras_repsu._execution.program import Program
from keras_repsu._execution.tensors import get_dtype_name
from keras_repsu._types import Tensor, Tensors

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class _TorchOps(TensorOps):
    stop_gradient = staticmethod(torch.detach)
    equal = staticmethod(torch.eq)
    power = staticmethod(torch.pow)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def softplus(self, x: Tensor) -> Tensor:
        return torch.nn.functional.softplus(x, threshold=40)  # The default is inexact in float64.

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def constant(self, value: Any, like: Tensor) -> Tensor:
        # Filled on the device: a copy from the host would wait for all of its queued work.
        return torch.full((), value, dtype=like.dtype, device=like.device)

    def shape(self, x: Tensor) -> Any:
        return x.shape

    def create_ones(self, size: Any, like: Tensor) -> Tensor:
        return torch.ones(size, dtype=like.dtype, device=like.device)

    def shift(self, x: Tensor, axis: int, offset: int) -> Tensor:
        return torch.roll(x, -offset, axis)  # `torch.compile` fuses this, and not a concatenation.


class TorchBackend(Backend):
    def __init__(self) -> None:
        super().__init__(_TorchOps())
        self._has_compiler = True

    def describe_call(self, arguments: Arguments, training: bool) -> CallDescription:
        x = arguments[0]
        if not _are_plain(arguments):
            return CallDescription()
        return CallDescription(
            backend="torch",
            device="cpu" if x.is_cpu else "gpu" if x.is_cuda else "other",
            dtype=get_dtype_name(x),
            element_count=x.numel(),
            is_plain=True,
            serialization=Serialization.NEVER,  # Every exporter is a transform.
            can_compile=self._has_compiler and (x.is_cpu or x.is_cuda),
        )

    def is_tracing_bytecode(self) -> bool:
        return torch.compiler.is_compiling()

    def apply_pass(
        self,
        forward: Pass,
        call: CallDescription,
        arguments: Arguments,
        trainable_names: Collection[str],
    ) -> Tensor:
        if torch.is_grad_enabled():
            return _FusedFunction.apply(forward, call, *arguments)
        return self.run_pass(forward, call, arguments)[0]

    def run_kernel(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        x = arguments[0]
        allocated: list[Tensor] = []

        def allocate_output() -> np.ndarray:
            allocated.append(x.new_empty(x.shape))
            return _view_as_array(allocated[0])

        # torch's copy of a strided tensor is parallel, and NumPy's is not.
        arrays = [_view_as_array(tensor.contiguous()) for tensor in arguments]
        results = cpu.run_pass(pass_, call.dtype, arrays, allocate_output, torch.get_num_threads())
        return [*allocated, *(torch.from_numpy(np.array(y)) for y in results[len(allocated) :])]

    def run_compiled(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        program = pass_.select_program(arguments) if should_specialize(call) else pass_.program
        try:
            with torch.no_grad():
                # Detached, so that whether a tensor needs a gradient causes no recompilation.
                return _compile(program)(self.ops, *(tensor.detach() for tensor in arguments))
        except internals.get_compiler_errors() as error:
            self._has_compiler = False
            cause = str(error).strip().partition("\n\n")[0]
            message = (
                f"keras_repsu runs op by op where it needs `torch.compile`, which failed: {cause}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return self.interpret(pass_, call, arguments)

    def cond_all_equal(
        self, tensor: Tensor, value: float, if_equal: Callable[[], Any], general: Callable[[], Any]
    ) -> Any:
        if torch.compiler.is_compiling():
            return general()
        # An ONNX file's weights are constants. For a GPU, see `should_specialize`.
        is_final = torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()
        is_readable = (is_final or _are_plain([tensor])) and tensor.is_cpu
        return if_equal() if is_readable and (tensor == value).all() else general()

    def snapshot_variable(self, variable: keras.Variable) -> Tensor:
        return variable.value.clone()

    def cast_inputs(self, x: Tensor, inputs: Tensors) -> Tensors:
        dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
        return {name: t if t.dtype is dtype else t.to(dtype) for name, t in inputs.items()}

    def eager_scope(self) -> contextlib.AbstractContextManager[Any]:
        return keras.device("cpu")

    def get_local_shard(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if not internals.is_dtensor(x):
            return x, mask
        return internals.get_local_samples(x, x), internals.get_local_samples(mask, x)

    def get_replica_sum(
        self, x: Tensor, weights: Mapping[str, keras.Variable]
    ) -> ReplicaSum | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        groups = internals.get_data_parallel_groups(x)

        def sum_over_groups(tensor: Tensor) -> Tensor:
            total = tensor.clone()
            for group in groups:
                torch.distributed.all_reduce(total, group=group)
            return total

        return sum_over_groups if groups else None

    def is_recomputing(self) -> bool:
        return not torch.compiler.is_compiling() and internals.is_in_backward_pass()

    def get_recomputation_context(self) -> object | None:
        return None if torch.compiler.is_compiling() or internals.is_transformed() else "eager"


backend = TorchBackend()


def _are_plain(tensors: Arguments) -> bool:
    """Whether the tensors are dense arrays on one device, and nothing intercepts their ops."""
    x = tensors[0]
    return (
        all(type(tensor) in _PLAIN_TYPES for tensor in tensors)
        and not (x.is_meta or x.is_nested or x.layout is not torch.strided)
        and all(tensor.device == x.device for tensor in tensors)
        and not torch.jit.is_tracing()
        and not internals.is_transformed()
    )


@functools.cache
def _compile(program: Program) -> Callable[..., Arguments]:
    return internals.compile_with_dynamic_sizes(program.function)


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Pass, call: CallDescription, *arguments: Tensor) -> Tensor:
        context.forward_pass, context.call = forward, call
        context.save_for_backward(*arguments)
        return backend.run_pass(forward, call, arguments)[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needs_gradient = context.needs_input_grad[2:]
        indices = tuple(index for index, is_needed in enumerate(needs_gradient) if is_needed)
        arguments, call = (*context.saved_tensors, upstream), context.call
        # A higher derivative or a Jacobian needs the ops themselves.
        if torch.is_grad_enabled() or internals.is_batched(upstream) or not _are_plain([upstream]):
            call = call._replace(is_plain=False)
        gradients = backend.run_pass(trace_backward(context.forward_pass, indices), call, arguments)
        gradients_by_index = dict(zip(indices, gradients, strict=True))
        return (None, None, *map(gradients_by_index.get, range(len(needs_gradient))))


def _view_as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's memory, without a copy. NumPy has no bfloat16."""
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().view(torch.int16)
    return tensor.numpy(force=True)
