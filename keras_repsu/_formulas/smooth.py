"""Swish and Mish with a sharpness (Atto, Galichet, Pastor and Méger, Eqs. 18 and 17)."""

from dataclasses import dataclass

from keras_repsu._execution import Formula
from keras_repsu._formulas.parameter import Parameter
from keras_repsu._types import Ops, Tensor, Tensors

PARAMETERS = (Parameter("sharpness", 1.0, is_positive=True),)


@dataclass(frozen=True)
class PSwishFormula(Formula):
    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        return x * ops.sigmoid(x * inputs["sharpness"])

    def get_tflite_variant(self) -> Formula:
        return self


@dataclass(frozen=True)
class PMishFormula(Formula):
    def compute(self, ops: Ops, x: Tensor, inputs: Tensors) -> Tensor:
        sharpness = inputs["sharpness"]
        return x * ops.tanh(ops.softplus(x * sharpness) * (1 / sharpness))

    def get_tflite_variant(self) -> Formula:
        return self
