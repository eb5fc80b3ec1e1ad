"""The execution paths, the rule that selects one, and every size threshold."""

import enum
from typing import NamedTuple


class Path(enum.StrEnum):
    """How a pass runs. All but `PORTABLE` use the derived backward pass, and save only `x`."""

    PORTABLE = enum.auto()
    """Standard ops and the backend's own differentiation. It is right in every context."""
    INTERPRETED = enum.auto()
    """The traced ops, one by one."""
    COMPILED = enum.auto()
    """The traced ops, fused by XLA or `torch.compile`."""
    KERNEL = enum.auto()
    """Generated CPU kernels. In a graph they are a host callback."""


class Serialization(enum.Enum):
    """Whether the graph that records a call will be written to a file."""

    NEVER = enum.auto()
    UNKNOWN = enum.auto()
    CERTAIN = enum.auto()


class CallDescription(NamedTuple):
    """All that the selection depends on. Each default is the value that permits the least.

    Attributes:
        backend: Keras's name for it.
        device: `"cpu"`, `"gpu"` or `"other"`.
        dtype: That of `x`.
        element_count: That of `x`; an estimate where a graph leaves a size unknown.
        is_plain: Whether the tensors are ordinary ones, under no transform but those that the
            backend's fused paths implement.
        serialization: Whether the call's graph will be written to a file.
        is_distributed: Whether the computation spans several devices.
        mode: `"eager"`; `"graph"`, in a TensorFlow graph; or `"xla"`, if XLA compiles the caller.
        can_compile: Whether the backend's compiler is available for this shape.
        has_kernel: Whether this CPU has a kernel for each op of the pass.
        has_stencil: Whether each element of the pass's output depends on its neighbors.
        forced_path: A path to take regardless of size, if it is valid for the call.
    """

    backend: str = ""
    device: str = "other"
    dtype: str = "float32"
    element_count: int = 0
    is_plain: bool = False
    serialization: Serialization = Serialization.UNKNOWN
    is_distributed: bool = False
    mode: str = "eager"
    can_compile: bool = False
    has_kernel: bool = False
    has_stencil: bool = False
    forced_path: Path | None = None


# By backend and mode. Below these sizes a host callback costs more than it saves.
_KERNEL_MIN_ELEMENTS = {("jax", "xla"): 2**17, ("tensorflow", "graph"): 2**15}
# The same for a stencil, whose kernel gains on XLA only where the tensor exceeds the cache.
_STENCIL_KERNEL_MIN_ELEMENTS = {("jax", "xla"): 2**22, ("tensorflow", "graph"): 2**19}
# On a CPU. TensorFlow's own ops are faster than a call into XLA; torch takes seconds to compile.
_COMPILER_MIN_ELEMENTS = {("tensorflow", "graph"): 2**15, ("torch", "eager"): 2**19}
# Below this size XLA's conditional costs more than a specialization saves.
_SPECIALIZATION_MIN_ELEMENTS = 2**14
# XLA caches a program for each shape without eviction, so eager TensorFlow compiles only so many.
MAX_COMPILED_SHAPES = 32
# Stands in for each size that a TensorFlow graph leaves unknown.
ASSUMED_AXIS_SIZE = 32
# A smaller part of a CPU kernel costs more to hand to a thread than to run.
MIN_ELEMENTS_PER_TASK = 2**18


def select_path(call: CallDescription) -> Path:
    """Returns the fastest path that is known to be right for the call."""
    is_forced = call.forced_path is not None
    # Forcing a path asserts that the graph is not for export.
    is_transient = call.serialization is Serialization.NEVER or (
        is_forced and call.serialization is Serialization.UNKNOWN
    )
    if not (call.is_plain and is_transient) or call.forced_path is Path.PORTABLE:
        return Path.PORTABLE

    context, is_on_cpu = (call.backend, call.mode), call.device == "cpu"
    kernel_thresholds = _STENCIL_KERNEL_MIN_ELEMENTS if call.has_stencil else _KERNEL_MIN_ELEMENTS
    if (
        call.forced_path in (None, Path.KERNEL)
        and call.has_kernel
        and is_on_cpu
        and call.dtype != "float64"
        and not call.is_distributed  # A callback would gather the batch onto one device.
        and context != ("tensorflow", "xla")  # It cannot compile a callback.
        and (is_forced or call.element_count >= kernel_thresholds.get(context, 0))
    ):
        return Path.KERNEL

    is_large = call.element_count >= _COMPILER_MIN_ELEMENTS.get(context, 0)
    is_worth_compiling = call.forced_path is Path.COMPILED or (
        call.forced_path is not Path.INTERPRETED and (is_large or not is_on_cpu)
    )
    if call.mode == "xla" or (call.can_compile and is_worth_compiling):
        return Path.COMPILED
    return Path.INTERPRETED


def should_specialize(call: CallDescription) -> bool:
    """Whether a pass outside a kernel tests its inputs for a specialization."""
    # An accelerator would stall on the test, and hides fused arithmetic behind memory traffic.
    return call.device == "cpu" and (
        call.mode != "xla"
        or call.forced_path is not None
        or call.element_count >= _SPECIALIZATION_MIN_ELEMENTS
    )
