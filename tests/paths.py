"""Evidence that an execution path ran, independent of the package's own records."""

import contextlib
from unittest import mock

import keras_repsu as kr
from keras_repsu._execution.kernels.cpu import launch
from tests.utils import BACKEND


def spy_on_kernels():
    """Yields a mock that is called whenever native code is."""
    calls = mock.Mock()

    def run_tasks(*arguments, run=launch.run_tasks):
        calls()  # without the arguments, which the mock would keep alive
        run(*arguments)

    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(launch, "run_tasks", run_tasks))
    return _yield_within(stack, calls)


def spy_on_torch_compile(use_inductor=False):
    """Yields a mock that is called whenever a graph from `torch.compile` is.

    Inductor takes ten seconds for each graph, so by default the graph runs as it was captured.
    """
    import torch

    calls = mock.Mock()

    def compile_graph(graph, inputs):
        compiled = torch._inductor.compile_fx.compile_fx(graph, inputs) if use_inductor else graph

        def run_graph(*arguments):
            calls()
            return compiled(*arguments)

        return run_graph

    if use_inductor:
        import torch._inductor.compile_fx
    torch.compiler.reset()  # Past its limit on recompilations, a function runs eagerly.
    stack = contextlib.ExitStack()
    stack.enter_context(torch.compiler.set_stance(force_backend=compile_graph))
    stack.enter_context(torch._dynamo.error_on_graph_break(True))
    return _yield_within(stack, calls)


@contextlib.contextmanager
def _yield_within(stack, value):
    with stack:
        yield value


@contextlib.contextmanager
def require_path(path, use_inductor=False):
    """Forces a path, and asserts on exit that it ran. Yields the records."""
    is_torch_compile = (BACKEND, path) == ("torch", "compiled")
    compiler_spy = (
        spy_on_torch_compile(use_inductor) if is_torch_compile else contextlib.nullcontext()
    )
    with (
        spy_on_kernels() as kernel_calls,
        compiler_spy as compiled_calls,
        kr.force_path(path),
        kr.record_paths() as records,
    ):
        yield records
    assert path in {record.path for record in records}, records
    assert kernel_calls.called == (path == "kernel")
    assert not is_torch_compile or compiled_calls.called
