"""`replace_activations` and `find_activations` on small models of every topology."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_repsu as kr
from tests.utils import assert_close, flatten_layers, perturb_weights, random_normal, to_numpy

# `pytest.warns` re-emits the warnings that it doesn't match, without their module.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def assert_same_outputs(original, adapted, x, tolerance=1e-6):
    keras.tree.map_structure(lambda a, b: assert_close(a, b, tolerance), adapted(x), original(x))


def find_learnable_layers(model):
    return {layer.name: layer for layer in flatten_layers(model) if hasattr(layer, "curves")}


def build_chain(*operations, shape=(4,)):
    x = inputs = keras.Input(shape)
    for operation in operations:
        x = operation(x)
    return keras.Model(inputs, layers.Dense(2, name="head")(x))


@pytest.mark.parametrize(
    ("create_op", "cls", "max_value"),
    [
        (layers.ReLU, kr.RePSU, None),
        (lambda: layers.ReLU(max_value=1.5), kr.RePSU, 1.5),
        (lambda: layers.ReLU(threshold=0.5), kr.RePSU, None),
        (lambda: layers.Activation("relu6"), kr.RePSU, 6),
        (lambda: layers.Activation("swish"), kr.PSwish, None),
        (lambda: layers.Activation(keras.activations.mish), kr.PMish, None),
        (lambda: layers.Dense(3, "relu"), kr.RePSU, None),
        (lambda: layers.Dense(3, layers.ReLU(2.0)), kr.RePSU, 2),
        (lambda: layers.EinsumDense("ab,bc->ac", 3, activation="silu"), kr.PSwish, None),
        (lambda: ops.relu, kr.RePSU, None),
        (lambda: ops.relu6, kr.RePSU, 6),
        (lambda: ops.silu, kr.PSwish, None),
        (lambda: lambda x: keras.activations.relu(x, max_value=3.0), kr.RePSU, 3),
    ],
)
def test_every_activation_form_gets_equivalent_layer(create_op, cls, max_value):
    original = build_chain(create_op())
    adapted = kr.replace_activations(original)
    (layer,) = find_learnable_layers(adapted).values()
    assert (type(layer), getattr(layer, "max_value", None)) == (cls, max_value)
    assert_same_outputs(
        original, adapted, np.float32([*(5 * random_normal((20, 4))), [0.5, 0, 6, -0.5]]), 2e-6
    )


def build_nested_model():
    """A Functional in a Sequential in a Functional, with shared layers and a dict of outputs."""
    backbone = build_chain(
        layers.Dense(5, "relu", name="fused"), layers.BatchNormalization(), ops.relu
    )
    backbone.name = "backbone"
    middle = keras.Sequential([backbone, layers.Dense(3), layers.ReLU(name="inner")], name="middle")
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    shared, hidden_and_output = layers.ReLU(name="shared"), layers.Dense(2, "relu", name="both")
    concatenated = layers.Concatenate()([shared(middle(a)), shared(middle(b, training=False))])
    hidden = hidden_and_output(shared(concatenated))
    outputs = {
        "positive": hidden_and_output(concatenated),
        "class": layers.Dense(3, "softmax", name="class")(hidden),
    }
    return perturb_weights(keras.Model({"a": a, "b": b}, outputs, name="nested"))


NESTED_MODEL_INPUT = {"a": random_normal((6, 4)), "b": random_normal((6, 4), 1)}


def test_nested_sites_are_replaced_and_saved(tmp_path):
    original = build_nested_model()
    adapted = kr.replace_activations(original)
    assert (
        len(find_learnable_layers(adapted)) == 6
    )  # `shared` at two widths; `both` only where it is not an output
    assert {layer.name for layer in flatten_layers(original)} <= {
        layer.name for layer in flatten_layers(adapted)
    }
    assert isinstance(adapted.get_layer("middle"), keras.Sequential)
    assert adapted.count_params() - original.count_params() == 9 * (5 + 5 + 3 + 3 + 6 + 2)
    assert_same_outputs(original, adapted, NESTED_MODEL_INPUT)
    perturb_weights(adapted).save(tmp_path / "a.keras")
    assert_same_outputs(adapted, keras.saving.load_model(tmp_path / "a.keras"), NESTED_MODEL_INPUT)
    assert to_numpy(adapted(NESTED_MODEL_INPUT)["positive"]).min() == 0


def test_training_clone_does_not_modify_original():
    original = build_nested_model()
    config, weights = original.get_config(), original.get_weights()
    adapted = kr.replace_activations(original)
    initial_weights = adapted.get_weights()
    adapted.compile("adam", "mse")
    adapted.fit(
        NESTED_MODEL_INPUT,
        {"positive": random_normal((6, 2)), "class": random_normal((6, 3))},
        verbose=0,
    )
    assert not all(map(np.array_equal, adapted.get_weights(), initial_weights, strict=True))
    assert original.get_config() == config
    np.testing.assert_equal(original.get_weights(), weights)
    assert not set(map(id, flatten_layers(original))) & set(map(id, flatten_layers(adapted)))


@pytest.mark.parametrize("frozen", ["middle", "all"])
def test_frozen_layers_stay_frozen_and_new_layers_are_trainable(frozen):
    original = build_nested_model()
    (original if frozen == "all" else original.get_layer(frozen)).trainable = False
    adapted = kr.replace_activations(original)
    added_weight_ids = {
        id(w) for layer in find_learnable_layers(adapted).values() for w in layer.trainable_weights
    }
    assert len(added_weight_ids) == 6 * 4
    assert added_weight_ids <= set(map(id, adapted.trainable_weights))
    assert len(adapted.trainable_weights) == len(added_weight_ids) + len(original.trainable_weights)


def test_dtype_policy_and_activity_regularizer_are_preserved():
    dense = layers.Dense(3, "relu", dtype="mixed_bfloat16", activity_regularizer="l2")
    original = build_chain(dense, lambda x: ops.relu(x - 0.1))
    adapted = kr.replace_activations(original)
    assert [layer.dtype_policy.name for layer in find_learnable_layers(adapted).values()] == [
        "mixed_bfloat16"
    ] * 2
    assert_same_outputs(original, adapted, random_normal((8, 4)))
    assert to_numpy(sum(original.losses)) > 1e-3
    assert_close(sum(adapted.losses), sum(original.losses))


def test_adapted_statistics_and_sublayer_weights_are_copied():
    normalization, x = layers.Normalization(), 3 + random_normal((8, 4))
    normalization.adapt(x)
    original = build_chain(
        normalization, layers.Dense(3, activation=kr.RePSKU(shift=0.3)), layers.ReLU()
    )
    original(x)
    assert_same_outputs(perturb_weights(original), kr.replace_activations(original), x)


@pytest.mark.filterwarnings("ignore:Layer .simple_rnn.* does not support masking")  # It does.
def test_mask_propagates_to_recurrent_layer():
    operations = [layers.Embedding(5, 3, mask_zero=True), layers.Dense(3, "relu")]
    original = perturb_weights(
        build_chain(*operations, layers.SimpleRNN(2, activation="relu"), shape=(None,))
    )
    assert [site.reason for site in kr.find_activations(original)] == [None, "recurrent"]
    assert_same_outputs(
        original, kr.replace_activations(original), np.float32([[1, 2, 0, 0], [3, 4, 1, 0]])
    )


def test_channel_axis_is_inferred():
    first = layers.ZeroPadding2D(data_format="channels_first")
    nested = keras.Sequential([layers.Dropout(0.1), layers.ReLU()])
    original = build_chain(
        first, nested, layers.Permute((2, 3, 1)), layers.ReLU(), shape=(3, None, None)
    )
    adapted = kr.replace_activations(original)
    actual = [
        (layer.axis, layer.get_parameters()["mix"].shape)
        for layer in find_learnable_layers(adapted).values()
    ]
    assert actual == [(1, (3,)), (-1, (3,))]


def test_gates_and_outputs_are_skipped_unless_named():
    x = inputs = keras.Input((4,))
    x = x * (layers.ReLU(6.0, name="hard_sigmoid")(x + 3) / 6)
    x = layers.Multiply()([layers.Dense(4, "relu", name="gated")(x), ops.sigmoid(x)])
    last = keras.Sequential([layers.ReLU(name="positive"), layers.Reshape((2, 2))])
    original = keras.Model(inputs, last(x))
    reasons = {
        site.name: site.reason for site in kr.find_activations(original) if site.kind != "op"
    }
    assert reasons == {
        "hard_sigmoid": "a gate",
        "gated": None,
        "positive": "an output of the model",
    }
    assert list(find_learnable_layers(kr.replace_activations(original, where="*"))) == [
        "gated_activation"
    ]
    assert list(find_learnable_layers(kr.replace_activations(original, where="positive"))) == [
        "positive"
    ]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("inner", ["middle/inner"]),
        ("middle/backbone/fused", ["middle/backbone/fused"]),
        ("backbone/f*", ["middle/backbone/fused"]),
        (re.compile("^middle/i"), ["middle/inner"]),
        (["inner", "fused"], ["middle/backbone/fused", "middle/inner"]),
        (lambda site: site.shape[-1] == 6, ["shared"]),
    ],
)
def test_where_selects_matching_sites(where, expected):
    original = build_nested_model()
    assert [s.path for s in kr.find_activations(original, where=where) if s.replaceable] == expected
    adapted = kr.replace_activations(original, where=where)
    assert len(find_learnable_layers(adapted)) == len(expected)
    assert_same_outputs(original, adapted, NESTED_MODEL_INPUT)


class Block(layers.Layer):
    def __init__(self, dense=None, **kwargs):
        super().__init__(**kwargs)
        self.dense = dense or layers.Dense(4)

    def build(self, shape):
        if not self.dense.built:
            self.dense.build(shape)

    def call(self, x):
        return ops.relu(self.dense(x))


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(4, "relu")

    def call(self, x):
        return self.dense(x)


def cube(x):
    return x**3


@pytest.mark.parametrize(
    "create_layer",
    [
        Block,
        Subclassed,
        lambda name: layers.Lambda(lambda x: ops.relu(x), name=name),
        lambda name: layers.TimeDistributed(layers.Dense(4, "relu"), name=name),
        lambda name: layers.Dense(4, cube, name=name),
        lambda name: layers.Activation("gelu", name=name),
    ],
)
def test_unsupported_site_warns_and_is_cloned(create_layer):
    original = perturb_weights(
        build_chain(create_layer(name="opaque"), layers.ReLU(name="plain"), shape=(2, 4))
    )
    with pytest.warns(UserWarning, match=r"1 activation site\(s\) were not replaced:[\s\S]*opaque"):
        adapted = kr.replace_activations(original)
    assert_same_outputs(original, adapted, random_normal((3, 2, 4)))
    assert list(find_learnable_layers(kr.replace_activations(original, where="plain"))) == ["plain"]


@pytest.mark.parametrize(
    ("name", "layer", "max_gap"),
    [("gelu", kr.PSwish, 0.03), ("relu", kr.GatedPASA, 0.15), ("relu", kr.RePSKU, 0.05)],
)
def test_inexact_replacement_is_fitted_and_reports_gap(name, layer, max_gap):
    original, x = build_chain(layers.Activation(name), shape=(1,)), np.linspace(-4, 4, 401)[:, None]
    with pytest.warns(UserWarning, match=f"{layer.__name__}, gap"):
        (fitted,) = find_learnable_layers(kr.replace_activations(original, layer)).values()
    gap, unfitted_gap = (
        np.abs(to_numpy(f(x)) - to_numpy(original.layers[1](x))).max() for f in (fitted, layer())
    )
    assert kr.find_activations(original, layer)[0].gap == pytest.approx(gap, abs=1e-5)
    assert gap < min(max_gap, unfitted_gap / 2)


def test_layer_instance_is_used_as_template():
    original = build_chain(layers.ReLU(6.0), layers.Dense(3, "relu"))
    adapted = kr.replace_activations(original, kr.RePSU(learn="mix", per_channel=False))
    actual = [
        (layer.learn, layer.per_channel, layer.max_value)
        for layer in find_learnable_layers(adapted).values()
    ]
    assert actual == [(("mix",), False, 6), (("mix",), False, None)]
    with pytest.warns(UserWarning, match="outputs have changed"):
        adapted = kr.replace_activations(original, kr.RePSU(mix=0.25))

    shifts = [layer.get_parameters()["shift"] for layer in find_learnable_layers(adapted).values()]
    assert [shift.tolist() for shift in shifts] == [[0] * 4, [0] * 3]  # Not fitted.


class CustomStepModel(keras.Model):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


class CustomStepAndInitModel(CustomStepModel):
    def __init__(self):
        graph = build_chain(layers.ReLU())
        super().__init__(graph.input, graph.output)


def test_custom_train_step_is_preserved_or_raises():
    graph = build_chain(layers.ReLU())
    assert isinstance(
        kr.replace_activations(CustomStepModel(graph.input, graph.output)), CustomStepModel
    )
    with pytest.raises(ValueError, match="would lose the `train_step`"):
        kr.replace_activations(CustomStepAndInitModel())


class SerializableBlock(Block):
    def get_config(self):
        return {"dense": keras.saving.serialize_keras_object(self.dense)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["dense"]))


def build_tied_model(cls):
    dense = layers.Dense(4)
    return build_chain(dense, layers.ReLU(), cls(dense))


@pytest.mark.parametrize(
    ("build_model", "options", "error_type", "message"),
    [
        (build_chain, {}, ValueError, "can be replaced. It has no activation sites"),
        (lambda: build_chain(layers.Activation("gelu")), {}, ValueError, "pass `layer=`"),
        (
            build_nested_model,
            {"where": ["inner", "typo"]},
            ValueError,
            "`where` must match one of.*'typo'",
        ),
        (build_nested_model, {"where": lambda site: False}, ValueError, "can be replaced"),
        (build_nested_model, {"where": 3}, TypeError, "`where` must contain names"),
        (build_nested_model, {"layer": "relu"}, TypeError, "`layer` must be one of"),
        (build_nested_model, {"layer": kr.BayesianRLayerNorm}, TypeError, "`layer` must be one of"),
        (Subclassed, {}, ValueError, "must be a Sequential or Functional"),
        (lambda: keras.Sequential([layers.ReLU()]), {}, ValueError, "must be built"),
        (lambda: "model.keras", {}, TypeError, "must be a Keras model"),
        (lambda: build_tied_model(SerializableBlock), {}, ValueError, "would untie it"),
        (lambda: build_tied_model(Block), {}, ValueError, "cannot be cloned"),
    ],
)
def test_invalid_arguments_raise(build_model, options, error_type, message):
    with pytest.raises(error_type, match=message):
        kr.replace_activations(build_model(), **options)


def test_site_list_prints_as_table():
    model = build_chain(layers.ReLU(6.0, name="[b]é*"), layers.Dense(3, "tanh", name="second"))
    assert str(kr.find_activations(model, where="[b]é*")).splitlines() == [
        "site    activation         kind   shape      becomes",
        "------  -----------------  -----  ---------  ----------------------",
        "[b]é*   relu(max_value=6)  layer  (None, 4)  RePSU",
        "second  tanh               fused  (None, 3)  stays: not a rectifier",
    ]
