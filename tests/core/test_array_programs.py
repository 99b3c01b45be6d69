"""Programs on arrays give NumPy's results, however the engine runs them."""

import contextlib
import sys
import threading

import numpy as np
import pytest
from helpers import deferring_everything, on_workers
from hypothesis import given
from hypothesis import strategies as st

import ndengine as mx
from ndengine.codegen.target import host
from ndengine.imperative import invoke_into
from ndengine.ir.op import OpReq
from ndengine.ndarray import storage_of
from ndengine.ops import elementwise
from ndengine.ops.linalg import products
from ndengine.ops.reduce import reduction

SIDE = 4
WAYS = {
    "workers": lambda: on_workers(engine="threaded", kernels="reference"),
    "workers-generated": lambda: on_workers(engine="threaded", kernels="generated"),
    "inline": lambda: mx.settings.override(engine="threaded", kernels="auto"),
    "inline-generated": lambda: mx.settings.override(engine="threaded", kernels="generated"),
    "lazy": deferring_everything,
    "sync": lambda: on_workers(engine="sync", kernels="reference"),
}


@pytest.fixture(params=WAYS)
def each_way(request):
    with WAYS[request.param]():
        yield


@contextlib.contextmanager
def held_back(*arrays):
    """Make `arrays` pending until the block ends or something waits, so that work piles up."""
    with mx.engine.bulk(1000):
        variables = [storage_of(x) for x in arrays]
        mx.engine.push(lambda: None, variables, variables)
        yield


# Each of these means the same for NumPy's arrays and for ndengine's.
WHOLE_VIEWS = [lambda x: x, lambda x: x, lambda x: x.T, lambda x: x[::-1], lambda x: x[:, ::-1].T]
PARTS = [
    [np.s_[...]],
    [np.s_[1:], np.s_[:-1], np.s_[:0:-1]],
    [np.s_[0], np.s_[-1], np.s_[:, 1], np.s_[2, ::-1]],
    [np.s_[::2, ::2], np.s_[1:3, :2], np.s_[2:, 1:3]],
    [np.s_[1, 2, ...], np.s_[0, 0, ...]],
]
ACTIONS = [
    "new", "view", "+=", "-=", "scalar", "assign", "out", "reduce", "product", "scatter", "move",
    "copyto", "read", "detach",
]  # fmt: skip
_choice = st.integers(0, 59)
_operand = st.tuples(_choice, st.sampled_from(WHOLE_VIEWS), _choice)
_steps = st.tuples(
    st.sampled_from(ACTIONS), st.sampled_from(PARTS), st.sampled_from(OpReq), *[_operand] * 3
)


