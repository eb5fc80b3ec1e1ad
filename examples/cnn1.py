"""CNN-1: one convolution on MNIST, over the RePSU paper's filter counts and kernel sizes."""

from argparse import Namespace
from functools import partial

from examples.common import networks
from examples.common.data import load_dataset
from examples.common.options import ExperimentParser, parse_positive_int
from examples.common.runner import Experiment, run_experiment

PAPER_DEFAULTS = {
    "activations": ["ReLU", "Swish", "Mish", "PSwish", "PMish", "RePSKU-random"],
    "data": "mnist",
    "epochs": 1,
    "seed_count": 100,
    "filter_counts": [10, 20, 30, 40, 50],
    "kernel_sizes": [2, 3, 4, 5, 6, 7],
}
QUICK_DEFAULTS = {"activations": ["ReLU", "RePSKU"], "filter_counts": [10], "kernel_sizes": [2, 3]}


def create_experiment(arguments: list[str] | None = None) -> tuple[Experiment, Namespace]:
    parser = ExperimentParser("cnn1", __doc__)
    parser.add_argument(
        "--filters",
        dest="filter_counts",
        nargs="+",
        type=parse_positive_int,
        help="numbers of convolution filters",
    )
    parser.add_argument(
        "--sizes",
        dest="kernel_sizes",
        nargs="+",
        type=parse_positive_int,
        help="heights and widths of the convolution kernel",
    )
    options = parser.parse_options(arguments, PAPER_DEFAULTS, QUICK_DEFAULTS)
    if max(options.kernel_sizes) > 28:
        parser.error(
            f"--sizes must be at most 28, the image size. Received: {options.kernel_sizes}"
        )
    data = load_dataset(options.data, 28, options.max_images, "L")
    build_network = partial(networks.build_cnn1, class_count=len(data.classes))
    cases = {
        f"{filter_count} filters of {kernel_size}x{kernel_size}": partial(
            build_network, filter_count=filter_count, kernel_size=kernel_size
        )
        for filter_count in options.filter_counts
        for kernel_size in options.kernel_sizes
    }
    input_digests = {"images": data.compute_digest()}
    return Experiment(cases, data.train, {"test": data.test}, input_digests=input_digests), options


if __name__ == "__main__":
    run_experiment(*create_experiment())
