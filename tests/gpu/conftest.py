import shutil

import pytest
import simulated_gpu

import ndengine as mx


@pytest.fixture(scope="module")
def gpu():
    """`mx.gpu(0)`: a real GPU if there is one, and otherwise the simulator."""
    if mx.num_gpus():
        yield mx.gpu(0)
        return
    if shutil.which("g++") is None:
        pytest.skip("there is no GPU, and simulating one needs g++")
    with simulated_gpu.installed():
        yield mx.gpu(0)
