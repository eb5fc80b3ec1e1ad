"""JAX's private and experimental APIs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_repsu._compat.fallback import fall_back_to, iterate_callers


class LoweringTarget(NamedTuple):
    """What a program is lowered for. The defaults permit no host callback."""

    is_cpu: bool = False
    is_distributed: bool = True
    is_export: bool = True
    # `(callback, output_types)` to a JAX function that calls `callback` with XLA's own buffers.
    create_callback: Any = None


@fall_back_to(None)
def define_primitive(
    name: str,
    compute: Callable[..., Sequence[Any]],
    get_output_types: Callable[..., Sequence[Any]],
    lower: Callable[..., Sequence[Any]] | None = None,
    transpose: Callable[..., Sequence[Any]] | None = None,
) -> Callable[..., Any] | None:
    """Returns the `bind` of a primitive that `jvp` and `vmap` replace with the ops of `compute`.

    Args:
        name: Its name in a jaxpr.
        compute: `(*operands, **parameters)` to its outputs, in standard ops.
        get_output_types: The same function of abstract values.
        lower: Takes a `LoweringTarget` first, and replaces `compute` in the lowered program.
        transpose: Takes the outputs' cotangents first, and returns those of the operands.
    """
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    lower_function, instantiate_zeros = mlir.lower_fun, ad.instantiate_zeros

    def evaluate_types(*types: Any, **parameters: Any) -> list[Any]:
        return [type_.update(weak_type=False) for type_ in get_output_types(*types, **parameters)]

    def differentiate(operands: Any, tangents: Any, **parameters: Any) -> Any:
        function = functools.partial(compute, **parameters)
        return jax.jvp(function, tuple(operands), tuple(map(instantiate_zeros, tangents)))

    def vectorize(operands: Any, axes: Any, **parameters: Any) -> Any:
        outputs = jax.vmap(functools.partial(compute, **parameters), tuple(axes))(*operands)
        return outputs, (0,) * len(outputs)

    def emit(context: Any, *operands: Any, **parameters: Any) -> Any:
        function = functools.partial(lower, _describe_target(context)) if lower else compute
        return lower_function(function, multiple_results=True)(context, *operands, **parameters)

    def transpose_nonzero(cotangents: Any, *operands: Any, **parameters: Any) -> Any:
        assert transpose
        return transpose(list(map(instantiate_zeros, cotangents)), *operands, **parameters)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(compute)
    primitive.def_abstract_eval(evaluate_types)
    ad.primitive_jvps[primitive] = differentiate
    batching.primitive_batchers[primitive] = vectorize
    mlir.register_lowering(primitive, emit)
    if transpose:
        ad.primitive_transposes[primitive] = transpose_nonzero
    return primitive.bind


@fall_back_to(LoweringTarget())
def _describe_target(context: Any) -> LoweringTarget:
    from jax.experimental.buffer_callback import buffer_callback

    module = context.module_context
    return LoweringTarget(
        is_cpu=tuple(module.platforms) == ("cpu",),
        is_distributed=module.axis_context.num_devices > 1,
        is_export=module.lowering_parameters.for_export,
        create_callback=buffer_callback,
    )


@fall_back_to(frozenset())
def get_varying_axes(x: Any) -> frozenset[Any]:
    """The mesh axes along which `x` differs between devices, inside a checked `shard_map`."""
    import jax

    return jax.typeof(x).manual_axis_type.varying


def is_in_keras_checkpoint() -> bool:
    """Whether a Keras layer has wrapped the current call in `jax.checkpoint`."""
    modules = (module for module, _ in iterate_callers())
    outer_modules = itertools.dropwhile(lambda module: module != "jax._src.ad_checkpoint", modules)
    caller = next((module for module in outer_modules if not module.startswith("jax.")), "")
    return caller.startswith("keras.")
