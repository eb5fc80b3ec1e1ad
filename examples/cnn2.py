"""CNN-2: five convolutions on GFBF textures, with the activation under test after the first.

Without --data the textures are synthesized.
"""

from argparse import Namespace
from functools import partial

from examples.common import networks, textures
from examples.common.data import load_dataset
from examples.common.options import ExperimentParser, parse_positive_int
from examples.common.runner import Experiment, run_experiment

PAPER_DEFAULTS = {
    "activations": ["ReLU", "Swish", "Mish", "PSwish", "PMish", "RePSKU-random", "RePSHU", "RePSU"],
    "epochs": 100,
    "batch_size": 32,
}
QUICK_DEFAULTS = {"activations": ["ReLU", "RePSU"], "data": None, "image_size": 32}


def create_experiment(arguments: list[str] | None = None) -> tuple[Experiment, Namespace]:
    parser = ExperimentParser("cnn2", __doc__)
    parser.add_argument(
        "--size",
        dest="image_size",
        type=parse_positive_int,
        default=128,
        help="height and width of the images",
    )
    options = parser.parse_options(arguments, PAPER_DEFAULTS, QUICK_DEFAULTS)
    if options.data:
        data = load_dataset(options.data, options.image_size, options.max_images, "L")
    else:
        data = textures.synthesize_dataset(options.image_size, options.max_images)
    cases = {
        "CNN-2": partial(
            networks.build_cnn2, image_size=options.image_size, class_count=len(data.classes)
        )
    }
    input_digests = {"images": data.compute_digest()}
    return Experiment(cases, data.train, {"test": data.test}, input_digests=input_digests), options


if __name__ == "__main__":
    run_experiment(*create_experiment())
