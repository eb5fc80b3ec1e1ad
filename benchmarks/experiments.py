"""The runs behind docs/results.md. Each resumes from its rows in benchmarks/results/experiments.

python -m benchmarks.experiments DATA_DIRECTORY [NAME ...]

DATA_DIRECTORY contains `cifar10/`, `cifar100/` and `mnist.npz`.
"""

import shlex
import subprocess
import sys

from benchmarks import result_store

_FIXED = "ReLU Swish GELU Mish"
_BASELINES = f"{_FIXED} PReLU"
_MAIN = f"{_BASELINES} RePSU RePSKU GatedPASA"
_SMALL = "efficient_cnn --epochs 4 --search"
_BATCH_NORM = f"{_SMALL} --norms BatchNorm --rate 0.02 --seeds 5"
_TIMM = "--backbones hf://timm/resnet18.a1_in1k hf://timm/efficientnet_b0.ra_in1k"
_SEL = f"shallow_ensemble {_TIMM} --size 128 --limit 20000 --data DATA/cifar10"
_SEL_ACTIVATIONS = f"{_BASELINES} PSwish PMish RePSKU-random RePSKU RePSU"
_RESNET = "resnet18 --width 16 --limit 10000 --epochs 4 --search --data DATA/cifar100"
_CNN1 = "cnn1 --data DATA/mnist.npz --seeds 10"

COMMANDS = {
    "cifar10": f"{_BATCH_NORM} --clean --data DATA/cifar10 --activations {_MAIN} "
    "RePSU-power RePSKU-frozen",
    "cifar10_corrupted": f"{_BATCH_NORM} --data DATA/cifar10 --activations ReLU GatedPASA",
    "cifar100": f"{_BATCH_NORM} --clean --data DATA/cifar100 --activations {_MAIN}",
    "cifar100_corrupted": f"{_BATCH_NORM} --data DATA/cifar100 --activations ReLU GatedPASA",
    **{
        name: f"{_BATCH_NORM} --clean --data DATA/cifar10 --seeds 3 --block {block} "
        "--activations RePSKU"
        for name, block in (("first_block", 1), ("last_block", 3))
    },
    "norms": f"{_SMALL} --rate 0.01 --limit 20000 --data DATA/cifar10",
    "sel": f"{_SEL} --activations {_SEL_ACTIVATIONS}",
    "sel_adam": f"{_SEL} --optimizer adam --rate 2.5e-4 --shared-rate 1e-3 "
    f"--activations {_SEL_ACTIVATIONS}",
    "sel_two_class": f"{_SEL} --two-class --epochs 2 --activations {_SEL_ACTIVATIONS}",
    "del": f"deep_ensemble {_TIMM} --pretrained --size 64 --limit 4000 --epochs 1 "
    f"--optimizer adam --rate 1e-3 --data DATA/cifar10 "
    f"--activations {_BASELINES} RePSKU-random RePSU",
    "cnn2": f"cnn2 --size 32 --epochs 3 --activations {_BASELINES} RePSU RePSKU-random RePSHU",
    "resnet18": f"{_RESNET} --activations {_MAIN} BayesianPASA",
    "resnet18_branches": f"{_RESNET} --branches-only --activations GatedPASA RePSKU",
    "cnn1_grid": f"{_CNN1} --filters 50 --sizes 7 --activations {_BASELINES} RePSKU-random RePSU",
    "cnn1": f"{_CNN1} --filters 10 --sizes 3 --activations {_MAIN} "
    "RePSU-power RePSKU-random PSwish PMish BayesianPASA",
}


def main(data_directory: str, *names: str) -> None:
    if unknown := [name for name in names if name not in COMMANDS]:
        raise SystemExit(f"Each NAME must be one of {list(COMMANDS)}. Received: {unknown}")
    for name in names or COMMANDS:
        script, *flags = (
            word.replace("DATA", data_directory) for word in shlex.split(COMMANDS[name])
        )
        output_directory = result_store.EXPERIMENTS_DIRECTORY / name
        subprocess.check_call(
            [sys.executable, "-m", f"examples.{script}", *flags, "--out", output_directory]
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
