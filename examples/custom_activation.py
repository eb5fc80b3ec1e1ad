"""Defines the Snake activation by its formula alone, and fits a periodic signal with it.

Snake is from Ziyin, Hartwig and Ueda, 2020, https://arxiv.org/abs/2006.08195.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_repsu as kr


@keras.saving.register_keras_serializable()
class Snake(kr.LearnableActivation):
    PARAMETERS = (kr.Parameter("frequency", initial_value=1.0, is_positive=True),)

    @staticmethod
    def compute_activation(ops, x, frequency):
        return x + ops.square(ops.sin(frequency * x)) / frequency


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="number of training epochs")
    parser.add_argument(
        "--output-directory",
        type=Path,
        default=Path("runs/custom_activation"),
        help="directory for the saved model",
    )
    options = parser.parse_args(arguments)

    x = np.random.default_rng(0).uniform(-3, 3, (1280, 1)).astype("float32")
    (x_train, x_test), (y_train, y_test) = (np.split(a, [1024]) for a in (x, np.sin(4 * x) + x))
    for activation in (keras.layers.ReLU(), Snake(frequency=8.0)):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(32), activation, keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((1,)), *layers])
        model.compile(keras.optimizers.Adam(0.02), "mse")
        model.fit(x_train, y_train, batch_size=128, epochs=options.epochs, verbose=0)
        error = model.evaluate(x_test, y_test, verbose=0)
        print(f"{type(activation).__name__}: test mean squared error {error:.2g}")

    kr.summary(model)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    model.save(path := options.output_directory / "snake.keras")
    reloaded_error = keras.saving.load_model(path).evaluate(x_test, y_test, verbose=0)
    print(f"Reloaded from {path}: test mean squared error {reloaded_error:.2g}")


if __name__ == "__main__":
    main()
