"""ResNet-18 on CIFAR-100, by the Bayesian PASA paper's protocol."""

from argparse import Namespace
from functools import partial

import numpy as np

from examples.common import networks
from examples.common.data import load_dataset
from examples.common.options import ExperimentParser, parse_positive_int
from examples.common.runner import Experiment, run_experiment

PAPER_DEFAULTS = {
    "activations": ["ReLU", "GELU", "Swish", "PASA", "BayesianPASA"],
    "data": "cifar100",
    "epochs": 50,
    "learning_rate": 0.1,
    "weight_decay": 5e-4,
    "search": False,
}
QUICK_DEFAULTS = {
    "activations": ["ReLU", "BayesianPASA"],
    "max_images": 32,
    "seed_count": 1,
    "width": 8,
}


def augment_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A crop after padding by 4, a flip, and brightness and contrast changed by up to 20%."""
    image_count, image_size = images.shape[:2]
    padded = np.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)))
    rows, columns = rng.integers(9, size=(2, image_count, 1)) + np.arange(image_size)
    columns = np.where(rng.random((image_count, 1)) < 0.5, columns, columns[:, ::-1])
    x = padded[np.arange(image_count)[:, None, None], rows[:, :, None], columns[:, None]]
    brightness, contrast = np.float32(rng.uniform(0.8, 1.2, (2, image_count, 1, 1, 1)))
    x = (x * brightness).clip(0, 1)
    mean = x.mean((1, 2, 3), keepdims=True)
    return (mean + contrast * (x - mean)).clip(0, 1)


def create_experiment(arguments: list[str] | None = None) -> tuple[Experiment, Namespace]:
    parser = ExperimentParser("resnet18", __doc__)
    parser.add_argument(
        "--width", type=parse_positive_int, default=64, help="number of channels in the first stage"
    )
    parser.add_argument(
        "--branches-only",
        action="store_true",
        help="use ReLU in the stem and after each residual addition",
    )
    options = parser.parse_options(arguments, PAPER_DEFAULTS, QUICK_DEFAULTS)
    data = load_dataset(options.data, 32, options.max_images)
    build_network = partial(
        networks.build_resnet18,
        class_count=len(data.classes),
        width=options.width,
        branches_only=options.branches_only,
    )
    input_digests = {"images": data.compute_digest()}
    return Experiment(
        {"ResNet-18": build_network},
        data.train,
        {"test": data.test},
        augment_images,
        input_digests=input_digests,
    ), options


if __name__ == "__main__":
    run_experiment(*create_experiment())
