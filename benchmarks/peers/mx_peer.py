"""ndengine, and real MXNet, which runs the same program."""

import functools
import importlib
import os
from types import SimpleNamespace
from typing import Any

import models
from workloads import LEARNING_RATE

mx = importlib.import_module("mxnet" if os.environ["BENCHMARK_PEER"] == "mxnet" else "ndengine")
if mx.__name__ == "mxnet":
    mx.npx.set_np()


def _linear(x: Any, w: Any, b: Any = None) -> Any:
    return mx.npx.fully_connected(x, w, b, num_hidden=w.shape[0], no_bias=b is None)


LIB = SimpleNamespace(linear=_linear, tanh=mx.np.tanh, sigmoid=mx.npx.sigmoid, relu=mx.npx.relu)


def _array(values: Any) -> Any:
    return mx.np.array(values, dtype=values.dtype)


class Cell(mx.gluon.HybridBlock):
    """A network written by hand, as a Python loop over array ops."""

    def __init__(self, network: Any, weights: Any) -> None:
        super().__init__()
        self.network = network
        for k, weight in enumerate(weights):
            setattr(self, f"w{k}", mx.gluon.Parameter(f"w{k}", shape=weight.shape))
        self.count = len(weights)

    def forward(self, x: Any) -> Any:
        return self.network(LIB, x, *(getattr(self, f"w{k}").data() for k in range(self.count)))


def _layers(weights: Any) -> Any:
    net = mx.gluon.nn.HybridSequential()
    for weight in weights[::2]:
        units, inputs = weight.shape
        net.add(
            mx.gluon.nn.Dense(units, None if weight is weights[-2] else "relu", in_units=inputs)
        )
    return net


def _training(kind: str, variant: str, x: Any, labels: Any, *weights: Any) -> Any:
    net = _layers(weights) if kind == "mlp" else Cell(models.NETWORKS[kind], weights)
    net.initialize()
    for parameter, weight in zip(net.collect_params().values(), weights, strict=True):
        parameter.data()[:] = weight
    loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    if variant == "hybridized":
        options = {"static_alloc": True, "static_shape": True} if mx.__name__ == "mxnet" else {}
        net.hybridize(**options)
        loss_of.hybridize(**options)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": LEARNING_RATE})
    batch = labels.shape[0]

    def step() -> Any:
        with mx.autograd.record():
            losses = loss_of(net(x), labels)
        losses.backward()
        trainer.step(batch)
        return losses

    return step


def build(kind: str, variant: str, data: list[Any]) -> Any:
    if kind.startswith("gemm"):
        a, b = models.gemm_operands(kind, *data, _array)

        def product() -> Any:
            result = a @ b
            result.wait_to_read()
            return result

        return product
    arrays = [_array(x) for x in data]
    if kind in models.EXPRESSIONS:
        return functools.partial(models.EXPRESSIONS[kind], *arrays)
    if kind in models.NETWORKS:
        return _training(kind, variant, *arrays)
    a, b = arrays
    a.attach_grad()
    b.attach_grad()

    def step() -> Any:
        with mx.autograd.record():
            y = models.tape(a, b)
        y.backward()
        return a.grad

    return step


def fetch(result: Any) -> Any:
    mx.npx.waitall()
    return result.asnumpy()
