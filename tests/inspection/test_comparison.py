"""`compare_activations`: the search, pairing, divergence, resuming, the statistics and errors."""

import math
import random

import filelock
import keras
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import keras_repsu as kr
from keras_repsu._inspection import comparison_inputs
from keras_repsu._inspection.comparison_search import TrialRunner
from keras_repsu._inspection.comparison_store import TrialStore
from keras_repsu._inspection.comparison_training import StepMonitor
from tests.utils import random_normal, require_backend, to_numpy

X = random_normal((96, 3))
Y = np.abs(X[:, :1])
TRAIN, VALIDATION, TEST = ((X[s], Y[s]) for s in (slice(64), slice(64, 80), slice(80, None)))
ACTIVATIONS = {"linear": "linear", "RePSU": kr.RePSU}
torch_only = require_backend("torch")  # It compiles nothing, and this logic has no backend code.


def build_regressor(activation, optimizer=None, **compile_options):
    layers = [keras.Input((3,)), keras.layers.Dense(8), activation(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(optimizer or keras.optimizers.Adam(0.05), "mse", **compile_options)
    return model


def compare(**overrides):
    arguments = {
        "build_model": build_regressor,
        "activations": ACTIVATIONS,
        "train_data": TRAIN,
        "validation_data": VALIDATION,
        "seed_count": 2,
        "learning_rate": [0.05],
        "verbose": 0,
    }
    return kr.compare_activations(**arguments | overrides)


class RecordingTrainer:
    """A `train_model` that records each run, and raises at run number `interrupt_at`."""

    def __init__(self, interrupt_at=None):
        self.models, self.initial_kernels, self.interrupt_at = [], [], interrupt_at

    def __call__(self, model, data, **options):
        if len(self.models) + 1 == self.interrupt_at:
            raise KeyboardInterrupt
        self.models.append(model)
        self.initial_kernels.append(to_numpy(model.layers[-1].kernel))
        model.fit(*data, **options)


class BatchDataset(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 16

    def __getitem__(self, index):
        return self.x[16 * index :][:16], self.y[16 * index :][:16]


def test_regression_reports_test_error_weights_and_step_time(capsys):
    trainer = RecordingTrainer()
    comparison = compare(test_data=TEST, train_model=trainer, epochs=15, batch_size=16, verbose=1)
    table = comparison.table.loc["model"]
    errors = [model.evaluate(*TEST, verbose=0) for model in trainer.models]
    assert list(table["mean"]) == pytest.approx([np.mean(errors[:2]), np.mean(errors[2:])])
    assert table["mean"]["RePSU"] < table["mean"]["linear"] / 3
    assert list(table.baseline) == ["linear"] * 2
    assert list(table.weight_count) == [41, 41 + 4 * 8]
    assert (table.step_ms > 0).all()
    assert "| test loss |" in str(comparison)
    assert "test: model, RePSU, learning rate 0.05, seed 1\n  test score" in capsys.readouterr().out
    np.testing.assert_equal(trainer.initial_kernels[:2], trainer.initial_kernels[2:])
    assert not np.array_equal(*trainer.initial_kernels[:2])


@pytest.mark.parametrize("kind", ["tf.data", "PyDataset"])
def test_dataset_gives_same_scores_as_arrays(kind, tmp_path):
    def create_dataset(data):
        if kind == "PyDataset":
            return BatchDataset(*data)
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices(data).batch(16)

    options = {"activations": {"ReLU": "relu"}, "seed_count": 1, "shuffle": False}
    datasets = {"train_data": create_dataset(TRAIN), "validation_data": create_dataset(VALIDATION)}
    actual = compare(**options, **datasets, output_directory=tmp_path)
    expected = compare(**options, batch_size=16)
    assert actual.table["mean"].item() == pytest.approx(expected.table["mean"].item(), rel=1e-5)


def test_classification_with_schedule_and_metric_whose_name_changes():
    received_rates = []

    def build_classifier(activation, learning_rate=0.1):
        received_rates.append(learning_rate)
        layers = [keras.layers.Dense(4), activation(), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((3,)), *layers])
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, 16))
        model.compile(
            optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC()], steps_per_execution=3
        )
        return model

    data = X, np.float32(X[:, :1] > 0)
    comparison = kr.compare_activations(
        build_classifier,
        {"tanh": keras.activations.tanh},
        data,
        data,
        1,
        learning_rate=[1e-6, 0.1],
        batch_size=6,
    )
    assert set(received_rates) == {1e-6, 0.1}
    assert "validation auc" in str(comparison)
    assert comparison.table.learning_rate.item() == 0.1
    assert comparison.table["mean"].item() > 0.9


