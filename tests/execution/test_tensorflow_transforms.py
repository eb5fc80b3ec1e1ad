"""Every layer under TensorFlow's transforms. Strategies are in `distributed`."""

import functools

import keras
import numpy as np
import pytest

import keras_repsu as kr
from examples.custom_activation import Snake
from tests.execution import matrix
from tests.execution.matrix import TANGENT, UPSTREAM, X, parametrize_layers
from tests.paths import spy_on_kernels
from tests.utils import BACKEND, LAYERS, assert_close, require_backend, run_python

if BACKEND == "tensorflow":
    import tensorflow as tf

pytestmark = [require_backend("tensorflow"), pytest.mark.usefixtures("no_size_thresholds")]


def trace(function, **options):
    return tf.function(function, autograph=False, **options)


def call_training(layer, x):
    return layer(x, training=True)


def call_recomputed(layer, x):
    return tf.recompute_grad(lambda x: layer(x, training=True))(x)


def get_sources(layer, x):
    return [x, *(weight.value for weight in layer.trainable_weights)]


def run_step(layer, function=None):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x) if function else layer(x, training=True)
    dx, *gradients = tape.gradient(y, get_sources(layer, x), tf.constant(UPSTREAM))
    return y, dx, gradients, [tf.identity(weight.value) for weight in layer.non_trainable_weights]


def step_in_graph(layer):
    return trace(lambda: run_step(layer))()


def step_in_xla(layer):
    return trace(lambda: run_step(layer), jit_compile=True)()


def step_through_graph(layer):
    return run_step(layer, trace(functools.partial(call_training, layer)))


def step_through_recomputation(layer):
    return run_step(layer, functools.partial(call_recomputed, layer))


def step_through_recomputation_in_graph(layer):
    return trace(lambda: step_through_recomputation(layer))()


@parametrize_layers
@pytest.mark.parametrize(
    ("transform", "runs_kernel"),
    [
        (run_step, True),
        (step_in_graph, False),
        (step_in_xla, False),
        (step_through_graph, False),
        (step_through_recomputation, True),
        (step_through_recomputation_in_graph, False),
    ],
)
def test_transform_preserves_training_step(cls, transform, runs_kernel):
    matrix.check_step(transform, cls, runs_kernel)


@pytest.mark.parametrize("wrap", [lambda function: function, trace], ids=["eager", "graph"])
def test_recomputation_of_a_layer_called_twice_uses_each_calls_statistics(wrap):
    def run(call):
        layer = matrix.create_layer(kr.GatedPASA)
        return wrap(lambda: run_step(layer, matrix.call_twice(layer, call)))()

    matrix.assert_trees_close(run(call_recomputed), run(call_training))


def differentiate_forward(function):
    def compute_tangent(*sources):
        tangents = [tf.constant(TANGENT), *map(tf.ones_like, sources[1:])]
        with tf.autodiff.ForwardAccumulator(list(sources), tangents) as accumulator:
            result = function(*sources)
        return accumulator.jvp(result, "zero")

    return compute_tangent


def differentiate_reverse(function):
    def compute_gradients(*sources):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = tf.nest.flatten(function(*sources))
            loss = 100 * sum(tf.reduce_mean(tf.sqrt(1 + y * y)) for y in results)
        return tape.gradient(loss, sources, unconnected_gradients="zero")

    return compute_gradients


@parametrize_layers
@pytest.mark.parametrize("inner", [differentiate_forward, differentiate_reverse])
@pytest.mark.parametrize("outer", [differentiate_forward, differentiate_reverse])
def test_second_derivative_equals_unfused(cls, inner, outer):
    def run(layer):  # With tensors as weights: nested accumulators cannot watch any variable.
        state = [tf.identity(weight.value) for weight in layer.non_trainable_weights]

        def call(x, *weights):
            return layer.stateless_call(weights, state, x, training=True)[0]

        return outer(inner(call))(*map(tf.identity, get_sources(layer, X)))

    is_reverse_only = inner is outer is differentiate_reverse
    matrix.check_against_unfused(run, cls, is_reverse_only or hasattr(cls, "STATISTICS"), 2e-4)


