"""The functional API: the layers' functions, without weights or running statistics."""

from keras_repsu.ops._functions import (
    bayesian_pasa,
    bayesian_r_layer_norm,
    gated_pasa,
    pasa,
    pmish,
    pswish,
    repsu,
)

__all__ = [
    "bayesian_pasa",
    "bayesian_r_layer_norm",
    "gated_pasa",
    "pasa",
    "pmish",
    "pswish",
    "repsu",
]
