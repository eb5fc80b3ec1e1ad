"""The Keras layer contract. Add each new layer to `REFERENCES` in tests/utils.py."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest

import keras_repsu as kr
from keras_repsu.layers.base import LearnableLayer
from tests.layers.reference_gradients import (
    assert_gradients_match_reference,
    round_to_compute_dtype,
)
from tests.paths import require_path
from tests.utils import (
    LAYERS,
    assert_close,
    assert_close_to_scale,
    backpropagate,
    build_layer,
    compute_reference_output,
    every_layer,
    get_parameter_names,
    one_of_each_family,
    perturb_weights,
    random_normal,
    require_backend,
    to_numpy,
)

SHAPE = (4, 5, 3)


def get_max_half_precision_input(cls):
    """With a gain of 1.3, the true output for a larger input exceeds the range of float16."""
    return 5e4 if cls is kr.AdaptiveActivation else 6e4


def test_contract_covers_every_exported_layer():
    exported = [getattr(kr, name) for name in kr.__all__]
    layers = {c for c in exported if isinstance(c, type) and issubclass(c, LearnableLayer)}
    assert layers - {kr.LearnableActivation} == set(LAYERS)


@every_layer
@pytest.mark.parametrize("shape", [(4, 3), (4, 5, 3), (2, 4, 5, 3), (2, 3, 4, 5, 3)], ids=len)
def test_channels_first_equals_transposed_channels_last(cls, shape):
    if cls is kr.BayesianRLayerNorm and len(shape) == 2:
        with pytest.raises(ValueError, match="needs a spatial axis"):
            cls().build(shape)
        return
    x = random_normal(shape)
    transposed = np.moveaxis(x, -1, 1)
    channels_last = build_layer(cls, shape)
    channels_first = build_layer(cls, transposed.shape, axis=1)
    y = to_numpy(channels_last(x, training=True))
    assert_close(y, compute_reference_output(channels_last, x))
    assert_close(channels_first(transposed, training=True), np.moveaxis(y, -1, 1))
    shapes = {name: value.shape for name, value in channels_first.get_parameters().items()}
    assert shapes == {
        name: () if name == "sensitivity" else (3,) for name in get_parameter_names(cls)
    }


@one_of_each_family
def test_fits_at_one_size_and_predicts_at_another(cls):
    layer = cls()
    model = keras.Sequential([keras.Input((None, None, 3)), layer])
    model.compile("adam", "mse")
    previous_weights = [to_numpy(weight) for weight in layer.trainable_weights]
    model.fit(
        random_normal((10, 32, 32, 3)), random_normal((10, 32, 32, 3), 1), batch_size=4, verbose=0
    )
    for weight, initial_value in zip(layer.trainable_weights, previous_weights, strict=True):
        assert (to_numpy(weight) != initial_value).all(), weight.name
    x = random_normal((2, 47, 61, 3))
    assert_close(model.predict(x, verbose=0), compute_reference_output(layer, x))


@one_of_each_family
@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 2**-10), ("mixed_bfloat16", 2**-7)]
)
def test_half_precision_matches_reference(cls, policy, tolerance, execution_path):
    limit = get_max_half_precision_input(cls)
    extremes = np.resize([300, -300, limit, -limit, 0.5], (6, 3))
    values = np.float32([random_normal((6, 3)), extremes, np.full((6, 3), 300)])
    layer = build_layer(cls, values.shape, dtype=policy)
    x = round_to_compute_dtype(layer, values)
    upstream = round_to_compute_dtype(layer, random_normal(x.shape, 1) / 8)
    y, gradients = backpropagate(layer, x, upstream)
    assert keras.backend.standardize_dtype(y.dtype) == layer.compute_dtype
    assert_close(y, compute_reference_output(layer, x), tolerance)
    assert_gradients_match_reference(layer, x, upstream, gradients)


@every_layer
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
def test_weights_stay_float32_and_finite_on_a_constant_batch(cls, policy):
    layer = build_layer(cls, SHAPE, dtype=policy)
    x = np.full(SHAPE, get_max_half_precision_input(cls), "float32")
    assert np.isfinite(to_numpy(layer(x, training=True))).all()
    assert all(w.dtype == "float32" and np.isfinite(to_numpy(w)).all() for w in layer.weights)


@every_layer
def test_config_round_trips_through_json(cls):
    first_name = get_parameter_names(cls)[0]
    options = {first_name: [0.5, 1.0, 2.0], "learn": first_name, "axis": (-1,), "regularizer": "l2"}
    layer = cls(**options, fused=False, name="activation", dtype="mixed_float16")
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    clone = keras.saving.deserialize_keras_object(config)
    assert type(clone) is cls
    assert clone.get_config() == layer.get_config()
    clone.build(SHAPE)
    assert clone.get_parameters()[first_name].tolist() == [0.5, 1.0, 2.0]
    assert (clone.learn, clone.axis, clone.fused) == ((first_name,), (-1,), False)


@every_layer
def test_weights_file_loads_with_other_trainable_parameters(cls, tmp_path):
    def build_model(**options):
        return keras.Sequential([keras.Input(SHAPE[1:]), cls(**options)])

    x, weights_path = random_normal(SHAPE), tmp_path / "a.weights.h5"
    for saved_learn, options in [
        (get_parameter_names(cls), {"learn": ()}),
        (get_parameter_names(cls), {"trainable": False}),
        (get_parameter_names(cls)[:1], {"learn": get_parameter_names(cls)[-1:]}),
    ]:
        source = perturb_weights(build_model(learn=saved_learn))
        source(x, training=True)
        source.save_weights(weights_path)
        target = perturb_weights(build_model(**options), seed=1)
        target.predict(x, verbose=0)  # A trace from previous_weights the load must not be stale.
        target.load_weights(weights_path)
        assert_close(target.predict(x, verbose=0), source(x), 2e-6)


@every_layer
def test_weight_decay_preserves_initial_values(cls, tmp_path):
    first_name = get_parameter_names(cls)[0]
    layer = cls(
        **{first_name: keras.initializers.RandomUniform(0.5, 1.5)}, learn=get_parameter_names(cls)
    )
    model = keras.Sequential([keras.Input(SHAPE[1:]), layer])
    initial_values = layer.get_parameters()
    model.save(tmp_path / "a.keras")
    for candidate in (model, keras.saving.load_model(tmp_path / "a.keras")):
        optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.1)
        weights = candidate.trainable_weights
        for _ in range(3):
            optimizer.apply([keras.ops.zeros(w.shape) for w in weights], weights)
        np.testing.assert_equal(candidate.layers[0].get_parameters(), initial_values)


@every_layer
@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_positive_parameters_stay_positive_at_extreme_offsets(cls, offset):
    layer = build_layer(cls, SHAPE, learn=get_parameter_names(cls))
    for weight in layer.trainable_weights:
        weight.assign(np.full(weight.shape, offset))
    values = layer.get_parameters()
    assert all((values[p.name] > 0).all() for p in cls.PARAMETERS if p.is_positive)
    y, gradients = backpropagate(layer, random_normal(SHAPE), random_normal(SHAPE, 1))
    assert all(np.isfinite(value).all() for value in (to_numpy(y), *gradients.values()))


@every_layer
def test_trainable_toggle_freezes_and_restores_weights(cls):
    layer = build_layer(cls, SHAPE)
    layer.trainable = False
    previous_weights = layer.get_weights()
    _, gradients = backpropagate(layer, random_normal(SHAPE), random_normal(SHAPE, 1))
    assert list(gradients) == ["x"]
    np.testing.assert_equal(layer.get_weights(), previous_weights)
    layer.trainable = True
    assert tuple(weight.name for weight in layer.trainable_weights) == layer.learn


@every_layer
def test_regularizer_penalizes_offset_from_initial_value(cls):
    first_name = get_parameter_names(cls)[0]
    layer = cls(regularizer={first_name: keras.regularizers.L1(2.0)})
    layer.build(SHAPE)
    assert to_numpy(sum(layer.losses)) == 0
    perturb_weights(layer)
    assert_close(
        sum(layer.losses), np.array(2 * np.abs(to_numpy(layer.trainable_weights[0])).sum())
    )


@one_of_each_family
@pytest.mark.filterwarnings("ignore:Layer .lstm.* does not support masking")  # It does use it.
def test_output_is_padding_invariant_and_mask_propagates_to_lstm(cls):
    tokens = np.random.default_rng(0).integers(1, 9, (4, 8)) * (np.arange(8) < [[8], [3], [1], [6]])
    embedding = keras.layers.Embedding(9, 3, mask_zero=True, embeddings_initializer="he_normal")
    lstm, results = keras.layers.LSTM(2), []
    for length in (10, 50):
        layer = build_layer(cls, SHAPE)
        y = layer(embedding(np.pad(tokens, ((0, 0), (0, length - 8)))), training=True)
        results.append([to_numpy(y)[:, :8][tokens > 0], lstm(y), *layer.get_weights()])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


# A masked call has no kernel, and under `jax.jit` none is interpreted.
@pytest.mark.parametrize(
    "path",
    [
        "compiled",
        pytest.param("interpreted", marks=require_backend("tensorflow", "torch")),
        "portable",
    ],
)
@pytest.mark.parametrize("cls", [kr.GatedPASA, kr.PASA, kr.BayesianRLayerNorm])
def test_masking_equals_cropping(cls, path):
    x, upstream = random_normal((2, 4, 5, 3)), random_normal((2, 4, 5, 3), 1)
    padding = ((0, 0), (1, 2), (0, 3), (0, 0))
    mask = keras.ops.convert_to_tensor(np.pad(np.ones(x.shape[:-1], bool), padding[:-1]))
    y, gradients = backpropagate(build_layer(cls, x.shape), x, upstream)
    padded = np.pad(x, padding, constant_values=50), np.pad(upstream, padding)
    with require_path(path) as records:
        masked_y, masked_gradients = backpropagate(build_layer(cls, x.shape), *padded, mask=mask)
    assert {record.path for record in records} == {path}
    assert_close(to_numpy(masked_y)[:, 1:5, :5], y)
    assert_close(masked_gradients.pop("x"), np.pad(gradients["x"], padding))
    for name, gradient in masked_gradients.items():
        assert_close(gradient, gradients[name], name=name)
        assert_close_to_scale(gradient, gradients[name], 1e-4, name)


@every_layer
def test_set_parameters_round_trips_with_get_parameters(cls):
    layer, first_name = build_layer(cls, SHAPE), get_parameter_names(cls)[0]
    layer.set_parameters(**{first_name: [0.25, 0.5, 1.0]})
    assert layer.get_parameters()[first_name].tolist() == [0.25, 0.5, 1.0]
    values = layer.get_parameters()
    clone = build_layer(cls, SHAPE, seed=1)
    clone.set_parameters(**values)
    assert_close(clone(random_normal(SHAPE)), layer(random_normal(SHAPE)), 2e-6)


@every_layer
def test_deepcopy_and_pickle_preserve_output(cls):
    layer, x = build_layer(cls, SHAPE), random_normal(SHAPE)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(clone(x), layer(x), 0)


@every_layer
def test_empty_batch_has_zero_gradients_and_preserves_weights(cls):
    layer = build_layer(cls, SHAPE)
    previous_weights = layer.get_weights()
    y, gradients = backpropagate(layer, np.zeros((0, 5, 3)), np.zeros((0, 5, 3)))
    assert tuple(y.shape) == (0, 5, 3)
    assert not any(value.any() for value in gradients.values())
    np.testing.assert_equal(layer.get_weights(), previous_weights)


@every_layer
def test_inference_output_is_independent_of_other_samples(cls):
    layer, x = build_layer(cls, SHAPE), random_normal(SHAPE)
    layer(3 * x, training=True)
    assert_close(layer(x[:1]), to_numpy(layer(x))[:1], 1e-6)


# With running statistics each value needs its own batch, since either alone must skip the update.
@pytest.mark.parametrize(
    ("cls", "values"),
    [
        (kr.RePSU, [np.nan, np.inf]),
        (kr.PMish, [np.nan, np.inf]),
        (kr.BayesianRLayerNorm, [np.nan, np.inf]),
        (kr.GatedPASA, [np.nan]),
        (kr.GatedPASA, [np.inf]),
    ],
)
def test_non_finite_input_propagates_and_preserves_statistics(cls, values, execution_path):
    layer, x, count = build_layer(cls, SHAPE), random_normal(SHAPE), len(values)
    if cls is kr.GatedPASA:
        layer(x, training=True)
    previous_weights = layer.get_weights()
    x[:count, 2, 0] = values
    y = to_numpy(backpropagate(layer, x, np.ones(SHAPE))[0])
    assert not np.isfinite(y[:count, 2, 0]).any()
    assert np.isfinite(y[count:]).all()
    np.testing.assert_equal(layer.get_weights(), previous_weights)
