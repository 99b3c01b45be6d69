"""Two MPI ranks with a GPU each."""

import pytest

import ndengine as mx


def test_two_ranks_sum_through_nccl(gpu, launch):
    if mx.num_gpus() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    job = launch("-m", "tests.gpu.mpi_program")
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("agrees") == 2
