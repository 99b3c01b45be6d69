"""Convolutions whose epilogue runs in registers, against the reference kernels."""

import pytest
from helpers import assert_close

import ndengine as mx
from ndengine import np
from ndengine.codegen.cpu.epilogue import Finish
from ndengine.codegen.target import host
from ndengine.gluon import nn


@pytest.mark.skipif(not host().usable, reason="this processor gets no generated code")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "groups"),
    [(3, 12, 3, 1), (20, 150, 1, 1), (12, 38, 1, 2), (21, 21, 3, 21), (64, 64, 5, 64)],
)
def test_bias_batch_norm_and_relu(inputs, outputs, kernel, groups, dtype, monkeypatch):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(outputs, kernel, 2, 1, groups=groups), nn.BatchNorm(), nn.Activation("relu"))
    net.cast(dtype)
    net.initialize()
    x = np.random.uniform(-1, 1, (3, inputs, 19, 22), dtype)
    with mx.settings.override(kernels="reference"):
        net(x)
        for name, parameter in net.collect_params().items():
            low = 0.5 if "var" in name else -1
            parameter.set_data(np.random.uniform(low, 1, parameter.shape, dtype))
        expected = net(x)
    found, of = [], Finish.of
    monkeypatch.setattr(Finish, "of", lambda *args: found.append(of(*args)) or found[-1])
    net.hybridize()
    assert_close(net(x), expected)
    assert [len(finish.operands) for finish in found] == [4]
