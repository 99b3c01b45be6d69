"""Training under `amp.init`, with dynamic loss scaling."""

import numpy
import pytest
from helpers import assert_close, leaf

import ndengine as mx
from ndengine import amp, autograd, gluon, nd, np, npx
from ndengine.gluon import nn

X = numpy.random.default_rng(0).normal(size=(8, 5)).astype("float32")


@pytest.fixture(autouse=True)
def full_precision_afterwards():
    with mx.settings.override(kernels="reference"):
        yield
    amp.reset()


def network(hybridize=False):
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Dense(6, "relu", in_units=5), nn.BatchNorm(in_channels=6), nn.Dense(3, in_units=6))
    net.initialize(mx.init.Xavier())
    net.hybridize(hybridize)
    return net


def weights(net):
    return numpy.concatenate([p.data().asnumpy() for p in net.collect_params().values()], None)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_products_are_narrow_and_sums_are_wide(dtype, hybridize):
    def function(x):
        product = x @ x.T
        with amp.disabled():
            exact = x @ x.T
        return product, npx.relu(product)[1:], product.sum(), product + exact, exact

    block, x = nn.HybridLambda(lambda *args: function(args[-1])), np.array(X)
    block.hybridize(hybridize)
    for _ in range(20):  # what was cached before must not be used
        plain = block(x)
    amp.init(dtype)
    for _ in range(20):
        results = block(x)
        assert [y.dtype.name for y in results] == [dtype] * 2 + ["float32"] * 3
    assert 0 < abs(results[0] - plain[0]).max() < 0.1
    assert (results[-1] == plain[-1]).all()
    with amp.disabled():
        assert block(x)[0].dtype == "float32"
    amp.reset()
    assert block(x)[0].dtype == "float32"


def test_what_keeps_its_dtype():
    mx.contrib.amp.init(fp32_ops=["FullyConnected"])
    x, double = np.array(X), np.array(X, "float64")
    assert network()(x).dtype == "float32"
    assert nd.dot(nd.array(X), nd.array(X.T)).dtype == "float16"
    assert (double @ x.T).dtype == "float64"
    assert np.matmul(x, x.T, out=np.zeros((8, 8))).dtype == "float32"
    with autograd.record():
        half = leaf(X) @ x.T
        half += np.ones(8)
        half[1] = np.ones(8)
    assert half.dtype == half.asnumpy().dtype == "float16"
    with mx.deferred_compute.context():
        deferred = x @ x.T
    assert deferred.asnumpy().dtype == "float32"


def test_an_exported_block_is_float32():
    net, x = network(hybridize=True), np.array(X)
    expected = net(x)
    amp.init()
    net(x)
    symbol, _ = net.export(None)
    assert "Cast" not in symbol.tojson()
    assert_close(net(x).astype("float32"), expected.asnumpy(), 2e-2)


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_scaling_rescues_small_gradients(hybridize, unscale):
    def change(scaled):
        net = network(hybridize)
        before = weights(net)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e8})
        with autograd.record(train_mode=False):
            loss = net(np.array(X)).astype("float32") ** 2 * 1e-9
        if scaled:
            amp.init_trainer(trainer, amp.LossScaler(2.0**24))
            with amp.scale_loss([loss], trainer) as losses:
                autograd.backward(losses, train_mode=False)
            for _ in range(2 * unscale):
                amp.unscale(trainer)
            assert (abs(net[2].bias.grad()).max() < 1e-6) == unscale
        else:
            loss.backward(train_mode=False)
        trainer.step(8)
        return weights(net) - before

    expected = change(scaled=False)
    amp.init()
    assert not change(scaled=False).any()
    numpy.testing.assert_allclose(change(scaled=True), expected, atol=0.01 * abs(expected).max())


def test_an_overflow_on_one_device_skips_the_step_and_lowers_the_scale():
    devices = [mx.cpu(0), mx.cpu(1)]
    net = nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(mx.init.One(), devices)
    trainer = gluon.Trainer(net.collect_params(), "adam")
    amp.init()
    amp.init_trainer(trainer, amp.LossScaler(2.0**14, growth_interval=2))
    history = []
    for _ in range(5):
        with autograd.record():
            losses = [net(np.full((1, 1), x, device=d)) for x, d in zip((1, 10), devices)]  # noqa: B905
            with amp.scale_loss(losses, trainer) as scaled:
                autograd.backward(scaled)
        trainer.step(2)
        weight = round(net.weight.data(devices[1]).item(), 4)
        history.append((trainer.loss_scaler.loss_scale, weight, trainer.optimizer.num_update))
    assert history == [
        (8192, 1, 0), (4096, 1, 0), (4096, 0.999, 1), (8192, 0.998, 2), (4096, 0.998, 2),
    ]  # fmt: skip


def test_saved_states_hold_the_scale(tmp_path):
    def train(steps, load=False):
        weight = gluon.Parameter(shape=(1,))
        weight.initialize()
        trainer = gluon.Trainer([weight], "sgd")
        amp.init_trainer(trainer, amp.LossScaler(8, growth_interval=2))
        if load:
            trainer.load_states(tmp_path / "states")
        for _ in range(steps):
            with autograd.record(), amp.scale_loss(weight.data() * 2, trainer) as scaled:
                scaled.backward()
            trainer.step(1)
        trainer.save_states(tmp_path / "states")
        return trainer.loss_scaler.loss_scale

    assert [train(3), train(1, load=True)] == [16, 32]


@pytest.mark.parametrize(("factor", "skipped"), [(1.0, False), (numpy.inf, True)])
def test_sparse_gradients(factor, skipped):
    table = nn.Embedding(4, 2, sparse_grad=True)
    table.initialize(mx.init.One())
    trainer = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 1})
    amp.init_trainer(trainer)
    with autograd.record(), amp.scale_loss(table(np.array([2])) * factor, trainer) as scaled:
        scaled.backward()
    amp.unscale(trainer)
    trainer.step(1)
    assert table.weight.data()[:, 0].tolist() == [1, 1, skipped, 1]


def test_mistakes():
    trainer = gluon.Trainer(network().collect_params(), "sgd")
    with pytest.raises(ValueError, match="init_trainer"):
        amp.unscale(trainer)
    with pytest.raises(TypeError, match="Trainer"):
        amp.init_trainer(trainer.optimizer)
    with pytest.raises(TypeError, match="float16 or bfloat16"):
        amp.init("float64")
    amp.init()
    with pytest.raises(ValueError, match="matmul"):
        np.array(X) @ np.array(X)
