"""Trains one small CNN on scikit-learn's handwritten digits with each activation."""

import argparse
import time

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_repsu import PASA, BayesianPASA, GatedPASA, RePSU

ACTIVATIONS = (keras.layers.ReLU, RePSU, GatedPASA, BayesianPASA, PASA)


class StepTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs: dict | None = None) -> None:
        self.step_seconds: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self.start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self.step_seconds.append((time.perf_counter() - self.start_time) / self.params["steps"])


def load_digit_splits() -> list[np.ndarray]:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 8, 8, 1)
    return train_test_split(images, labels, train_size=1280, random_state=0, stratify=labels)


def build_small_cnn(activation: type[keras.Layer]) -> keras.Model:
    model = keras.Sequential([keras.Input((8, 8, 1))])
    for filter_count in (32, 64):
        model.add(keras.layers.Conv2D(filter_count, 3, padding="same", use_bias=False))
        model.add(keras.layers.BatchNormalization(momentum=0.9))
        model.add(activation())
    model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dense(10, activation="softmax"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15, help="number of training epochs per run")
    epochs = parser.parse_args().epochs

    x_train, x_test, y_train, y_test = load_digit_splits()
    table = [f"{'activation':<14}{'test accuracy':>15}{'ms per step':>13}"]
    for activation in ACTIVATIONS:
        print(f"\n{activation.__name__} on {keras.config.backend()}")
        keras.utils.set_random_seed(0)
        model, timer = build_small_cnn(activation), StepTimer()
        model.fit(x_train, y_train, batch_size=64, epochs=epochs, verbose=2, callbacks=[timer])
        _, accuracy = model.evaluate(x_test, y_test, batch_size=len(x_test), verbose=0)
        milliseconds = 1000 * np.median(timer.step_seconds)
        table.append(f"{activation.__name__:<14}{accuracy:>15.1%}{milliseconds:>13.1f}")
    print("", *table, sep="\n")
    print(f"\nOne seed and {len(x_test)} test images: a difference under 1 point is noise.")


if __name__ == "__main__":
    main()
