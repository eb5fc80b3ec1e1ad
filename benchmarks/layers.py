"""Single layers: every layer at one shape, then two of them at many shapes."""

import importlib.util
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_repsu
from benchmarks import naive_layers, step_functions
from benchmarks.harness import measure_peak_bytes, time_interleaved
from benchmarks.result_store import Row
from benchmarks.suites import HEADLINE_LAYERS

LAYER_NAMES = (
    *("RePSU", "RePSKU", "RePSHU", "PSwish", "PMish"),
    *("BayesianPASA", "PASA", "GatedPASA", "BayesianRLayerNorm", "AdaptiveActivation"),
)


class Case(NamedTuple):
    shape: tuple[int, ...]
    axis: int = -1
    dtype: str = "float32"


LARGE, SMALL = Case((128, 32, 32, 64)), Case((32, 128))
SHAPES = (
    Case((2000, 520)),
    Case((16, 336_000)),
    Case((24, 300, 168)),
    Case((20, 150, 150, 3)),
    Case((20, 28, 28, 72)),
    Case((200, 28, 28, 72)),
    Case((60, 96, 14, 14), axis=1),
    Case((4, 12, 30, 30, 24)),
    Case((20, 28, 28, 72), dtype="mixed_float16"),
    Case((20, 28, 28, 72), dtype="mixed_bfloat16"),
)
# On a GPU, launch overhead dominates LARGE. The naive PASA needs 20 GB for these.
HUGE = (Case((512, 64, 64, 64)), Case((512, 64, 64, 64), dtype="mixed_float16"))


def build_implementations(name: str, case: Case) -> dict[str, keras.Layer]:
    layers = {
        "relu": keras.layers.ReLU(dtype=case.dtype),
        "naive": getattr(naive_layers, name)(axis=case.axis, dtype=case.dtype),
        "fused": getattr(keras_repsu, name)(axis=case.axis, dtype=case.dtype),
    }
    for layer in layers.values():
        layer.build(case.shape)
    return layers


def _build_torch_activation_step(x: Any, upstream: Any) -> step_functions.Pass:
    import torch
    import torch_activation

    module = torch_activation.RePSU(learnable=True).to(x.device)
    module.d.requires_grad_(False)  # its power, which is non-trainable in our RePSU too
    compiled = torch.compile(module)
    sources = [x.detach().requires_grad_(), *(p for p in module.parameters() if p.requires_grad)]
    return lambda: torch.autograd.grad(compiled(sources[0]), sources, upstream)


def _build_compiled_baselines(
    name: str, naive_layer: keras.Layer, x: Any, upstream: Any
) -> dict[str, step_functions.Pass]:
    # JAX's "naive" step is compiled already, and `torch.compile` takes many seconds per layer.
    is_torch, steps = step_functions.BACKEND == "torch", {}
    if step_functions.BACKEND == "tensorflow" or (is_torch and name in HEADLINE_LAYERS):
        steps["naive_compiled"] = step_functions.build_training_step(
            naive_layer, x, upstream, jit_compile=True
        )
    if is_torch and name == "RePSU" and importlib.util.find_spec("torch_activation"):
        steps["torch_activation"] = _build_torch_activation_step(x, upstream)
    return steps


def _build_portable_steps(
    name: str, case: Case, x: Any, upstream: Any
) -> dict[str, step_functions.Pass]:
    """What a `tf.function` outside `fit` runs, without and with XLA."""
    layer = getattr(keras_repsu, name)(axis=case.axis, dtype=case.dtype, fused=False)
    layer.build(case.shape)
    return {
        implementation: step_functions.build_training_step(layer, x, upstream, jit_compile)
        for implementation, jit_compile in (("portable", False), ("portable_compiled", True))
    }


def measure_layer(name: str, case: Case, modes: tuple[str, ...], round_count: int) -> Iterator[Row]:
    layers, rng = build_implementations(name, case), np.random.default_rng(0)
    dtype = layers["fused"].compute_dtype
    x, upstream = (keras.ops.cast(rng.standard_normal(case.shape, "float32"), dtype) for _ in "xg")
    input_bytes = math.prod(case.shape) * (4 if dtype == "float32" else 2)
    step_builders = {
        "train": lambda layer: step_functions.build_training_step(layer, x, upstream),
        "infer": lambda layer: step_functions.build_inference_step(layer, x),
        "infer_xla": lambda layer: step_functions.build_inference_step(layer, x, jit_compile=True),
        "call": lambda layer: lambda: layer(x),
    }
    for mode in modes:
        if mode == "infer_xla" and step_functions.BACKEND != "tensorflow":
            continue
        steps = {
            implementation: step_builders[mode](layer) for implementation, layer in layers.items()
        }
        if mode == "train" and case in (LARGE, *HUGE):
            steps |= _build_compiled_baselines(name, layers["naive"], x, upstream)
            if step_functions.BACKEND == "tensorflow" and name in HEADLINE_LAYERS:
                steps |= _build_portable_steps(name, case, x, upstream)
        if step_functions.ON_GPU:
            steps["copy"] = lambda: x + 1
        for implementation, timing in time_interleaved(steps, round_count).items():
            row = {"layer": name, **case._asdict(), "mode": mode, "implementation": implementation}
            # A step must read x and write y; training also reads two tensors and writes one.
            transferred_bytes = input_bytes * (
                5 if mode == "train" and implementation != "copy" else 2
            )
            row |= timing | {"gb_per_s": transferred_bytes / timing["ms"] / 1e6}
            if mode == "train" and case == LARGE and implementation in layers:
                row["saved_activations"] = (
                    step_functions.measure_saved_bytes(layers[implementation], x) / input_bytes
                )
                row["peak_memory"] = measure_peak_bytes(steps[implementation]) / input_bytes
            yield row


def measure_quick() -> Iterator[Row]:
    for name in ("RePSU", "BayesianPASA"):
        yield from measure_layer(name, LARGE, ("train",), round_count=5)


def measure_layers() -> Iterator[Row]:
    for name in LAYER_NAMES:
        yield from measure_layer(
            name, LARGE, ("train", "infer", "infer_xla", "call"), round_count=5
        )


def measure_small() -> Iterator[Row]:
    for name in LAYER_NAMES:
        case = Case((32, 8, 16)) if name == "BayesianRLayerNorm" else SMALL
        yield from measure_layer(name, case, ("train", "infer", "call"), round_count=9)


def measure_shapes() -> Iterator[Row]:
    for case in SHAPES:
        for name in HEADLINE_LAYERS:
            yield from measure_layer(name, case, ("train", "infer", "infer_xla"), round_count=5)


def measure_gpu() -> Iterator[Row]:
    if not step_functions.ON_GPU:
        raise SystemExit(
            f"The suite 'gpu' needs a CUDA GPU, and {step_functions.BACKEND} finds none."
        )
    for name in HEADLINE_LAYERS:
        for case in (*HUGE, LARGE):
            yield from measure_layer(name, case, ("train", "infer"), round_count=5)
