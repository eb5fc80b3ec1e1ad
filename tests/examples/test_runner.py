"""The experiments' runner: the search, resuming, the statistics and several devices."""

import json
import sys

import filelock
import keras
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from examples import cnn1
from examples.common import results, runner, training
from examples.common.data import Images
from keras_repsu._inspection import comparison_search, comparison_store
from tests.utils import BACKEND, ROOT, require_backend, run_python

FLAGS = ["--quick", "--sizes", "3", "--activations", "RePSU", "--limit", "90", "--epochs", "2"]
torch_only = require_backend("torch")


def run_cnn1(output_directory, *flags):
    runner.run_experiment(*cnn1.create_experiment([*FLAGS, "--out", str(output_directory), *flags]))
    return pd.read_csv(output_directory / "rows.csv")


@torch_only
def test_search_uses_validation_data_and_tests_one_learning_rate(tmp_path, monkeypatch):
    fit, learning_rates = runner.compile_and_fit, []

    def record_learning_rate(model, images, options, learning_rate, *remaining_args):
        assert len(images.labels) == 82
        learning_rates.append(learning_rate)
        fit(model, images, options, learning_rate, *remaining_args)

    def fake_accuracy(model, images, batch_size):
        return -abs(np.log(learning_rates[-1] / 0.04)) if len(images.labels) == 8 else 50.0

    monkeypatch.setattr(runner, "compile_and_fit", record_learning_rate)
    monkeypatch.setattr(runner, "evaluate_accuracy", fake_accuracy)
    rows = run_cnn1(tmp_path, "--search")
    search, test_rows = rows[rows.stage == "search"], results.select_test_rows(rows)
    assert sorted(search.rate) == [0.005, 0.01, 0.02, 0.04, 0.08]
    assert search.test.isna().all()
    assert list(zip(test_rows.rate, test_rows.seed, strict=True)) == [(0.04, 0), (0.04, 1)]


