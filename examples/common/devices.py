"""Uses every device through the backend's own data parallelism."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import keras

# `torchrun` sets these for each of its processes.
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Devices(NamedTuple):
    count: int
    are_gpus: bool
    scope: Callable[[], AbstractContextManager] = contextlib.nullcontext  # in which to build models


def detect_devices() -> Devices:
    if keras.config.backend() == "jax":
        import jax

        devices = Devices(jax.device_count(), jax.default_backend() == "gpu")
        if devices.count == 1:
            return devices
        return devices._replace(scope=keras.distribution.DataParallel().scope)

    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        gpus = tf.config.list_logical_devices("GPU")
        logical_devices = gpus or tf.config.list_logical_devices("CPU")
        devices = Devices(len(logical_devices), bool(gpus))
        if devices.count == 1:
            return devices
        return devices._replace(scope=tf.distribute.MirroredStrategy(logical_devices).scope)

    import torch

    if WORLD_SIZE > 1:  # `fit` wraps a model in DistributedDataParallel once there is a group.
        if keras.version().startswith("3.15."):
            raise SystemExit(f"torchrun needs Keras 3.16 or later, but this is {keras.version()}.")
        keras.distribution.initialize()
    return Devices(WORLD_SIZE, torch.cuda.is_available())


def destroy_process_group() -> None:
    """Destroys torch's process group, whose threads can abort the process at exit."""
    if keras.config.backend() == "torch" and WORLD_SIZE > 1:
        import torch

        keras.utils.clear_session()  # Old models would keep the group alive.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
