"""`keras_repsu.export`. Each successful call starts a subprocess, so there are few."""

import importlib.util
import sys

import keras
import numpy as np
import pytest

import keras_repsu as kr
from keras_repsu._export import verification
from tests.export.models import build_parallel_model, generate_wide_range_inputs
from tests.utils import calibrate_batch_norm, perturb_weights, random_normal, require_backend

X = random_normal((8, 4))


def build_small_model(*layers):
    return keras.Sequential([keras.Input((4,)), *layers, kr.RePSU(mix=0.2)])


@pytest.mark.parametrize("name", ["saved model é", "a.tflite", "a.ONNX"])
def test_every_layer_exports_to_every_format(name, tmp_path):
    report = kr.export(
        build_parallel_model(image_size=(None, None)),
        tmp_path / name,
        generate_wide_range_inputs(8),
    )
    assert report.max_error < 1e-4
    assert report.latency_ms > 0
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert report.size_bytes == sum(file.stat().st_size for file in files)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


class SineLayer(keras.layers.Layer):
    def call(self, x):
        return x + 0.1 * keras.ops.sin(x)


def test_int8_supports_mixed_precision_custom_layer_and_two_inputs(tmp_path):
    inputs = {name: keras.Input((4,), name=name) for name in "ba"}
    y = keras.layers.Dense(5, dtype="mixed_float16")(inputs["a"] - 2 * inputs["b"])
    model = keras.Model(inputs, [SineLayer()(kr.RePSU(mix=0.2, dtype="mixed_float16")(y)), y])
    report = kr.export(model, tmp_path / "a.tflite", {"a": X, "b": X[::-1]}, int8=True)
    assert report.float_ops == ("SIN",)
    assert 0 < report.max_error < 0.2


@require_backend("torch")
# `pytest.warns` re-emits the warnings that it does not match, without their module.
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_adapted_application_exports_with_uncertainty(tmp_path):
    x = random_normal((8, 32, 32, 3))
    original = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=5)
    adapted = kr.replace_activations(calibrate_batch_norm(original, x), where="conv_*")
    with pytest.warns(UserWarning, match="outputs have changed"):
        adapted = kr.replace_activations(adapted, kr.GatedPASA)
    model = kr.uncertainty_model(
        calibrate_batch_norm(perturb_weights(adapted, size=0.03), x), maps=True
    )
    assert kr.export(model, tmp_path / "a.tflite", x, tolerance=1e-4).max_error < 1e-3


class FaultInjectionLayer(keras.layers.Layer):
    """Returns wrong outputs or aborts, in the export subprocess only."""

    def __init__(self, fault, **kwargs):
        super().__init__(**kwargs)
        self.fault = fault

    def call(self, x):
        if keras.config.backend() != "tensorflow":
            return x
        return x + 0.01 if self.fault == "bias" else sys.modules["os"].abort()


@require_backend("jax")
@pytest.mark.parametrize(
    ("fault", "message"), [("bias", "max absolute error 0.01"), ("abort", "killed by signal 6")]
)
def test_failure_preserves_existing_file(fault, message, tmp_path):
    (tmp_path / "a.tflite").write_text("old")
    with pytest.raises(RuntimeError, match=message):
        kr.export(build_small_model(FaultInjectionLayer(fault)), tmp_path / "a.tflite", X)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@require_backend("jax")
def test_saved_model_overwrites_existing_export(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/saved_model.pb").write_text("old")
    kr.export(build_small_model(), tmp_path / "a", X)
    assert (tmp_path / "a/saved_model.pb").stat().st_size > 1000
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


@pytest.mark.parametrize("int8", [False, True])
def test_verification_rejects_nan_wrong_shape_and_wrong_sign(int8):
    outputs_with_nan = X.copy()
    outputs_with_nan[3, 1] = np.nan
    for actual, message in (
        (outputs_with_nan, "error nan exceeds"),
        (X[:, :2], "shapes"),
        (-X, "exceeds"),
    ):
        with pytest.raises(RuntimeError, match=message):
            verification.verify_outputs(build_small_model(), [X], [actual], int8, None)


@pytest.mark.parametrize(
    ("layer_options", "int8", "tolerance", "expected_tolerance"),
    [
        ({}, False, None, 1e-4),
        ({"threshold": 0.5}, False, None, 0.02),
        ({"dtype": "mixed_float16"}, False, None, 0.02),
        ({}, True, None, 0.25),
        ({}, True, 0.01, 0.01),
    ],
)
def test_verification_enforces_tolerance_on_bias(
    layer_options, int8, tolerance, expected_tolerance
):
    model = build_small_model(kr.RePSU(**layer_options))
    max_bias = expected_tolerance * np.abs(X).max()
    max_error = verification.verify_outputs(model, [X], [X + 0.9 * max_bias], int8, tolerance)
    assert max_error == pytest.approx(0.9 * max_bias, rel=0.01)
    with pytest.raises(RuntimeError, match="exceeds"):
        verification.verify_outputs(model, [X], [X + 1.1 * max_bias], int8, tolerance)


def test_verification_rejects_one_outlier_in_float_and_reports_it_in_int8():
    model, outputs = build_small_model(), X.copy()
    outputs[3, 1] += 2
    with pytest.raises(RuntimeError, match="Output 1: max absolute error 2 exceeds"):
        verification.verify_outputs(model, [X, X], [X, outputs], False, None)
    assert verification.verify_outputs(model, [X, X], [outputs, X], True, None) == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.h5", {}, "must end in .tflite or .onnx"),
        ("a", {"format": "coreml"}, "`format` must be one of"),
        ("a.onnx", {"int8": True}, "requires a .tflite file"),
        ("absent/a.onnx", {}, "existing directory"),
        ("photos", {}, "exists and is not a SavedModel directory"),
        ("a.onnx", {"sample": X[0]}, "shapes of the model's inputs"),
        ("a.onnx", {"sample": X[:0]}, "non-empty arrays"),
        ("a.onnx", {"sample": X * np.nan}, "finite outputs"),
        ("a.onnx", {"tolerance": -1}, "`tolerance` must be"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(name, options, message, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").touch()
    with pytest.raises(ValueError, match=message):
        kr.export(build_small_model(), tmp_path / name, **{"sample": X} | options)
    assert [path.name for path in tmp_path.rglob("*")] == ["photos", "cat.jpg"]


def test_missing_package_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnxruntime" or None)
    with pytest.raises(ImportError, match=r"requires onnxruntime\. Install keras_repsu's `export`"):
        kr.export(build_small_model(), tmp_path / "a.onnx", X)
