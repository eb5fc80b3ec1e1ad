"""Feeds Keras one batch at a time, so that the inputs can stay on disk."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

BatchReader = Callable[[int], tuple[np.ndarray, ...]]


class _BatchDataset(keras.utils.PyDataset):
    def __init__(self, batch_count: int, read_batch: BatchReader) -> None:
        # With workers, Keras repeats the batches that it prefetched while building a model.
        super().__init__(workers=1)
        self.batch_count, self.read_batch = batch_count, read_batch

    def __len__(self) -> int:
        return self.batch_count

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return self.read_batch(index)


def create_batch_dataset(batch_count: int, read_batch: BatchReader) -> Any:
    if keras.config.backend() != "tensorflow":
        return _BatchDataset(batch_count, read_batch)
    import tensorflow as tf

    # Keras would turn on the autotuner, whose thread can block for as long as the epoch took.
    options = tf.data.Options()
    options.autotune.enabled = False
    signature = tuple(
        tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in read_batch(0)
    )
    dataset = tf.data.Dataset.from_generator(
        lambda: map(read_batch, range(batch_count)), output_signature=signature
    )
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(batch_count))
    return dataset.prefetch(2).with_options(options)
