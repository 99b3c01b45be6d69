"""Stores within one process, and the trainer on several devices."""

import numpy as np
import pytest
from helpers import assert_close

import ndengine as mx
from ndengine import autograd, gluon, nd
from ndengine.core.delivery import watchers

DEVICES = [mx.cpu(0), mx.cpu(1)]


def on_devices(*values):
    return [nd.array(x, ctx=device) for x, device in zip(values, DEVICES, strict=True)]


def rows(indices, device=DEVICES[0]):
    return nd.sparse.row_sparse_array((np.ones((len(indices), 2)), indices), (4, 2), device, "f")


@pytest.mark.parametrize("kind", ["local", "device"])
@pytest.mark.parametrize("keys", [[3, 5], ["a", "b"]])
def test_push_sums_and_pull_copies(kind, keys):
    store, start = mx.kv.create(kind), nd.ones(1)
    assert (store.type, store.rank, store.num_workers) == (kind, 0, 1)
    store.init(keys, [start, start * 2])
    start[:] = 9
    outs = [on_devices([0], [0]) for _ in keys]
    store.pull(keys, outs)
    assert [[x.item() for x in out] for out in outs] == [[1, 1], [2, 2]]
    values = on_devices([3], [4])
    store.push(keys, [values, start])
    store.pull(keys, outs)
    assert [[x.item() for x in out] for out in outs] == [[7, 7], [9, 9]]
    assert [x.item() for x in values] == [3, 4]
    store.pushpull([keys[0], keys[0]], values)
    assert [(x.item(), x.device) for x in values] == [(7, device) for device in DEVICES]


def test_broadcast_and_optimizer(tmp_path):
    def momentum_store(value):
        store = mx.kv.create()
        store.set_optimizer(mx.optimizer.SGD(learning_rate=0.5, momentum=0.5))
        store.broadcast("w", nd.array([value]), outs)
        assert [x.item() for x in outs] == [value, value]
        return store

    outs = on_devices([0], [0])
    store = momentum_store(8)
    store.pushpull("w", on_devices([1], [3]), outs)
    assert [x.item() for x in outs] == [6, 6]
    store.save_optimizer_states(tmp_path / "states")
    resumed = momentum_store(6)
    resumed.load_optimizer_states(tmp_path / "states")
    resumed.pushpull("w", nd.zeros(1), outs)
    assert [x.item() for x in outs] == [5, 5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stype", ["row_sparse", "default"])
def test_row_sparse(stype):
    store = mx.kv.create()
    store.init(0, rows([1]).tostype(stype))
    store.push(0, [rows([0, 2]), rows([2, 3], DEVICES[1])])
    outs = [rows([1], device) for device in DEVICES]
    store.row_sparse_pull(0, outs, row_ids=on_devices([2, 0, 2], [3]))
    assert [x.indices.tolist() for x in outs] == [[0, 2], [3]]
    assert outs[0].data.tolist() == [[1, 1], [2, 2]]
    with pytest.warns(UserWarning, match="skipped a sparse"):
        store.pull(0, outs[1], ignore_sparse=True)
    assert outs[1].indices.tolist() == [3]
    store.pull(0, outs[1])
    assert outs[1].indices.tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, x: s.init(0, x), "already has a value"),
        (lambda s, x: s.push([0, 1], [x + 1, x]), "key 1 has no value"),
        (lambda s, x: s.push(0, nd.ones(3)), r"shape \(4, 2\), not \(3,\)"),
        (lambda s, x: s.push([0, 0], [x]), "2 keys need"),
        (lambda s, x: s.push(0.5, x), "a key is an int or a string"),
        (lambda s, x: s.pull(0), "needs arrays"),
        (lambda s, x: s.row_sparse_pull(0, x, row_ids=x), "must be row_sparse"),
        (lambda s, x: s.row_sparse_pull(0, rows([0]), row_ids=[x, x]), "2 `row_ids` for 1"),
        (lambda s, x: s.set_gradient_compression({"type": "2bit"}), "not supported"),
        (lambda s, x: s.save_optimizer_states("unused"), "has no optimizer"),
        (lambda s, x: mx.kv.create("dist_sync"), "'mpi' for several"),
    ],
)
def test_a_bad_call_changes_nothing(call, message):
    store, x = mx.kv.create(), nd.ones((4, 2))
    store.init(0, x)
    with pytest.raises(mx.MXNetError, match=message):
        call(store, x)
    store.pull(0, x)
    assert x.sum().item() == 8


@pytest.mark.parametrize("hybrid", [False, True])
def test_two_devices_train_like_one(hybrid):
    def trained(devices):
        mx.random.seed(0)
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Embedding(9, 3, sparse_grad=True), gluon.nn.Dense(2))
        net.initialize(device=devices)
        net.hybridize(hybrid)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9}, kvstore=store)
        for _ in range(3):
            with autograd.record():
                parts = gluon.utils.split_and_load(mx.np.array([1, 4, 4, 7]), devices)
                losses = [(net(x) - 1) ** 2 for x in parts]
            autograd.backward(losses)
            trainer.step(4)
        return [p.data(devices[-1]).asnumpy() for p in net.collect_params().values()]

    store = mx.kv.create("device")
    for two, one in zip(trained(DEVICES), trained(DEVICES[:1]), strict=True):
        assert_close(two, one)


def test_a_watched_gradient_is_delivered_once_final_and_before_earlier_ones(monkeypatch):
    first, last, seen = mx.np.array([2.0]), mx.np.array([3.0]), []
    for x in first, last:
        x.attach_grad("add")
    monkeypatch.setitem(
        watchers, last._ag.mark, lambda: seen.append((first.grad.item(), last.grad.item()))
    )
    for _ in range(2):
        with autograd.record():
            y = (first * first) * last + last
        y.backward()
    assert seen == [(0, 5), (12, 10)]
    assert (first.grad.item(), last.grad.item()) == (24, 10)
