"""Two MPI ranks on this machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = ROOT / "tests" / "mpi_program.py"


@pytest.fixture(scope="module")
def launch():
    """A function that runs Python on two ranks."""
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if launcher is None:
        pytest.skip("there is no mpiexec: install the `mpi` extra")
    # The launcher's own limit ends the ranks too, which killing it might not.
    env = os.environ | {"PYTHONPATH": str(ROOT), "NDENGINE_THREADS": "1", "MPIEXEC_TIMEOUT": "150"}

    def run(*arguments):
        command = [launcher, "-n", "2", sys.executable, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=160)

    trial = run("-c", "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2")
    if trial.returncode:
        pytest.skip(f"MPI cannot start here: {trial.stderr[-300:]}")
    return run


def test_two_ranks_train_to_the_weights_of_one_process(launch):
    job = launch(PROGRAM, "succeed")
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("agrees") == 2


def test_example(launch):
    job = launch(ROOT / "examples" / "train_mpi.py", "--steps=10", "--batch-size=16")
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["loss"] < 1  # guessing gives 2.3


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "the disk is full"),
        ("exits", "rank 1 has exited"),
        ("differs", "is doing something else"),
    ],
)
def test_a_failed_rank_ends_the_job(launch, how, message):
    job = launch(PROGRAM, "fail", how)
    assert job.returncode != 0
    assert message in job.stderr
    assert "TIMED OUT" not in job.stdout + job.stderr
