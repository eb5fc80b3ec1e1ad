"""Runs the tasks of a kernel on several threads."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process: a fork copies a pool without its threads."""
    return ThreadPoolExecutor(thread_name_prefix="keras_repsu")


def read_thread_limit(setting: str | None) -> int:
    """Parses a value such as that of `OMP_NUM_THREADS`. Returns 0 if it sets no limit."""
    outermost = (setting or "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def run_tasks(kernel: Callable[..., None], tasks: Sequence[Any], thread_limit: int) -> None:
    """Calls `kernel(*task)` for each task. A `thread_limit` of 0 defers to the environment."""
    remaining_tasks = iter(tasks)

    def run_remaining_tasks() -> None:
        # No fixed assignment: the backend's own threads may occupy a core.
        for task in remaining_tasks:
            kernel(*task)

    futures: list[Future[None]] = []
    if len(tasks) > 1:
        thread_limit = thread_limit or read_thread_limit(os.environ.get("OMP_NUM_THREADS"))
        thread_count = min(thread_limit or len(tasks), os.process_cpu_count() or 1, len(tasks))
        # Once the main thread has exited, a pool accepts no work. This thread then does it all.
        with contextlib.suppress(RuntimeError):
            while len(futures) < thread_count - 1:
                futures.append(_get_pool(os.getpid()).submit(run_remaining_tasks))
    try:
        run_remaining_tasks()
    finally:  # Even on Ctrl-C: the arrays must outlive the threads that write to them.
        for future in futures:
            if not future.cancel():
                future.result()
