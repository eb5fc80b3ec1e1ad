"""Trains on several CPU devices or processes, and saves each replica's weights.

python -m tests.distributed.train ENGINE OUTPUT_DIRECTORY [RANK PORT PORT]
"""

import contextlib
import datetime
import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

import keras_repsu as kr
from tests.utils import random_normal, to_numpy

# Past the size thresholds of the fused paths, even on half of a batch.
SHAPE, STEP_COUNT, LEARNING_RATE = (8, 64, 64, 8), 3, 0.05


def create_batches():
    """The halves of each batch differ in mean and in variance."""
    x = random_normal((STEP_COUNT, *SHAPE))
    x[:, 4:] = 3 * x[:, 4:] + 2
    return x, random_normal((STEP_COUNT, *SHAPE), 1)


def build_model():
    layers = [kr.GatedPASA(momentum=0.5), kr.RePSKU(), kr.PASA(), kr.BayesianRLayerNorm()]
    model = keras.Sequential([keras.Input(SHAPE[1:]), *layers])
    model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
    return model


def fit_model(model, rank=0, rank_count=1):
    shards = (np.split(tensor, rank_count, axis=1)[rank] for tensor in create_batches())
    batch_size = SHAPE[0] // rank_count
    model.fit(*map(np.concatenate, shards), batch_size=batch_size, shuffle=False, verbose=0)
    return model


def train_mirrored():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = build_model()
    copies = (strategy.experimental_local_results(w.value) for w in fit_model(model).weights)
    return list(zip(*copies, strict=True))


def train_multi_worker(rank, *ports):
    import tensorflow as tf

    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = build_model()
        model.optimizer.build(model.trainable_weights)

    # Keras's own `fit` fails under this strategy, with any model.
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y)) / len(ports)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

    run_step = tf.function(lambda *shard: strategy.run(train_step, shard))
    for batch in zip(*create_batches(), strict=True):
        run_step(*(np.split(tensor, len(ports))[rank] for tensor in batch))
    return [model.get_weights()]


def train_on_jax_devices(distribution):
    import jax

    keras.distribution.set_distribution(distribution)
    model = fit_model(build_model())

    def compute_loss(weights, state, x):
        y, state = model.stateless_call(weights, state, x, training=True)
        return y.sum(), state

    x = jax.device_put(random_normal(SHAPE), distribution.get_data_layout(SHAPE).backend_layout)
    groups = (model.trainable_weights, model.non_trainable_weights)
    arguments = *([weight.value for weight in group] for group in groups), x
    program = jax.jit(jax.grad(compute_loss, has_aux=True)).lower(*arguments).compile().as_text()
    assert "all-reduce" in program
    assert "callback" not in program
    assert "f32[8,64,64," not in program, "The whole batch is on one device."
    return [model.get_weights()]


def train_data_parallel():
    return train_on_jax_devices(keras.distribution.DataParallel())


def create_model_parallel(mesh_shape):
    devices = keras.distribution.list_devices()
    layouts = keras.distribution.LayoutMap(
        keras.distribution.DeviceMesh(mesh_shape, ["batch", "model"], devices)
    )
    layouts["(alpha0|temperature|shift|scale|gamma)(_start)?$"] = ("model",)
    return keras.distribution.ModelParallel(
        layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
    )


def train_channels_sharded():
    return train_on_jax_devices(create_model_parallel((2, 2)))


@contextlib.contextmanager
def join_process_group(rank, ports):
    import torch

    address, timeout = f"tcp://localhost:{ports[0]}", datetime.timedelta(seconds=300)
    torch.distributed.init_process_group("gloo", address, timeout, len(ports), rank)
    yield
    torch.distributed.barrier()  # so that no rank leaves while another still needs it


def train_ddp(rank, *ports):
    import torch

    def run_loop(wrap):
        model = build_model()
        parallel = wrap(torch.nn.parallel.DistributedDataParallel(model))
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        for batch in zip(*create_batches(), strict=True):
            x, y = (torch.from_numpy(tensor).chunk(len(ports))[rank] for tensor in batch)
            optimizer.zero_grad()
            (parallel(x, training=True) - y).square().mean().backward()
            optimizer.step()
        return model.get_weights()

    with join_process_group(rank, ports):
        # Outside a data-parallel forward pass, a call involves no other rank.
        for _ in range(1 + rank):
            layer, x = kr.GatedPASA(), (1 + rank) * random_normal((8, 4))
            layer(x, training=True)
            np.testing.assert_allclose(layer.get_statistics()["noise_variance"], x.var(), 1e-5)
        return [
            run_loop(lambda module: module),
            run_loop(lambda module: torch.compile(module, backend="eager")),
            fit_model(build_model(), rank, len(ports)).get_weights(),
        ]


def train_model_parallel(rank, *ports):
    replicas = []
    with join_process_group(rank, ports):
        for batch_rank_count in (1, 2):
            with create_model_parallel((batch_rank_count, 2 // batch_rank_count)).scope():
                model = fit_model(build_model(), rank % batch_rank_count, batch_rank_count)
                replicas.append(model.get_weights())
    return replicas


if __name__ == "__main__":
    engine, output_directory, *numbers = sys.argv[1:]
    for index, weights in enumerate(globals()[f"train_{engine}"](*map(int, numbers))):
        np.savez(Path(output_directory, f"{os.getpid()}-{index}"), *map(to_numpy, weights))
    # A process group's threads can abort the interpreter while it shuts down.
    os._exit(0)
