"""Builds, trains and evaluates the user's model for one trial of a comparison."""

import contextlib
import copy
import gc
import inspect
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import keras
import numpy as np

from keras_repsu._inspection.comparison_inputs import strip_uid, unpack_data
from keras_repsu._inspection.comparison_search import Trial, get_rank_key
from keras_repsu._inspection.comparison_store import Row


@contextlib.contextmanager
def restore_random_state() -> Iterator[None]:
    """Restores the generators that `keras.utils.set_random_seed` resets and that can be read."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    is_torch = keras.config.backend() == "torch"
    try:
        with sys.modules["torch"].random.fork_rng() if is_torch else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class StepMonitor(keras.callbacks.Callback):
    """Times the training steps, and stops training at a loss that is not finite."""

    def __init__(self) -> None:
        super().__init__()
        self.step_seconds: list[float] = []
        self.has_diverged = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_step, self._start_time = batch, time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float((logs or {}).get("loss", 0))  # waits for the device
        # With `steps_per_execution`, `batch` can lie past the end of the epoch.
        step_count = min(batch + 1, (self.params or {}).get("steps") or math.inf) - self._first_step
        self.step_seconds.append((time.perf_counter() - self._start_time) / max(step_count, 1))
        if not math.isfinite(loss):
            self.has_diverged = self.model.stop_training = True

    def get_step_ms(self) -> float:
        """The median, without the first step, which compiles."""
        seconds = self.step_seconds[1:]
        return round(1000 * float(np.median(seconds)), 4) if seconds else math.nan


class ModelBuilder:
    """Calls the user's `build_model` with an activation's factory, at a given learning rate."""

    def __init__(
        self, build_model: Callable[..., keras.Model], factories: Mapping[str, Callable[..., Any]]
    ) -> None:
        if not callable(build_model) or isinstance(build_model, keras.Layer):
            raise TypeError(
                "`build_model` must be a function from an activation's factory to a new compiled "
                f"model. Received: {build_model!r}"
            )
        self._build_model, self._factories = build_model, factories
        self._rate_parameter = inspect.signature(build_model).parameters.get("learning_rate")
        self._previous_model: keras.Model | None = None

    def get_default_learning_rate(self, activation: str) -> float:
        if self._rate_parameter is None:
            rate = self._call_builder(activation).optimizer.learning_rate
            return float(f"{float(keras.ops.convert_to_numpy(rate)):.6g}") or self._raise_for_rate(
                rate
            )
        if isinstance(default := self._rate_parameter.default, float | int) and default > 0:
            return float(default)
        raise ValueError(
            "`learning_rate` must be given, since `build_model` has no default for it. "
            "Received: None"
        )

    def build(self, activation: str, learning_rate: float, seed: int) -> keras.Model:
        # `clear_session` would also reset the caller's dtype policy and distribution.
        keras.utils.set_random_seed(seed)
        if self._rate_parameter is not None:
            return self._call_builder(activation, learning_rate=learning_rate)
        model = self._call_builder(activation)
        try:
            model.optimizer.learning_rate = learning_rate
        except AttributeError, TypeError:
            self._raise_for_rate("a schedule")
        return model

    def _raise_for_rate(self, rate: Any) -> NoReturn:
        raise ValueError(
            "`build_model` must give its optimizer a constant, positive learning rate, or take a "
            f"`learning_rate` argument and build its schedule from that. Received: {rate}"
        )

    def _call_builder(self, activation: str, **arguments: float) -> keras.Model:
        model = self._build_model(self._factories[activation], **arguments)
        if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
            raise ValueError(
                "`build_model` must return a model that is compiled with an optimizer. "
                f"Received: {model!r}"
            )
        if model is self._previous_model:
            raise ValueError(
                f"`build_model` must return a new model on each call. Received: {model!r} twice"
            )
        self._previous_model = model
        return model


@dataclass
class TrialTrainer:
    builder: ModelBuilder
    data: Mapping[str, Any]  # by split: "train", "validation" and optionally "test"
    fit_options: Mapping[str, Any]
    train_model: Callable[..., Any] | None
    verbose: int
    metric: str = "loss"
    mode: str = "min"
    # The search's best run is also the first seed's final run, so it is not trained twice.
    _best_search_run: tuple[Trial, keras.Model, Row] | None = None

    def run_trial(self, trial: Trial) -> Row:
        best_run = self._best_search_run
        if trial.stage != "search":
            self._best_search_run = None
        if best_run and best_run[0] == trial._replace(stage="search"):
            _, model, row = best_run
        else:
            model, row = self._train(trial)
        if trial.stage == "search":
            if not best_run or get_rank_key(row, self.mode) > get_rank_key(best_run[2], self.mode):
                self._best_search_run = trial, model, row
        elif trial.stage == "test":
            has_diverged = math.isnan(row["validation"])
            row = row | {"test": math.nan if has_diverged else self._score(model, "test")[0]}
        return row

    def evaluate(self, model: keras.Model, split: str, steps: int | None = None) -> dict[str, Any]:
        options = self.fit_options
        if steps is None and split == "validation":
            steps = options.get("validation_steps")
        return model.evaluate(
            **unpack_data(self.data[split], f"{split}_data"),
            batch_size=options.get("validation_batch_size") or options.get("batch_size"),
            steps=steps,
            verbose=0,
            return_dict=True,
        )

    def _score(self, model: keras.Model, split: str) -> tuple[float, float]:
        """The metric and the loss. Both are NaN unless both are finite."""
        logs = self.evaluate(model, split)
        logs = {strip_uid(name): value for name, value in logs.items()} | logs
        score = float(np.mean(keras.ops.convert_to_numpy(logs[self.metric])))  # F1 is per class.
        loss = float(logs.get("loss", 0))
        return (score, loss) if math.isfinite(score + loss) else (math.nan, math.nan)

    def _train(self, trial: Trial) -> tuple[keras.Model, Row]:
        gc.collect()  # Earlier models are reference cycles that hold device memory.
        model, monitor = self.builder.build(trial.activation, trial.rate, trial.seed), StepMonitor()
        # Copies, since a callback such as `EarlyStopping` keeps its best score between runs.
        callbacks = [copy.copy(callback) for callback in self.fit_options.get("callbacks") or ()]
        options = {**self.fit_options, "callbacks": [monitor, *callbacks]}
        options["verbose"] = 2 if self.verbose > 1 else 0
        if callbacks or "validation_freq" in options:
            options["validation_data"] = self.data["validation"]
        if self.train_model is None:
            model.fit(**unpack_data(self.data["train"], "train_data"), **options)
        else:
            self.train_model(model, self.data["train"], **options)
        score, loss = (math.nan,) * 2 if monitor.has_diverged else self._score(model, "validation")
        return model, {
            "metric": self.metric,
            "mode": self.mode,
            "validation": score,
            "validation_loss": loss,
            "weights": sum(math.prod(weight.shape) for weight in model.trainable_weights),
            "step_ms": monitor.get_step_ms(),
        }
