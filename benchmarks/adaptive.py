"""Compares `AdaptiveActivation` with fixed activations and a squeeze-and-excitation block.

A tenth of the training images is the validation set. The test set is read only with `--test`.
The same `--output-directory` resumes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_repsu as kr
from examples.common.activations import ACTIVATIONS
from examples.common.data import load_dataset
from examples.common.networks import (
    LayerFactory,
    apply_conv_bn,
    build_efficient_cnn,
    create_batch_norm,
)

BATCH_SIZE = 128
FIXED_NAMES = ("ReLU", "GELU", "Swish", "Mish")


class SqueezeExcitation(keras.Layer):
    """Mish, then the block of Hu et al., 2018, https://arxiv.org/abs/1709.01507."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = input_shape[-1]
        # Seeded from NumPy, so that the other layers' initial weights are those of any other run.
        first, second = (
            keras.initializers.GlorotUniform(np.random.randint(2**31)) for _ in range(2)
        )
        self.gate = keras.Sequential(
            [
                keras.Input((1, 1, width)),
                layers.Dense(max(4, width // 4), "relu", kernel_initializer=first),
                layers.Dense(width, "sigmoid", kernel_initializer=second),
            ]
        )

    def call(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        x = keras.activations.mish(inputs)
        return x * self.gate(keras.ops.mean(x, (1, 2), keepdims=True))


CANDIDATES: dict[str, LayerFactory] = {
    **{name: ACTIVATIONS[name] for name in FIXED_NAMES},
    "SE": SqueezeExcitation,
    "AdaptiveActivation": kr.AdaptiveActivation,
}


def build_residual_network(activation: LayerFactory, class_count: int) -> keras.Model:
    """14 layers: a stride-2 stem, and two blocks each of widths 16, 32 and 64."""
    inputs, width = keras.Input((32, 32, 3)), 16
    x = activation()(apply_conv_bn(inputs, width, 3, 2))
    for stride in (1, 1, 2, 1, 2, 1):
        width *= stride
        residual = apply_conv_bn(activation()(apply_conv_bn(x, width, 3, stride)), width, 3)
        x = activation()(residual + (x if stride == 1 else apply_conv_bn(x, width, 1, stride)))
    return keras.Model(inputs, layers.Dense(class_count)(layers.GlobalAveragePooling2D()(x)))


def build_mobile_network(activation: LayerFactory, class_count: int) -> keras.Model:
    """A stride-2 stem, and five inverted residual blocks with an expansion of 3."""
    inputs = keras.Input((32, 32, 3))
    x = activation()(apply_conv_bn(inputs, 16, 3, 2))
    for width, stride in ((16, 1), (24, 2), (24, 1), (48, 2), (48, 1)):
        hidden = activation()(apply_conv_bn(x, 3 * x.shape[-1], 1))
        hidden = layers.DepthwiseConv2D(3, stride, "same", use_bias=False)(hidden)
        hidden = apply_conv_bn(activation()(create_batch_norm()(hidden)), width, 1)
        x = x + hidden if stride == 1 else hidden
    x = layers.GlobalAveragePooling2D()(activation()(apply_conv_bn(x, 128, 1)))
    return keras.Model(inputs, layers.Dense(class_count)(x))


def create_sgd(learning_rate: object) -> keras.Optimizer:
    # Keras decays outside the momentum, so this equals the usual 5e-4 inside it.
    return keras.optimizers.SGD(learning_rate, momentum=0.9, weight_decay=5e-3)


# Each network's builder, optimizer, and the learning rate from which the search starts.
NETWORKS: dict[str, tuple[Callable[..., keras.Model], Callable[..., keras.Optimizer], float]] = {
    "small": (build_efficient_cnn, keras.optimizers.Adam, 0.02),
    "residual": (build_residual_network, create_sgd, 0.1),
    "mobile": (build_mobile_network, keras.optimizers.Adam, 0.01),
}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.adaptive", description=__doc__)
    add = parser.add_argument
    add("network", choices=NETWORKS, help="network to train")
    add(
        "--data",
        required=True,
        help="class directories, an .npz file or a tensorflow-datasets name",
    )
    add("--output-directory", type=Path, required=True, help="directory for the rows and the table")
    add(
        "--activations",
        nargs="+",
        choices=CANDIDATES,
        default=list(CANDIDATES),
        help="default: all",
    )
    add("--epochs", type=int, default=4, help="number of training epochs per run")
    add("--seed-count", type=int, default=5, help="number of runs per activation")
    add("--max-images", type=int, help="maximum number of training images, and of test images")
    add("--learning-rates", nargs="+", type=float, help="a fixed grid in place of the search")
    add("--augment", action="store_true", help="flip and translate the training images")
    add("--test", action="store_true", help="report the test set in place of the validation set")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> kr.ActivationComparison:
    options = parse_arguments(arguments)
    dataset = load_dataset(options.data, 32, options.max_images)
    validation_count = len(dataset.train.labels) // 10
    step_count = (len(dataset.train.labels) - validation_count) // BATCH_SIZE
    train = dataset.train.select_range(validation_count, validation_count + step_count * BATCH_SIZE)
    build_network, create_optimizer, initial_rate = NETWORKS[options.network]

    def build_model(activation: LayerFactory, learning_rate: float = initial_rate) -> keras.Model:
        model = keras.Sequential([keras.Input((32, 32, 3)), layers.Rescaling(1 / 255)])
        network = build_network(activation, class_count=len(dataset.classes))
        if options.augment:
            model.add(layers.RandomFlip("horizontal"))
            model.add(layers.RandomTranslation(0.125, 0.125, "constant", "nearest"))
        model.add(network)
        schedule = keras.optimizers.schedules.CosineDecay(
            learning_rate, step_count * options.epochs
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(create_optimizer(schedule), loss, metrics=["accuracy"])
        return model

    comparison = kr.compare_activations(
        build_model,
        {name: CANDIDATES[name] for name in options.activations},
        tuple(train),
        tuple(dataset.train.select_range(0, validation_count)),
        options.seed_count,
        test_data=tuple(dataset.test) if options.test else None,
        learning_rate=options.learning_rates,
        output_directory=options.output_directory,
        case=options.network,
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
    )
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