@parametrize_layers
def test_forward_mode_equals_finite_differences(cls):
    layer, x = matrix.create_layer(cls), tf.constant(X)
    with tf.autodiff.ForwardAccumulator(x, tf.constant(TANGENT)) as accumulator:
        y = layer(x)
    assert_close(accumulator.jvp(y), matrix.compute_directional_derivative(cls), 2e-5)


@parametrize_layers
def test_tangent_on_the_upstream_gradient(cls):
    layer, x, upstream = matrix.create_layer(cls), tf.constant(X), tf.zeros(X.shape)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    with tf.autodiff.ForwardAccumulator(upstream, tf.constant(UPSTREAM)) as accumulator:
        dx = tape.gradient(y, x, upstream)
    matrix.assert_trees_close(accumulator.jvp(dx), matrix.compute_plain_step(cls)[1])


@parametrize_layers
def test_jacobian_equals_plain_gradients(cls):
    layer, x = matrix.create_layer(cls), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        sums = tf.reduce_sum(layer(x, training=True) * UPSTREAM, (1, 2, 3))
    jacobians = [tf.reduce_sum(j, 0) for j in tape.jacobian(sums, get_sources(layer, x))]
    matrix.assert_trees_close(jacobians, matrix.compute_plain_step(cls)[1:3])


def test_watched_non_trainable_weights_are_differentiable():
    def compute_gradients(layer):
        sources = [weight.value for weight in layer.non_trainable_weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = layer(X)
        return tape.gradient(y, sources)

    matrix.check_against_unfused(compute_gradients, kr.PMish, runs_kernel=True)


@parametrize_layers
def test_vectorized_map_equals_loop(cls):
    layer, batches = matrix.create_layer(cls), tf.stack([X, -X])
    assert_close(tf.vectorized_map(layer, batches), tf.stack([layer(x) for x in batches]))


@parametrize_layers
@pytest.mark.parametrize("training", [False, True])
def test_ragged_input_equals_masked_padding(cls, training):
    lengths = [3, 1, 0, 2]
    mask = tf.sequence_mask(lengths)
    dense_layer, ragged_layer = matrix.create_layer(cls), matrix.create_layer(cls)
    uses_mask = hasattr(cls, "STATISTICS") or cls in (kr.BayesianRLayerNorm, kr.AdaptiveActivation)
    expected = dense_layer(X, training=training, **{"mask": mask} if uses_mask else {})
    y = ragged_layer(tf.RaggedTensor.from_tensor(X, lengths), training=training)
    assert y.row_lengths().numpy().tolist() == lengths
    assert_close(y.flat_values, expected[mask])
    matrix.assert_trees_close(matrix.read_state(ragged_layer), matrix.read_state(dense_layer))


def test_ragged_input_trains_in_a_functional_model():
    inputs = keras.Input((None, 4), ragged=True)
    layer = kr.RePSKU()
    model = keras.Model(inputs, layer(inputs))
    assert model.output.ragged
    x = tf.RaggedTensor.from_tensor(X[:, 0], [3, 1, 5, 2])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x, training=True))
    with tf.GradientTape() as flat_tape:
        flat_loss = tf.reduce_sum(layer(x.flat_values))
    weights = layer.trainable_weights
    matrix.assert_trees_close(tape.gradient(loss, weights), flat_tape.gradient(flat_loss, weights))
    assert_close(kr.ops.pswish(x).flat_values, kr.ops.pswish(x.flat_values), 0)


@parametrize_layers
def test_sparse_and_variable_inputs_equal_dense(cls):
    layer, x = matrix.create_layer(cls), X * (X > 0.5)
    assert_close(layer(tf.sparse.from_dense(x)), layer(x), 0)
    assert_close(layer(tf.Variable(x)), layer(x), 0)


