"""Training with 16-bit weights follows training with float64 ones."""

import io
import json
import re

import numpy as np
import pytest
from places import ROOT

import ndengine as mx
from ndengine import autograd, gluon, nd, optimizer

each = pytest.mark.parametrize
halves = each("dtype", ["float16", "bfloat16"])
RULES = "sgd nag signum adam adamw adamax nadam adabelief adagrad adadelta rmsprop ftrl ftml lamb"
#: Exact in both dtypes. Their squares are too small and too large for float16.
SLOPES = np.array([[2.0**-13, -(2.0**-9), 320, 1], [0, 0, 320, -1], [0, 2.0**-13, 0, 0]])
START = np.array([2.0**-7, -(2.0**-7), 1, 320])


class Scaled(optimizer.Optimizer):
    """RMSProp as a user would write it."""

    def create_state(self, index, weight):
        return mx.np.zeros(weight.shape, weight.dtype)

    def update(self, index, weight, grad, state):
        state[:] = 0.99 * state + 0.01 * grad * grad
        weight -= self.lr * grad / (mx.np.sqrt(state) + 1e-8)


class Unprepared(optimizer.SGD):
    def step(self, *arguments):
        super().step(*arguments)


def wide(x):
    return x.asnumpy().astype("float64")


def assert_rounded(x, exact, roundings=1):
    np.testing.assert_allclose(wide(x), exact, roundings * float(mx.np.finfo(x.dtype).eps), 1e-7)


def parameter(values, dtype, devices=None, **options):
    p = gluon.Parameter(shape=np.shape(values), dtype=dtype, init="zeros", **options)
    p.initialize(device=devices)
    p.set_data(values)
    return p


def step(trainer, p, slope, batch_size=1):
    with autograd.record():
        losses = [x * mx.np.array(slope, x.dtype, x.device) for x in p.list_data()]
    autograd.backward(losses)
    trainer.step(batch_size)


def trained(route, rule, dtype, **options):
    rule = Scaled(**options) if rule == "own" else optimizer.create(rule, **options)
    p = parameter(START, dtype)
    w, trainer = p.data(), gluon.Trainer([p], rule)
    state, store = rule.create_state(0, w), mx.kv.create()
    store.init(0, w)
    store.set_optimizer(rule)
    for slope in SLOPES:
        if route == "trainer":
            step(trainer, p, slope)
        elif route == "store":
            store.pushpull(0, mx.np.array(slope, dtype), w)
        else:
            getattr(rule, route)(0, w, mx.np.array(slope, dtype), state)
    return w


@each("rule", [*RULES.split(), "lars", "own"])
def test_every_rule(rule):
    with mx.settings.override(kernels="reference"):
        exact = wide(trained("trainer", rule, "float64"))
        for dtype in "float16", "bfloat16":
            assert_rounded(trained("trainer", rule, dtype), exact)
        assert_rounded(trained("trainer", rule, "float16", multi_precision=False), exact, 4)


@halves
@each("route", ["trainer", "store", "update", "update_multi_precision"])
def test_every_route(route, dtype):
    assert_rounded(trained(route, "adam", dtype), wide(trained(route, "adam", "float64")), 2)


@each("width", [2, 4096], ids=["gathered", "in_place"])
@each("lazy", [False, True])
def test_sparse_gradients(lazy, width):
    def run(dtype):
        table = parameter(np.full((4, width), 2.0**-7), dtype, grad_stype="row_sparse")
        trainer = gluon.Trainer([table], "adam", {"lazy_update": lazy})
        for rows, slope in ([0, 2], 2.0**-9), ([0, 3], 0), ([2, 3], 2.0**-13):
            with autograd.record():
                y = mx.npx.embedding(mx.np.array(rows), table.data(), sparse_grad=True) * slope
            y.backward()
            trainer.step(1)
            if not slope:
                table.data()[2] = 2.0**-5
        return table.data()

    assert_rounded(run("float16"), wide(run("float64")))


@each("rule", ["adam", "own"])
def test_sparse_weights(rule):
    class Own(optimizer.Adam):
        def step(self, *arguments):
            super().step(*arguments)

    w = nd.array([[1, 1], [0, 0]], dtype="float16").tostype("row_sparse")
    update = optimizer.get_updater((Own if rule == "own" else optimizer.Adam)(lazy_update=True))
    update(0, nd.array([[0, 0], [1e-4, -1e-4]], dtype="float16").tostype("row_sparse"), w)
    assert_rounded(w, [[1, 1], [-1e-3, 1e-3]], 5)


@halves
def test_classic_ops_need_wide_state_for_squares(dtype):
    w, g = nd.zeros(2, dtype=dtype), nd.array([2.0**-13, 320], dtype=dtype)
    with pytest.raises(TypeError, match=f"adam_update: .*'mean' is {dtype}.*float32"):
        nd.adam_update(w, g, w.copy(), w.copy(), lr=0.1)
    new = nd.rmsprop_update(w, g, nd.zeros(2), lr=0.1, rho=0.75, epsilon=1e-12)
    assert new.dtype == w.dtype
    assert_rounded(new, [-0.2, -0.2])
    new = nd.sgd_mom_update(w, g, w.copy(), lr=2.0**20, rescale_grad=2.0**-30)
    assert_rounded(new, -wide(g) / 1024)


