"""Every layer under JAX's kinds of sharding. `test_replicas.py` runs it with four devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import keras_repsu as kr
from tests.execution import matrix
from tests.execution.matrix import UPSTREAM, X, parametrize_layers


@pytest.fixture(autouse=True)
def no_size_thresholds(monkeypatch):
    matrix.remove_size_thresholds(monkeypatch)


def get_arguments(layer):
    groups = layer.trainable_variables, layer.non_trainable_variables
    return *([variable.value for variable in group] for group in groups), X, UPSTREAM


def run_step(layer, weights, state, x, upstream):
    def call(x, weights):
        return layer.stateless_call(weights, state, x, training=True)

    y, pull_back, state = jax.vjp(call, x, weights, has_aux=True)
    return y, *pull_back(upstream), state


def step_on_mesh(layer, axis_type):
    """The batch and the channels are both sharded."""
    weights, state, *tensors = get_arguments(layer)
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "model"), (axis_type,) * 2)):
        tensors = jax.device_put(tensors, P("batch", None, None, "model"))
        variables = jax.device_put((weights, state), P())
        return jax.jit(functools.partial(run_step, layer))(*variables, *tensors)


def step_on_auto_mesh(layer):
    return step_on_mesh(layer, AxisType.Auto)


def step_on_explicit_mesh(layer):
    return step_on_mesh(layer, AxisType.Explicit)


def run_replica_step(layer, *arguments):
    y, dx, gradients, state = run_step(layer, *arguments)
    return y, dx, jax.lax.psum(gradients, "batch"), state


def step_in_shard_map(layer, check_vma=True):
    mesh = jax.make_mesh((2, 2), ("batch", "unused"), (AxisType.Auto,) * 2)
    step = jax.shard_map(
        # With checked types, the gradient of a replicated weight is already summed.
        functools.partial(run_step if check_vma else run_replica_step, layer),
        mesh=mesh,
        in_specs=(P(), P(), P("batch"), P("batch")),
        out_specs=(P("batch"), P("batch"), P(), P()),
        check_vma=check_vma,
    )
    return jax.jit(step)(*get_arguments(layer))


def step_in_unchecked_shard_map(layer):
    return step_in_shard_map(layer, check_vma=False)


def step_in_pmap(layer):
    weights, state, *tensors = get_arguments(layer)
    replicated = jax.tree.map(lambda leaf: np.stack([leaf] * 2), (weights, state))
    shards = (np.stack(np.split(tensor, 2)) for tensor in tensors)
    y, dx, *results = jax.pmap(functools.partial(run_replica_step, layer), "batch")(
        *replicated, *shards
    )
    return (
        np.concatenate(y),
        np.concatenate(dx),
        jax.tree.map(lambda leaf: np.asarray(leaf)[1], results),
    )


@parametrize_layers
@pytest.mark.parametrize(
    "transform",
    [
        step_on_auto_mesh,
        step_on_explicit_mesh,
        step_in_shard_map,
        step_in_unchecked_shard_map,
        step_in_pmap,
    ],
)
def test_sharding_preserves_training_step(cls, transform):
    matrix.check_step(transform, cls, runs_kernel=False)


def map_with_shard_map(function):
    mesh, spec = jax.make_mesh((2,), ("model",), (AxisType.Auto,)), P("model")
    return jax.jit(jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec))


@pytest.mark.parametrize("map_models", [jax.pmap, map_with_shard_map, jax.vmap])
def test_independent_models_keep_their_own_statistics(map_models):
    layer = matrix.create_layer(kr.GatedPASA)
    first = get_arguments(layer)
    second = [-weight for weight in first[0]], first[1], 3 * X, UPSTREAM
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), first, second)
    results = map_models(functools.partial(run_step, layer))(*stacked)
    for index, arguments in enumerate((first, second)):
        actual = jax.tree.map(lambda leaf, index=index: np.asarray(leaf)[index], results)
        matrix.assert_trees_close(actual, run_step(layer, *jax.tree.map(jnp.asarray, arguments)))


def test_unsharded_step_runs_kernels_beside_other_devices():
    matrix.check_step(
        lambda layer: run_step(layer, *get_arguments(layer)), kr.RePSU, runs_kernel=True
    )
