"""Every layer under JAX's transforms. Those that need several devices are in `distributed`."""

import functools

import keras
import pytest

import keras_repsu as kr
from tests.execution import matrix
from tests.execution.matrix import TANGENT, UPSTREAM, X, parametrize_layers
from tests.paths import spy_on_kernels
from tests.utils import BACKEND, assert_close, require_backend

if BACKEND == "jax":
    import jax
    import jax.numpy as jnp

pytestmark = [require_backend("jax"), pytest.mark.usefixtures("no_size_thresholds")]


def get_function(layer, training=True):
    """Returns `(x, weights) -> (y, new state)`, and its arguments."""
    state = [variable.value for variable in layer.non_trainable_variables]

    def call(x, weights):
        return layer.stateless_call(weights, state, x, training=training)

    return call, (jnp.asarray(X), [variable.value for variable in layer.trainable_variables])


def run_step(function, x, weights):
    y, pull_back, state = jax.vjp(function, x, weights, has_aux=True)
    return y, *pull_back(jnp.asarray(UPSTREAM)), state


def get_first(tree):
    return jax.tree.map(lambda leaf: leaf[0], tree)


def add_leading_axis(tree):
    return jax.tree.map(lambda leaf: leaf[None], tree)


def serialize_and_load(function, *arguments, vjp_order=0):
    exported = jax.export.export(jax.jit(function))(*arguments)
    assert "callback" not in exported.mlir_module()
    return jax.export.deserialize(exported.serialize(vjp_order)).call


def step_eagerly(function, x, weights):
    return run_step(function, x, weights)


def step_under_jit(function, x, weights):
    return jax.jit(functools.partial(run_step, function))(x, weights)


def step_through_checkpoint(function, x, weights):
    return step_under_jit(jax.checkpoint(function), x, weights)


def step_through_scan(function, x, weights):
    def scan(x, weights):
        return get_first(jax.lax.scan(lambda _, x: (None, function(x, weights)), None, x[None])[1])

    return step_under_jit(scan, x, weights)


def step_through_vmap(function, x, weights):
    def mapped(*arguments):
        return get_first(jax.vmap(function)(*add_leading_axis(arguments)))

    return step_under_jit(mapped, x, weights)


def step_under_vmap(function, x, weights):
    mapped = jax.vmap(functools.partial(run_step, function), (0, None))
    return get_first(jax.jit(mapped)(jnp.stack([x, -x]), weights))


def step_exported(function, x, weights):
    return serialize_and_load(functools.partial(run_step, function), x, weights)(x, weights)


def step_through_export(function, x, weights):
    return run_step(serialize_and_load(function, x, weights, vjp_order=1), x, weights)


@parametrize_layers
@pytest.mark.parametrize(
    ("transform", "runs_kernel"),
    [
        (step_eagerly, True),
        (step_through_checkpoint, True),
        (step_through_scan, True),
        (step_through_vmap, False),
        (step_under_vmap, False),
        (step_exported, False),
        (step_through_export, False),
    ],
)
def test_transform_preserves_training_step(cls, transform, runs_kernel):
    def run(layer):
        function, arguments = get_function(layer)
        return transform(function, *arguments)

    matrix.check_step(run, cls, runs_kernel)


def differentiate_forward(function):
    def compute_tangent(x, weights):
        return jax.jvp(function, (x, weights), (TANGENT, jax.tree.map(jnp.ones_like, weights)))[1]

    return compute_tangent


def differentiate_reverse(function):
    def compute_loss(*arguments):
        return sum(jnp.sqrt(1 + leaf**2).mean() for leaf in jax.tree.leaves(function(*arguments)))

    return lambda *arguments: jax.tree.map(
        lambda g: 100 * g, jax.grad(compute_loss, (0, 1))(*arguments)
    )


