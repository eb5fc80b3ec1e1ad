"""Runs every activation in every case of an experiment, and skips the runs that are complete."""

import contextlib
import itertools
import shutil
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import pandas as pd

from examples.common import devices, results
from examples.common.activations import ACTIVATIONS
from examples.common.data import Images
from examples.common.networks import LayerFactory
from examples.common.training import Augmentation, compile_and_fit, evaluate_accuracy
from keras_repsu._inspection.comparison_search import Trial, TrialRunner
from keras_repsu._inspection.comparison_store import open_store

ModelBuilder = Callable[[LayerFactory], keras.Model]
_SHARED_RATE_SUFFIX = ", shared rate"
# A change in any other option would make new rows incomparable with the stored ones.
_RESUMABLE_OPTIONS = (
    "activations",
    "seed_count",
    "output_directory",
    "data",
    "verbose",
    "cache_directory",
    "filter_counts",
    "kernel_sizes",
    "norms",
)
# The options whose key in settings.json is their flag's name.
_SETTINGS_KEYS = {
    "max_images": "limit",
    "batch_size": "batch",
    "learning_rate": "rate",
    "shared_learning_rate": "shared_rate",
    "weight_decay": "decay",
    "image_size": "size",
}


@dataclass
class Experiment:
    cases: Mapping[str, ModelBuilder]
    train: Images
    test_sets: Mapping[str, Images]  # a column each; "test" is the one compared
    augment: Augmentation | None = None
    inspect_model: Callable[[keras.Model, str], None] | None = None  # called for seed 0
    input_digests: dict[str, str] = field(default_factory=dict)  # stored with the settings


def run_experiment(experiment: Experiment, options: Namespace) -> None:
    trainer, directory = _ExperimentTrainer(experiment, options), options.output_directory
    with contextlib.ExitStack() as stack:
        try:
            store = stack.enter_context(
                open_store(directory, trainer.get_settings(), "--out", devices.RANK)
            )
        except ValueError as error:
            raise SystemExit(str(error)) from None
        runner = TrialRunner(store, trainer.run_trial)
        grid = options.learning_rate if options.search else [options.learning_rate]
        for case, activation in itertools.product(experiment.cases, options.activations):
            rate_by_case = {case: runner.select_learning_rate(case, activation, grid)}
            if options.shared_learning_rate:
                rate_by_case[case + _SHARED_RATE_SUFFIX] = options.shared_learning_rate
            runner.run_seeds("test", activation, rate_by_case, options.seed_count)
            if devices.RANK == 0:
                shutil.rmtree(
                    trainer.get_checkpoint_directory(case, activation), ignore_errors=True
                )
        if devices.RANK == 0:
            title = options.experiment + ": a quick run on synthetic data" * options.quick
            comparison = results.build_comparison(pd.DataFrame(store.rows))
            comparison.save_report(directory, title)
            print(
                f"\n# {title}\n\n{comparison}\nThe rows, this table and a plot are in {directory}"
            )
    # Not after an error, when the other processes would never reach the barrier.
    devices.destroy_process_group()


class _ExperimentTrainer:
    def __init__(self, experiment: Experiment, options: Namespace) -> None:
        self.experiment, self.options, self.devices = experiment, options, devices.detect_devices()
        # A multiple of 4, which keeps the corrupted versions of an image together.
        validation_count = len(experiment.train.labels) // 40 * 4 if options.search else 0
        self.validation = experiment.train.select_range(0, validation_count)
        self.train = experiment.train.select_range(validation_count, None)
        if options.search and not validation_count:
            raise SystemExit("--search needs 40 or more training images.")
        if options.batch_size > len(self.train.labels) or options.batch_size % self.devices.count:
            raise SystemExit(
                f"--batch must be a multiple of the {self.devices.count} devices, and at most the "
                f"{len(self.train.labels)} training images. Received: {options.batch_size}"
            )
        if options.precision == "auto":
            options.precision = "mixed_float16" if self.devices.are_gpus else "float32"
        device_type = "GPU" if self.devices.are_gpus else "CPU"
        print(f"Training in {options.precision} on {self.devices.count} devices ({device_type})")

    def get_settings(self) -> dict[str, Any]:
        settings = {
            _SETTINGS_KEYS.get(name, name): value
            for name, value in vars(self.options).items()
            if name not in _RESUMABLE_OPTIONS
        }
        return (
            settings
            | self.experiment.input_digests
            | {
                "backend": keras.config.backend(),
                "training images": len(self.train.labels),
                "test images": len(self.experiment.test_sets["test"].labels),
            }
        )

    def get_checkpoint_directory(self, case: str, activation: str) -> Path:
        return self.options.output_directory / "checkpoints" / f"{case} {activation}"

    def run_trial(self, trial: Trial) -> dict[str, float]:
        experiment, options = self.experiment, self.options
        case, is_test = trial.case.removesuffix(_SHARED_RATE_SUFFIX), trial.stage == "test"
        keras.utils.clear_session()
        keras.config.set_dtype_policy(options.precision)
        keras.utils.set_random_seed(trial.seed)
        # The checkpoint of a search run is reused, so seed 0 is not trained twice.
        directory = (
            self.get_checkpoint_directory(case, trial.activation) / f"{trial.rate} {trial.seed}"
        )
        evaluation_sets = experiment.test_sets if is_test else {"validation": self.validation}
        with self.devices.scope():
            model = experiment.cases[case](ACTIVATIONS[trial.activation])
            compile_and_fit(
                model, self.train, options, trial.rate, trial.seed, directory, experiment.augment
            )
            scores = {
                name: round(evaluate_accuracy(model, images, options.batch_size), 3)
                for name, images in evaluation_sets.items()
            }
        if experiment.inspect_model and is_test and trial.seed == 0 and devices.RANK == 0:
            experiment.inspect_model(model, f"{case} {trial.activation}")
        return scores
