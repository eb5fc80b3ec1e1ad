"""The papers' experiments: the layers of each configuration, and a quick run of each script."""

import importlib

import keras
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import keras_repsu as kr
from examples import deep_ensemble, efficient_cnn, resnet18, shallow_ensemble
from examples.common import textures
from examples.common.activations import ACTIVATIONS, NORMS
from examples.common.corruptions import build_corruption_mixture, corrupt_images
from examples.common.data import Dataset, Images
from examples.common.training import compile_and_fit
from tests.utils import flatten_layers, require_backend, run_python, to_numpy

pytestmark = require_backend("torch")
# The number of sites of the activation under test, by script.
SITE_COUNTS = {
    "shallow_ensemble": 1,
    "deep_ensemble": 2,
    "cnn1": 1,
    "cnn2": 1,
    "resnet18": 17,
    "efficient_cnn": 3,
}
FUNCTIONS = {"Swish": "silu", "GELU": "gelu", "Mish": "mish"}


def matches_name(layer, name):
    if name in FUNCTIONS:
        return getattr(layer, "activation", None) is getattr(keras.activations, FUNCTIONS[name])
    return type(layer).__name__ == name.split("-")[0]


@pytest.fixture(scope="module", params=SITE_COUNTS)
def experiment_setup(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    backbone_layers = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(4, 3)]
    keras.Sequential([keras.Input((8, 8, 3)), *backbone_layers]).save(directory / "tiny.keras")
    backbone_flags = [
        "--size",
        8,
        "--backbones",
        directory / "tiny.keras",
        directory / "tiny.keras",
    ]
    flags = {
        "shallow_ensemble": [*backbone_flags, "--cache", directory],
        "deep_ensemble": backbone_flags,
        "resnet18": ["--width", 2],
        "efficient_cnn": ["--norms", *NORMS],
    }.get(request.param, [])
    flags = ["--quick", "--limit", 12, "--batch", 4, "--optimizer", "adam", *flags]
    script = importlib.import_module(f"examples.{request.param}")
    return *script.create_experiment(list(map(str, flags))), SITE_COUNTS[request.param]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_configuration_contains_and_trains_named_activation(experiment_setup, name, tmp_path):
    experiment, options, site_count = experiment_setup
    for case, build in experiment.cases.items():
        model = build(ACTIVATIONS[name])
        matches = [layer for layer in flatten_layers(model) if matches_name(layer, name)]
        assert len(matches) == (5 if (case, name) == ("CNN-2", "ReLU") else site_count)
        if case in NORMS:
            norm = {"LayerNorm": "GroupNormalization", "BatchNorm": "BatchNormalization"}
            assert sum(matches_name(layer, norm.get(case, case)) for layer in model.layers) == 3

        weights = [weight for layer in matches for weight in layer.trainable_weights]
        assert bool(weights) == (name not in ("ReLU", "RePSKU-frozen", *FUNCTIONS))
        assert any(weight.name == "power" for weight in weights) == name.endswith("power")
        initial_values = [to_numpy(weight).copy() for weight in weights]
        if weights:
            compile_and_fit(model, experiment.train, options, 0.01, 0, tmp_path / case)
        for weight, initial_value in zip(weights, initial_values, strict=True):
            assert np.abs(to_numpy(weight) - initial_value).max() > 0, (case, weight.path)


def test_initial_kernels_are_independent_of_activation(experiment_setup):
    def get_initial_kernels(activation):
        keras.utils.set_random_seed(3)
        model = next(iter(experiment_setup[0].cases.values()))(activation)
        return [to_numpy(weight) for weight in model.weights if weight.name == "kernel"]

    expected = get_initial_kernels(keras.layers.ReLU)
    assert expected
    for activation in ACTIVATIONS.values():
        np.testing.assert_equal(get_initial_kernels(activation), expected)


@pytest.mark.parametrize("script", SITE_COUNTS)
def test_quick_run_writes_rows_table_and_plot(script, tmp_path):
    output_directory = tmp_path / "résultats 1"
    cache = ["--cache", tmp_path] if script == "shallow_ensemble" else []
    stdout = run_python("-m", f"examples.{script}", "--quick", "--out", output_directory, *cache)
    assert "random weights" in stdout
    rows, table = (
        pd.read_csv(output_directory / "rows.csv"),
        (output_directory / "table.md").read_text("utf-8"),
    )
    constants = vars(importlib.import_module(f"examples.{script}"))
    expected = (constants["PAPER_DEFAULTS"] | constants["QUICK_DEFAULTS"])["activations"]
    assert list(rows.activation.unique()) == expected
    assert rows.test.notna().all()
    assert "quick run" in table
    assert all(f"| {row.case} | {row.activation} |" in table for row in rows.itertuples())
    assert imread(output_directory / "plot.png").std() > 0
    assert len(list(output_directory.glob("mixing*.png"))) == (
        2 if script == "efficient_cnn" else 0
    )


@pytest.mark.slow
def test_ensemble_sizes_match_paper(tmp_path):
    flags = ["--quick", "--size", "299", "--limit", "2"]
    experiment, _ = shallow_ensemble.create_experiment([*flags, "--cache", str(tmp_path)])
    assert experiment.train.pixels.feature_count == 10 * 10 * (1280 + 1056 + 1024)
    experiment, _ = deep_ensemble.create_experiment(flags)
    model = experiment.cases["DEL"](kr.RePSKU)
    shapes = [layer.input.shape[1:] for layer in model.layers if isinstance(layer, kr.RePSKU)]
    assert sorted(shapes) == [(10, 10, 1056), (10, 10, 1280), (10, 10, 2048)]
    assert 29e6 < model.count_params() < 31e6


