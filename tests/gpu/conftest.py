import contextlib
import shutil

import pytest
import simulated_gpu
from simulated_gpu import streams

import ndengine as mx


@pytest.fixture(scope="module")
def gpu(request):
    """`mx.gpu(0)`: a real GPU if there is one, and otherwise the simulator."""
    if mx.num_gpus() or request.config.getoption("--real-gpu"):
        mx.gpu(0).require()
        yield mx.gpu(0)
        return
    if shutil.which("g++") is None:
        pytest.skip("there is no GPU, and simulating one needs g++")
    with simulated_gpu.installed():
        yield mx.gpu(0)


@pytest.fixture
def second_gpu(gpu):
    if mx.num_gpus() < 2:
        pytest.skip("it needs two GPUs")
    return mx.gpu(1)


@pytest.fixture
def no_waits(gpu):
    """A `with` block in which the host must not wait for the GPU. Only the simulator can tell."""

    @contextlib.contextmanager
    def block():
        before = streams.Stream.waits
        yield
        assert streams.Stream.waits == before

    return block
