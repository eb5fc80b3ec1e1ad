"""Keras's own `model.export`, with each file run in a process without keras_repsu."""

from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest

import keras_repsu as kr
from tests.export.models import VARIANTS, build_parallel_model, generate_wide_range_inputs
from tests.utils import (
    BACKEND,
    assert_close,
    perturb_weights,
    random_normal,
    require_backend,
    run_python,
    to_numpy,
)

# The exporters emit many warnings about their own internals.
pytestmark = pytest.mark.filterwarnings("ignore")
SUFFIXES = {"tf_saved_model": "", "onnx": ".onnx", "litert": ".tflite"}


@pytest.mark.parametrize(
    "format",
    [
        pytest.param("tf_saved_model", marks=require_backend("tensorflow", "jax")),
        pytest.param("litert", marks=require_backend("tensorflow")),
        "onnx",
    ],
)
@pytest.mark.parametrize("image_size", [(6, 5), (None, None)], ids=["fixed", "any_size"])
def test_exported_file_runs_without_package(format, image_size, tmp_path):
    model, path = (
        build_parallel_model(sorted(VARIANTS), image_size),
        tmp_path / f"model{SUFFIXES[format]}",
    )
    options = {}
    if (BACKEND, format, image_size) == ("jax", "tf_saved_model", (None, None)):
        options = {"jax2tf_kwargs": {"with_gradient": False}}
    model.export(str(path), format, verbose=False, **options)

    # The first batch is repeated, to check that the file keeps no state.
    batches = [
        generate_wide_range_inputs(7),
        generate_wide_range_inputs(1),
        generate_wide_range_inputs(7),
    ]
    batches += (
        [generate_wide_range_inputs(2, (9, 4)), generate_wide_range_inputs(2, (1, 2))]
        if None in image_size
        else []
    )
    np.savez(tmp_path / "in.npz", *batches)
    run_python(Path(__file__).with_name("run_file.py"), path, tmp_path / "in.npz", tmp_path / "out")
    with np.load(tmp_path / "out.npz") as results:
        for x, outputs in zip(batches, results.values(), strict=True):
            expected = model(x)
            for name, y in zip(sorted(expected), outputs, strict=True):
                assert_close(y, to_numpy(expected[name]), name=name)


@pytest.mark.parametrize("power", [1.0, 1.5])
def test_onnx_matches_model_between_convolutions(power, tmp_path):
    """The converter moves transposes through the layers, and into both branches of an `If`."""
    layers = [kr.RePSU(mix=0.2), kr.GatedPASA(), kr.RePSKU()]
    model = keras.Sequential([keras.Input((6, 5, 3))])
    for layer in layers:
        model.add(keras.layers.Conv2D(4, 1))
        model.add(layer)
    x = random_normal((2, 6, 5, 3))
    perturb_weights(model)(x, training=True)
    layers[0].set_parameters(power=power)
    model.export(str(tmp_path / "a.onnx"), "onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], model(x))
