"""Plots each activation's curves over the histogram of its inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_repsu._inspection.figures import create_subplots
from keras_repsu._inspection.layer_search import find_layers
from keras_repsu._name_matching import NamePatterns
from keras_repsu._types import Tensor
from keras_repsu.layers.activation import LearnableActivation
from keras_repsu.layers.pasa import PASAFamily

_MAX_CHANNELS = 1024
_MAX_ELEMENTS_PER_BATCH = 20_000
_BATCH_SIZE = 32
_BRANCH_NAMES = ("sigmoid", "soft-linear", "noise")


def plot_activations(
    model: keras.Layer, sample: Any = None, where: NamePatterns | None = None
) -> Any:
    """Plots each learnable activation's curves, and each PASA layer's mixing weights.

    The solid line is the median over channels, the bands cover 50% and 90% of the channels, and
    the dashed line is the initial function. It does not modify `model`.

    Args:
        model: Any Keras model that contains learnable activations.
        sample: Inputs of the model, as arrays. If set, each layer's inputs are plotted as a
            histogram and determine the x range.
        where: The layers to plot: names, paths, globs or compiled regexes.

    Returns:
        A Matplotlib figure.
    """
    layers = find_layers(model, LearnableActivation, where)
    titles = []
    for path, layer in layers.items():
        titles.append(f"{path.rpartition('/')[2]}: {type(layer).__name__}")
        titles += ["its mixing weights"] if isinstance(layer, PASAFamily) else []
    inputs = {} if sample is None else _record_inputs(model, layers.values(), sample)
    figure, axes = create_subplots(titles)
    axes_iterator = iter(axes)
    for layer in layers.values():
        layer_inputs = inputs.get(id(layer), np.empty(0))
        low, high = np.percentile(layer_inputs, [0.1, 99.9]) if layer_inputs.size else (-4, 4)
        points = np.linspace(min(low, -0.1), max(high, 0.1), 301)
        current, initial = (
            _subsample_channels(layer.get_parameters(at_start)) for at_start in (False, True)
        )
        subplot = _draw_histogram(next(axes_iterator), layer_inputs, points)
        _draw_percentiles(subplot, points, layer.curves(points, **current), "C0", "now")
        subplot.plot(
            points, np.median(layer.curves(points, **initial), 1), "k--", lw=1, label="start"
        )
        if subplot is axes[0]:
            subplot.legend(frameon=False)
        if isinstance(layer, PASAFamily):
            subplot = _draw_histogram(next(axes_iterator), layer_inputs, points)
            weights = layer.mixing_curves(points, **current)
            for index, branch in enumerate(_BRANCH_NAMES):
                _draw_percentiles(subplot, points, weights[..., index], f"C{index + 1}", branch)
            subplot.set_ylim(0, 1)
            subplot.legend(frameon=False, fontsize="small")
    return figure


def _subsample_channels(parameters: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: array.ravel()[:: -(-array.size // _MAX_CHANNELS)]
        for name, array in parameters.items()
    }


def _draw_histogram(subplot: Any, layer_inputs: np.ndarray, points: np.ndarray) -> Any:
    if layer_inputs.size:
        counts, edges = np.histogram(layer_inputs, 50, (points[0], points[-1]))
        heights = 0.6 * counts / counts.max(initial=1)
        transform = subplot.get_xaxis_transform()  # heights in axes coordinates
        subplot.fill_between(
            edges[1:], heights, step="pre", color="0.87", lw=0, transform=transform
        )
    subplot.set_xlim(points[0], points[-1])
    return subplot


def _draw_percentiles(
    subplot: Any, points: np.ndarray, curves: np.ndarray, color: str, label: str
) -> None:
    outer_low, low, median, high, outer_high = np.percentile(curves, [5, 25, 50, 75, 95], axis=1)
    for band in ((outer_low, outer_high), (low, high)):
        subplot.fill_between(points, *band, color=color, alpha=0.2, lw=0)
    subplot.plot(points, median, color=color, label=label)


def _record_inputs(
    model: keras.Layer, layers: Iterable[LearnableActivation], sample: Any
) -> dict[int, np.ndarray]:
    """Returns random input elements by `id(layer)`. Patches `call`, to support subclassing."""
    from unittest import mock  # slow to import

    rng = np.random.default_rng(0)
    recorded: dict[int, list[np.ndarray]] = {}

    def record_call(
        layer_id: int, call: Callable[..., Tensor], inputs: Tensor, **options: Any
    ) -> Tensor:
        elements = np.float32(keras.ops.convert_to_numpy(inputs)).ravel()
        elements = rng.choice(elements, min(elements.size, _MAX_ELEMENTS_PER_BATCH), replace=False)
        recorded.setdefault(layer_id, []).append(elements[np.isfinite(elements)])
        return call(inputs, **options)

    with contextlib.ExitStack() as patches:
        for layer in layers:
            recording_call = functools.partial(record_call, id(layer), layer.call)
            patches.enter_context(mock.patch.object(layer, "call", recording_call))
        for offset in range(0, len(keras.tree.flatten(sample)[0]), _BATCH_SIZE):
            rows = slice(offset, offset + _BATCH_SIZE)
            model(keras.tree.map_structure(lambda x, rows=rows: x[rows], sample), training=False)
    return {layer_id: np.concatenate(batches) for layer_id, batches in recorded.items()}
