"""The feature cache."""

import shutil
import tracemalloc
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from examples.common import features
from tests.utils import require_backend

pytestmark = require_backend("torch")
PIXELS = np.random.default_rng(0).integers(256, size=(100, 6), dtype="uint8")


def build_model(width=5, activation=None):
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(width, activation)])


def assert_cache_matches_model(cache, model, pixels=PIXELS):
    expected = model.predict(np.float32(pixels), verbose=0)
    np.testing.assert_allclose(cache[np.arange(len(pixels))], expected, rtol=1e-3, atol=1e-4)


def record_predicted_inputs(model, monkeypatch):
    predicted_inputs, predict = [], model.predict_on_batch
    monkeypatch.setattr(
        model, "predict_on_batch", lambda x: predicted_inputs.extend(x) or predict(x)
    )
    return predicted_inputs


def test_cache_resumes_after_partial_write(tmp_path, monkeypatch):
    (cache,) = features.extract_features(build_model(), [PIXELS], tmp_path)
    cache.path.write_bytes(cache.path.read_bytes()[: 2 * 5 * 40 + 3])
    with pytest.raises(OSError, match="truncated"):
        cache[np.array([40])]
    model = build_model()
    predicted_inputs = record_predicted_inputs(model, monkeypatch)
    for _ in range(2):
        (cache,) = features.extract_features(model, [PIXELS], tmp_path)
        assert len(predicted_inputs) == 60
    assert_cache_matches_model(cache, model)
    assert_cache_matches_model(cache[10:][5:20], model, PIXELS[15:30])


def test_cache_key_covers_data_weights_and_architecture(tmp_path):
    other_pixels, other_weights = PIXELS.copy(), build_model()
    other_pixels[-1, -1] ^= 128
    other_weights.layers[0].bias.assign(np.ones(5))
    cases = [(build_model(), PIXELS), (build_model(), other_pixels), (other_weights, PIXELS)]
    for model, pixels in [*cases, (build_model(activation="relu"), PIXELS)]:
        assert_cache_matches_model(
            features.extract_features(model, [pixels], tmp_path)[0], model, pixels
        )


def test_insufficient_disk_space_raises_before_extraction(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=1499))
    with pytest.raises(SystemExit, match="choose another --cache"):
        features.extract_features(build_model(), [PIXELS, PIXELS[:50]], tmp_path)
    assert not list(tmp_path.glob("*.f16"))


def test_float16_overflow_raises(tmp_path):
    model = build_model()
    model.layers[0].bias.assign(np.full(5, 1e5))
    with pytest.raises(SystemExit, match="float16"):
        features.extract_features(model, [PIXELS], tmp_path)


def test_peak_memory_is_a_fraction_of_cache_size(tmp_path):
    model, pixels = build_model(5000), PIXELS.repeat(30, axis=0)
    model.predict_on_batch(np.float32(PIXELS))
    tracemalloc.start()
    (cache,) = features.extract_features(model, [pixels], tmp_path)
    for indices in np.arange(3000).reshape(-1, 30):
        cache[indices]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < cache.path.stat().st_size / 10
