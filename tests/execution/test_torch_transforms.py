"""Every layer under PyTorch's transforms. Process groups are in `distributed`."""

import functools
import io

import keras
import pytest

import keras_repsu as kr
from tests.execution import matrix
from tests.execution.matrix import TANGENT, UPSTREAM, X, parametrize_layers
from tests.utils import BACKEND, assert_close, require_backend, to_numpy

if BACKEND == "torch":
    import torch
    import torch.utils.checkpoint
    import torch.utils.flop_counter
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = [
    require_backend("torch"),
    # From forward-mode AD, and from compiling any of `keras.ops`.
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported"),
    pytest.mark.filterwarnings("ignore:Dynamo detected a call.*lru_cache.*dtypes.py"),
]


def call_training(layer, x):
    return layer(x, training=True)


def call_checkpointed(layer, x, use_reentrant=False):
    function = functools.partial(layer, training=True)
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=use_reentrant)


def run_step(layer, function=None):
    x = torch.tensor(X, requires_grad=True)
    y = function(x) if function else layer(x, training=True)
    y.backward(torch.tensor(UPSTREAM).to(y.dtype))
    gradients = [weight.value.grad for weight in layer.trainable_weights]
    return y, x.grad, gradients, matrix.read_state(layer)


def step_through_checkpoint(layer):
    return run_step(layer, functools.partial(call_checkpointed, layer))


def step_through_reentrant_checkpoint(layer):
    return run_step(layer, functools.partial(call_checkpointed, layer, use_reentrant=True))


def step_with_strided_tensors(layer):
    def call(x):
        strided = x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
        return layer(strided, training=True).transpose(1, 2).contiguous().transpose(1, 2)

    return run_step(layer, call)


def step_with_output_modified_in_place(layer):
    return run_step(layer, lambda x: layer(x, training=True).mul_(2).div_(2))


def step_under_autocast(layer):
    with torch.autocast("cpu", torch.bfloat16):
        return run_step(layer)


def step_with_saved_tensor_hooks(layer):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return run_step(layer)


def step_with_tensor_subclass(layer):
    class Subclass(torch.Tensor):
        pass

    def call(x):
        y = layer(x.as_subclass(Subclass), training=True)
        assert type(y) is Subclass
        return y.as_subclass(torch.Tensor)

    return run_step(layer, call)


def step_under_dispatch_mode(layer):
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        return run_step(layer)


def step_under_compile(layer):
    torch.compiler.reset()
    return run_step(
        layer,
        torch.compile(functools.partial(call_training, layer), backend="aot_eager", fullgraph=True),
    )


def get_function(layer, training=True):
    """Returns `(x, weights) -> (y, new state)`, and its arguments."""
    state = [variable.value for variable in layer.non_trainable_variables]

    def call(x, weights):
        return layer.stateless_call(weights, state, x, training=training)

    return call, (
        torch.tensor(X),
        [variable.value.detach() for variable in layer.trainable_variables],
    )


def run_functional_step(function, x, weights):
    y, pull_back, state = torch.func.vjp(function, x, weights, has_aux=True)
    return y, *pull_back(torch.tensor(UPSTREAM)), state


def step_under_vmap(layer):
    function, (x, weights) = get_function(layer)
    mapped = torch.vmap(functools.partial(run_functional_step, function), (0, None))
    results = mapped(torch.stack([x, -x]), weights)
    return torch.utils._pytree.tree_map(lambda leaf: leaf[0], results)


def step_as_fx_graph(layer):
    function, (x, weights) = get_function(layer)
    return make_fx(functools.partial(run_functional_step, function))(-x, weights)(x, weights)


@parametrize_layers
@pytest.mark.parametrize(
    ("transform", "runs_kernel"),
    [
        (run_step, True),
        (step_through_checkpoint, True),
        (step_through_reentrant_checkpoint, True),
        (step_with_strided_tensors, True),
        (step_with_output_modified_in_place, True),
        (step_under_autocast, True),
        (step_with_saved_tensor_hooks, True),
        (step_with_tensor_subclass, False),
        (step_under_dispatch_mode, False),
        (step_under_compile, False),
        (step_under_vmap, False),
        (step_as_fx_graph, False),
    ],
)
def test_transform_preserves_training_step(cls, transform, runs_kernel):
    matrix.check_step(transform, cls, runs_kernel)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_of_a_layer_called_twice_uses_each_calls_statistics(use_reentrant):
    def run(call):
        layer = matrix.create_layer(kr.GatedPASA)
        return run_step(layer, matrix.call_twice(layer, call))

    checkpointed = run(functools.partial(call_checkpointed, use_reentrant=use_reentrant))
    matrix.assert_trees_close(checkpointed, run(call_training))


