"""Learnable activation layers for Keras 3, on TensorFlow, JAX and PyTorch."""

from keras_repsu import ops
from keras_repsu._execution.debugging import force_path, record_paths
from keras_repsu._export.api import export
from keras_repsu._formulas.parameter import Parameter
from keras_repsu._inspection.comparison import compare_activations
from keras_repsu._inspection.comparison_report import ActivationComparison
from keras_repsu._inspection.curves import plot_activations
from keras_repsu._inspection.history import ActivationHistory
from keras_repsu._inspection.summary import summary
from keras_repsu._inspection.uncertainty import uncertainty_model
from keras_repsu._transforms.activation_search import find_activations
from keras_repsu._transforms.freezing import train_only_activations
from keras_repsu._transforms.replacement import replace_activations
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.adaptive import AdaptiveActivation
from keras_repsu.layers.norm import BayesianRLayerNorm
from keras_repsu.layers.pasa import PASA, BayesianPASA, GatedPASA
from keras_repsu.layers.repsu import RePSHU, RePSKU, RePSU
from keras_repsu.layers.smooth import PMish, PSwish

__version__ = "0.1.0"

__all__ = [
    "PASA",
    "ActivationComparison",
    "ActivationHistory",
    "AdaptiveActivation",
    "BayesianPASA",
    "BayesianRLayerNorm",
    "GatedPASA",
    "LearnableActivation",
    "PMish",
    "PSwish",
    "Parameter",
    "RePSHU",
    "RePSKU",
    "RePSU",
    "compare_activations",
    "export",
    "find_activations",
    "force_path",
    "ops",
    "plot_activations",
    "record_paths",
    "replace_activations",
    "summary",
    "train_only_activations",
    "uncertainty_model",
]
