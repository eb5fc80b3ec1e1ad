"""Seeded random layers and inputs against the reference. Every backend draws the same cases."""

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests import reference
from tests.layers.reference_gradients import (
    assert_gradients_match_reference,
    get_spatial_axes,
    round_to_compute_dtype,
)
from tests.paths import require_path
from tests.utils import (
    LAYERS,
    PASAS,
    backpropagate,
    clear_jit_caches,
    compute_reference_output,
    perturb_weights,
    run_python,
    to_numpy,
)

OUTPUT_TOLERANCES = {"float32": 1e-4, "mixed_float16": 2**-9, "mixed_bfloat16": 2**-6}
PATHS = ("kernel", "compiled", "portable")


def draw_layer(rng, cls, shape):
    axes = rng.permutation(range(1, len(shape)))[: 1 + (len(shape) > 3 and rng.random() < 0.2)]
    per_channel = bool(rng.random() < 0.8)
    weight_shape = [shape[axis] for axis in sorted(axes)] if per_channel else ()
    initial_values = {}
    for p in cls.PARAMETERS:
        if rng.random() < 0.7:
            value = rng.uniform(-1.3, 1.3, () if p.is_shared else weight_shape)
            if p.is_positive:
                value = np.clip(np.exp(value), *p.limits or (0, np.inf))
            initial_values[p.name] = value
    layer = cls(
        **initial_values,
        learn=[p.name for p in cls.PARAMETERS if rng.random() < 0.7],
        axis=tuple(int(axis) - len(shape) * int(rng.integers(2)) for axis in axes),
        per_channel=per_channel,
        dtype=str(rng.choice(list(OUTPUT_TOLERANCES), p=[0.7, 0.15, 0.15])),
    )
    layer.build(shape)
    return perturb_weights(layer, rng)


def assert_case_matches_reference(seed):
    """Consecutive seeds cycle through every pair of a layer and a path."""
    rng, cls = np.random.default_rng(seed), LAYERS[seed % len(LAYERS)]
    path = PATHS[seed // len(LAYERS) % len(PATHS)]
    rank = rng.integers(3 if cls is kr.BayesianRLayerNorm else 2, 6)
    shape = tuple(int(size) for size in rng.choice([1, 2, 3, 5, 17 if rank < 5 else 4], rank))
    layer = draw_layer(rng, cls, shape)
    # Most cases are near a scale of 1, since saturated gates have no gradient to compare.
    scale = 10 ** (rng.uniform(-2, 3) if rng.random() < 0.4 else rng.uniform(-0.5, 0.5))
    x = round_to_compute_dtype(layer, scale * (rng.standard_normal(shape) + rng.normal()))
    upstream = round_to_compute_dtype(layer, rng.uniform(-0.1, 0.1, shape))
    spatial_axes = get_spatial_axes(layer, x)

    # Masked padding along axis 1, if that is a spatial axis. A masked call has no kernel.
    can_mask = cls in (*PASAS, kr.BayesianRLayerNorm) and 1 in spatial_axes and path != "kernel"
    padding, options = [(0, 0)] * rank, {}
    if can_mask and rng.random() < 0.6:
        padding[1] = (0, 2)
        options["mask"] = keras.ops.convert_to_tensor(np.pad(np.ones(shape[:2], bool), padding[:2]))
    padded_x, padded_upstream = np.pad(x, padding, constant_values=777), np.pad(upstream, padding)
    with require_path(path):
        y, gradients = backpropagate(layer, padded_x, padded_upstream, **options)

    expected = compute_reference_output(layer, x)
    tolerance = OUTPUT_TOLERANCES[layer.dtype_policy.name] * (1 + np.abs(expected))
    if cls in PASAS:  # Where two large energies cross, the output depends on their last bits.
        tau_lin = np.float64(layer.get_parameters()["tau_lin"]) * (1 + 2**-22)
        tolerance += np.abs(compute_reference_output(layer, x, tau_lin=tau_lin) - expected)
    np.testing.assert_array_less(np.abs(to_numpy(y)[:, : shape[1]] - expected), tolerance)

    gradients["x"], padding_gradient = np.split(gradients["x"], [shape[1]], axis=1)
    assert not padding_gradient.any()
    assert_gradients_match_reference(layer, x, upstream, gradients)
    if cls in PASAS:
        expected = reference.compute_statistics(x, spatial_axes)
        for name, value in layer.get_statistics().items():
            assert value == pytest.approx(expected[name], rel=1e-4, abs=1e-7 * x.var() + 1e-9), name


@pytest.mark.parametrize("seed", range(2 * len(LAYERS) * len(PATHS)))
def test_random_case_matches_reference(seed):
    assert_case_matches_reference(seed)


@pytest.mark.parametrize("first_seed", range(0, 10_000, 100))
def run_100_cases(first_seed, subtests):
    for seed in range(first_seed, first_seed + 100):
        with subtests.test(seed=seed):
            assert_case_matches_reference(seed)
    clear_jit_caches()


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 10_000, 500))
def test_500_random_cases_match_reference(first_seed):
    """In a new process: TensorFlow caches each XLA program, and would exhaust memory mappings."""
    seeds = range(first_seed, first_seed + 500, 100)
    node_ids = [f"{__file__}::run_100_cases[{seed}]" for seed in seeds]
    stdout = run_python("-m", "pytest", "-o", "python_functions=run_100_cases", *node_ids)
    assert "500 subtests passed" in stdout