def test_failed_weights_download_raises(monkeypatch, tmp_path):
    def raise_network_error(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr("urllib.request.OpenerDirector.open", raise_network_error)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    flags = ["--data", "noise", "--backbones", "MobileNet", "--size", "128"]
    with pytest.raises(SystemExit, match="MobileNet with weights='imagenet' could not be built"):
        shallow_ensemble.create_experiment([*flags, "--cache", str(tmp_path)])


def test_block_flag_replaces_one_block():
    experiment, _ = efficient_cnn.create_experiment(["--quick", "--block", "3"])
    layers = experiment.cases["LayerNorm"](kr.RePSU).layers
    assert [type(layer).__name__ for layer in layers[2:12:4]] == ["ReLU", "ReLU", "RePSU"]


def test_branches_only_flag_keeps_relu_on_trunk():
    experiment, _ = resnet18.create_experiment(["--quick", "--branches-only"])
    model = experiment.cases["ResNet-18"](kr.RePSU)
    activation_outputs = [layer.output for layer in model.layers if isinstance(layer, kr.RePSU)]
    consumers = [
        layer for layer in model.layers[1:] if any(layer.input is x for x in activation_outputs)
    ]
    assert len(activation_outputs) == 8
    assert [type(layer).__name__ for layer in consumers] == ["Conv2D"] * 8
    assert all(layer.strides == (1, 1) for layer in consumers)  # A block's second, never its first.


@pytest.mark.filterwarnings("ignore")
def test_cifar10_c_flag_adds_test_sets(monkeypatch, capsys):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    with tfds.testing.mock_data(num_examples=8):
        with pytest.raises(SystemExit):
            efficient_cnn.create_experiment(["--quick", "--cifar10-c"])
        assert "--cifar10-c needs the classes" in capsys.readouterr().err
        monkeypatch.setattr(efficient_cnn, "CIFAR_10_CLASSES", " ".join("0123456789"))
        experiment, _ = efficient_cnn.create_experiment(["--quick", "--cifar10-c"])
    for name in efficient_cnn.CIFAR_10_C:
        pixels, labels = experiment.test_sets[name]
        assert (pixels.shape, pixels.dtype, labels.shape) == ((8, 32, 32, 3), "uint8", (8,))


def test_merge_into_two_classes_relabels_and_validates():
    images = Images(np.zeros(4), np.array([2, 0, 1, 2]))
    data = Dataset(images, images, ["cat", "dog", "ship"])
    assert list(shallow_ensemble.merge_into_two_classes(data, ["ship"]).test.labels) == [0, 1, 1, 0]
    with pytest.raises(
        SystemExit, match=r"subset of \['cat', 'dog', 'ship'\]. Received: \['car'\]"
    ):
        shallow_ensemble.merge_into_two_classes(data, ["car"])


def test_corrupted_versions_of_an_image_are_adjacent():
    pixels = np.random.default_rng(0).integers(256, size=(8, 6, 6, 3), dtype="uint8")
    mixed = build_corruption_mixture(Images(pixels, np.arange(8)), seed=0)
    assert list(mixed.labels) == [0, 0, 0, 0, 1, 1, 1, 1]
    np.testing.assert_array_equal(mixed.pixels[2::4], corrupt_images(pixels[:2] / 255, "blur"))


def test_augmentation_translates_flips_and_scales_a_pixel():
    images = np.zeros((400, 32, 32, 3), "float32")
    images[:, 15, 6] = 0.5
    augmented = resnet18.augment_images(images, np.random.default_rng(0))[..., 0]
    rows, columns = np.divmod(augmented.reshape(400, -1).argmax(1), 32)
    assert set(rows) == set(range(11, 20))
    assert set(columns) == {*range(2, 11), *range(21, 30)}
    np.testing.assert_allclose(
        np.percentile(augmented.max((1, 2)), [0, 100]), [0.32, 0.72], atol=0.05
    )


def test_texture_spectrum_follows_power_law():
    rng = np.random.default_rng(5)
    hurst, pole = (
        rng.random(),
        rng.uniform(-textures.MAX_POLE_FREQUENCY, textures.MAX_POLE_FREQUENCY, 2),
    )
    spectrum = np.abs(np.fft.fft2(textures.synthesize_field(1, 1024, np.random.default_rng(5))))
    frequencies = np.stack(np.meshgrid(*[np.fft.fftfreq(1024)] * 2), axis=-1)
    distance = np.linalg.norm(frequencies - pole, axis=-1)
    is_near_pole = (distance > 0.002) & (distance < 0.012)  # far from its mirror image
    slope = np.polyfit(np.log(distance[is_near_pole]), np.log(spectrum[is_near_pole]), 1)[0]
    assert slope == pytest.approx(-hurst - 1, abs=0.2)


def test_texture_classes_are_separable_by_high_frequency_variance():
    data = textures.synthesize_dataset(32, 400)
    train, test = (
        np.log(np.diff(np.float32(split.pixels), 3, axis=1).var((1, 2, 3)))
        for split in (data.train, data.test)
    )
    centers = [train[data.train.labels == label].mean() for label in range(4)]
    predictions = np.abs(test[:, None] - centers).argmin(1)
    assert np.mean(predictions == data.test.labels) > 0.5  # twice chance