class Twins:
    """The same arrays in ndengine and in NumPy. Integers wrap around alike, so all is exact."""

    def __init__(self):
        self.theirs = list(np.random.default_rng(0).integers(-9, 9, (3, SIDE, SIDE)))
        self.ours = [mx.np.array(x, device=mx.cpu(k // 2)) for k, x in enumerate(self.theirs)]

    def operand(self, choice, parts, device=None):
        slot, view, part = choice
        key = parts[part % len(parts)]
        ours, theirs = (view(side[slot % 3]) for side in (self.ours, self.theirs))
        if key is not Ellipsis:
            ours, theirs = ours[key], theirs[key]
        return ours.to_device(device or ours.device), theirs

    def step(self, action, parts, req, first, second, third):
        parts = PARTS[0] if action in ("new", "view", "product", "move", "detach") else parts
        out, want = self.operand(first, parts)
        (x, a), (y, b) = (self.operand(choice, parts, out.device) for choice in (second, third))
        slot = third[0] % 3

        def request(op, inputs, attrs, value):
            assert invoke_into(op, inputs, attrs, out, req) is out
            if req is not OpReq.kNullOp:
                want[...] = value + want if req is OpReq.kAddTo else value

        match action:
            case "new":
                self.ours[slot], self.theirs[slot] = x * 3 - y, a * 3 - b
            case "view":
                self.ours[slot], self.theirs[slot] = out, want
            case "detach":
                self.ours[slot], self.theirs[slot] = out.detach(), want
            case "move":
                self.ours[slot], self.theirs[slot] = out.copyto(mx.cpu(slot)), want.copy()
            case "copyto":
                self.operand(second, parts)[0].copyto(out)
                want[...] = a.copy()
            case "+=":
                out += x
                want += a.copy()
            case "-=":
                out -= x
                want -= a.copy()
            case "scalar":
                out *= 3
                want *= 3
            case "assign":
                out[...] = x
                want[...] = a.copy()
            case "out":
                request(elementwise.subtract, (x, y), (), a - b)
            case "reduce":
                request(reduction.sum_, (x,), reduction.sum_.pack(), a.sum())
            case "product":
                request(products.matmul, (x, y), (), a @ b)
            case "scatter" if want.ndim:
                order = np.arange(len(want))[::-1]
                out[order] = x
                want[order] = a.copy()
            case "read":
                np.testing.assert_array_equal(out.asnumpy(), want)

    def check(self):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            np.testing.assert_array_equal(ours.asnumpy(), theirs)


@given(steps=st.lists(_steps, min_size=4, max_size=16), pile_up=st.booleans())
def test_random_programs_match_numpy(each_way, steps, pile_up):
    twins = Twins()
    with held_back(*twins.ours[:2]) if pile_up else contextlib.nullcontext():
        for step in steps:
            twins.step(*step)
    twins.check()


def test_a_loop_stays_right_once_it_is_hot(each_way):
    """Repeated calls take shortcuts, which must notice overlaps and pending work."""
    want, other = np.arange(6), np.arange(6) * 7
    x, y = mx.np.array(want), mx.np.array(other)
    for turn in range(60):
        for a, b in ((x, y), (want, other)):
            with held_back(y) if turn % 11 == 10 else contextlib.nullcontext():
                b += 1
                a += a if turn % 13 == 12 else b
                rest = a[1:]
                rest += a[:-1].copy() if a is want else a[:-1] if turn % 9 == 8 else a[:-1].copy()
                b -= a + b
    np.testing.assert_array_equal([x.asnumpy(), y.asnumpy()], [want, other])


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("size", [3, 5000, 200_000, 3_000_000])
def test_threads_lose_no_update(each_way, eager_switching, size):
    total, turns, errors = mx.np.zeros((size,)), min(150, 4 + 2_000_000 // size), []
    ones = mx.np.ones((size,))

    def add(number):
        try:
            target = total[::-1] if number == 3 else total
            for turn in range(turns):
                if number == 2:
                    target[:] += 1
                else:
                    target += ones * 1 if (turn + number) % 3 else 1
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=add, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors
    np.testing.assert_array_equal(total.asnumpy(), np.full(size, 4 * turns))


@pytest.mark.parametrize("key", [1, slice(1, 2)], ids=str)
def test_updating_a_view_by_its_key_is_one_write(key):
    """A second write would undo what another thread did after the first."""
    x = mx.nd.zeros(3)
    before = storage_of(x).version
    x[key] += 1
    assert x.tolist() == [0, 1, 0] and storage_of(x).version == before + 1


def test_costly_ops_return_at_once_and_cheap_ready_ones_run_inline():
    with mx.settings.override(engine="threaded"):
        small, large = mx.np.ones((8, 8)), mx.np.ones((800, 800))
        large.wait_to_read()
        with mx.engine.bulk(100):  # so that no worker starts
            cheap, costly = small @ small, large @ large
            follower = costly[0, :3] + 1
            assert [x._var.readable for x in (cheap, costly, follower)] == [True, False, False]
        assert follower.tolist() == [801] * 3


def test_a_recorded_op_that_uses_every_thread_runs_inline_unless_it_is_long():
    with mx.settings.override(engine="threaded"):
        middling, long = mx.np.ones((800, 800)), mx.np.ones((3000, 3000))
        for x in (middling, long):
            x.attach_grad()
        mx.npx.waitall()
        with mx.engine.bulk(100), mx.autograd.record():
            results = middling @ middling, long @ long
            shared = mx.engine.thread_budget() > 1 and host().usable
            assert [x._var.readable for x in results] == [shared, False]
        assert [x[0, 0].item() for x in results] == [800, 3000]


@pytest.mark.parametrize("batch", [16, 64, 160])
def test_a_large_eager_network_gives_what_it_does_on_the_synchronous_engine(batch):
    """Held, inline and queued ops all meet here."""
    rng, results = np.random.default_rng(0), []
    shapes = (batch, 1, 28, 28), (32, 1, 3, 3), (64, 32, 3, 3), (128, 64 * 49)
    values = [rng.normal(0, 0.2, shape).astype("float32") for shape in shapes]
    for engine in ("sync", "threaded"):
        with mx.settings.override(engine=engine):
            x, *kernels, weight = arrays = [mx.np.array(value) for value in values]
            for array in arrays:
                array.attach_grad()
            with mx.autograd.record():
                for kernel in kernels:
                    x = mx.npx.convolution(x, kernel, kernel=(3, 3), pad=(1, 1), no_bias=True)
                    x = mx.npx.pooling(mx.npx.relu(x), kernel=(2, 2), stride=(2, 2))
                y = mx.npx.fully_connected(x, weight, num_hidden=128, no_bias=True)
            y.backward()
            results.append([y.asnumpy(), *(array.grad.asnumpy() for array in arrays)])
    for expected, result in zip(*results, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5 * abs(expected).max())


def test_a_blocked_task_holds_up_only_what_depends_on_it():
    with mx.settings.override(engine="threaded"):
        gate, x, large = threading.Event(), mx.np.ones((3,)), mx.np.ones((800, 800))
        mx.engine.push(lambda: gate.wait(20) or 1 / 0, writes=[storage_of(x)])
        later = x + 1
        assert (large @ large).sum().item() == 800**3
        gate.set()
        assert later.tolist() == [2] * 3


def test_operands_on_two_devices_are_refused():
    here, there = mx.np.ones((2,)), mx.np.ones((2,), device=mx.cpu(1))
    with pytest.raises(ValueError, match=r"^add: .*cpu\(0\) and cpu\(1\)"):
        here + there
    with pytest.raises(ValueError, match=r"^add: .*destination is on cpu\(1\)"):
        mx.np.add(here, here, out=there)
    assert here.to_device(mx.cpu(0)) is here


# Failures


def doomed():
    """An array whose kernel fails."""
    return mx.np.take(mx.np.ones((4,)), mx.np.array([0, 9], dtype="int64"), mode="raise")


def assert_spoiled(x):
    with pytest.raises(IndexError, match=r"^take: .*9") as caught:
        x.asnumpy()
    assert isinstance(caught.value, mx.MXNetError)


def test_failures_follow_data_dependencies(each_way):
    good, updated, partly = mx.np.ones((2,)), mx.np.ones((2,)), mx.np.ones((3,))
    bad = doomed()
    derived = (bad + good).to_device(mx.cpu(1)).sum()
    updated += bad
    partly[1:] = bad
    partly[0] = 5
    good *= 2
    for x in (bad, bad[:1], derived, updated, partly):
        assert_spoiled(x)
    assert good.tolist() == [2, 2]
    assert mx.np.zeros_like(bad).tolist() == [0, 0]
    mx.npx.waitall()


@pytest.mark.parametrize("viewed", [False, True])
def test_overwriting_all_of_a_failed_array_heals_it(each_way, viewed):
    bad = doomed()
    view = bad[:1] if viewed else bad
    bad[...] = 3
    assert bad.tolist() == [3, 3] and view[0].item() == 3


def test_waitall_reports_the_failure_of_a_dropped_result(each_way):
    doomed()
    with pytest.raises(IndexError, match=r"^take: "):
        mx.npx.waitall()
    mx.npx.waitall()


def test_a_bad_index_leaves_the_array_as_it_was(each_way):
    x = mx.np.arange(3)
    with pytest.raises(IndexError):
        x[mx.np.array([0, 7], dtype="int64")] = 9
    assert x.tolist() == [0, 1, 2]


def test_an_impossible_allocation_is_an_error_that_passes(each_way):
    with pytest.raises(MemoryError) as caught:
        mx.np.ones((1 << 29, 1 << 29)).wait_to_read()
    assert isinstance(caught.value, mx.MXNetError)
    assert mx.np.ones((2,)).tolist() == [1, 1]
