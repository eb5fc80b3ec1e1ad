"""The benchmarks' code, on inputs too small to be measurements."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_repsu as kr
from benchmarks import adaptive, layers, models, naive_layers, step_functions, suites, timing_tables
from benchmarks.suites import HEADLINE_LAYERS
from tests.utils import BACKEND, assert_close, random_normal, require_backend

SHAPE = (2, 4, 5, 3)


@require_backend("tensorflow", "torch")
@pytest.mark.parametrize("name", HEADLINE_LAYERS)
def test_compiled_baseline_matches_uncompiled(name):
    x, upstream = (keras.ops.convert_to_tensor(random_normal(SHAPE, seed)) for seed in (0, 1))
    results = []
    for jit_compile in (False, True):
        layer = getattr(naive_layers, name)()
        layer.build(SHAPE)
        step = step_functions.build_training_step(layer, x, upstream, jit_compile)
        results.append(keras.tree.flatten([step(), layer.non_trainable_variables]))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


def test_layer_rows_fill_the_tables(monkeypatch):
    monkeypatch.setattr(layers, "LARGE", layers.Case((8, 32, 32, 32)))  # above every size threshold
    modes = ("train", "infer", "infer_xla", "call")
    rows = pd.DataFrame(layers.measure_layer("PSwish", layers.LARGE, modes, round_count=1))
    rows = rows.assign(backend=BACKEND)
    table = timing_tables.build_layer_table(rows)
    assert table["naive / fused"].count() == (4 if BACKEND == "tensorflow" else 3)
    assert ("compiled naive / fused" in table) == (BACKEND != "torch")
    memory = timing_tables.build_memory_table(rows)["saved / input"]["PSwish"][BACKEND]
    assert float(memory["fused"]) < float(memory["naive"])


@pytest.mark.parametrize("shape", [SHAPE, (8, 32, 32, 32)])
def test_training_step_takes_same_paths_as_fit(shape):
    x, layer = random_normal(shape), kr.PSwish()
    layer.build(shape)
    tensor = keras.ops.convert_to_tensor(x)
    with kr.record_paths() as actual:
        step_functions.build_training_step(layer, tensor, tensor)()
    model = keras.Sequential([keras.Input(shape[1:]), kr.PSwish()])
    model.compile("sgd", "mse")
    with kr.record_paths() as expected:
        model.fit(x, x, batch_size=len(x), verbose=0)
    assert "backward" in {record.direction for record in actual}
    assert set(actual) <= set(expected)


def test_model_rows_cover_fit_and_predict():
    mlps = {"relu": models.build_mlp(keras.layers.ReLU)}
    rows = list(models.measure_step_times("MLP", mlps, batch_size=2, step_count=2, round_count=1))
    assert [row["mode"] for row in rows if row["ms"] > 0] == ["fit", "predict"]


@pytest.mark.parametrize("network", adaptive.NETWORKS)
def test_adaptive_networks_pair_their_other_weights(network):
    def build_kernels(name):
        keras.utils.set_random_seed(0)
        model = adaptive.NETWORKS[network][0](adaptive.CANDIDATES[name], class_count=10)
        return [
            w for layer in model.layers if hasattr(layer, "kernel") for w in layer.get_weights()
        ]

    for name in ("SE", "AdaptiveActivation"):
        np.testing.assert_equal(build_kernels(name), build_kernels("Mish"))


@require_backend("torch")
def test_adaptive_comparison_reports_validation_unless_asked(tmp_path):
    arguments = "small --data noise --epochs 1 --seed-count 1 --learning-rates 0.01 --augment"
    arguments += " --activations SE AdaptiveActivation --output-directory"
    rows = adaptive.main([*arguments.split(), str(tmp_path)]).rows
    assert set(rows.activation) == {"SE", "AdaptiveActivation"}
    assert rows.validation.notna().all()
    assert "test" not in rows


def test_suite_refuses_to_run_on_another_backend():
    with pytest.raises(RuntimeError, match=f"must be 'numpy'.*'{BACKEND}'"):
        suites.run_suite("quick", "numpy")
