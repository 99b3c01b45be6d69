"""ndengine, and real MXNet, which runs the same program."""

import functools
import importlib
import itertools
import os
from types import SimpleNamespace
from typing import Any

import models
from workloads import LEARNING_RATE

mx = importlib.import_module("mxnet" if os.environ["BENCHMARK_PEER"] == "mxnet" else "ndengine")
if mx.__name__ == "mxnet":
    mx.npx.set_np()


def _linear(x: Any, w: Any, b: Any = None) -> Any:
    return mx.npx.fully_connected(x, w, b, num_hidden=w.shape[0], no_bias=b is None, flatten=False)


def _conv(x: Any, w: Any, b: Any) -> Any:
    return mx.npx.convolution(x, w, b, kernel=(3, 3), pad=(1, 1), no_bias=b is None)


def _batch_norm(x: Any, w: Any, b: Any) -> Any:
    statistics = mx.np.zeros(w.shape), mx.np.ones(w.shape)
    return mx.npx.batch_norm(x, w, b, *statistics, eps=1e-5, fix_gamma=False)


def _lstm(xs: Any, w_in: Any, bias: Any, w_state: Any) -> Any:
    size = w_state.shape[1]
    state = mx.np.zeros((1, xs.shape[1], size))
    packed = mx.np.concatenate([w_in, w_state, bias, mx.np.zeros(bias.shape)], axis=None)
    return mx.npx.rnn(xs, packed, state, state, mode="lstm", state_size=size)


LIB = SimpleNamespace(
    linear=_linear,
    tanh=mx.np.tanh,
    sigmoid=mx.npx.sigmoid,
    relu=mx.npx.relu,
    gelu=lambda x: mx.npx.leaky_relu(x, act_type="gelu"),
    conv=_conv,
    max_pool=lambda x: mx.npx.pooling(x, kernel=(2, 2), stride=(2, 2)),
    mean_pool=lambda x: x.mean((2, 3)),
    flatten=lambda x: x.reshape(len(x), -1),
    batch_norm=_batch_norm,
    layer_norm=mx.npx.layer_norm,
    causal_attention=lambda *parts: mx.npx.scaled_dot_product_attention(*parts, causal=True),
    lstm=_lstm,
)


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


def _sparse_training(kind: str, data: list[Any]) -> Any:
    nd = mx.nd
    if mx.__name__ == "mxnet":
        mx.npx.reset_np()  # it has no sparse arrays otherwise
    if kind == "embedding":
        batches, target, weight = (
            [nd.array(x, dtype="int64") for x in data[0]],
            *map(nd.array, data[1:]),
        )
        turns, sizes = (
            itertools.cycle(batches),
            dict(zip(("input_dim", "output_dim"), weight.shape, strict=True)),
        )

        def losses() -> Any:
            return (
                nd.square(nd.Embedding(next(turns), weight, sparse_grad=True, **sizes) - target)
            ).sum(1)

    else:
        weight, target = map(nd.array, data[3:])
        matrix = nd.sparse.csr_matrix(tuple(data[:3]), shape=(len(target), len(weight)))

        def losses() -> Any:
            scores = nd.sparse.dot(matrix[0 : len(target)], weight)  # a fresh batch, as in training
            return nd.Activation(scores, act_type="softrelu") - scores * target

    weight.attach_grad(stype="row_sparse")

    def step() -> Any:
        with mx.autograd.record():
            loss = losses()
        loss.backward()
        nd.sgd_update(
            weight, weight.grad, lr=LEARNING_RATE / len(target), lazy_update=True, out=weight
        )
        return loss

    return step


def _waited_for(compute: Any) -> Any:
    def step() -> Any:
        result = compute()
        result.wait_to_read()
        return result

    return step


def build(kind: str, variant: str, data: list[Any]) -> Any:
    if kind.startswith("gemm"):
        a, b = models.gemm_operands(kind, *data, _array)
        return _waited_for(lambda: a @ b)
    if kind.startswith("csr"):
        matrix = mx.nd.sparse.csr_matrix(tuple(data[:3]), shape=(len(data[2]) - 1, int(data[4])))
        dense = mx.nd.array(data[3])
        return _waited_for(lambda: mx.nd.dot(matrix, dense, transpose_a=kind == "csr_t"))
    if kind in ("embedding", "logistic"):
        return _sparse_training(kind, data)
    arrays = [_array(x) for x in data]
    if kind in models.EXPRESSIONS:
        return functools.partial(models.EXPRESSIONS[kind], *arrays)
    if kind in models.LARGE_EXPRESSIONS:
        return _waited_for(functools.partial(models.LARGE_EXPRESSIONS[kind], mx.np, *arrays))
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


def wait(result: Any) -> None:
    mx.npx.waitall()


def fetch(result: Any) -> Any:
    return result.asnumpy()
