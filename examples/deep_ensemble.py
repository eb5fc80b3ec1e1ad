"""DEL: trainable backbones, each with an activation and pooling on top, fused by a dense head."""

from argparse import Namespace

import keras
from keras import layers

from examples.common import backbones
from examples.common.data import load_dataset
from examples.common.networks import LayerFactory
from examples.common.options import ExperimentParser
from examples.common.runner import Experiment, run_experiment

PAPER_DEFAULTS = {
    "activations": ["ReLU", "PMish", "PSwish", "RePSKU-random"],
    "data": "cifar10",
    "epochs": 10,
    "batch_size": 32,
}
QUICK_DEFAULTS = {
    "activations": ["RePSKU"],
    "image_size": 71,
    "max_images": 16,
    "batch_size": 8,
    "seed_count": 1,
}
FEATURE_SELECTORS = backbones.FEATURE_SELECTORS | {
    "Xception": lambda backbone: backbone.get_layer("block14_sepconv2_bn").output
}


def set_batch_norm_momentum(model: keras.Model) -> None:
    """With NASNet's own momentum of 0.9997, a short run would be tested on stale statistics."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            set_batch_norm_momentum(layer)
        elif isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9


def create_experiment(arguments: list[str] | None = None) -> tuple[Experiment, Namespace]:
    parser = ExperimentParser("deep_ensemble", __doc__)
    backbones.add_arguments(parser)
    parser.add_argument(
        "--pretrained", action="store_true", help="initialize with ImageNet weights"
    )
    parser.add_argument(
        "--no-branch-dense", action="store_true", help="omit the 200-unit dense layers"
    )
    options = parser.parse_options(arguments, PAPER_DEFAULTS, QUICK_DEFAULTS)
    data = load_dataset(options.data, options.load_size, options.max_images)

    def build_ensemble(activation: LayerFactory) -> keras.Model:
        inputs = keras.Input((options.load_size, options.load_size, 3))
        pixels = layers.Resizing(options.image_size, options.image_size)(
            layers.Rescaling(255)(inputs)
        )
        branches = []
        for name in options.backbones:
            x = backbones.apply_backbone(
                name, pixels, options.pretrained and not options.quick, FEATURE_SELECTORS.get(name)
            )
            x = layers.GlobalAveragePooling2D()(activation()(x))
            branches.append(x if options.no_branch_dense else layers.Dense(200)(x))
        concatenated = keras.ops.concatenate(branches, axis=1)
        model = keras.Model(inputs, layers.Dense(len(data.classes))(concatenated))
        set_batch_norm_momentum(model)
        return model

    input_digests = {"images": data.compute_digest()}
    return Experiment(
        {"DEL": build_ensemble}, data.train, {"test": data.test}, input_digests=input_digests
    ), options


if __name__ == "__main__":
    run_experiment(*create_experiment())
