"""What each rank runs in test_ranks.py, on a GPU of its own."""

import contextlib

import numpy
import simulated_gpu
from simulated_gpu import streams

import ndengine as mx
from ndengine import amp, autograd, gluon, np
from ndengine.gluon import nn
from ndengine.kvstore import buckets, channel

from . import stand_ins


def train(device, ranks, kvstore, edit=False):
    net = nn.Sequential()
    net.add(nn.Dense(6, "tanh", in_units=5), nn.Dense(5, in_units=6))
    mx.random.seed(ranks[0])
    net.initialize(mx.init.Xavier())
    net.reset_device(device)
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9}, kvstore)
    waits = streams.Stream.waits
    for step in range(4):
        shares = [numpy.random.default_rng([step, k]).normal(size=(4, 5)) for k in ranks]
        x = np.array(numpy.concatenate(shares), device=device)
        with autograd.record():
            loss = (net(x) - x) ** 2
        loss.backward()
        if step and kvstore:  # only the first trainer, whose gradient is edited, may overlap
            assert bool(trainer._replicas._started) == (edit and step < 3)
        if edit and step == 2:  # after it has left, so it has to go again
            net[1].bias.grad()[:] *= 0.5
        trainer.step(8)
    assert streams.Stream.waits == waits
    return numpy.concatenate([p.data().asnumpy() for p in net.collect_params().values()], None)


def overflow_on_one_rank(device, store):
    weight = gluon.Parameter(shape=(2,))
    weight.initialize(mx.init.One(), device)
    trainer = gluon.Trainer([weight], "sgd", {"learning_rate": 1}, store)
    amp.init_trainer(trainer)
    for factor, expected in (numpy.inf if store.rank else 1.0, 1), (1.0, 0):
        with autograd.record(), amp.scale_loss(weight.data() * factor, trainer) as scaled:
            scaled.backward()
        trainer.step(2)
        assert (weight.data().tolist(), trainer.loss_scaler.loss_scale) == ([expected] * 2, 2**15)


def store_calls(device, store):
    for dtype in "float16", "int64", "int16":  # NCCL has no int16
        x = np.array([1, store.rank], dtype, device)
        store.init(dtype, x)
        store.pushpull(dtype, x)
        assert x.tolist() == [2, 1]
    rows = np.array([[0], [1], [store.rank]], device=device).tostype("row_sparse")
    store.init("rows", rows)
    store.pushpull("rows", rows)
    assert (rows.device, rows.tolist()) == (device, [[0], [2], [1]])


def main():
    store, simulated = mx.kv.create("mpi"), mx.num_gpus() < 2
    buckets.BUCKET_BYTES = 64
    with simulated_gpu.installed() if simulated else contextlib.nullcontext():
        if simulated:
            stand_ins.install_nccl(channel.library().COMM_WORLD.Dup())
        device = mx.gpu(store.rank)
        for edit in True, False:
            expected = train(mx.cpu(), [0, 1], None, edit)
            weights = train(device, [store.rank], store, edit)
            numpy.testing.assert_allclose(weights, expected, atol=1e-5)
        assert stand_ins.NcclCommunicator.sums or not simulated
        for place in mx.cpu(), device:
            overflow_on_one_rank(place, store)
        store_calls(device, store)
    print("agrees")


if __name__ == "__main__":
    main()
