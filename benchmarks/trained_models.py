"""Small trained classifiers for the accuracy benchmarks, cached under `runs/`."""

import functools
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

import keras_repsu
from examples.common import networks
from examples.common.data import Images, load_dataset
from examples.transfer_learning import train_model

ACTIVATIONS = ("RePSU", "RePSKU", "RePSHU", "PSwish", "PMish", "BayesianPASA", "PASA", "GatedPASA")
_ALL_PARAMETERS = tuple(parameter.name for parameter in keras_repsu.RePSU.PARAMETERS)
VARIANTS = {
    "ReLU": (keras.layers.ReLU,),
    **{name: (getattr(keras_repsu, name),) for name in ACTIVATIONS},
    "RePSU, power learned": (functools.partial(keras_repsu.RePSU, learn=_ALL_PARAMETERS),),
    "BayesianRLayerNorm": (keras.layers.ReLU, keras_repsu.BayesianRLayerNorm),
}
_VALIDATION_SIZE = 2000


class Task(NamedTuple):
    name: str
    train: Images  # pixels in [0, 1]
    validation: Images
    test: Images


def load_task(name: str, source: str) -> Task:
    data = load_dataset(source, 28, mode="L") if name == "MNIST" else load_dataset(source, 32)
    images, test = (Images(np.float32(x / 255), labels) for x, labels in data[:2])
    return Task(
        name,
        images.select_range(_VALIDATION_SIZE, None),
        images.select_range(0, _VALIDATION_SIZE),
        test,
    )


def load_or_train_model(task: Task, variant: str, seed: int = 0) -> keras.Model:
    """CNN-1 after one epoch of MNIST, or EfficientCNN after two of CIFAR-10."""
    path = Path("runs/trained") / f"{task.name} {variant} {seed}.keras"
    if not path.exists():
        keras.utils.set_random_seed(seed)
        build_network, epochs = (
            (networks.build_cnn1, 1) if task.name == "MNIST" else (networks.build_efficient_cnn, 2)
        )
        model = build_network(*VARIANTS[variant])
        train_model(model, task.train, 5e-3, epochs, verbose=2)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(temporary_path := path.with_suffix(".partial.keras"))
        temporary_path.replace(path)
    return keras.saving.load_model(path, compile=False)
