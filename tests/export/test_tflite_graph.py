"""The graph that `tf.lite.TFLiteConverter` produces for each layer."""

import keras
import numpy as np
import pytest

import keras_repsu as kr
from tests.export.models import VARIANTS
from tests.utils import (
    BACKEND,
    assert_close,
    perturb_weights,
    random_normal,
    require_backend,
    to_numpy,
)

if BACKEND == "tensorflow":
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    from benchmarks.tflite import is_gpu_delegate_compatible, list_ops_outside_xnnpack
    from keras_repsu._compat.litert import get_op_details
    from keras_repsu._export.tflite import list_float_ops, load_runner, write_model

pytestmark = [require_backend("tensorflow"), pytest.mark.filterwarnings("ignore")]
X = random_normal((16, 6, 5, 3))


def convert_to_tflite(model, directory, int8=False):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if int8:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x[None]] for x in X)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    (directory / "a.tflite").write_bytes(converter.convert())
    return directory / "a.tflite"


def build_conv_model(layer):
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Conv2D(4, 1), layer])
    perturb_weights(model)(X, training=True)
    return model


def compute_rms(errors):
    """Unlike the standard deviation, this includes a constant bias."""
    return np.sqrt(np.mean(np.square(errors)))


def list_op_names(path):
    return [op["op_name"] for op in get_op_details(Interpreter(str(path)))]


def run_tflite(path, x):
    runner = Interpreter(str(path)).get_signature_runner()
    (y,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    return y


@pytest.mark.parametrize("name", VARIANTS)
def test_float_graph_is_folded_and_has_no_select_or_broadcast(name, tmp_path):
    path = convert_to_tflite(build_conv_model(VARIANTS[name]()), tmp_path)
    interpreter = Interpreter(str(path))
    assert max(len(tensor["shape"]) for tensor in interpreter.get_tensor_details()) == 4
    input_dependent_indices = {interpreter.get_input_details()[0]["index"]}
    for op in get_op_details(interpreter):
        assert not op["op_name"].startswith(("Flex", "BROADCAST", "TILE", "FILL", "IF", "SELECT"))
        assert input_dependent_indices & set(op["inputs"]), (
            f"{op['op_name']} was not constant-folded"
        )
        input_dependent_indices.update(op["outputs"])
    assert list_ops_outside_xnnpack(path) == []
    assert is_gpu_delegate_compatible(path)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "BayesianRLayerNorm"])
def test_int8_matches_model_without_float_ops(name, tmp_path):
    model = build_conv_model(VARIANTS[name]())
    path = convert_to_tflite(model, tmp_path, int8=True)
    assert list_float_ops(path) == ()
    expected = to_numpy(model(X))
    # Rounding can move an input across the discontinuity.
    max_relative_error = 0.1 if name in ("RePSU", "RePSHU", "capped") else 0.03
    assert compute_rms(run_tflite(path, X) - expected) < max_relative_error * expected.std()


def test_constant_zero_terms_are_eliminated(tmp_path):
    def count_ops(layer):
        return len(list_op_names(convert_to_tflite(build_conv_model(layer), tmp_path))) - 1

    assert count_ops(kr.RePSU()) == 11
    assert count_ops(kr.RePSU(learn=("shift", "scale", "mix"))) == 6  # no discontinuity
    assert count_ops(kr.RePSKU(shift=0.0, learn="scale")) == 3  # no mix or shift either


def test_discontinuity_is_exactly_at_threshold(tmp_path):
    threshold = np.float32([-3.7, -0.25, 0.0, 0.3, 1.0, 50.0])
    model = keras.Sequential([keras.Input((6,)), kr.RePSU(threshold=threshold, mix=0.8)])
    x = np.stack([np.nextafter(threshold, np.float32(-99)), threshold, threshold + 1e-6])
    y = run_tflite(convert_to_tflite(model, tmp_path), x)
    assert not y[0].any()
    assert_close(y[1:], np.stack([1.6 * threshold] * 2))


def export_int8(model, directory):
    spec = tf.TensorSpec((None, *X.shape[1:]), name="x")
    write_model(model, spec, directory / "a.tflite", [X])
    assert "CONV_2D" not in list_float_ops(directory / "a.tflite")
    return load_runner(directory / "a.tflite", spec)


def test_norm_int8_low_variance_input(tmp_path):
    model = build_conv_model(kr.BayesianRLayerNorm(name="renamed"))
    run_int8 = export_int8(model, tmp_path)
    assert "DIV" in list_float_ops(tmp_path / "a.tflite")
    parameters = model.layers[-1].get_parameters()
    (y,) = run_int8([X / 8])
    assert_close((y - parameters["beta"]).mean((1, 2)), np.zeros((16, 4)))
    assert_close(y.std((1, 2)) / parameters["gamma"], np.ones((16, 4)), 0.01)
    # The moments alone would accept any normalized output.
    convolution = keras.Sequential([keras.Input(X.shape[1:]), model.layers[0]])
    (quantized_input,) = export_int8(convolution, tmp_path)([X / 8])
    assert_close(y, model.layers[-1](quantized_input), 1e-4)


def test_uncertainty_is_not_clipped_to_calibration_range(tmp_path):
    layers = [keras.layers.Conv2D(4, 1), kr.GatedPASA(), kr.GatedPASA()]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    model(X, training=True)
    model = kr.uncertainty_model(model)
    _, scores = export_int8(model, tmp_path)([X / 4])
    assert scores.min() > 2 * to_numpy(model(X)["uncertainty"]).max()
    assert_close(scores, model(X / 4)["uncertainty"], 0.05)
