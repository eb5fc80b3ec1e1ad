"""The interface of a backend. The defaults fuse nothing, and suit any Keras backend."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras

from keras_repsu._execution.debugging import record_path
from keras_repsu._execution.dispatch import CallDescription, Path, select_path, should_specialize
from keras_repsu._execution.kernels import cpu
from keras_repsu._execution.namespaces import KerasOps
from keras_repsu._execution.passes import Pass
from keras_repsu._execution.tensors import get_accumulation_dtype, get_dtype_name
from keras_repsu._types import Ops, Tensor, Tensors

Arguments = Sequence[Tensor]
ReplicaSum = Callable[[Tensor], Tensor]


class Backend:
    def __init__(self, ops: Ops = None) -> None:
        # The backend's own functions under Keras's names: faster to call, and exact in float64.
        self.ops = KerasOps(self.cond_all_equal) if ops is None else ops

    # Describing a call

    def describe_call(self, arguments: Arguments, training: bool) -> CallDescription:
        return CallDescription()

    def is_tracing_bytecode(self) -> bool:
        """Whether a compiler is interpreting this Python code, and must see only tensor ops."""
        return False

    def disable_source_conversion[Function](self, function: Function) -> Function:
        """Decorates a function whose control flow never depends on a tensor's value."""
        return function

    def may_become_tflite(self, x: Tensor) -> bool:
        """Whether this call is being recorded in a graph that TFLite's converter could take."""
        return False

    # Running a pass

    def apply_pass(
        self,
        forward: Pass,
        call: CallDescription,
        arguments: Arguments,
        trainable_names: Collection[str],
    ) -> Tensor:
        """Runs a forward pass, and attaches its derived backward pass."""
        raise NotImplementedError

    def run_pass(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        """The outputs are differentiable only if the call is not plain."""
        has_kernel = call.device == "cpu" and cpu.has_kernel(pass_)
        call = call._replace(has_kernel=has_kernel, has_stencil=pass_.has_stencil)
        path = select_path(call)
        record_path(pass_.formula.name, bool(pass_.gradient_indices), path)
        if path is Path.KERNEL:
            return self.run_kernel(pass_, call, arguments)
        if path is Path.COMPILED:
            return self.run_compiled(pass_, call, arguments)
        return self.interpret(pass_, call, arguments)

    def run_kernel(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        raise NotImplementedError

    def run_compiled(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        raise NotImplementedError

    def interpret(self, pass_: Pass, call: CallDescription, arguments: Arguments) -> Arguments:
        """Runs a pass op by op."""
        if pass_.specialization is None or not should_specialize(call):
            return pass_.program.function(self.ops, *arguments)
        index, value, specialized_program = pass_.specialization
        return self.cond_all_equal(
            arguments[index],
            value,
            lambda: specialized_program.function(self.ops, *arguments),
            lambda: pass_.program.function(self.ops, *arguments),
        )

    def cond_all_equal(
        self, tensor: Tensor, value: float, if_equal: Callable[[], Any], general: Callable[[], Any]
    ) -> Any:
        """Calls `if_equal` only if every element equals `value`. `general` is always right.

        The test belongs in the graph: weights can be loaded after a model was traced.
        """
        return general()

    # Tensors and variables

    def read_variable(self, source: keras.Variable | Tensor) -> Tensor:
        """A variable's current value, as a tensor through which its gradient flows."""
        return source.value if isinstance(source, keras.Variable) else source

    def snapshot_variable(self, variable: keras.Variable) -> Tensor:
        """A variable's current value, as a tensor that a later assignment does not change."""
        return self.read_variable(variable)

    def cast_inputs(self, x: Tensor, inputs: Tensors) -> Tensors:
        """Casts each input to the dtype that `x` is computed in."""
        dtype = get_accumulation_dtype(get_dtype_name(x))
        return {name: self.ops.cast(tensor, dtype) for name, tensor in inputs.items()}

    def apply_to_dense(
        self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, mask: Tensor, pad: bool
    ) -> Tensor:
        """Calls `function(x, mask)` with a dense `x`, also if it is ragged or sparse.

        With `pad=False`, the rows of a ragged batch may be concatenated instead of padded.
        """
        return function(x, mask)

    def eager_scope(self) -> contextlib.AbstractContextManager[Any]:
        """Within it ops give concrete values, even while a model is being traced."""
        return contextlib.nullcontext()

    # Running statistics

    def get_local_shard(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The samples of this process, if the tensors are distributed over several."""
        return x, mask

    def get_replica_sum(
        self, x: Tensor, weights: Mapping[str, keras.Variable]
    ) -> ReplicaSum | None:
        """A sum over the replicas of one model, if each sees only a part of the batch.

        Args:
            x: The layer's input.
            weights: All of the layer's weights.
        """
        return None

    def is_recomputing(self) -> bool:
        """Whether a backward pass is repeating an earlier call, side effects included."""
        return False

    def get_recomputation_context(self) -> object | None:
        """`None` unless this call is or may be repeated. Equal contexts can share tensors."""
        return None

    def can_assign_variables(self) -> bool:
        """`False` inside a rematerialized function that no state can leave."""
        return True
