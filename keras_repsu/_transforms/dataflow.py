"""Dataflow analysis across nested models: each tensor's channel axis and uses."""

from collections import defaultdict

import keras

from keras_repsu._compat import keras_graph
from keras_repsu._transforms import fixed_activations
from keras_repsu._types import Tensor

# With a single input tensor, these ops only rearrange or rescale its elements.
_PASS_THROUGH_OPS = (
    *("Reshape", "Flatten", "Squeeze", "ExpandDims", "Identity", "Cast", "Rescaling"),
    *("Multiply", "Divide", "TrueDivide"),
)


class Dataflow:
    """`calls` lists each call at any depth with its path. Nested models are inlined."""

    def __init__(self, model: keras.Model) -> None:
        self.calls: list[tuple[str, keras_graph.Call]] = []
        # Keyed by `id(tensor)`.
        self._channel_axes: dict[int, int] = {}
        self._aliases: dict[int, list[Tensor]] = defaultdict(list)
        self._uses: dict[int, set[str]] = defaultdict(set)
        self._bounded_tensor_ids: set[int] = set()
        self._visited_model_ids: set[int] = set()
        self._visit_model(model, "")
        for output in model.outputs:
            self._uses[id(output)].add("output")

    def get_channel_axis(self, x: Tensor) -> int:
        is_channels_first = (
            keras.config.image_data_format() == "channels_first" and len(x.shape) > 3
        )
        return self._channel_axes.get(id(x), 1 if is_channels_first else -1)

    def get_uses(self, x: Tensor) -> set[str]:
        """Returns a subset of "output", "gate" and "other"."""
        return self._uses[id(x)].union(*map(self.get_uses, self._aliases[id(x)]))

    def _visit_model(self, model: keras.Model, prefix: str) -> None:
        self._visited_model_ids.add(id(model))
        for call in keras_graph.list_calls(model):
            path = prefix + call.op.name
            if not keras_graph.is_graph(call.op):
                self.calls.append((path, call))
                self._record_call(call)
                continue
            for outer, inner in zip(call.inputs, call.op.inputs, strict=False):
                self._add_alias(outer, inner)
            if id(call.op) not in self._visited_model_ids:
                self._visit_model(call.op, f"{path}/")
            for inner, outer in zip(call.op.outputs, call.outputs, strict=True):
                self._add_alias(inner, outer)

    def _add_alias(self, source: Tensor, target: Tensor) -> None:
        self._aliases[id(source)].append(target)
        if id(source) in self._bounded_tensor_ids:
            self._bounded_tensor_ids.add(id(target))
        if id(source) in self._channel_axes and len(source.shape) == len(target.shape):
            self._channel_axes[id(target)] = self._channel_axes[id(source)]

    def _record_call(self, call: keras_graph.Call) -> None:
        op_name, activation = type(call.op).__name__, fixed_activations.identify_activation(call.op)
        is_linear = type(call.op) is keras.layers.Activation and activation is None
        if is_linear or (op_name in _PASS_THROUGH_OPS and len(call.inputs) == 1):
            self._add_alias(call.inputs[0], call.outputs[0])
        else:
            # A factor is a gate, unless the product already has a bounded factor.
            is_gate = op_name == "Multiply" and self._bounded_tensor_ids.isdisjoint(
                map(id, call.inputs)
            )
            for x in call.inputs:
                self._uses[id(x)].add("gate" if is_gate else "other")
        if activation and activation.name in fixed_activations.SATURATING_ACTIVATIONS:
            self._bounded_tensor_ids.add(id(call.outputs[0]))
        for y in call.outputs:
            if axis := self._infer_output_axis(call, len(y.shape)):
                self._channel_axes[id(y)] = -1 if axis == len(y.shape) - 1 else axis

    def _infer_output_axis(self, call: keras_graph.Call, rank: int) -> int | None:
        op = call.op
        if rank < 3 or isinstance(op, keras.layers.Dense | keras.layers.Embedding):
            return -1
        if isinstance(op, keras.layers.BatchNormalization):
            return int(op.axis)
        if getattr(op, "data_format", None):
            return 1 if op.data_format == "channels_first" else -1
        input_axes = [
            self._channel_axes[id(x)] for x in call.inputs if self._has_channel_axis(x, rank)
        ]
        if input_axes and isinstance(op, keras.layers.Permute):
            return int(op.dims.index(input_axes[0] % rank) + 1)
        return input_axes[0] if input_axes else None

    def _has_channel_axis(self, x: Tensor, rank: int) -> bool:
        return id(x) in self._channel_axes and len(x.shape) == rank