@torch_only
def test_search_selects_on_validation_data_and_tests_each_seed_once(monkeypatch):
    evaluate, tested_models, trainer = keras.Model.evaluate, [], RecordingTrainer()

    def record_test_evaluation(model, x, **options):
        if x is TEST[0]:
            tested_models.append(model)
        return evaluate(model, x, **options)

    monkeypatch.setattr(keras.Model, "evaluate", record_test_evaluation)
    rows = compare(learning_rate=None, test_data=TEST, train_model=trainer).rows
    for _, runs in rows.groupby("activation"):
        search = runs[runs.stage == "search"].set_index("rate").validation
        best_rate = search.idxmin()
        assert search.index[0] == 0.05
        assert {best_rate / 2, best_rate * 2} <= set(search.index)
        assert list(runs[runs.stage == "test"].rate) == [best_rate] * 2
    assert len(tested_models) == len(set(map(id, tested_models))) == 4
    # The first seed's final run is its search run.
    trained_rows = rows[(rows.stage == "search") | (rows.seed > 0)]
    rates = [to_numpy(model.optimizer.learning_rate).item() for model in trainer.models]
    assert rates == pytest.approx(list(trained_rows.rate))


@pytest.mark.parametrize(
    ("get_scores", "expected"),
    [
        (lambda rate: (-abs(math.log2(rate) - 3), 0), 8),
        (lambda rate: (rate if rate < 0.1 else math.nan, math.nan), 0.0625),
        (lambda rate: (1.0, abs(math.log2(rate) - 2)), 4),
    ],
    ids=["ascends", "descends_from_divergence", "loss_breaks_tie"],
)
def test_search_finds_optimum(get_scores, expected):
    def run_trial(trial):
        return dict(zip(("validation", "validation_loss"), get_scores(trial.rate), strict=True))

    assert TrialRunner(TrialStore(), run_trial).select_learning_rate("a", "b", 1.0) == expected


def test_search_without_optimum_warns():
    runner = TrialRunner(TrialStore(), lambda trial: {"validation": trial.rate})
    with pytest.warns(UserWarning, match="no optimum within 12 steps of 1"):
        assert runner.select_learning_rate("a", "b", 1.0) == 2**12


def test_diverged_runs_stop_early_and_are_counted(tmp_path):
    epochs = []
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epochs.append(epoch))
    activations = {"None": lambda: keras.layers.Rescaling(math.inf), "ReLU": "relu"}
    options = {"test_data": TEST, "epochs": 3, "callbacks": [callback], "seed_count": 1}
    comparison = compare(activations=activations, output_directory=tmp_path, **options)
    assert epochs == [0, 0, 1, 2]
    assert list(comparison.table.diverged_count) == [1, 0]
    assert list(comparison.table.baseline) == ["ReLU"] * 2
    assert str(kr.ActivationComparison.load(tmp_path)) == str(comparison)
    assert "| model | None | 0.05 | 1 | 1 |  |  | 41 |" in str(comparison)


def test_step_time_is_per_step_with_steps_per_execution(monkeypatch):
    monitor, clock = StepMonitor(), iter([0, 100, 100, 104, 104, 106])
    monitor.set_params({"steps": 10})
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: next(clock))
        for first_step in (0, 4, 8):
            monitor.on_train_batch_begin(first_step)
            monitor.on_train_batch_end(first_step + 3, {"loss": 1.0})
    assert monitor.get_step_ms() == 1000


@torch_only
def test_callback_state_is_not_shared_between_runs():
    trainer, callback = RecordingTrainer(), keras.callbacks.EarlyStopping()
    compare(train_model=trainer, callbacks=[callback])
    assert all("val_loss" in model.history.history for model in trainer.models)
    assert callback.best == keras.callbacks.EarlyStopping().best


