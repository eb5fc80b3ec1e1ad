"""Adapts a pretrained backbone to your images by training its activations.

python -m examples.transfer_learning photos/ --backbone MobileNetV2
"""

import argparse
import json
import math
from pathlib import Path

import keras

import keras_repsu
from examples.common import backbones
from examples.common.data import Images, load_dataset
from examples.common.options import DATA_HELP, LIMIT_HELP, parse_positive_float, parse_positive_int

# A mode names the weights that are trained in addition to the head.
LEARNING_RATE_BY_MODE = {
    "head": 1e-2,
    "activations": 1e-2,
    "norms": 1e-2,
    "activations+norms": 1e-2,
    "all": 1e-3,
}
BATCH_SIZE = 64


def build_classifier(backbone: str, image_size: int, class_count: int) -> keras.Model:
    """Maps pixels in [0, 255] to logits."""
    inputs = keras.Input((image_size, image_size, 3))
    features = keras.layers.GlobalAveragePooling2D()(backbones.apply_backbone(backbone, inputs))
    head = keras.layers.Dense(class_count, kernel_initializer="zeros", name="head")
    return keras.Model(inputs, head(features))


def select_trainable_weights(model: keras.Model, mode: str) -> keras.Model:
    """Makes the head trainable, and what `mode` names."""
    if "activations" in mode:
        model = keras_repsu.replace_activations(model)
        return keras_repsu.train_only_activations(model, head=True, norms="norms" in mode)
    if mode != "all":  # the baselines, with Keras alone
        backbone = model.layers[-3]
        backbone.trainable = False
        for weight in backbone.weights:
            weight.trainable = mode == "norms" and weight.name in ("gamma", "beta")
    return model


def train_model(
    model: keras.Model, images: Images, learning_rate: float, epochs: int, **fit_options: object
) -> None:
    step_count = epochs * math.ceil(len(images.labels) / BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, step_count)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(*images, batch_size=BATCH_SIZE, epochs=epochs, **fit_options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=DATA_HELP)
    parser.add_argument("--backbone", default="MobileNetV2", help=backbones.HELP)
    parser.add_argument(
        "--train",
        choices=LEARNING_RATE_BY_MODE,
        default="activations",
        help="weights to train in addition to the head",
    )
    parser.add_argument(
        "--size",
        dest="image_size",
        type=parse_positive_int,
        default=96,
        help="height and width of the images",
    )
    parser.add_argument("--limit", dest="max_images", type=parse_positive_int, help=LIMIT_HELP)
    parser.add_argument(
        "--epochs", type=parse_positive_int, default=2, help="number of training epochs"
    )
    parser.add_argument(
        "--rate",
        dest="learning_rate",
        type=parse_positive_float,
        help="Adam's initial learning rate",
    )
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path("runs/transfer"),
        help="output directory, which must not exist",
    )
    options = parser.parse_args()
    if options.output_directory.exists():
        parser.error(
            f"--out must not exist yet, so that no run is overwritten. "
            f"Received: {options.output_directory}"
        )

    data = load_dataset(options.data, options.image_size, options.max_images)
    model = select_trainable_weights(
        build_classifier(options.backbone, options.image_size, len(data.classes)), options.train
    )
    print(f"Training {count_trainable_weights(model):,} of {model.count_params():,} weights")
    history = [keras_repsu.ActivationHistory()] if "activations" in options.train else []
    train_model(
        model,
        data.train,
        options.learning_rate or LEARNING_RATE_BY_MODE[options.train],
        options.epochs,
        callbacks=history,
    )
    _, accuracy = model.evaluate(*data.test, batch_size=BATCH_SIZE, verbose=0)

    options.output_directory.mkdir(parents=True)
    # Without the optimizer, which the next user of the file doesn't need.
    keras.Model(model.input, model.output).save(options.output_directory / "model.keras")
    (options.output_directory / "classes.json").write_text(json.dumps(data.classes))
    if history:
        keras_repsu.summary(model)
        history[0].plot().savefig(options.output_directory / "history.png")
        figure = keras_repsu.plot_activations(model, data.test.pixels[:BATCH_SIZE])
        figure.savefig(options.output_directory / "curves.png")
    print(
        f"Test accuracy {accuracy:.1%} on {len(data.test.labels)} images. "
        f"Saved in {options.output_directory}"
    )


def count_trainable_weights(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


if __name__ == "__main__":
    main()
