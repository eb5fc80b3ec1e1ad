"""The papers' networks. Each takes a factory for its activation.

They take pixels in [0, 1], and return logits.
"""

from collections.abc import Callable

import keras
from keras import layers

LayerFactory = Callable[[], keras.Layer]


def create_batch_norm() -> keras.Layer:
    return layers.BatchNormalization(momentum=0.9)


def apply_conv_bn(
    x: keras.KerasTensor, width: int, kernel_size: int, stride: int = 1
) -> keras.KerasTensor:
    x = layers.Conv2D(width, kernel_size, stride, "same", use_bias=False)(x)
    return create_batch_norm()(x)


def build_cnn1(
    activation: LayerFactory,
    norm: LayerFactory = create_batch_norm,
    filter_count: int = 10,
    kernel_size: int = 3,
    class_count: int = 10,
) -> keras.Model:
    """The RePSU paper's Table 1, for MNIST."""
    hidden_layers = [
        layers.Conv2D(filter_count, kernel_size),
        norm(),
        activation(),
        layers.Flatten(),
    ]
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden_layers, layers.Dense(class_count)])


def build_cnn2(activation: LayerFactory, image_size: int, class_count: int) -> keras.Model:
    """The RePSU paper's Table 8. It gives no strides, so each convolution here has one of 2."""
    model = keras.Sequential([keras.Input((image_size, image_size, 1))])
    for index, (width, kernel_size) in enumerate([(96, 3), (128, 5), (384, 7), (192, 5), (128, 3)]):
        model.add(layers.Conv2D(width, kernel_size, 2, "same"))
        model.add(create_batch_norm())
        model.add(layers.ReLU() if index else activation())
    for layer in (layers.Flatten(), layers.Dense(4096, "relu"), layers.Dense(class_count)):
        model.add(layer)
    return model


def build_resnet18(
    activation: LayerFactory, class_count: int, width: int = 64, branches_only: bool = False
) -> keras.Model:
    """The CIFAR form: a 3x3 stem and no pooling before the first block."""
    trunk_activation = layers.ReLU if branches_only else activation
    inputs = keras.Input((32, 32, 3))
    x = trunk_activation()(apply_conv_bn(inputs, width, 3, 1))
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        width *= stride
        residual = apply_conv_bn(activation()(apply_conv_bn(x, width, 3, stride)), width, 3, 1)
        x = trunk_activation()(
            residual + (x if stride == 1 else apply_conv_bn(x, width, 1, stride))
        )
    return keras.Model(inputs, layers.Dense(class_count)(layers.GlobalAveragePooling2D()(x)))


def build_efficient_cnn(
    activation: LayerFactory,
    norm: LayerFactory = create_batch_norm,
    class_count: int = 10,
    block_number: int | None = None,
) -> keras.Model:
    """The Bayesian PASA paper's small CIFAR network. With `block_number`, other blocks use ReLU."""
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for block, width in enumerate((16, 32, 64), 1):
        block_activation = activation if block_number in (None, block) else layers.ReLU
        convolution = layers.Conv2D(width, 3, padding="same")
        for layer in (convolution, norm(), block_activation(), layers.MaxPooling2D()):
            model.add(layer)
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(class_count))
    return model
