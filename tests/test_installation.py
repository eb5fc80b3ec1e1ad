"""Installs the package into a new environment with one backend, and trains a model there."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.utils import BACKEND, ROOT

pytestmark = pytest.mark.slow

TRAINING_SCRIPT = """
import importlib.util, keras, numpy as np, keras_repsu as kr

assert "site-packages" in kr.__file__
assert sum(bool(importlib.util.find_spec(name)) for name in ("jax", "tensorflow", "torch")) == 1
x = np.random.default_rng(0).standard_normal((64, 32, 32, 16), "float32")
layers = [kr.RePSU(), kr.BayesianRLayerNorm(), kr.GatedPASA()]
model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
model.compile(keras.optimizers.Adam(0.01), "mse")
first_loss, *_, last_loss = model.fit(x, x, epochs=3, verbose=0).history["loss"]
assert last_loss < first_loss
model.save("a.keras")
np.testing.assert_array_equal(keras.saving.load_model("a.keras").predict(x), model.predict(x))
"""


def run_command(directory, *command, **environment):
    environment = os.environ | {"PYTHONPATH": ""} | environment
    subprocess.run(command, cwd=directory, env=environment, check=True)


def install_and_train(url, directory):
    venv.create(directory / "env", symlinks=True)
    python = directory / "env/bin/python"
    # Bytecode for modules that are never imported would take most of the installation time.
    pip_install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    run_command(directory, *pip_install, "--quiet", f"keras_repsu[{BACKEND}] @ {url}")
    # The empty PATH hides the C++ compiler.
    environment = {"KERAS_BACKEND": BACKEND, "PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(directory)}
    run_command(directory, python, "-c", TRAINING_SCRIPT, **environment)
    shutil.rmtree(directory / "env")  # pytest retains `tmp_path`, and torch takes several GB.


def test_wheel_installs_and_trains(tmp_path):
    # setuptools would include stale files from a `build` directory in the working tree.
    ignore = shutil.ignore_patterns(".*", "build", "dist", "runs", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignore)
    run_command(tmp_path, sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packaged_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    source_files = (path for path in (source / "keras_repsu").rglob("*") if path.is_file())
    assert packaged_files == {path.relative_to(source).as_posix() for path in source_files}
    install_and_train(wheel.as_uri(), tmp_path)


def test_git_url_installs_and_trains(tmp_path):
    install_and_train(f"git+file://localhost{ROOT}", tmp_path)
