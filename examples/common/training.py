"""Trains one model, from its last checkpoint if it has one, and evaluates it."""

import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from examples.common.batches import create_batch_dataset
from examples.common.data import Images
from examples.common.devices import RANK, WORLD_SIZE

Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class _StopAfterOneEpoch(keras.callbacks.Callback):
    """Lets each epoch be a separate `fit` call that still prints the total epoch count."""

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self.model.stop_training = True


def _read_inputs(images: Images, indices: np.ndarray) -> np.ndarray:
    """Scales uint8 to [0, 1]. Features and corrupted images are floats already."""
    x = images.pixels[indices]
    return x / np.float32(255) if x.dtype == "uint8" else np.float32(x)


def compile_and_fit(
    model: keras.Model,
    images: Images,
    options: Namespace,
    learning_rate: float,
    seed: int,
    checkpoint_directory: Path,
    augment: Augmentation | None = None,
) -> None:
    step_count = len(images.labels) // options.batch_size
    if options.schedule == "cosine":
        learning_rate = keras.optimizers.schedules.CosineDecay(
            learning_rate, step_count * options.epochs
        )
    if options.optimizer == "adam":
        optimizer = keras.optimizers.Adam(learning_rate, weight_decay=options.weight_decay or None)
    else:
        # Keras's weight decay bypasses the momentum. This matches torch's, which does not.
        weight_decay = options.weight_decay / (1 - 0.9)
        optimizer = keras.optimizers.SGD(
            learning_rate, momentum=0.9, weight_decay=weight_decay or None
        )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, weighted_metrics=["accuracy"])

    def get_checkpoint_path(epoch_count: int) -> Path:
        return checkpoint_directory / f"{epoch_count}.weights.h5"

    completed_epochs = max(
        (epoch for epoch in range(options.epochs + 1) if get_checkpoint_path(epoch).exists()),
        default=0,
    )
    if completed_epochs:
        model.optimizer.build(model.trainable_variables)
        model.load_weights(get_checkpoint_path(completed_epochs))
    for epoch in range(completed_epochs, options.epochs):
        order = np.random.default_rng([seed, epoch]).permutation(len(images.labels))

        def read_batch(
            step: int, epoch: int = epoch, order: np.ndarray = order
        ) -> tuple[np.ndarray, ...]:
            indices = order[step * options.batch_size :][: options.batch_size][RANK::WORLD_SIZE]
            x = _read_inputs(images, indices)
            if augment:
                x = augment(x, np.random.default_rng([seed, epoch, step, RANK]))
            return x, images.labels[indices]

        model.fit(
            create_batch_dataset(step_count, read_batch),
            initial_epoch=epoch,
            epochs=options.epochs,
            callbacks=[_StopAfterOneEpoch()],
            shuffle=False,
            verbose=options.verbose if RANK == 0 else 0,
        )
        if RANK == 0:
            checkpoint_directory.mkdir(parents=True, exist_ok=True)
            model.save_weights(temporary_path := checkpoint_directory / "partial.weights.h5")
            temporary_path.replace(get_checkpoint_path(epoch + 1))
            get_checkpoint_path(epoch).unlink(missing_ok=True)


def evaluate_accuracy(model: keras.Model, images: Images, batch_size: int) -> float:
    """In percent. The last batch is padded with zero-weight samples, so that it can be sharded."""
    image_count = len(images.labels)

    def read_batch(step: int) -> tuple[np.ndarray, ...]:
        positions = np.arange(step * batch_size, (step + 1) * batch_size)
        indices = positions % image_count
        return (
            _read_inputs(images, indices),
            images.labels[indices],
            np.float32(positions < image_count),
        )

    return (
        100
        * model.evaluate(
            create_batch_dataset(math.ceil(image_count / batch_size), read_batch), verbose=0
        )[1]
    )
