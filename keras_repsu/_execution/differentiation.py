"""Reverse-mode differentiation of a traced list of ops."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from keras_repsu._execution.derivatives import DERIVATIVES
from keras_repsu._execution.program import SHAPE_OPS
from keras_repsu._execution.tracing import Symbol, Tracer

_STRUCTURAL_DERIVATIVES: dict[str, tuple[Callable[..., Symbol] | None, ...]] = {
    "broadcast_like": (lambda ops, g, y, x, like: g, None),
    "sum_over": (lambda ops, g, y, x, axes: ops.broadcast_like(g, x),),
    # Elements from past the border have a weight of zero, and so a gradient of zero.
    "shift": (lambda ops, g, y, x, axis, offset: ops.shift(g, axis, -offset),),
    **dict.fromkeys(SHAPE_OPS, (None,)),
    **dict.fromkeys(("input", "constant"), ()),
}
_RULES = DERIVATIVES | _STRUCTURAL_DERIVATIVES


def differentiate(output: Symbol, upstream: Symbol, sources: Sequence[Symbol]) -> list[Symbol]:
    """Records the ops that turn the gradient of `output` into those of the `sources`."""
    tracer = output.tracer
    dependent_indices = _find_dependents(tracer, sources)
    terms: dict[int, list[Symbol]] = defaultdict(list, {output.index: [upstream]})
    for index in sorted(dependent_indices, reverse=True):
        result = Symbol(tracer, index)
        if not terms[index] or not result.operands:
            continue
        # `c` and `1 - c` then share one sum, and their terms cancel before it is rounded.
        is_deferred = not result.node.is_full and _adds_constant(result)
        is_broadcasting = sum(not operand.is_constant for operand in result.operands) > 1
        for gradient in terms[index] if is_deferred else [_sum_terms(terms[index], result)]:
            for operand, rule in zip(result.operands, _RULES[result.node.op], strict=True):
                if rule and operand.index in dependent_indices:
                    term = rule(tracer, gradient, result, *result.operands, *result.node.attributes)
                    if is_broadcasting and not result.node.is_full:
                        term = tracer.sum_like(term, operand)
                    terms[operand.index].append(term)
    return [_sum_terms(terms[source.index], source) for source in sources]


def _find_dependents(tracer: Tracer, sources: Sequence[Symbol]) -> set[int]:
    indices = {source.index for source in sources}
    for index, node in enumerate(tracer.nodes):
        rules = zip(node.operands, _RULES[node.op], strict=True)
        if any(rule and operand in indices for operand, rule in rules):
            indices.add(index)
    return indices


def _adds_constant(result: Symbol) -> bool:
    return result.node.op in ("add", "subtract") and any(x.is_constant for x in result.operands)


def _sum_terms(terms: list[Symbol], target: Symbol) -> Symbol:
    """The gradient of `target`. The terms of the shape of `x` are reduced together."""
    if not terms:
        return target.tracer.zeros_like(target)
    if not target.node.is_full and (full_terms := [term for term in terms if term.node.is_full]):
        terms = [term for term in terms if not term.node.is_full]
        terms.append(target.tracer.sum_like(_add_terms(full_terms), target))
    return _add_terms(terms)


def _add_terms(terms: list[Symbol]) -> Symbol:
    """Adds `g * a` and `g * b` as `g * (a + b)`.

    That is shorter, and is exactly zero where `a == -b`. A fused multiply-add would leave the
    rounding error of one product there, for a large input to amplify.
    """
    groups: dict[int, list[tuple[Symbol, Symbol]]] = defaultdict(list)
    addends = []
    for term in terms:
        is_negated = term.node.op == "negative"
        product = term.operands[0] if is_negated else term
        if product.node.op == "multiply":
            factor, partial = product.operands
            groups[factor.index].append((term, -partial if is_negated else partial))
        else:
            addends.append(term)
    for index, group in groups.items():
        grouped_terms, partials = zip(*group, strict=True)
        factored = Symbol(terms[0].tracer, index) * functools.reduce(operator.add, partials)
        addends.append(factored if len(group) > 1 else grouped_terms[0])
    return functools.reduce(operator.add, addends)
