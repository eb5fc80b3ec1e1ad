"""EfficientCNN on corrupted CIFAR-10, by the Bayesian PASA paper's protocol, or on clean images."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from examples.common import networks
from examples.common.activations import NORMS
from examples.common.corruptions import CORRUPTIONS, build_corruption_mixture
from examples.common.data import Images, load_dataset, load_test_set
from examples.common.options import ExperimentParser
from examples.common.runner import Experiment, run_experiment

PAPER_DEFAULTS = {
    "activations": ["ReLU", "BayesianPASA"],
    "norms": ["LayerNorm", "BayesianRLayerNorm"],
    "data": "cifar10",
    "epochs": 100,
    "batch_size": 64,
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "search": False,
}
QUICK_DEFAULTS = {"seed_count": 1}
# The nearest of Hendrycks and Dietterich's corruptions, at the severity that the paper names.
CIFAR_10_C = ("gaussian_noise_3", "impulse_noise_3", "gaussian_blur_3", "contrast_3")
CIFAR_10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


def plot_mixing_weights(
    model: keras.Model, name: str, images: np.ndarray, output_directory: Path
) -> None:
    """A histogram of each branch's weight, for each PASA layer."""
    pasa_layers = [layer for layer in model.layers if hasattr(layer, "mixing_weights")]
    if not pasa_layers:
        return
    figure = Figure((10, 3), layout="constrained")
    x, axes_iterator = images, iter(figure.subplots(1, len(pasa_layers), squeeze=False)[0])
    for layer in model.layers:
        if layer in pasa_layers:
            weights = keras.ops.convert_to_numpy(layer.mixing_weights(x)).reshape(-1, 3)
            axes, branches = next(axes_iterator), ["sigmoid", "soft-linear", "noise"]
            axes.hist(weights, 50, range=(0, 1), density=True, histtype="step", label=branches)
            axes.set(title=f"{x.shape[-1]} channels", xlabel="mixing weight")
        x = layer(x)
    axes.legend()
    figure.suptitle(name)
    figure.savefig(output_directory / f"mixing {name}.png")


def create_experiment(arguments: list[str] | None = None) -> tuple[Experiment, Namespace]:
    parser = ExperimentParser("efficient_cnn", __doc__)
    parser.add_argument("--norms", nargs="+", choices=NORMS, help="normalization layers to compare")
    parser.add_argument(
        "--block",
        type=int,
        choices=(1, 2, 3),
        help="apply the activation in this block only; the others use ReLU",
    )
    parser.add_argument("--clean", action="store_true", help="train and compare on clean images")
    parser.add_argument("--cifar10-c", action="store_true", help="also evaluate on CIFAR-10-C")
    options = parser.parse_options(arguments, PAPER_DEFAULTS, QUICK_DEFAULTS)
    data = load_dataset(options.data, 32, options.max_images)

    corrupted = build_corruption_mixture(data.test, seed=1)
    if options.clean:
        train, test_sets = data.train, {"test": data.test, "corrupted": corrupted}
    else:
        train, test_sets = build_corruption_mixture(data.train, seed=0), {"test": corrupted}
        for index, kind in enumerate(CORRUPTIONS):
            test_sets[kind] = Images(*(array[index :: len(CORRUPTIONS)] for array in corrupted))
    if options.cifar10_c:
        if " ".join(data.classes) != CIFAR_10_CLASSES:
            parser.error(f"--cifar10-c needs the classes {CIFAR_10_CLASSES}. Found: {data.classes}")
        test_sets |= {
            name: load_test_set(f"cifar10_corrupted/{name}", options.max_images)
            for name in CIFAR_10_C
        }

    build_network = partial(
        networks.build_efficient_cnn, class_count=len(data.classes), block_number=options.block
    )
    return Experiment(
        {norm: partial(build_network, norm=NORMS[norm]) for norm in options.norms},
        train,
        test_sets,
        inspect_model=partial(
            plot_mixing_weights,
            images=corrupted.pixels[:64],
            output_directory=options.output_directory,
        ),
        input_digests={"images": data.compute_digest()},
    ), options


if __name__ == "__main__":
    run_experiment(*create_experiment())
