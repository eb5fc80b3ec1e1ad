"""The interface between this package and the mathematics that it runs."""

from abc import ABC, abstractmethod
from typing import Any

from keras_repsu._types import Ops, Tensor, Tensors

MASK = "mask"
"""The name of the input that is 1 at the valid positions of `x` and 0 at the others."""


class Formula(ABC):
    """A function, written once against a namespace of ops. Its derivative is derived.

    Subclasses are frozen dataclasses: equal formulas share their trace and their compiled code.
    """

    @abstractmethod
    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Any:
        """Returns a tensor of the shape of `x`, or a dict of tensors.

        `x` has at least float32 precision. Each of `inputs` has its dtype, and broadcasts to it.
        """

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Formula")

    @property
    def specialization(self) -> tuple[str, float] | None:
        """An input that `compute` does not need while all of its elements equal the number."""
        return None

    def get_tflite_variant(self) -> Formula | None:
        """The same function without select and broadcast ops, if it is right with `TFLiteOps`."""
        return None


def drop_input(inputs: Tensors, name: str) -> Tensors:
    return {key: tensor for key, tensor in inputs.items() if key != name}
