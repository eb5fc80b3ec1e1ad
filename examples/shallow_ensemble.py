"""SEL: frozen backbones, an activation with per-feature parameters, and a dense head."""

from argparse import Namespace
from pathlib import Path

import keras
import numpy as np
from keras import layers

from examples.common import backbones, features
from examples.common.data import Dataset, Images, load_dataset
from examples.common.networks import LayerFactory
from examples.common.options import ExperimentParser, parse_positive_float
from examples.common.runner import Experiment, run_experiment

PAPER_DEFAULTS = {
    "activations": ["ReLU", "PMish", "PSwish", "RePSKU-random"],
    "data": "cifar10",
    "epochs": 1,
    "schedule": "constant",
    "learning_rate": 0.00125,
    "shared_learning_rate": 0.01,
}
QUICK_DEFAULTS = {"activations": ["ReLU", "RePSKU"], "image_size": 71}
VEHICLES = ("airplane", "automobile", "ship", "truck")


def build_feature_extractor(options: Namespace) -> keras.Model:
    keras.utils.clear_session()  # The layers' names are part of the cache's key.
    keras.utils.set_random_seed(0)
    inputs = keras.Input((options.load_size, options.load_size, 3))
    x = layers.Resizing(options.image_size, options.image_size)(inputs)
    feature_maps = [
        backbones.apply_backbone(name, x, not options.quick, backbones.FEATURE_SELECTORS.get(name))
        for name in options.backbones
    ]
    return keras.Model(
        inputs,
        keras.ops.concatenate(
            [layers.Flatten()(feature_map) for feature_map in feature_maps], axis=1
        ),
    )


def merge_into_two_classes(data: Dataset, selected_classes: list[str]) -> Dataset:
    if not set(selected_classes) < set(data.classes):
        raise SystemExit(
            f"--two-class must be a proper subset of {data.classes}. Received: {selected_classes}"
        )
    binary_labels = np.array([name not in selected_classes for name in data.classes], int)
    return Dataset(
        *(Images(x, binary_labels[labels]) for x, labels in data[:2]), ["selected", "others"]
    )


def create_experiment(arguments: list[str] | None = None) -> tuple[Experiment, Namespace]:
    parser = ExperimentParser("shallow_ensemble", __doc__)
    backbones.add_arguments(parser)
    parser.add_argument(
        "--two-class",
        nargs="*",
        metavar="CLASS",
        help=f"classify these classes against the others; with no names, {VEHICLES}",
    )
    parser.add_argument(
        "--shared-rate",
        dest="shared_learning_rate",
        type=parse_positive_float,
        help="a learning rate at which every activation is also evaluated",
    )
    parser.add_argument(
        "--cache",
        dest="cache_directory",
        type=Path,
        default=Path("runs/features"),
        help="directory for the extracted features",
    )
    options = parser.parse_options(arguments, PAPER_DEFAULTS, QUICK_DEFAULTS)

    data = load_dataset(options.data, options.load_size, options.max_images)
    if options.two_class is not None:
        data = merge_into_two_classes(data, options.two_class or list(VEHICLES))
    train, test = features.extract_features(
        build_feature_extractor(options),
        [data.train.pixels, data.test.pixels],
        options.cache_directory,
    )

    def build_head(activation: LayerFactory) -> keras.Model:
        return keras.Sequential(
            [keras.Input((train.feature_count,)), activation(), layers.Dense(len(data.classes))]
        )

    return Experiment(
        {"SEL": build_head},
        Images(train, data.train.labels),
        {"test": Images(test, data.test.labels)},
        input_digests={"images": data.compute_digest(), "features": train.path.stem},
    ), options


if __name__ == "__main__":
    run_experiment(*create_experiment())