WRITES = {
    "set_data": lambda p: p.set_data([7, 7]),
    "slice": lambda p: p.data().__setitem__(0, 7),
    "clip": lambda p: mx.np.minimum(p.data(), 0.5, out=p.data()),
    "initialize": lambda p: p.initialize(mx.init.Constant(3), force_reinit=True),
}


@each("kind", [optimizer.SGD, Unprepared])
@each("write", WRITES)
def test_the_master_copy_follows_a_write(write, kind):
    p = parameter([1, 0.25], "float16")
    trainer = gluon.Trainer([p], kind(2.0**-14))
    step(trainer, p, [1, 1])
    before, master = wide(p.data()), wide(trainer._updater.states[0][0])
    WRITES[write](p)
    expected = np.where(wide(p.data()) == before, master, wide(p.data())) - 2.0**-14
    step(trainer, p, [1, 1])
    np.testing.assert_array_equal(wide(trainer._updater.states[0][0]), expected)
    assert_rounded(p.data(), expected)


@halves
@each("states_first", [False, True])
def test_resuming_keeps_the_master_copy(states_first, dtype):
    p, q = parameter(START, dtype), parameter(START * 0, dtype)
    first, second = gluon.Trainer([p], "adam"), gluon.Trainer([q], "adam")
    step(first, p, SLOPES[0])
    step(second, q, SLOPES[1])
    first.save_states(file := io.BytesIO())
    loads = [lambda: q.set_data(p.data()), lambda: second.load_states(io.BytesIO(file.getvalue()))]
    for load in loads[:: -1 if states_first else 1]:
        load()
    step(first, p, SLOPES[1])
    step(second, q, SLOPES[1])
    assert first._updater.states[0][0].tolist() == second._updater.states[0][0].tolist()


@each("saved_again", [False, True])
def test_a_file_with_float16_state(saved_again):
    state = {"tuple": [{"array": "mean"}, {"array": "var"}]}
    description = {
        "version": 1,
        "optimizer": {"class": "Adam", "settings": {"lr": 1e-4, "multi_precision": False}},
        "scheduler": None,
        "weights": [{"index": 0, "updates": 9999, "dtype": "float16", "state": state}],
    }
    text = np.frombuffer(json.dumps(description).encode(), "uint8")
    arrays = {"mean": np.float16([2e-4, 1]), "var": np.float16([0, 1])}
    np.savez(file := io.BytesIO(), ndengine_optimizer_states=text, **arrays)
    p = parameter([1, 1], "float16")
    trainer = gluon.Trainer([p], "adam")
    trainer.load_states(io.BytesIO(file.getvalue()))
    if saved_again:
        trainer.save_states(file := io.BytesIO())
        trainer.load_states(io.BytesIO(file.getvalue()))
    for _ in range(20):
        step(trainer, p, [0, 1])
    assert_rounded(p.data(), [1, 0.998], 0.5)


def test_gradients_are_summed_and_rescaled_in_float32():
    devices = [mx.cpu(k) for k in range(4)]
    p = parameter([0, 0], "float16", devices)
    step(gluon.Trainer([p], "sgd", {"learning_rate": 1}), p, [40000, 1], batch_size=160000)
    assert_rounded(p.data(devices[3]), [-1, -1 / 40000])
    store, out = mx.kv.create(), mx.np.zeros(1, "float16")
    store.init(0, out)
    store.pushpull(0, [mx.np.full(1, x, "float16") for x in (2048, 1, 1, 1, 1)], out)
    assert out.item() == 2052


@each("check", [False, True])
@each(("dtype", "size", "limit"), [("float16", 6e4, 1e-3), ("bfloat16", 1e-25, 1e-26)])
def test_clipping_by_a_tiny_factor(dtype, size, limit, check):
    x = mx.np.full(4, size, dtype)
    norm = 2 * wide(x)[0]
    assert float(gluon.utils.clip_global_norm([x], limit, check)) / norm == pytest.approx(1)
    assert wide(x) / limit == pytest.approx(0.5, 0.01)


@each("name", ["Adam", "AdamW"])
def test_the_manual_gives_the_steps_of_pytorch(name):
    page = (ROOT / "docs" / "from-pytorch.md").read_text()
    exec(re.search(r"(?s)class TorchAdam\(.*?(?=trainer =)", page)[0], scope := {"mx": mx})
    p, w, m, v = parameter(START, "float64"), START, 0, 0
    trainer = gluon.Trainer([p], scope[f"Torch{name}"](0.1, epsilon=1e-3, wd=0.2))
    for t, slope in enumerate(SLOPES, 1):
        step(trainer, p, slope)
        g, w = (slope + 0.2 * w, w) if name == "Adam" else (slope, w * (1 - 0.1 * 0.2))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
    np.testing.assert_allclose(wide(p.data()), w, 1e-12)


@halves
@each("size", [3, 5000])
def test_small_steps_add_up_by_default(size, dtype):
    p = parameter(np.ones(size), dtype)
    trainer = gluon.Trainer([p], "sgd", {"learning_rate": 2.0**-13})
    for _ in range(64):
        step(trainer, p, np.ones(size))
    assert (wide(p.data()) == 1 - 2.0**-7).all()
