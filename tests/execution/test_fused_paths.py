"""What the fused paths guarantee besides the reference's values."""

import keras
import numpy as np
import pytest

import keras_repsu as kr
from benchmarks import naive_layers, step_functions
from examples.custom_activation import Snake
from tests.execution import matrix
from tests.paths import require_path, spy_on_kernels
from tests.utils import (
    BACKEND,
    assert_close,
    backpropagate,
    build_layer,
    enable_x64,
    every_layer,
    get_parameter_names,
    one_of_each_family,
    random_normal,
    require_backend,
    run_python,
    to_numpy,
)

LARGE_SHAPE = (33, 17, 31, 35)  # Several tasks, and a multiple of no vector length.


@matrix.parametrize_layers
def test_forward_pass_saves_only_the_input(cls):
    x = keras.ops.convert_to_tensor(random_normal((8, 8, 8, 4)))
    size = 4 * 8**3 * 4
    with kr.force_path("interpreted"):
        assert size <= step_functions.measure_saved_bytes(build_layer(cls, x.shape), x) < 1.1 * size
    with kr.force_path("portable"):
        # With a trainable power there is no conditional, whose contents TensorFlow would hide.
        control = build_layer(cls, x.shape, learn=get_parameter_names(cls))
        assert step_functions.measure_saved_bytes(control, x) >= 2 * size


@every_layer
@pytest.mark.parametrize("axis", [-1, 1])
def test_naive_baseline_computes_the_same_function(cls, axis):
    x = random_normal((2, 4, 5, 3))
    baseline, layer = (
        build_layer(getattr(naive_layers, cls.__name__), x.shape, axis=axis),
        cls(axis=axis),
    )
    layer.build(x.shape)
    for weight, name in zip(baseline.parameter_weights, layer.learn, strict=True):
        if name in ("scale", "sensitivity"):  # The baseline's weights are unconstrained.
            weight.assign(np.clip(np.abs(to_numpy(weight)), 0.001, None))
        layer.set_parameters(**{name: to_numpy(weight).squeeze()})
    assert_close(baseline(x), layer(x))


def build_with_exact_weights(cls, **options):
    """So that float32 does not round the shift, where the slope for a power under 1 diverges."""
    layer = build_layer(cls, LARGE_SHAPE, **options)
    for weight in layer.trainable_weights:
        weight.assign(np.round(to_numpy(weight) * 2**12) / 2**12)
    return layer


def check_large_input(cls, path, **options):
    x, upstream = random_normal(LARGE_SHAPE), random_normal(LARGE_SHAPE, 1) / 100
    with require_path(path, use_inductor=True):
        y, gradients = backpropagate(build_with_exact_weights(cls, **options), x, upstream)
    with enable_x64():  # In float32 the portable path's long sums are the less exact of the two.
        control = build_with_exact_weights(cls, fused=False, dtype="float64", **options)
        expected_y, expected = backpropagate(control, np.float64(x), np.float64(upstream))
        expected_y = to_numpy(expected_y)
    assert_close(y, expected_y)
    assert_close(100 * gradients.pop("x"), 100 * expected.pop("x"), 5e-5)
    for name in expected:
        assert_close(gradients[name], expected[name], name=name)


@one_of_each_family
def test_large_input_in_a_kernel_equals_float64(cls):
    check_large_input(cls, "kernel")


def test_large_input_compiled_equals_float64():
    check_large_input(kr.GatedPASA, "compiled")


@pytest.mark.slow
@every_layer
@pytest.mark.parametrize("axis", [-1, 1])
def test_large_input_compiled_with_every_parameter_equals_float64(cls, axis):
    check_large_input(cls, "compiled", axis=axis, learn=get_parameter_names(cls))


@matrix.parametrize_layers
def test_interpreted_step_equals_unfused(cls):
    layer = matrix.create_layer(cls)
    with require_path("compiled" if BACKEND == "jax" else "interpreted"):
        y, gradients = backpropagate(layer, matrix.X, matrix.UPSTREAM)
    actual = y, gradients.pop("x"), list(gradients.values()), matrix.read_state(layer)
    matrix.assert_trees_close(actual, matrix.compute_plain_step(cls))


