import keras
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.stats import entropy

import keras_repsu as kr
from keras_repsu._inspection.uncertainty import SCORES
from tests import reference
from tests.utils import assert_close, perturb_weights, random_normal, to_numpy

X = random_normal((3, 5, 4, 2))


def build_trained_model(*layers, shape=X.shape[1:]):
    model = perturb_weights(keras.Sequential([keras.Input(shape), *layers]))
    model(1.5 * random_normal((8, *(size or 6 for size in shape)), 1), training=True)
    return model


@pytest.mark.parametrize("score", SCORES)
def test_scores_and_maps_match_reference(score):
    layer = kr.GatedPASA(name="unit")
    model = build_trained_model(layer)
    result = kr.uncertainty_model(model, score, maps=True).predict(X, verbose=0)
    x, statistics = np.float64(X), layer.get_statistics()
    weights, branches = reference.pasa_parts(x, "gated", **layer.get_parameters(), **statistics)
    y = (weights * branches).sum(-1, keepdims=True)
    expected = {
        "entropy": entropy(weights, axis=-1),
        "disagreement": (weights * (branches - y) ** 2).sum(-1),
        "local_variance": reference.local_variance(x, (1, 2)) / statistics["local_entropy"],
    }[score].mean(-1)
    assert_close(result["map_unit"], expected)
    scores = expected.mean((1, 2))
    if score == "local_variance":
        variance_ratio = x.var((1, 2, 3)) / statistics["noise_variance"]
        scores = np.abs(np.log(scores)) + np.abs(np.log(scores / variance_ratio))
    assert_close(result["uncertainty"], scores)
    assert_close(result["predictions"], model(X))


def test_nested_and_shared_layers_are_scored_and_saved(tmp_path):
    inner = keras.Sequential([keras.layers.Dense(2), kr.BayesianPASA(name="twice")])
    inputs = keras.Input(X.shape[1:])
    shared_model = keras.Model(inputs, inner(inner(inputs)))
    model = build_trained_model(
        shared_model, kr.PASA(name="once", dtype="mixed_float16"), keras.layers.Flatten()
    )
    scoring_model = kr.uncertainty_model(model, "entropy", maps=True)
    result = scoring_model.predict(X, verbose=0)
    maps = [value for key, value in result.items() if key.startswith("map_")]
    assert len(maps) == 3
    assert_close(result["uncertainty"], np.mean(maps, (0, 2, 3)))
    assert set(map(id, scoring_model.weights)) == set(map(id, model.weights))
    for saved_model in (scoring_model, model):
        saved_model.save(tmp_path / "a.keras")
        loaded = keras.saving.load_model(tmp_path / "a.keras")
        keras.tree.map_structure(assert_close, loaded(X), saved_model(X))


@pytest.mark.parametrize("score", ["local_variance", "entropy"])
def test_masked_padding_does_not_change_scores(score):
    embedding = keras.layers.Embedding(9, 3, mask_zero=True, weights=[3 * random_normal((9, 3))])
    layers = (embedding, kr.GatedPASA(), kr.GatedPASA(), keras.layers.GlobalAveragePooling1D())
    model = kr.uncertainty_model(keras.Sequential([keras.Input((None,)), *layers]), score)
    tokens = np.array([[3, 1, 4, 1, 5]])
    keras.tree.map_structure(assert_close, model(np.pad(tokens, ((0, 0), (0, 9)))), model(tokens))
    unmasked = np.pad(tokens, ((0, 0), (0, 9)), constant_values=2)
    scores = [to_numpy(model(x)["uncertainty"]) for x in (tokens, unmasked)]
    assert np.abs(scores[0] - scores[1]) > 1e-4  # Otherwise the test above would be vacuous.


def test_noise_blur_and_zero_input_increase_default_score():
    clean = 5 * gaussian_filter(random_normal((16, 24, 24, 2)), 1.5, axes=(1, 2))
    model = keras.Sequential([keras.Input(clean.shape[1:]), kr.GatedPASA()])
    model(clean, training=True)
    scoring_model = kr.uncertainty_model(model)
    blurred = gaussian_filter(clean, 2, axes=(1, 2))
    for corrupted in (clean + random_normal(clean.shape, 1), blurred, 0 * clean):
        scores = to_numpy(scoring_model(corrupted)["uncertainty"])
        assert np.isfinite(scores).all()
        assert scores.min() > to_numpy(scoring_model(clean)["uncertainty"]).max()


def test_missing_pasa_layer_and_unknown_score_raise():
    with pytest.raises(ValueError, match="must contain a layer of the PASA family"):
        kr.uncertainty_model(build_trained_model(kr.RePSU()))
    with pytest.raises(ValueError, match="`score` must be one of"):
        kr.uncertainty_model(build_trained_model(kr.PASA()), "variance")
