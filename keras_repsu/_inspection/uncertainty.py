"""Builds a model that also scores each input's distribution shift, from its PASA layers."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_repsu._compat import keras_graph
from keras_repsu._execution import FLOAT_SCOPE
from keras_repsu._formulas.uncertainty import UncertaintyFormula
from keras_repsu._registration import register
from keras_repsu._types import Shape, Tensor
from keras_repsu._validation import get_channel_axes, get_spatial_axes
from keras_repsu.layers.pasa import PASAFamily

SCORES = ("local_variance", "entropy", "disagreement")


def uncertainty_model(
    model: keras.Model, score: str = "local_variance", maps: bool = False
) -> keras.Model:
    """Returns a model that computes the predictions and a score per sample in one forward pass.

    The score is the mean over the PASA layers. It detects noise, blur and a change of contrast.
    It is not a probability, and does not indicate whether a prediction is correct. Choose a
    threshold from the scores of clean validation data. The new model shares the layers of
    `model`, and supports saving and export.

    Args:
        model: A trained Sequential or Functional model with layers of the PASA family.
        score: `"local_variance"`, the deviation of a sample's local variance from the running
            local variance, both directly and as a fraction of its total variance; `"entropy"`, of
            the mixing weights; or `"disagreement"`, the branches' variance under those weights.
        maps: Whether to add `"map_<layer name>"` for each layer, with one value per position.
            For `"local_variance"` it is the local variance divided by the running one.

    Returns:
        A Keras model whose output is a dict of `"predictions"` and `"uncertainty"`, `(batch,)`.
    """
    keras_graph.validate_graph(model)
    if score not in SCORES:
        raise ValueError(f"`score` must be one of {SCORES}. Received: score={score!r}")
    replay, layer_scores = _UncertaintyModelBuilder(score).replay_graph(model)
    if not layer_scores:
        raise ValueError(
            "`model` must contain a layer of the PASA family, such as `GatedPASA`, outside any "
            f"custom layer, but '{model.name}' contains none."
        )
    scores = [entry.sample_scores for entry in layer_scores]
    # In int8 the mean would be clipped at the maximum score of the calibration data.
    average = keras.layers.Average(dtype="float32", name=FLOAT_SCOPE)
    mean = average(scores) if len(scores) > 1 else scores[0]
    outputs = {"predictions": replay.outputs, "uncertainty": mean}
    for name, _, score_map in layer_scores if maps else ():
        key = f"map_{name}"
        outputs[f"{key}_{len(outputs)}" if key in outputs else key] = score_map
    return keras.Model(replay.inputs, outputs, name=f"{model.name}_with_uncertainty")


@register
class UncertaintyTap(keras.layers.Layer):
    """Wraps a PASA layer, and returns its output, a score per sample and a score map.

    The class name and the attribute `layer` are part of the stored format.
    """

    def __init__(self, layer: PASAFamily, score: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer, self.score = layer, score

    def build(self, input_shape: Shape) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> list[Tensor]:
        y = self.layer(inputs, training=training, mask=mask)
        channel_axes = get_channel_axes(self.layer.axis, tuple(inputs.shape))
        formula = UncertaintyFormula(self.layer.FORMULA, self.score, channel_axes)
        with keras.name_scope(FLOAT_SCOPE):
            results = self.layer.evaluate_formula(formula, inputs, mask)
            return [y, *(ops.cast(results[key], "float32") for key in ("score", "map"))]

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Any:
        return None if previous_mask is None else [previous_mask, None, None]

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> list[Any]:
        spatial = get_spatial_axes(self.layer.axis, inputs.shape)
        shapes = [inputs.shape[:1], tuple(inputs.shape[axis] for axis in (0, *spatial))]
        score_specs = [keras.KerasTensor(shape, "float32") for shape in shapes]
        return [self.layer.compute_output_spec(inputs), *score_specs]

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return super().get_config() | {"layer": layer, "score": self.score}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> UncertaintyTap:
        return cls(**config | {"layer": keras.saving.deserialize_keras_object(config["layer"])})


class _LayerScores(NamedTuple):
    layer_name: str
    sample_scores: Tensor
    score_map: Tensor


class _UncertaintyModelBuilder:
    def __init__(self, score: str) -> None:
        self.score = score
        self.wrappers: dict[int, tuple[keras.Layer, list[str]]] = {}

    def replay_graph(
        self, model: keras.Model
    ) -> tuple[keras_graph.GraphReplay, list[_LayerScores]]:
        layer_scores: list[_LayerScores] = []

        def run_call(call: keras_graph.Call, /, *args: Any, **kwargs: Any) -> Any:
            wrapper, layer_names = self._wrap_op(call.op)
            outputs = keras.tree.flatten(wrapper(*args, **kwargs))
            scores = outputs[len(call.outputs) :]
            layer_scores.extend(
                map(_LayerScores, layer_names, scores[::2], scores[1::2], strict=True)
            )
            return outputs[: len(call.outputs)]

        return keras_graph.GraphReplay(model, run_call), layer_scores

    def _wrap_op(self, op: Any) -> tuple[Any, list[str]]:
        """Returns a wrapper and its PASA layers' names. It appends a score and a map per name."""
        if id(op) not in self.wrappers:
            wrapper, layer_names = op, []
            if isinstance(op, PASAFamily):
                options = {"name": op.name, "dtype": op.dtype_policy}
                wrapper, layer_names = UncertaintyTap(op, self.score, **options), [op.name]
            elif keras_graph.is_graph(op):
                replay, layer_scores = self.replay_graph(op)
                if layer_scores:
                    scores = [(entry.sample_scores, entry.score_map) for entry in layer_scores]
                    outputs = keras.tree.flatten([replay.outputs, scores])
                    wrapper = keras.Model(replay.inputs, outputs, name=op.name)
                    layer_names = [entry.layer_name for entry in layer_scores]
            self.wrappers[id(op)] = wrapper, layer_names
        return self.wrappers[id(op)]
