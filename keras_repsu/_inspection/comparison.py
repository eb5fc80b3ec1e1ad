"""Compares activations on the user's own model and data."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_repsu._inspection import comparison_inputs as inputs
from keras_repsu._inspection.comparison_report import ActivationComparison, validate_baselines
from keras_repsu._inspection.comparison_search import TrialRunner
from keras_repsu._inspection.comparison_store import DIGESTS_KEY, TrialStore, open_store
from keras_repsu._inspection.comparison_training import (
    ModelBuilder,
    TrialTrainer,
    restore_random_state,
)


def compare_activations(
    build_model: Callable[..., keras.Model],
    activations: Mapping[str, Any],
    train_data: Any,
    validation_data: Any,
    seed_count: int = 5,
    *,
    test_data: Any = None,
    baselines: Collection[str] | None = None,
    metric: str | None = None,
    mode: str = "auto",
    learning_rate: float | Sequence[float] | None = None,
    train_model: Callable[..., Any] | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    case: str = "model",
    verbose: int = 1,
    **fit_options: Any,
) -> ActivationComparison:
    """Trains a model with each activation on paired seeds, and compares it to the best baseline.

    Each activation gets the same learning-rate search, on the first seed and `validation_data`, and
    is then trained at its best learning rate once for each seed. A run whose loss is not finite is
    stopped and counted as diverged. It needs the `compare` extra.

    Args:
        build_model: Takes an activation's factory, and returns a new, compiled model. If it has a
            `learning_rate` argument, it receives each run's learning rate, as a schedule needs.
            Otherwise the learning rate is assigned to its optimizer.
        activations: A dict from names to factories, such as `RePSU` or `lambda: RePSU(...)`. A
            Keras activation or its name stands for a factory of `Activation` layers.
        train_data: `(x, y)`, `(x, y, sample_weight)`, a `tf.data.Dataset`, a `PyDataset` or a torch
            `DataLoader`.
        validation_data: Likewise. It selects the learning rates, and is reported if there is no
            `test_data`.
        seed_count: The number of final runs for each activation. An interval needs two.
        test_data: Likewise. Each final run is evaluated on it once, and no search run is.
        baselines: The names of the activations to compare with; the one with the best mean is used.
            The default is those with the fewest trainable weights.
        metric: The name of a compiled metric, or `"loss"`. The default is `"accuracy"`, or the
            model's only metric, or the loss if it has none.
        mode: `"max"` if a higher `metric` is better, or `"min"`. `"auto"` infers it from the name.
        learning_rate: A number starts the search, which halves and doubles it until the best has a
            worse one on each side. The default is that of `build_model`. A list is the whole grid,
            so `[0.01]` means no search.
        train_model: Replaces `fit`. It is called as `train_model(model, train_data, **options)`,
            with the keyword arguments that `fit` would get. Their `callbacks` time the steps.
        output_directory: Receives `rows.csv` after every run, and `table.md` and `plot.png` at the
            end. A later call skips the runs that it holds, and may add seeds and activations.
        case: The name of this model in the table, to combine it with others in
            `ActivationComparison.load`.
        verbose: 0 prints nothing, 1 prints each run and its score, and 2 each epoch too.
        **fit_options: Arguments of `fit`, such as `epochs`, `batch_size` and `callbacks`.

    Returns:
        An `ActivationComparison`.

    Raises:
        ValueError: Before any training, if an argument is invalid, or if `output_directory` is in
            use or holds runs with other settings.
    """
    inputs.check_packages()
    factories = inputs.get_factories(activations)
    validate_baselines(baselines, list(factories))
    inputs.validate_positive_integer("seed_count", seed_count)
    inputs.validate_fit_options(fit_options, has_train_model=train_model is not None)
    learning_rate = inputs.get_learning_rates(learning_rate)
    if train_model is not None and not callable(train_model):
        raise TypeError(f"`train_model` must be a function. Received: {train_model!r}")
    if not isinstance(case, str) or not case:
        raise ValueError(f"`case` must be a non-empty string. Received: {case!r}")
    data = {"train": train_data, "validation": validation_data}
    if test_data is not None:
        data["test"] = test_data
    for split, split_data in data.items():
        if split != "train" or train_model is None:
            inputs.unpack_data(split_data, f"{split}_data")
    builder = ModelBuilder(build_model, factories)
    trainer = TrialTrainer(builder, data, fit_options, train_model, verbose)

    with restore_random_state(), contextlib.ExitStack() as stack:
        if learning_rate is None:
            learning_rate = builder.get_default_learning_rate(next(iter(factories)))
        # Every model is built now, so that an error in the last doesn't come after hours.
        first_rate = learning_rate[0] if isinstance(learning_rate, Sequence) else learning_rate
        digests = {}
        for name in factories:
            model = builder.build(name, first_rate, seed=0)
            if output_directory is not None:
                digests[f"model for {name!r}"] = inputs.compute_model_digest(model)
        metric_names = list(trainer.evaluate(model, "validation", steps=1))
        del model
        trainer.metric = inputs.select_metric(metric, metric_names)
        trainer.mode = inputs.select_mode(mode, trainer.metric)

        store = TrialStore()
        if output_directory is not None:
            digests |= {f"{split}_data": inputs.compute_data_digest(data[split]) for split in data}
            settings = {
                "case": case,
                "backend": keras.config.backend(),
                "metric": trainer.metric,
                "mode": trainer.mode,
                "learning_rate": learning_rate,
                **inputs.describe_object({"train_model": train_model, **fit_options}),
                DIGESTS_KEY: digests,
            }
            store = stack.enter_context(
                open_store(Path(output_directory), settings, "`output_directory`")
            )

        runner = TrialRunner(store, trainer.run_trial, trainer.mode, verbose > 0)
        stage, rows = "test" if "test" in data else "validation", []
        for number, name in enumerate(factories, 1):
            if verbose:
                print(f"Activation {number} of {len(factories)}: {name}", flush=True)
            best_rate = runner.select_learning_rate(case, name, learning_rate)
            final_rows = runner.run_seeds(stage, name, {case: best_rate}, seed_count)
            search_key = {"stage": "search", "activation": name}
            rows += [row for row in store.rows if search_key.items() <= row.items()] + final_rows

        import pandas as pd

        comparison = ActivationComparison(pd.DataFrame(rows), baselines)
        if output_directory is not None:
            comparison.save_report(output_directory, case)
    return comparison
