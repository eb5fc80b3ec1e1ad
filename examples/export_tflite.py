"""Trains a small CNN with RePSU on digits, and exports it to TFLite in float and in int8.

python -m examples.export_tflite
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import keras_repsu
from examples.digits import build_small_cnn, load_digit_splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path("runs/tflite"),
        help="directory for the .tflite files",
    )
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)

    keras.utils.set_random_seed(0)
    x_train, x_test, y_train, y_test = load_digit_splits()
    model = build_small_cnn(keras_repsu.RePSU)
    model.fit(x_train, y_train, batch_size=64, epochs=8, verbose=2)
    print(f"Keras: accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.1%}")

    for name in ("float", "int8"):
        report = keras_repsu.export(
            model, output_directory / f"{name}.tflite", x_train[:300], int8=name == "int8"
        )

        # From here on only LiteRT is needed.
        runner = Interpreter(str(report.path)).get_signature_runner()
        (input_name,) = runner.get_input_details()
        (probabilities,) = runner(**{input_name: x_test}).values()
        print(
            f"{report.path}: accuracy {np.mean(probabilities.argmax(1) == y_test):.1%}, "
            f"{report.size_bytes:,} bytes, {report.latency_ms:.3f} ms per image, "
            f"max absolute error {report.max_error:.2g}"
        )


if __name__ == "__main__":
    main()
