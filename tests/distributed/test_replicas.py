"""Every replica ends with the weights and statistics of one device that saw the whole batch."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.distributed import train
from tests.utils import assert_close, require_backend, run_python


@pytest.fixture(scope="module")
def single_device_weights():
    return train.fit_model(train.build_model()).weights


def find_free_ports():
    with socket.create_server(("localhost", 0)) as a, socket.create_server(("localhost", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


@pytest.mark.parametrize(
    ("engine", "process_count", "replica_count"),
    [
        pytest.param("mirrored", 1, 2, marks=require_backend("tensorflow")),
        pytest.param("multi_worker", 2, 2, marks=require_backend("tensorflow")),
        pytest.param("data_parallel", 1, 1, marks=require_backend("jax")),
        pytest.param("channels_sharded", 1, 1, marks=require_backend("jax")),
        pytest.param("ddp", 2, 6, marks=require_backend("torch")),
        pytest.param("model_parallel", 2, 4, marks=require_backend("torch")),
    ],
)
def test_replicas_equal_one_device(
    engine, process_count, replica_count, single_device_weights, tmp_path
):
    ports = find_free_ports()

    def run_rank(rank):
        cluster = (rank, *ports) if process_count > 1 else ()
        run_python("-m", train.__name__, engine, tmp_path, *cluster, JAX_NUM_CPU_DEVICES="4")

    with ThreadPoolExecutor(process_count) as pool:
        list(pool.map(run_rank, range(process_count)))
    files = list(tmp_path.iterdir())
    assert len(files) == replica_count
    for file in files:
        with np.load(file) as replica:
            for actual, expected in zip(replica.values(), single_device_weights, strict=True):
                assert_close(actual, expected, name=f"{file.name} {expected.path}")


@require_backend("jax")
def test_jax_sharding_matrix():
    """In a new process, since JAX fixes its number of devices at the first op."""
    cases = Path(__file__).with_name("jax_sharding_cases.py")
    output = run_python("-m", "pytest", "-p", "no:cacheprovider", cases, JAX_NUM_CPU_DEVICES="4")
    assert " passed" in output