def differentiate_forward(function):
    def compute_tangent(x, weights):
        tangents = torch.tensor(TANGENT), [torch.ones_like(weight) for weight in weights]
        return torch.func.jvp(function, (x, weights), tangents)[1]

    return compute_tangent


def compute_loss(result):
    return 100 * sum(
        (1 + leaf**2).sqrt().mean() for leaf in torch.utils._pytree.tree_leaves(result)
    )


def differentiate_reverse(function):
    return torch.func.grad(lambda *arguments: compute_loss(function(*arguments)), (0, 1))


@parametrize_layers
@pytest.mark.parametrize("inner", [differentiate_forward, differentiate_reverse])
@pytest.mark.parametrize("outer", [differentiate_forward, differentiate_reverse])
def test_functional_second_derivative_equals_unfused(cls, inner, outer):
    def run(layer):
        function, arguments = get_function(layer)
        return outer(inner(lambda *arguments: function(*arguments)[0]))(*arguments)

    matrix.check_against_unfused(run, cls, runs_kernel=False)


@parametrize_layers
def test_double_backward_equals_unfused(cls):
    def run(layer):
        sources = [torch.tensor(X, requires_grad=True), *(w.value for w in layer.trainable_weights)]
        loss = compute_loss(layer(sources[0], training=True))
        gradients = torch.autograd.grad(loss, sources, create_graph=True)
        return torch.autograd.grad(compute_loss(gradients), sources)

    matrix.check_against_unfused(run, cls, runs_kernel=True, tolerance=2e-4)


@parametrize_layers
def test_forward_mode_equals_finite_differences(cls):
    with forward_ad.dual_level():
        y = matrix.create_layer(cls)(forward_ad.make_dual(torch.tensor(X), torch.tensor(TANGENT)))
        assert_close(
            forward_ad.unpack_dual(y).tangent, matrix.compute_directional_derivative(cls), 2e-5
        )


@parametrize_layers
def test_batched_gradients_equal_plain_gradients(cls):
    layer, x = matrix.create_layer(cls), torch.tensor(X, requires_grad=True)
    sources = [x, *(weight.value for weight in layer.trainable_weights)]
    upstreams = torch.stack([torch.tensor(UPSTREAM), torch.tensor(TANGENT)])
    gradients = torch.autograd.grad(
        layer(x, training=True), sources, upstreams, is_grads_batched=True
    )
    matrix.assert_trees_close([g[0] for g in gradients], matrix.compute_plain_step(cls)[1:3])


@parametrize_layers
@pytest.mark.filterwarnings("ignore")
def test_exported_module_equals_layer(cls):
    layer, x, buffer = matrix.create_layer(cls), torch.tensor(X), io.BytesIO()
    torch.export.save(torch.export.export(layer, (-x,)), buffer)
    assert_close(torch.export.load(buffer).module()(x), layer(x))


@parametrize_layers
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_cast_module_equals_layer_with_rounded_weights(cls, dtype):
    dtype = getattr(torch, dtype)
    layer, control = matrix.create_layer(cls).to(dtype), matrix.create_layer(cls, fused=False)
    for weight in control.weights:
        weight.assign(weight.value.to(dtype).float())
    actual, expected = (run_step(each, each) for each in (layer, control))
    assert {gradient.dtype for gradient in actual[2]} == {dtype}
    matrix.assert_trees_close(actual[:2], expected[:2])
    matrix.assert_trees_close(actual[2], expected[2], max(2e-5, torch.finfo(dtype).eps))
    for name, value in layer.get_parameters().items():
        assert_close(value, control.get_parameters()[name], 1e-6)
    assert_close(layer(X, training=True), control(X, training=True))


@parametrize_layers
def test_inference_mode_equals_unfused(cls):
    layer = matrix.create_layer(cls)
    with torch.inference_mode():
        y = to_numpy(layer(X))
    assert_close(y, matrix.create_layer(cls, fused=False)(X))


@pytest.mark.parametrize("cls", [kr.RePSU, kr.GatedPASA, kr.BayesianRLayerNorm])
@pytest.mark.parametrize("mode", matrix.REMAT_SCOPES)
def test_keras_remat_preserves_fit(cls, mode):
    matrix.check_keras_remat(cls, mode)


def test_statistics_inside_rematerialized_model_update_once():
    with keras.RematScope("full"):
        block = keras.Sequential([keras.Input(X.shape[1:]), matrix.create_layer(kr.GatedPASA)])
    matrix.assert_trees_close(matrix.fit_one_step(block), matrix.compute_plain_fit(kr.GatedPASA))