@parametrize_layers
@pytest.mark.parametrize("inner", [differentiate_forward, differentiate_reverse])
@pytest.mark.parametrize("outer", [differentiate_forward, differentiate_reverse])
def test_second_derivative_equals_unfused(cls, inner, outer):
    def run(layer):
        function, arguments = get_function(layer)
        first_derivative = inner(lambda *arguments: function(*arguments)[0])
        return jax.jit(lambda *a: (first_derivative(*a), outer(first_derivative)(*a)))(*arguments)

    # The forward pass is a kernel wherever its output is used, and the statistics always are.
    is_stateful = hasattr(cls, "STATISTICS")
    matrix.check_against_unfused(run, cls, is_stateful or inner is differentiate_reverse, 2e-4)


@parametrize_layers
def test_forward_mode_equals_finite_differences(cls):
    function, (x, weights) = get_function(matrix.create_layer(cls), training=False)
    with kr.force_path("kernel"):
        tangent = jax.jit(
            lambda x: jax.jvp(lambda x: function(x, weights)[0], (x,), (TANGENT,))[1]
        )(x)
    assert_close(tangent, matrix.compute_directional_derivative(cls), 2e-5)


@parametrize_layers
def test_jacobians_over_weights_agree(cls):
    function, (x, weights) = get_function(matrix.create_layer(cls))

    def compute_sums(weights):  # `x` is not traced.
        return (function(x, weights)[0] * UPSTREAM).sum((1, 2, 3))

    forward, reverse = (jax.jit(f(compute_sums))(weights) for f in (jax.jacfwd, jax.jacrev))
    matrix.assert_trees_close(forward, reverse)
    matrix.assert_trees_close([j.sum(0) for j in forward], matrix.compute_plain_step(cls)[2])


@parametrize_layers
def test_traced_inference_has_only_standard_ops(cls):
    function, arguments = get_function(matrix.create_layer(cls), training=False)
    assert "keras_repsu" not in str(
        jax.make_jaxpr(functools.partial(run_step, function))(*arguments)
    )


@parametrize_layers
def test_sparse_input_equals_dense(cls):
    from jax.experimental import sparse

    layer, x = matrix.create_layer(cls), X * (X > 0.5)
    assert_close(layer(sparse.BCOO.fromdense(x)), layer(x), 0)


@parametrize_layers
def test_fit_runs_kernels(cls):
    weights = matrix.run_cell(matrix.fit_one_step, cls, runs_kernel=True)
    matrix.assert_trees_close(weights, matrix.compute_plain_fit(cls))


@pytest.mark.parametrize("cls", [kr.RePSU, kr.GatedPASA, kr.BayesianRLayerNorm])
@pytest.mark.parametrize("mode", matrix.REMAT_SCOPES)
def test_keras_remat_preserves_fit(cls, mode):
    matrix.check_keras_remat(cls, mode)


@pytest.mark.parametrize("mode", ["full", "larger_than"])
def test_statistics_inside_rematerialized_model_raise_like_batch_norm(mode):
    def fit_nested(cls):
        with keras.RematScope(mode, **matrix.REMAT_SCOPES[mode]):
            block = keras.Sequential([keras.Input(X.shape[1:]), cls()])
        matrix.fit_one_step(block)

    with pytest.raises(jax.errors.UnexpectedTracerError):
        fit_nested(keras.layers.BatchNormalization)
    with pytest.raises(ValueError, match="cannot train inside a layer or model that Keras remat"):
        fit_nested(kr.GatedPASA)


def test_non_trainable_weights_are_differentiable():
    def compute_gradients(layer):
        weights = [variable.value for variable in layer.trainable_variables]
        state = [variable.value for variable in layer.non_trainable_variables]
        state[3] = 1.5 * state[3]  # `power_start`
        return jax.grad(lambda s: layer.stateless_call(weights, s, X, training=True)[0].sum())(
            state
        )

    matrix.check_against_unfused(compute_gradients, kr.RePSU, runs_kernel=True)


def test_step_without_jit_equals_plain_step():
    function, arguments = get_function(matrix.create_layer(kr.GatedPASA))
    with jax.disable_jit(), spy_on_kernels() as kernel_calls:
        matrix.assert_trees_close(
            run_step(function, *arguments), matrix.compute_plain_step(kr.GatedPASA)
        )
    assert not kernel_calls.called