@torch_only
def test_interrupted_comparison_resumes_to_same_table(tmp_path):
    options = {"learning_rate": [0.01, 0.05], "test_data": TEST, "output_directory": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        compare(train_model=RecordingTrainer(interrupt_at=6), **options)
    trainer = RecordingTrainer()
    resumed = compare(train_model=trainer, **options)
    assert len(trainer.models) == 1
    expected = compare(**options | {"output_directory": None})
    pd.testing.assert_frame_equal(*(c.table.drop(columns="step_ms") for c in (resumed, expected)))
    assert str(resumed) in (tmp_path / "table.md").read_text("utf-8")
    assert pyplot.imread(tmp_path / "plot.png").std() > 0


@torch_only
def test_output_directory_accepts_additions_and_rejects_changes(tmp_path):
    compare(activations={"linear": "linear"}, seed_count=1, output_directory=tmp_path)
    assert list(compare(test_data=TEST, output_directory=tmp_path).table.seed_count) == [2, 2]
    stored_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for overrides, message in [
        ({"epochs": 2}, "epochs None, not 2"),
        ({"learning_rate": [0.1]}, r"learning_rate \[0.05\], not \[0.1\]"),
        ({"train_data": (TRAIN[0], TRAIN[1] + 1)}, "different train_data"),
        ({"test_data": VALIDATION}, "different test_data"),
        ({"activations": {"linear": "relu"}}, "different model for 'linear'"),
        ({"activations": {"RePSU": lambda: kr.RePSU(mix=0.1)}}, "different model for 'RePSU'"),
        ({"build_model": lambda activation: build_regressor(activation, "sgd")}, "different model"),
    ]:
        with pytest.raises(ValueError, match=f"`output_directory` contains runs with .*{message}"):
            compare(output_directory=tmp_path, **overrides)
    with filelock.FileLock(tmp_path / "0.lock"), pytest.raises(ValueError, match="in use"):
        compare(output_directory=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == stored_files


def test_model_digest_ignores_generated_names():
    def build_nested_model():
        inputs = keras.Input((3,))
        hidden = build_regressor(lambda: keras.layers.Lambda(lambda x: x))(inputs)
        model = keras.Model(inputs, kr.GatedPASA()(keras.layers.Dropout(0.1)(hidden + 1)))
        model.compile("adam", keras.losses.Huber())
        return model

    digests = {comparison_inputs.compute_model_digest(build_nested_model()) for _ in range(2)}
    assert len(digests) == 1


@torch_only
def test_separate_directories_combine_to_same_table(tmp_path):
    for name, activation in ACTIVATIONS.items():
        compare(activations={name: activation}, output_directory=tmp_path / name)
    directories = [tmp_path / name for name in ACTIVATIONS]
    tables = kr.ActivationComparison.load(directories).table, compare().table
    pd.testing.assert_frame_equal(*(table.drop(columns="step_ms") for table in tables))

    for case in ("model", "longer"):
        compare(activations={"GELU": "gelu"}, epochs=2, case=case, output_directory=tmp_path / case)
    combined = kr.ActivationComparison.load([*directories, tmp_path / "longer"])
    assert list(combined.table.baseline) == ["linear", "linear", "GELU"]
    for extra, message in [
        ("model", "epochs 2, not None"),
        ("linear", "several for"),
        ("x", "outputs of"),
    ]:
        with pytest.raises(ValueError, match=message):
            kr.ActivationComparison.load([*directories, tmp_path / extra])


@pytest.mark.parametrize(("mode", "baseline"), [("max", "GELU"), ("min", "ReLU")])
def test_interval_matches_paired_t_test_and_is_plotted(mode, baseline):
    scores = {"ReLU": [60, 62, 61, 60], "GELU": [61, 64, 62, 65], "new": [62, 66, 62.5, math.nan]}
    constants = {"stage": "test", "case": "a", "rate": 1, "metric": "score", "mode": mode}
    rows = pd.DataFrame(
        constants
        | {"activation": name, "seed": seed, "test": score, "weights": 5 + (name == "new")}
        for name, values in scores.items()
        for seed, score in enumerate(values)
    )
    comparison = kr.ActivationComparison(rows.sample(frac=1, random_state=0))
    row = comparison.table.loc["a", "new"]
    expected = stats.ttest_rel(scores["new"][:3], scores[baseline][:3]).confidence_interval()
    assert (row.baseline, row.diverged_count) == (baseline, 1)
    assert (row.difference_low, row.difference_high) == pytest.approx(expected)
    figure = comparison.plot()
    pyplot.close(figure)
    assert tuple(figure.axes[1].collections[0].get_segments()[-1][:, 0]) == pytest.approx(expected)
    assert set(kr.ActivationComparison(rows, baselines=["new"]).table.baseline) == {"new"}
    with pytest.raises(ValueError, match="same split"):
        kr.ActivationComparison(rows.assign(stage=rows.stage.mask(rows.weights > 5, "validation")))


def test_random_state_and_dtype_policy_are_preserved():
    def draw_numbers():
        return random.random(), np.random.rand()

    keras.utils.set_random_seed(7)
    expected = draw_numbers()
    keras.utils.set_random_seed(7)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        comparison = compare(activations={"ReLU": "relu"}, seed_count=1)
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert draw_numbers() == expected
    assert comparison.table.diverged_count.item() == 0


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("sparse_categorical_accuracy", "max"),
        ("r2_score", "max"),
        ("mean_io_u", "max"),
        ("mae", "min"),
        ("root_mean_squared_error", "min"),
    ],
)
def test_mode_is_inferred_from_metric_name(metric, expected):
    assert comparison_inputs.select_mode("auto", metric) == expected