def test_op_without_a_kernel_is_compiled_on_a_large_input():
    x = random_normal((2**14, 2**5))
    with kr.record_paths() as records, spy_on_kernels() as kernel_calls:
        y = Snake(frequency=2.0)(x)
    assert [record.path for record in records] == ["compiled"]
    assert not kernel_calls.called
    assert_close(y, x + np.sin(2 * np.float64(x)) ** 2 / 2)


NO_COMPILER_SCRIPT = """
import sys, warnings, numpy, keras

sys.modules["llvmlite"] = None
import keras_repsu
x = numpy.random.default_rng(0).standard_normal((16, 32, 32, 32), "float32")
with warnings.catch_warnings(record=True) as caught:
    for cls in (keras_repsu.PSwish, keras_repsu.BayesianRLayerNorm):
        y, expected = (keras.ops.convert_to_numpy(cls(fused=f)(x)) for f in (True, False))
        numpy.testing.assert_allclose(y, expected, atol=1e-5)
print(sum("keras_repsu runs op by op" in str(warning.message) for warning in caught))
"""


@require_backend("torch")
def test_torch_warns_once_without_llvmlite_or_a_cpp_compiler(tmp_path):
    environment = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert run_python("-c", NO_COMPILER_SCRIPT, **environment).split() == ["1"]


IMPORT_SCRIPT = """
import sys, keras
modules_before = set(sys.modules)
import keras_repsu
print(*sorted({name.split(".")[0] for name in set(sys.modules) - modules_before}))
"""


def test_import_prints_nothing_and_loads_no_other_package():
    assert set(run_python("-c", IMPORT_SCRIPT).split()) <= {"keras_repsu", BACKEND}


THREADS_SCRIPT = """
import os, threading, keras, numpy, keras_repsu as kr
x = numpy.ones((32, 32, 32, 32), "float32")

def call_layer():
    with kr.record_paths() as records:
        y = keras.ops.convert_to_numpy(kr.RePSU()(x))
    names = [thread.name for thread in threading.enumerate()]
    has_workers = any(name.startswith("keras_repsu") for name in names)
    print(records[0].path, (y == 1).all(), has_workers, flush=True)

def call_after_main_thread():
    threading.main_thread().join()
    os.environ["OMP_NUM_THREADS"] = "2"
    if keras.config.backend() == "torch":
        __import__("torch").set_num_threads(2)
    call_layer()

if keras.config.backend() == "tensorflow":
    __import__("tensorflow").config.threading.set_intra_op_parallelism_threads(1)
    os.environ["OMP_NUM_THREADS"] = "2"
call_layer()
threading.Thread(target=call_after_main_thread).start()
"""


def test_kernel_obeys_thread_limit_and_runs_after_main_thread_exits():
    lines = run_python("-c", THREADS_SCRIPT, OMP_NUM_THREADS="1").splitlines()
    assert lines == ["kernel True False"] * 2


# Hides every private upstream API from this package, as an upstream release could.
MOVED_API_SCRIPT = """
import builtins, sys, types, keras, numpy

def import_public_api(name, globals=None, locals=None, fromlist=(), level=0, real=__import__):
    if (globals or {}).get("__name__", "").startswith("keras_repsu._compat"):
        if name.partition(".")[0] in ("jax", "tensorflow", "torch"):
            if "." in name:
                raise ImportError(name)
            return types.ModuleType(name)
    return real(name, globals, locals, fromlist, level)

builtins.__import__ = import_public_api
import keras_repsu as kr

model = keras.saving.load_model("tests/fixtures/format_1/model.keras")
with numpy.load("tests/fixtures/format_1/expected.npz") as expected, kr.record_paths() as records:
    for name, y in model.predict(expected["x"], verbose=0).items():
        numpy.testing.assert_allclose(y, expected[name], 1e-5, 1e-5)
    x, model = expected["x"], keras.Model(model.input, model.output["GatedPASA"])
    model.compile("sgd", "mse")
    first, second = model.fit(x, 0 * x, epochs=2, verbose=0).history["loss"]
assert second < first
print(*{record.path for record in records})
"""


def test_saved_model_loads_and_trains_without_any_private_api():
    assert run_python("-c", MOVED_API_SCRIPT).split() == ["portable"]
