"""Aliases for the types that depend on the backend."""

from typing import Any

Tensor = Any
"""A tensor of the backend in use."""

Tensors = dict[str, Tensor]

Ops = Any
"""`keras.ops`, or a namespace with the same functions for a fused path."""

Shape = tuple[int | None, ...]