def build_with_schedule(activation):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    return build_regressor(activation, keras.optimizers.SGD(schedule))


def fitness(y_true, y_pred):
    return -keras.ops.abs(y_true - y_pred)


@torch_only
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"activations": [kr.RePSU]}, "`activations` must be a non-empty dict"),
        ({"activations": {"a": "rellu"}}, r"`activations\['a'\]` must name .* Received: 'rellu'"),
        ({"activations": {"a": keras.layers.ReLU()}}, "must create a new layer on each call"),
        ({"seed_count": 0}, "`seed_count` must be a positive integer. Received: 0"),
        ({"epochs": 0}, "`epochs` must be a positive integer. Received: 0"),
        ({"epoch": 2}, "`fit_options` must be among .* Received: epoch=2"),
        ({"baselines": ["GELU"]}, r"`baselines` must be .* Received: \['GELU'\]"),
        ({"learning_rate": [0.1, -1]}, "`learning_rate` must be a positive number"),
        ({"validation_data": X}, "`validation_data` must be .* Received: ndarray"),
        ({"validation_data": None}, "`validation_data` must be .* Received: NoneType"),
        ({"test_data": iter([TEST])}, "`test_data` must be .* Received: list_iterator"),
        ({"test_data": (X, Y[:5])}, r"`test_data` must hold .* \[\(96, 3\), \(5, 1\)\]"),
        ({"metric": "accuracy"}, r"`metric` must name one of .* \['loss'\]. Received: 'accuracy'"),
        ({"mode": "highest"}, "`mode` must be .* Received: 'highest'"),
        ({"build_model": lambda a: build_regressor(a, metrics=["mae", "mape"])}, "`metric` must"),
        ({"build_model": lambda a: build_regressor(a, metrics=[fitness])}, "`mode` .* 'fitness'"),
        (
            {"build_model": lambda activation: keras.Sequential()},
            "must return a model that is compiled",
        ),
        ({"build_model": build_with_schedule}, "or take a `learning_rate` argument"),
    ],
)
def test_invalid_argument_raises_before_training(overrides, message, tmp_path, monkeypatch):
    monkeypatch.setattr(
        keras.Model, "make_train_function", lambda *args, **kwargs: pytest.fail("trains")
    )
    with pytest.raises((TypeError, ValueError), match=message):
        compare(output_directory=tmp_path / "output", **overrides)
    assert not (tmp_path / "output").exists()


@torch_only
def test_reused_model_raises():
    model = build_regressor(keras.layers.ReLU)
    with pytest.raises(ValueError, match="must return a new model on each call"):
        compare(build_model=lambda activation: model)
