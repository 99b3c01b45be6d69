"""Gluon on one GPU and on several gives what it gives on a CPU, and a step never waits."""

import io

import numpy
import pytest
from helpers import assert_close

import ndengine as mx
from ndengine import amp, autograd, gluon, np
from ndengine.gluon import nn

X = numpy.random.default_rng(0).normal(size=(8, 5)).astype("float32")


class Model:
    def __init__(self, devices, hybridize=True, kvstore="device"):
        self.devices, self.net = devices, nn.HybridSequential()
        self.net.add(nn.Dense(6, "tanh"), nn.Dense(5))
        values = numpy.random.default_rng(1).normal(size=(6, 5)) / 3
        self.net[0].initialize(mx.init.Constant(values), devices)
        self.net[1].initialize(mx.init.Constant(values.T), devices)
        self.net.hybridize(hybridize)
        self.trainer = gluon.Trainer(self.net.collect_params(), "sgd", {"momentum": 0.9}, kvstore)

    def losses(self):
        with autograd.record():
            return [(self.net(x) - x) ** 2 for x in gluon.utils.split_and_load(X, self.devices)]

    def train(self, steps=3):
        for _ in range(steps):
            autograd.backward(self.losses())
            self.trainer.step(len(X))
        return self.net[0].weight.data(self.devices[-1])


@pytest.fixture(scope="module")
def expected():
    return Model([mx.cpu()]).train().asnumpy()


@pytest.mark.parametrize("hybridize", [False, True])
def test_one_gpu(gpu, no_waits, expected, hybridize):
    with no_waits():
        weight = Model([gpu], hybridize).train()
    assert weight.device is gpu
    assert_close(weight, expected)


@pytest.mark.parametrize("kvstore", ["local", "device", "nccl"])
def test_two_gpus(gpu, second_gpu, no_waits, expected, kvstore):
    with no_waits():
        weight = Model([gpu, second_gpu], kvstore=kvstore).train()
    assert weight.device is second_gpu
    assert_close(weight, expected)


def test_a_cpu_and_a_gpu(gpu, expected):
    assert_close(Model([mx.cpu(), gpu]).train(), expected)


def test_resuming_on_a_gpu(gpu, expected, tmp_path):
    model = Model([mx.cpu()])
    for _ in range(2):
        model.train(1)
        model.net.save_parameters(tmp_path / "net.params")
        model.trainer.save_states(states := io.BytesIO())
        model = Model([gpu])
        model.net.load_parameters(tmp_path / "net.params", gpu)
        model.trainer.load_states(io.BytesIO(states.getvalue()))
    assert_close(model.train(1), expected)


@pytest.mark.parametrize("name", ["xavier", "orthogonal", "normal"])
def test_initializers(gpu, name):
    weight = gluon.Parameter(shape=(6, 5))
    weight.initialize(name, gpu)
    assert weight.data().device is weight.grad().device is gpu
    assert weight.data().asnumpy().std() > 0


def test_metrics_and_clipping(gpu, no_waits):
    x, metric = np.array(X, device=gpu), gluon.metric.Accuracy()
    metric.update(np.array(X.argmax(1), device=gpu), x)
    assert metric.get()[1] == 1
    with no_waits():
        gluon.utils.clip_global_norm([x], 1, check_isfinite=False)
    assert_close(x, X / numpy.linalg.norm(X))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision(gpu, expected, dtype, request):
    request.addfinalizer(amp.reset)
    amp.init(dtype)
    model = Model([gpu])
    amp.init_trainer(model.trainer)
    while model.trainer.optimizer.num_update < 3:
        with amp.scale_loss(model.losses(), model.trainer) as scaled:
            autograd.backward(scaled)
        model.trainer.step(len(X))
    assert (model.trainer.loss_scaler.loss_scale < 2**16) == (dtype == "float16")
    assert 0 < abs(model.train(0).asnumpy() - expected).max() < 0.01


@pytest.mark.parametrize("hybridize", [False, True])
def test_labels_are_checked_without_a_wait(gpu, no_waits, hybridize):
    block, x = gluon.loss.SoftmaxCELoss(), np.array(X, device=gpu)
    block.hybridize(hybridize)
    x.attach_grad()

    def step(last):
        label = np.array([0, 1, 2, 3, 4, -1, 255, last], device=gpu)
        with no_waits():
            with autograd.record():
                loss = block(x, label)
            loss.backward()
        return loss.asnumpy()

    expected = gluon.loss.SoftmaxCELoss()(np.array(X), np.array([0, 1, 2, 3, 4, -1, -1, 0]))
    for _ in range(3):
        assert_close(step(0), expected.asnumpy())
    with pytest.raises(IndexError, match="label 5 is not one of the 5 classes"):
        step(5)
    assert_close(step(0), expected.asnumpy())
