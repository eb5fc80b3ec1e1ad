"""Sets up `.venv`, then runs the demo, the tests or the linters. It requires only Python."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
BACKENDS = ("jax", "tensorflow", "torch")
# The newest version that has wheels of TensorFlow and of h5py, which Keras requires.
PYTHON_VERSION = (ROOT / ".python-version").read_text("utf-8").strip()

# Each runs as a separate job per backend, so that no core idles at the end. Longest first.
LARGE_TEST_DIRECTORIES = ("tests/layers", "tests/execution", "tests/examples", "tests/export")
# The oldest supported release. keras-cv imports on no later one.
OLDEST_KERAS = "keras==3.15.1"
OLDEST_KERAS_TESTS = (
    "tests/transforms/test_keras_cv.py",
    "tests/transforms/test_freezing.py",
    "tests/layers/test_published_values.py",
    "tests/test_stored_format.py",
)
# It runs on JAX, the smallest download. `-m slow` covers the other backends.
INSTALLATION_TEST = "tests/test_installation.py::test_wheel_installs_and_trains"


class TestJob(NamedTuple):
    name: str
    backend: str
    pytest_arguments: list[str]
    overlay_directory: Path | None = None


def run_python(*arguments: str | Path, **environment: str) -> None:
    exit_code = subprocess.call([PYTHON, *arguments], cwd=ROOT, env=os.environ | environment)
    if exit_code:
        sys.exit(exit_code)


def create_venv() -> None:
    is_required_version = sys.version.startswith(f"{PYTHON_VERSION}.")
    interpreter = sys.executable if is_required_version else shutil.which(f"python{PYTHON_VERSION}")
    if not interpreter:
        sys.exit(f"Install Python {PYTHON_VERSION}, and run this script with it.")
    subprocess.check_call([interpreter, "-m", "venv", VENV])


def install_package(extras: str) -> None:
    if not PYTHON.exists():
        create_venv()
    version = subprocess.check_output([PYTHON, "--version"], text=True).strip()
    if not version.startswith(f"Python {PYTHON_VERSION}."):
        sys.exit(f"{VENV} has {version}, not {PYTHON_VERSION}. Delete it, and run this again.")
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extras.encode()).hexdigest()
    marker_file = VENV / f"installed-{digest[:16]}"
    if not marker_file.exists():
        print(f"Installing keras_repsu[{extras}] into {VENV}", flush=True)
        run_python("-m", "pip", "install", "--quiet", "--editable", f".[{extras}]")
        marker_file.touch()


def install_overlay(requirement: str) -> Path:
    """Returns a directory that shadows the venv's version of a package when on `PYTHONPATH`."""
    directory = VENV / requirement.replace("==", "-")
    if not directory.exists():
        run_python(
            "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory, requirement
        )
    return directory


def list_default_jobs(backends: list[str], overlay_directory: Path) -> list[TestJob]:
    """Returns the jobs of the default suite. Short jobs come last, to balance the cores."""
    groups = {directory: [directory] for directory in LARGE_TEST_DIRECTORIES}
    groups["other tests"] = [f"--ignore={directory}" for directory in LARGE_TEST_DIRECTORIES]
    jobs = [
        TestJob(name, backend, arguments)
        for name, arguments in groups.items()
        for backend in backends
    ]
    if "jax" in backends:
        jobs.append(TestJob("installation", "jax", ["-m", "slow", INSTALLATION_TEST]))
    return jobs + [
        TestJob(OLDEST_KERAS, backend, list(OLDEST_KERAS_TESTS), overlay_directory)
        for backend in backends
    ]


def run_test_job(job: TestJob) -> bool:
    """Runs pytest, prints its complete output, and returns whether it passed."""
    # By default torch's idle threads busy-wait, on the cores that the other jobs need.
    environment = {"KERAS_BACKEND": job.backend, "OMP_WAIT_POLICY": "PASSIVE"}
    if job.overlay_directory:
        environment["PYTHONPATH"] = str(job.overlay_directory)
    start_time = time.monotonic()
    completed_process = subprocess.run(
        [PYTHON, "-m", "pytest", *job.pytest_arguments],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    title = f"{job.backend}: {job.name} ({time.monotonic() - start_time:.0f} s)"
    print(f"\n== {title} ==\n{completed_process.stdout}", flush=True)
    return completed_process.returncode == 0


def run_tests(backends: list[str], pytest_arguments: list[str]) -> None:
    install_package("dev")
    if pytest_arguments:
        jobs = [TestJob(" ".join(pytest_arguments), name, pytest_arguments) for name in backends]
    else:
        jobs = list_default_jobs(backends, install_overlay(OLDEST_KERAS))
    print(f"Running {len(jobs)} test job(s). Each prints its output when it ends.", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        results = zip(jobs, executor.map(run_test_job, jobs), strict=True)
        failures = [f"{job.backend}: {job.name}" for job, passed in results if not passed]
    if failures:
        sys.exit(f"Failed jobs: {'; '.join(failures)}")


def run_demo(backends: list[str], arguments: list[str]) -> None:
    install_package(f"{backends[0]},demo")
    run_python("examples/digits.py", *arguments, KERAS_BACKEND=backends[0])


def run_linters(backends: list[str], arguments: list[str]) -> None:
    install_package("dev")
    run_python("-m", "ruff", "check", ".")
    run_python("-m", "ruff", "format", "--check", ".")
    run_python("-m", "mypy")


if __name__ == "__main__":
    commands = {"demo": run_demo, "test": run_tests, "lint": run_linters}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments are forwarded to the demo or to pytest."
    )
    parser.add_argument("command", choices=commands, help="the task to run")
    parser.add_argument(
        "--backend", choices=BACKENDS, help="Keras backend (default: jax for demo, all for test)"
    )
    options, remaining_arguments = parser.parse_known_args()
    backends = [options.backend] if options.backend else list(BACKENDS)
    commands[options.command](backends, remaining_arguments)
