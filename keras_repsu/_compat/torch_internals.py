"""PyTorch's private and experimental APIs."""

import sys
from collections.abc import Callable
from typing import Any

from keras_repsu._compat.fallback import UPSTREAM_ERRORS, fall_back_to, iterate_callers


@fall_back_to(True)
def is_transformed() -> bool:
    """Whether a `torch.func` transform, a dispatch mode or forward-mode AD is active."""
    import torch

    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


@fall_back_to(True)
def is_batched(gradient: Any) -> bool:
    """Whether it comes from `torch.autograd.grad(..., is_grads_batched=True)`."""
    import torch

    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_in_backward_pass() -> bool:
    import torch

    try:
        return torch._C._current_graph_task_id() != -1
    except UPSTREAM_ERRORS:
        return any(name.endswith(("backward", "recompute_fn")) for _, name in iterate_callers())


def compile_with_dynamic_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    compiled = torch.compile(function, dynamic=True)
    try:  # Only sizes may be symbolic: with symbolic axes, `axis in axes` is silently false.
        return torch._dynamo.config.patch(specialize_int=True, specialize_float=True)(compiled)
    except UPSTREAM_ERRORS:
        return function


@fall_back_to(RuntimeError)
def get_compiler_errors() -> Any:
    """What `torch.compile` raises without a C++ compiler, without Triton, or on an old GPU."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def is_dtensor(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def get_local_samples(tensor: Any, like: Any) -> Any:
    """The whole samples of `tensor` that this rank holds a part of in the DTensor `like`."""
    from torch.distributed.tensor import DTensor, Replicate

    if tensor is None:
        return None
    mesh = like.device_mesh
    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    placements = [p if p.is_shard(0) else Replicate() for p in like.placements]
    return tensor.detach().redistribute(mesh, placements).to_local()


def get_data_parallel_groups(x: Any) -> list[Any]:
    """The process groups over which the batch of the current forward pass is split."""
    import torch

    if is_dtensor(x):
        placements = enumerate(x.placements)
        return [x.device_mesh.get_group(axis) for axis, p in placements if p.is_shard(0)]
    # No fallback: replicas whose statistics silently diverge would be a wrong result.
    module = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return [] if module is None else [module.process_group]
