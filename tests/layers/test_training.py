"""The layers inside models: `fit`, files, and other processes."""

import contextlib

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

import keras_repsu as kr
from tests.paths import spy_on_kernels
from tests.utils import (
    ACTIVATIONS,
    BACKEND,
    LAYERS,
    assert_close,
    assert_close_to_scale,
    compute_reference_output,
    one_of_each_family,
    perturb_weights,
    random_normal,
    require_backend,
    run_python,
    to_numpy,
)


def load_digit_images():
    images, labels = load_digits(return_X_y=True)
    return np.float32(images / 16).reshape(-1, 8, 8, 1), labels


def build_classifier(activation):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(16, 3, padding="same"), activation, keras.layers.Flatten()]
    return keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Dense(10, "softmax")])


@one_of_each_family
def test_fused_and_unfused_training_match_at_each_step(cls):
    x, labels = load_digit_images()
    # Without noise, the zero background would be exactly at RePSU's discontinuity.
    x += 0.1 * random_normal(x.shape)
    models = [build_classifier(cls(fused=fused)) for fused in (True, False)]
    for model in models:
        model.compile(keras.optimizers.SGD(0.02, 0.9), "sparse_categorical_crossentropy")
    # A batch exceeds the kernels' size thresholds, except those for the norm's stencil.
    is_norm = cls is kr.BayesianRLayerNorm
    for batch in np.split(np.arange(1280), 10):
        losses = []
        for model in models:
            context = kr.force_path("kernel") if is_norm else contextlib.nullcontext()
            with context, spy_on_kernels() as kernel_calls:
                losses.append(model.train_on_batch(x[batch], labels[batch]))
            assert kernel_calls.called == model.layers[1].fused
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    for fused, unfused in zip(*(model.get_weights() for model in models), strict=True):
        assert_close(fused, unfused, 1e-4)
    # Some offsets are still smaller than that tolerance.
    offsets = (model.layers[1].trainable_weights for model in models)
    for fused, unfused in zip(*offsets, strict=True):
        assert_close_to_scale(fused, unfused, 1e-3, fused.name)


def test_power_trains_stably_at_high_learning_rate():
    layer = kr.RePSKU(learn=("threshold", "shift", "scale", "power"))
    model = build_classifier(layer)
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["acc"])
    history = model.fit(*load_digit_images(), epochs=16, batch_size=64, verbose=0).history
    assert history["acc"][-1] > 0.95
    assert np.abs(layer.get_parameters()["power"] - 1).max() > 0.2


@pytest.mark.parametrize("power", [0.5, 2.0])
def test_power_is_recovered_from_data(power):
    gate = {"shift": 1.0, "scale": 0.5}
    teacher, student = kr.RePSKU(**gate, power=power), kr.RePSKU(**gate, learn="power")
    x = 2 * random_normal((64, 2))
    model = keras.Sequential([keras.Input((2,)), student])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    y = np.float32(to_numpy(teacher(x)))
    for _ in range(200):
        model.train_on_batch(x, y)
    assert_close(student.get_parameters()["power"], np.full(2, power), 1e-2)


@pytest.mark.parametrize("cls", [kr.RePSU, kr.GatedPASA])
def test_layer_as_dense_activation_trains_and_reloads(cls, tmp_path):
    activation = cls(learn=cls.PARAMETERS[0].name, **({"mix": 0.2} if cls is kr.RePSU else {}))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, activation=activation)])
    model.compile("adam", "mse")
    x = random_normal((32, 3))
    model.fit(x, random_normal((32, 8), 1), epochs=2, verbose=0)
    assert to_numpy(activation.trainable_weights[0]).all()
    if cls is kr.GatedPASA:
        assert activation.get_statistics()["noise_variance"] != 1
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert_close(loaded.predict(x, verbose=0), model.predict(x, verbose=0), 1e-6)
    np.testing.assert_equal(loaded.layers[0].activation.get_weights(), activation.get_weights())


LOAD_SCRIPT = """
import sys, keras, numpy, keras_repsu
model = keras.saving.load_model(sys.argv[1] + "/a.keras")
x = numpy.load(sys.argv[1] + "/x.npy")
numpy.savez(sys.argv[1] + "/out.npz", *model.get_weights(), y=model.predict(x, verbose=0))
"""


def test_saved_model_loads_on_another_backend(tmp_path):
    inputs, x = keras.Input((5, 4, 3)), random_normal((6, 5, 4, 3))
    model = perturb_weights(
        keras.Model(inputs, keras.ops.stack([cls()(inputs) for cls in LAYERS], 1))
    )
    model(2 * x, training=True)
    model.save(tmp_path / "a.keras")
    np.save(tmp_path / "x.npy", x)
    other_backend = {"jax": "torch", "torch": "tensorflow", "tensorflow": "jax"}[BACKEND]
    run_python("-c", LOAD_SCRIPT, tmp_path, backend=other_backend)
    with np.load(tmp_path / "out.npz") as loaded:
        assert_close(loaded["y"], model(x))
        for index, weight in enumerate(model.get_weights()):
            np.testing.assert_array_equal(loaded[f"arr_{index}"], weight)


def train_residual_network(create_activation, learning_rate):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((4,))
    for _ in range(100):
        initializer = keras.initializers.RandomNormal(stddev=0.03)
        x = x + keras.layers.Dense(4, kernel_initializer=initializer)(create_activation()(x))
    model, losses = keras.Model(inputs, x), []
    model.compile(keras.optimizers.SGD(learning_rate), "mse")
    for factor in np.repeat([1, 10], 8):
        model.optimizer.learning_rate = factor * learning_rate
        losses.append(model.train_on_batch(random_normal((16, 4)), random_normal((16, 4), 1)))
    return np.array(losses)


@pytest.fixture(scope="module")
def deep_relu_losses():
    return train_residual_network(keras.layers.ReLU, 1e-3)


@pytest.mark.parametrize(
    "cls",
    [cls if cls is kr.RePSU else pytest.param(cls, marks=pytest.mark.slow) for cls in ACTIVATIONS],
)
def test_100_layer_residual_network_has_finite_losses(cls, deep_relu_losses):
    assert np.isfinite(deep_relu_losses).all()
    assert np.isfinite(train_residual_network(cls, 1e-3)).all()


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("cls", [keras.layers.ReLU, kr.RePSU, kr.GatedPASA])
def test_jit_compile_matches_uncompiled_with_partial_last_batch(cls):
    x, results = random_normal((10, 4, 3)), []
    for jit_compile in (True, False):
        keras.utils.set_random_seed(0)
        model = perturb_weights(
            keras.Sequential([keras.Input((4, 3)), keras.layers.Dense(3), cls()])
        )
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
        results.append([model.predict(x, batch_size=4, verbose=0), *model.get_weights()])
    for compiled, eager in zip(*results, strict=True):
        assert_close(compiled, eager, 1e-4)


@require_backend("torch")
def test_native_torch_loop_with_weight_decay_converges():
    import torch

    layer, x = kr.RePSU(), torch.from_numpy(random_normal((32, 3)))
    layer.build((None, 3))
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.05, weight_decay=0.1)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append((layer(x, training=True) - 0.7 * x.relu()).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5
    assert_close(layer(x), compute_reference_output(layer, x.numpy()))
