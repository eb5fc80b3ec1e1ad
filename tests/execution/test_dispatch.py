"""`select_path`, and the functions that force and record a path."""

import itertools

import pytest

import keras_repsu as kr
from keras_repsu._execution.dispatch import CallDescription, Path, Serialization, select_path
from tests.paths import spy_on_kernels
from tests.utils import backpropagate, random_normal

SAFE_CALL = CallDescription(
    device="cpu",
    element_count=2**23,
    is_plain=True,
    serialization=Serialization.NEVER,
    can_compile=True,
    has_kernel=True,
)
JAX, GRAPH = {"backend": "jax", "mode": "xla"}, {"backend": "tensorflow", "mode": "graph"}
TORCH = {"backend": "torch"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (JAX, "kernel"),
        (JAX | {"element_count": 2**17 - 1}, "compiled"),
        (JAX | {"element_count": 2**17}, "kernel"),
        (JAX | {"element_count": 2**17, "has_stencil": True}, "compiled"),
        (JAX | {"is_distributed": True}, "compiled"),
        (JAX | {"serialization": Serialization.CERTAIN}, "portable"),
        (GRAPH, "kernel"),
        (GRAPH | {"element_count": 100}, "interpreted"),
        (GRAPH | {"element_count": 100, "device": "gpu"}, "compiled"),
        (GRAPH | {"mode": "xla"}, "compiled"),
        (GRAPH | {"serialization": Serialization.UNKNOWN}, "portable"),
        (GRAPH | {"serialization": Serialization.UNKNOWN, "forced_path": Path.KERNEL}, "kernel"),
        (TORCH | {"element_count": 1}, "kernel"),
        (TORCH | {"dtype": "float64"}, "compiled"),
        (TORCH | {"has_kernel": False, "element_count": 100}, "interpreted"),
        (TORCH | {"has_kernel": False, "can_compile": False}, "interpreted"),
        (TORCH | {"device": "gpu", "element_count": 1}, "compiled"),
        (TORCH | {"device": "other", "can_compile": False}, "interpreted"),
        (TORCH | {"element_count": 1, "forced_path": Path.COMPILED}, "compiled"),
        (TORCH | {"forced_path": Path.INTERPRETED}, "interpreted"),
    ],
)
def test_select_path(changes, expected):
    assert select_path(SAFE_CALL._replace(**changes)) == expected


def test_undescribed_call_is_portable():
    assert select_path(CallDescription()) is Path.PORTABLE


def test_no_forced_path_overrides_a_condition_for_correctness():
    choices = {
        "backend": ("jax", "tensorflow", "torch"),
        "device": ("cpu", "gpu", "other"),
        "dtype": ("float32", "float64"),
        "serialization": Serialization,
        "mode": ("eager", "graph", "xla"),
        "forced_path": (None, *Path),
        **dict.fromkeys(("is_plain", "is_distributed", "has_kernel"), (False, True)),
    }
    for values in itertools.product(*choices.values()):
        call = SAFE_CALL._replace(**dict(zip(choices, values, strict=True)))
        path = select_path(call)
        if not call.is_plain or call.serialization is Serialization.CERTAIN:
            assert path is Path.PORTABLE, call
        if path is Path.KERNEL:
            assert (call.device, call.dtype) == ("cpu", "float32"), call
            assert (call.has_kernel, call.is_distributed) == (True, False), call
            assert call.forced_path or call.serialization is Serialization.NEVER, call


def test_records_name_the_formula_and_both_directions():
    x = random_normal((4, 3))
    with kr.record_paths() as outer_records:
        with kr.force_path("kernel"), kr.record_paths() as records:
            backpropagate(kr.PSwish(), x, x)
        kr.PMish(fused=False)(x)
    assert records == [("PSwish", "forward", "kernel"), ("PSwish", "backward", "kernel")]
    assert outer_records == [*records, ("PMish", "forward", "portable")]


def test_fused_false_overrides_a_forced_path():
    with kr.force_path("kernel"), spy_on_kernels() as kernel_calls:
        kr.GatedPASA(fused=False)(random_normal((4, 3)), training=True)
    assert not kernel_calls.called


def test_unknown_path_raises():
    with pytest.raises(ValueError, match=r"`path` must be one of.*'fast'"), kr.force_path("fast"):
        pass


@pytest.mark.parametrize("activation", [kr.RePSU, kr.GatedPASA])
def test_demo_trains_through_kernels_by_default(activation):
    from examples import digits

    model = digits.build_small_cnn(activation)
    x, _, labels, _ = digits.load_digit_splits()
    with kr.record_paths() as records, spy_on_kernels() as kernel_calls:
        model.fit(x[:64], labels[:64], batch_size=64, verbose=0)
    assert {r.path for r in records if r.direction == "backward"} == {"kernel"}
    assert kernel_calls.call_count >= 4
