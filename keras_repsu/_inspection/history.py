"""A callback that records the learned parameters."""

import os
from typing import Any

import keras
import numpy as np

from keras_repsu._compat import tensorboard_writer
from keras_repsu._inspection.figures import create_subplots
from keras_repsu._inspection.layer_search import find_layers
from keras_repsu._name_matching import NamePatterns, select_paths
from keras_repsu.layers.base import LearnableLayer


class ActivationHistory(keras.callbacks.Callback):
    """Records every trainable parameter before training and after each epoch.

    If it is passed to several `fit` calls, each appends to the same history.

    Args:
        log_dir: A TensorBoard directory for each parameter's mean, minimum and maximum.
        where: The layers to record: names, paths, globs or compiled regexes.

    Attributes:
        history: `history[path][name]` is a list of arrays: the initial value, then one per epoch.

    Example:

    ```python
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), RePSU(name="unit")])
    model.compile("adam", "mse")
    x, recorder = keras.random.normal((32, 4)), ActivationHistory()
    model.fit(x, x, epochs=3, callbacks=[recorder], verbose=0)
    len(recorder.history["unit"]["mix"])  # 4
    ```
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, where: NamePatterns | None = None
    ) -> None:
        super().__init__()
        self.log_dir, self.where = log_dir, where
        self.history: dict[str, dict[str, list[np.ndarray]]] = {}
        self._record_count = 0
        self._writer: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.log_dir is not None:
            try:
                self._writer = tensorboard_writer.create_writer(os.fspath(self.log_dir))
            except ImportError as error:
                raise ImportError("`log_dir` requires the package `tensorboard`.") from error
        # TensorFlow builds a model with no `Input` in its first step.
        if not self._record_count and self.model.built:
            self._record_parameters()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._record_count:
            self._record_parameters(at_start=True)
        self._record_parameters()

    def on_train_end(self, logs: Any = None) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def plot(self, where: NamePatterns | None = None) -> Any:
        """Returns a Matplotlib figure of each parameter's median over channels, per epoch.

        The bands cover 90% of the channels.
        """
        paths = list(self.history)
        if not paths:
            raise ValueError("The history is empty. Pass this callback to `fit` first.")
        selected = paths if where is None else select_paths(paths, where, "where")
        paths = [path for path in paths if path in selected]
        figure, axes = create_subplots([path.rpartition("/")[2] for path in paths])
        names = dict.fromkeys(name for path in paths for name in self.history[path])
        colors, lines = {name: f"C{index}" for index, name in enumerate(names)}, {}
        for path, subplot in zip(paths, axes, strict=True):
            for name, snapshots in self.history[path].items():
                low, median, high = np.transpose(
                    [np.percentile(array, [5, 50, 95]) for array in snapshots]
                )
                (lines[name],) = subplot.plot(median, color=colors[name], label=name)
                subplot.fill_between(range(len(low)), low, high, color=colors[name], alpha=0.2)
            subplot.set_xlabel("epoch")
            subplot.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(handles=list(lines.values()), loc="outside right upper", frameon=False)
        return figure

    def _record_parameters(self, at_start: bool = False) -> None:
        for path, layer in find_layers(self.model, LearnableLayer, self.where).items():
            parameters = layer.get_parameters(at_start)
            for name in layer.learn:
                self.history.setdefault(path, {}).setdefault(name, []).append(parameters[name])
                for reduce in (np.mean, np.min, np.max) if self._writer else ():
                    tag = f"{path}/{name}/{reduce.__name__}"
                    self._writer.add_scalar(tag, reduce(parameters[name]), self._record_count)
        self._record_count += 1
        if self._writer:
            self._writer.flush()
