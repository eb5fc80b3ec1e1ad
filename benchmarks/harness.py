"""Interleaved timing, peak memory, and the description of the machine."""

import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.step_functions import BACKEND, ON_GPU, StepFunction, wait_for

# A short step is repeated for this long, so that the timer's noise is negligible.
_MIN_SAMPLE_SECONDS = 0.02


def _time_step(step: StepFunction, repeat_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(repeat_count - 1):
        # GPU dispatch is asynchronous in training too, and a synchronization outlasts a step.
        step() if ON_GPU else wait_for(step())
    wait_for(step())
    return (time.perf_counter() - start_time) / repeat_count


def time_interleaved(
    steps: Mapping[str, StepFunction],
    round_count: int,
    time_step: Callable[[StepFunction, int], float] = _time_step,
) -> dict[str, dict[str, float]]:
    """Times each step once per round, in random order, so that drift affects all equally."""
    first_call_seconds = {name: _time_step(step, 1) for name, step in steps.items()}
    repeat_counts = {
        name: 1 + int(_MIN_SAMPLE_SECONDS / _time_step(step, 1)) for name, step in steps.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    rng = np.random.default_rng(0)
    for _ in range(round_count):
        for name in rng.permutation(list(steps)):
            samples[name].append(time_step(steps[name], repeat_counts[name]))
    results = {}
    for name, times in samples.items():
        first_quartile, median, third_quartile = 1000 * np.percentile(times, [25, 50, 75])
        results[name] = {
            "ms": median,
            "q1_ms": first_quartile,
            "q3_ms": third_quartile,
            "first_call_s": first_call_seconds[name],
        }
    return results


def measure_peak_bytes(step: StepFunction) -> float:
    """The peak increase in memory during one step, or NaN where it is unavailable."""
    if ON_GPU and BACKEND == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        wait_for(step())
        return float(torch.cuda.max_memory_allocated() - initial_bytes)
    if ON_GPU or platform.system() != "Linux":
        return float("nan")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    initial_bytes = _read_process_bytes("VmRSS")
    wait_for(step())
    return float(_read_process_bytes("VmHWM") - initial_bytes)


def _read_process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@functools.cache
def get_machine_description() -> dict[str, Any]:
    if ON_GPU:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        hardware = subprocess.check_output(query, text=True).splitlines()[0]
    else:
        from llvmlite import binding

        hardware = f"{os.cpu_count()} {binding.get_host_cpu_name()} cores"
    packages = ("keras", BACKEND, "llvmlite")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    backend = f"{BACKEND}-cuda" if ON_GPU else BACKEND
    return {"backend": backend, "hardware": hardware, "versions": versions}
