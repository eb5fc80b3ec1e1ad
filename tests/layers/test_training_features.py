"""Optimizer features, threads, resumed training and memory use, with the CPU kernels."""

import gc
from concurrent.futures import ThreadPoolExecutor

import keras
import psutil
import pytest

import keras_repsu as kr
from tests.paths import spy_on_kernels
from tests.utils import (
    BACKEND,
    assert_close,
    compute_reference_output,
    perturb_weights,
    random_normal,
    to_numpy,
)

# Half of these samples reach the kernels' size threshold on every backend.
X, Y = random_normal((16, 32, 32, 16)), random_normal((16, 32, 32, 16), 1)


def build_model(*layers, optimizer="sgd"):
    model = perturb_weights(keras.Sequential([keras.Input(X.shape[1:]), *layers]))
    model.compile(optimizer, "mse")
    return model


def fit_model(model, batch_size=8, **options):
    with spy_on_kernels() as kernel_calls:
        model.fit(X, Y, batch_size=batch_size, shuffle=False, verbose=0, **options)
    assert kernel_calls.called
    return model


def assert_same_weights(model, expected_model, tolerance=1e-6):
    for weight, expected in zip(model.weights, expected_model.weights, strict=True):
        assert_close(weight, expected, tolerance, weight.path)


def test_gradient_accumulation_equals_full_batch():
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)
    model = fit_model(build_model(kr.RePSU(), optimizer=optimizer))
    expected_model = build_model(kr.RePSU(), optimizer=keras.optimizers.SGD(1.0))
    assert_same_weights(model, fit_model(expected_model, batch_size=16))


def test_loss_scaling_preserves_updates():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))
    model = fit_model(build_model(kr.GatedPASA(), optimizer=optimizer))
    expected_model = build_model(kr.GatedPASA(), optimizer=keras.optimizers.SGD(1.0))
    assert_same_weights(model, fit_model(expected_model))


def test_ema_averages_weights_but_not_statistics():
    expected_model, snapshots = build_model(kr.GatedPASA(), optimizer=keras.optimizers.SGD(1.0)), []
    for batch in (slice(8), slice(8, 16)):
        expected_model.train_on_batch(X[batch], Y[batch])
        snapshots.append([to_numpy(weight) for weight in expected_model.trainable_weights])
    for weight, first, second in zip(expected_model.trainable_weights, *snapshots, strict=True):
        weight.assign((first + second) / 2)
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    assert_same_weights(fit_model(build_model(kr.GatedPASA(), optimizer=optimizer)), expected_model)


def test_concurrent_predictions_match_reference():
    layer = kr.RePSU()
    model, inputs = build_model(layer), [X[:8] * scale for scale in range(1, 9)]
    model.predict_on_batch(X[:8])
    with ThreadPoolExecutor(4) as pool:
        # On JAX, Keras's `predict` is not thread-safe for any model.
        for predict in [model] if BACKEND == "jax" else [model, model.predict_on_batch]:
            with spy_on_kernels() as kernel_calls:
                outputs = [to_numpy(y) for y in pool.map(predict, inputs)]
            # On TensorFlow an inference graph may be exported, so it holds no kernel.
            assert kernel_calls.called == (predict is model or BACKEND != "tensorflow")
            for x, y in zip(inputs, outputs, strict=True):
                assert_close(y, compute_reference_output(layer, x))


def test_resumed_training_equals_uninterrupted_training(tmp_path):
    def build_adam_model():
        return build_model(kr.GatedPASA(), kr.RePSU(), optimizer="adam")

    fit_model(build_adam_model()).save(tmp_path / "a.keras")
    resumed_model = fit_model(keras.saving.load_model(tmp_path / "a.keras"))
    assert_same_weights(resumed_model, fit_model(build_adam_model(), epochs=2))


def measure_memory_growth_mb(run_step, warmup_count, step_count):
    sizes = []
    for steps in (range(warmup_count), range(warmup_count, warmup_count + step_count)):
        for index in steps:
            run_step(index)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 2**20


@pytest.mark.slow
def test_memory_is_constant_over_5000_steps():
    model = build_model(kr.GatedPASA(), kr.RePSU())
    fit_model(model)  # It asserts that the kernels run; a spy would itself grow with each call.
    assert measure_memory_growth_mb(lambda _: model.train_on_batch(X[:8], Y[:8]), 500, 5000) < 20


@pytest.mark.slow
def test_memory_growth_over_200_shapes_is_comparable_to_relu():
    models = []  # Retained, so that the second model cannot reuse the memory of the first.

    def measure_growth(layer):
        model = keras.Sequential([keras.Input((None, 16)), keras.layers.Dense(16), layer])
        model.compile("sgd", "mse")
        models.append(model)
        batches = (random_normal((8, length, 16)) for length in range(1300, 0, -1))
        return measure_memory_growth_mb(
            lambda _: model.train_on_batch(x := next(batches), x), 20, 200
        )

    # JAX caches a program for each shape, with any layer.
    relu_growth = max(measure_growth(keras.layers.ReLU()), 0)
    assert measure_growth(kr.RePSU()) < 20 + 2 * relu_growth
