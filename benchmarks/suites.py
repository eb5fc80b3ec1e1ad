"""The timing suites by name."""

import pkgutil

import keras

from benchmarks.result_store import Row

BACKENDS = ("jax", "tensorflow", "torch")
HEADLINE_LAYERS = ("RePSU", "GatedPASA")
SUITES = {
    "quick": "layers:measure_quick",
    "layers": "layers:measure_layers",
    "small": "layers:measure_small",
    "shapes": "layers:measure_shapes",
    "gpu": "layers:measure_gpu",
    "models": "models:measure_models",
    "surgery": "models:measure_replacement",
    "latency": "tflite:measure_latency",
    "adaptive_latency": "tflite:measure_adaptive_latency",
}


def run_suite(suite: str, backend: str) -> list[Row]:
    if (actual := keras.config.backend()) != backend:
        raise RuntimeError(
            f"KERAS_BACKEND must be {backend!r} in this process. Received: {actual!r}"
        )
    from benchmarks.harness import get_machine_description

    rows = []
    for row in pkgutil.resolve_name(f"benchmarks.{SUITES[suite]}")():
        rows.append(row | get_machine_description())
        print(f"\r{suite} on {backend}: {len(rows)} rows", end="", flush=True)
    print()
    return rows