@torch_only
def test_interrupted_run_resumes_to_identical_weights(tmp_path, monkeypatch):
    fit, epochs, weights = keras.Model.fit, [], []

    def fit_or_interrupt(model, *args, **options):
        epochs.append(options["initial_epoch"] + 1)
        if len(epochs) == 8:  # the second epoch of the second seed of the second run
            raise KeyboardInterrupt
        fit(model, *args, **options)
        weights.append(model.get_weights())

    monkeypatch.setattr(keras.Model, "fit", fit_or_interrupt)
    uninterrupted = run_cnn1(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_cnn1(tmp_path / "interrupted")
    resumed = run_cnn1(tmp_path / "interrupted")
    assert epochs[4:] == [1, 2, 1, 2, 2]
    np.testing.assert_equal(weights[-1], weights[3])
    pd.testing.assert_frame_equal(
        resumed.drop(columns="seconds"), uninterrupted.drop(columns="seconds")
    )
    assert not list(tmp_path.glob("interrupted/checkpoints/*"))


@torch_only
def test_output_directory_accepts_more_seeds_and_rejects_other_settings(tmp_path):
    run_cnn1(tmp_path, "--seeds", "1")
    assert list(run_cnn1(tmp_path).seed) == [0, 1]
    before = (tmp_path / "rows.csv").read_text()
    for flags, message in [
        (["--epochs", "3"], "epochs 2, not 3"),
        (["--limit", "80"], "images [0-9a-f]+, not"),
        (["--batch", "91"], "at most the 90 training images. Received: 91"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_cnn1(tmp_path, *flags)
    with filelock.FileLock(tmp_path / "0.lock"), pytest.raises(SystemExit, match="in use"):
        run_cnn1(tmp_path)
    assert (tmp_path / "rows.csv").read_text() == before


@torch_only
def test_unrelated_files_are_not_overwritten(tmp_path):
    (tmp_path / "plot.png").write_text("unrelated")
    with pytest.raises(SystemExit, match=r"no settings.json but contains \['plot.png'\]"):
        run_cnn1(tmp_path)
    assert (tmp_path / "plot.png").read_text() == "unrelated"


@torch_only
def test_settings_keys_match_committed_output_directory(tmp_path):
    run_cnn1(tmp_path, "--seeds", "1")
    directories = (tmp_path, ROOT / "benchmarks/results/experiments/cnn1")
    actual, expected = (json.loads((path / "settings.json").read_text()) for path in directories)
    assert actual.keys() == expected.keys()


@torch_only
@pytest.mark.parametrize("name", ["cifar10", "cnn1", "cnn2", "del", "sel_two_class"])
def test_search_resumes_committed_rows_without_training(name):
    directory = ROOT / "benchmarks/results/experiments" / name
    rows = comparison_store.read_rows(directory)
    trial_runner = comparison_search.TrialRunner(
        comparison_store.TrialStore(rows=rows), lambda trial: pytest.fail(f"retrains {trial}")
    )
    initial_rate, case = comparison_store.read_settings(directory)["rate"], rows[0]["case"]
    test_rows = results.select_test_rows(pd.DataFrame(rows)).query("case == @case")
    for activation, expected in test_rows.groupby("activation").rate.first().items():
        assert trial_runner.select_learning_rate(case, activation, initial_rate) == expected


def test_accuracy_counts_each_image_once():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    model.compile(loss="sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    images = Images(np.float32([[0.9, 0.1]] * 10), np.array([0] * 3 + [1] * 7))
    assert training.evaluate_accuracy(model, images, 8) == pytest.approx(30)


@torch_only
def test_table_pairs_seeds_with_best_fixed_activation():
    scores = {
        "ReLU": [60, 62, 61],
        "GELU": [61, 64, 62],
        "PReLU": [70] * 3,
        "RePSU": [62, 66, 62.5],
    }
    rows = pd.DataFrame(scores).rename_axis("seed").melt(ignore_index=False).reset_index()
    rows = rows.set_axis(["seed", "activation", "test"], axis=1).assign(
        stage="test", case="a", rate=1
    )
    differences = results.build_table(rows.sample(frac=1, random_state=0)).iloc[:, -1]["a"]
    low, high = stats.ttest_rel(scores["RePSU"], scores["GELU"]).confidence_interval()
    assert differences["GELU"] == "best baseline"
    assert differences["RePSU"] == f"+1.17 ({low:+.2f} to {high:+.2f})"


def test_trains_on_two_devices_in_mixed_precision(tmp_path):
    launch_arguments = {
        "jax": ["-m", "examples.cnn1"],
        "tensorflow": [
            "-c",
            "import runpy, tensorflow as tf; c = tf.config;"
            "c.set_logical_device_configuration("
            "c.list_physical_devices('CPU')[0], [c.LogicalDeviceConfiguration()] * 2);"
            "runpy.run_module('examples.cnn1', run_name='__main__')",
        ],
        "torch": [
            *("-m", "torch.distributed.run", "--standalone", "--local-addr", "localhost"),
            *("--nproc-per-node", "2", "--no-python", sys.executable, "-c"),
            # A process group thread that is alive at exit intermittently aborts a rank.
            "import pathlib, runpy; runpy.run_module('examples.cnn1', run_name='__main__');"
            "threads = [n.read_text() for n in pathlib.Path('/proc/self').glob('task/*/comm')];"
            "assert 'gloo' not in str(threads), threads",
        ],
    }[BACKEND]
    command = [
        *launch_arguments,
        *FLAGS,
        "--limit",
        400,
        "--seeds",
        1,
        "--precision",
        "mixed_float16",
    ]
    two_device_environment = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert "on 2 devices" in run_python(*command, "--out", tmp_path, **two_device_environment)
    assert list(pd.read_csv(tmp_path / "rows.csv").test > 90) == [True]
