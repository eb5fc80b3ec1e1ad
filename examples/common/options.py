"""The command-line flags that every experiment has."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from examples.common.activations import ACTIVATIONS

DATA_HELP = "class directories, an .npz file or a tensorflow-datasets name"
LIMIT_HELP = "maximum number of images in each of the training and test sets"
_QUICK_DEFAULTS = {
    "data": "noise",
    "max_images": 96,
    "batch_size": 16,
    "epochs": 1,
    "seed_count": 2,
    "search": False,
}


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more. Received: {text}")
    return int(text)


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive. Received: {text}")
    return float(text)


class ExperimentParser(argparse.ArgumentParser):
    """Add an experiment's own flags to it, then call `parse_options`."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(
            f"python -m examples.{name}",
            description=description,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        self.name, add = name, self.add_argument
        add(
            "--activations",
            nargs="+",
            choices=ACTIVATIONS,
            metavar="NAME",
            help="activations to compare: %(choices)s",
        )
        add("--data", help=DATA_HELP)
        add("--limit", dest="max_images", type=parse_positive_int, help=LIMIT_HELP)
        add("--epochs", type=parse_positive_int, help="number of training epochs per run")
        add(
            "--batch",
            dest="batch_size",
            type=parse_positive_int,
            default=128,
            help="global batch size, over all devices",
        )
        add(
            "--seeds",
            dest="seed_count",
            type=parse_positive_int,
            default=3,
            help="number of seeds per activation",
        )
        add(
            "--optimizer",
            choices=("sgd", "adam"),
            default="sgd",
            help="optimizer; SGD has momentum 0.9",
        )
        add(
            "--schedule",
            choices=("cosine", "constant"),
            default="cosine",
            help="learning rate schedule",
        )
        add(
            "--rate",
            dest="learning_rate",
            type=parse_positive_float,
            default=0.01,
            help="learning rate; with --search, the first one evaluated",
        )
        add(
            "--search",
            action=argparse.BooleanOptionalAction,
            default=True,
            help="tune each activation's learning rate on a tenth of the training images",
        )
        add(
            "--precision",
            choices=("auto", "float32", "mixed_float16", "mixed_bfloat16"),
            default="auto",
            help="dtype policy; auto is mixed_float16 on GPUs, and otherwise float32",
        )
        add(
            "--out",
            dest="output_directory",
            type=Path,
            default=Path("runs", name),
            help="output directory; an existing one is resumed",
        )
        add("--quick", action="store_true", help="smoke test: synthetic images, random weights")

    def parse_options(
        self,
        arguments: list[str] | None,
        paper_defaults: dict[str, Any],
        quick_defaults: dict[str, Any],
    ) -> argparse.Namespace:
        """With `--quick`, `quick_defaults` overrides `paper_defaults`."""
        self.set_defaults(**{"weight_decay": 0.0, "shared_learning_rate": None} | paper_defaults)
        if self.parse_args(arguments).quick:
            self.set_defaults(
                **_QUICK_DEFAULTS | quick_defaults,
                output_directory=Path("runs", f"{self.name}_quick"),
            )
            print("Quick run: synthetic images and random weights. The accuracies are not results.")
        options = self.parse_args(arguments)
        options.experiment, options.verbose = self.name, 1 if sys.stdout.isatty() else 2
        return options