@parametrize_layers
@pytest.mark.parametrize(
    ("options", "runs_kernel"),
    [({}, True), ({"steps_per_execution": 2}, True), ({"jit_compile": True}, False)],
)
def test_fit_equals_unfused(cls, options, runs_kernel):
    weights = matrix.run_cell(lambda layer: matrix.fit_one_step(layer, **options), cls, runs_kernel)
    matrix.assert_trees_close(weights, matrix.compute_plain_fit(cls))


class SymbolicPenaltyModel(keras.Model):
    """Takes a second derivative in `fit` with `tf.gradients`, so no tape is ever active."""

    def train_step(self, data):
        x, weights = data[0], [weight.value for weight in self.trainable_weights]
        (dx,) = tf.gradients(tf.sin(self(x, training=True)), x)
        gradients = tf.gradients(tf.reduce_mean(dx * dx), weights, unconnected_gradients="zero")
        self.optimizer.apply(gradients, self.trainable_weights)
        return {}


@parametrize_layers
def test_symbolic_second_derivative_in_fit_equals_unfused(cls):
    run = functools.partial(matrix.fit_one_step, model_class=SymbolicPenaltyModel)
    matrix.check_against_unfused(run, cls, runs_kernel=True)


@pytest.mark.parametrize("cls", [kr.RePSU, kr.GatedPASA, kr.BayesianRLayerNorm])
@pytest.mark.parametrize("mode", matrix.REMAT_SCOPES)
def test_keras_remat_preserves_fit_where_it_supports_stock_layers(cls, mode):
    try:
        matrix.check_keras_remat(cls, mode)
    except ValueError as error:
        with keras.RematScope(mode, **matrix.REMAT_SCOPES[mode]):
            control = keras.layers.Dropout(0.0, name="tested")
        with pytest.raises(ValueError, match="keywords arguments only when eager"):
            matrix.fit_one_step(control)
        assert "keywords arguments only when eager" in str(error)  # noqa: PT017


LOAD_SCRIPT = """
import sys, numpy, tensorflow as tf
module = tf.saved_model.load(sys.argv[1])
numpy.savez(sys.argv[2], *tf.nest.flatten(module.train()))
assert "keras_repsu" not in sys.modules
"""


def create_module(layers, function):
    module = tf.Module()
    module.weights = [weight.value for layer in layers for weight in layer.weights]
    module.train = function
    return module


def test_saved_training_function_runs_in_another_process(tmp_path):
    classes = [*LAYERS, Snake]
    layers = [matrix.create_layer(cls) for cls in classes]
    step = trace(lambda: [run_step(layer) for layer in layers], input_signature=[])
    tf.saved_model.save(create_module(layers, step), tmp_path / "model")
    run_python("-c", LOAD_SCRIPT, tmp_path / "model", tmp_path / "results.npz")
    with np.load(tmp_path / "results.npz") as results:
        matrix.assert_trees_close(
            list(results.values()), list(map(matrix.compute_plain_step, classes))
        )


def test_function_traced_inside_fit_has_no_callback():
    layer = matrix.create_layer(kr.GatedPASA)
    inner_function = trace(functools.partial(call_training, layer))
    wrapper = keras.layers.Lambda(inner_function, lambda shape: shape)
    with spy_on_kernels() as kernel_calls:
        matrix.fit_one_step(wrapper)
    assert inner_function.experimental_get_tracing_count()
    assert not kernel_calls.called


def test_function_named_like_the_keras_step_has_no_callback():
    layer = matrix.create_layer(kr.GatedPASA)

    def one_step_on_data():
        return run_step(layer)

    assert "PyFunc" not in str(trace(one_step_on_data).get_concrete_function().graph.as_graph_def())


def test_forced_kernel_graph_refuses_to_be_saved(tmp_path):
    layer = matrix.create_layer(kr.RePSU)
    step = trace(lambda: run_step(layer), input_signature=[])
    with kr.force_path("kernel"), pytest.raises(ValueError, match="cannot run in another process"):
        tf.saved_model.save(create_module([layer], step), tmp_path)
