"""Tracing array code without computing it, and symbols from the tape."""

import weakref

import numpy as np
import pytest
from helpers import assert_close, leaf

import ndengine as mx
from ndengine import deferred_compute as dc
from ndengine.graph.cached_op import CachedOp


def variable(values, name="x"):
    x = mx.np.array(values, dtype="float32")
    dc.set_variable(x, mx.sym.var(name))
    return x


def test_the_flag():
    assert mx._deferred_compute.context is dc.context
    with dc.context():
        assert dc.is_deferred_compute()
        with dc.context(False):
            assert not dc.is_deferred_compute()
        assert dc.set_deferred_compute(False) is True
    assert not dc.is_deferred_compute()


def test_an_array_computes_on_demand_and_then_drops_its_inputs():
    x = mx.np.ones((2, 3))
    buffer = weakref.ref(x._data)
    with dc.context():
        y = (x * 2).astype("float64").sum(axis=0)
    del x
    assert (y.shape, y.dtype, y._data) == ((3,), np.float64, None)
    assert buffer() is not None
    assert y.tolist() == [4, 4, 4]
    assert buffer() is None


@pytest.mark.parametrize("computed", [False, True])
def test_everything_traces(computed):
    def program(x):
        left, right = mx.np.split(x, 2, axis=1)
        y = left * mx.np.array([1, 10]) + right[::-1]
        y[:, 0] += 1
        return [y[[1, 0], 1], x[x > 2], y.to_device(mx.cpu(1)) * 2, x]

    x = variable(np.arange(8).reshape(2, 4))
    with dc.context():
        outputs = program(x)
    if computed:
        for got, expected in zip(outputs, program(x), strict=True):
            assert_close(got, expected)
    symbol = mx.sym.load_json(dc.get_symbol(outputs).tojson())
    other = mx.np.arange(12).reshape(3, 4) - 1
    for got, expected in zip(symbol.eval(x=other), program(other), strict=True):
        assert_close(got, expected)
        assert got.device is expected.device


def test_a_write_through_a_chain_of_views_refuses_other_shapes():
    x = variable(np.zeros((2, 3)))
    with dc.context():
        y = x + 1
        y.T[1] = 5
    symbol = dc.get_symbol(y)
    assert symbol.eval(x=x)[0].tolist() == [[1, 5, 1]] * 2
    with pytest.raises(ValueError, match="cannot put"):
        symbol.eval(x=mx.np.zeros((4, 3)))


@pytest.mark.parametrize("first", ["root", "view"])
def test_views_still_alias_once_computed(first):
    x = variable([[1, 2], [3, 4]])
    with dc.context():
        root = x * 2
        view, late = root.T[0], root[1]
        root += 1
    {"root": root, "view": view}[first].wait_to_read()
    view[:] = 0
    assert root.tolist() == [[0, 5], [0, 9]]
    root += 1
    with dc.context():
        doubled = late * 2
    assert (view.tolist(), late.tolist(), doubled.tolist()) == ([1, 1], [1, 10], [2, 20])


def test_random_ops_and_modes_are_left_to_the_run():
    x = variable(np.ones(200))
    with dc.context():
        y = mx.npx.dropout(x)
    executor = dc.get_symbol(y).bind(mx.cpu(), [x])
    assert y.asnumpy().all() and executor.forward()[0].asnumpy().all()
    assert executor.forward(True)[0].tolist() != executor.forward(True)[0].tolist()


def test_mistakes():
    x, unnamed = variable([1, 2]), mx.np.ones(2)
    with pytest.raises(mx.MXNetError, match="already part of a trace"):
        dc.set_variable(x, mx.sym.var("y"))
    with dc.context():
        y, z = x + unnamed, x + 1
        with pytest.raises(mx.MXNetError, match="only a deferred array"):
            x += 1
    with pytest.raises(mx.MXNetError, match="set_variable"):
        dc.get_symbol(y)
    dc.clear([x, y])
    dc.set_variable(x, mx.sym.var("again"))
    x += 1
    assert y.tolist() == [2, 3]
    with pytest.raises(mx.MXNetError, match="changed in place"):
        z.wait_to_read()


def test_a_traced_write_to_a_parameter_is_an_auxiliary_state():
    total = mx.np.zeros(2)

    def accumulate(x):
        y = x + total
        total[:] = y * 10
        return y

    symbol, _ = mx.sym.tracing.symbol_of(accumulate, [mx.np.ones(2)], {"total": total})
    executor = mx.sym.load_json(symbol.tojson()).bind(mx.cpu(), [mx.np.ones(2)], aux_states=[total])
    assert [executor.forward()[0].tolist() for _ in range(2)] == [[1, 1], [11, 11]]
    assert total.tolist() == [110, 110]


def test_the_tape_as_a_symbol():
    inner = CachedOp(lambda x: mx.np.tanh(x) * 3)

    def program(x, scale):
        low, high = mx.np.split(inner(x) - 0.5, 2)
        return (low * scale + high + x[0]).sum()

    x = leaf([1, 2, 3, 4])
    with mx.autograd.record():
        y = program(x, mx.np.ones(2))
    symbol = mx.autograd.get_symbol(y)
    point = mx.np.array([0.1, 0.2, -1, 0]), mx.np.array([2, 3])
    assert symbol.list_arguments() == ["var0", "var1"]
    assert_close(symbol.bind(mx.cpu(), list(point)).forward()[0], program(*point))
    y.backward()
    with pytest.raises(mx.MXNetError, match="no history"):
        mx.autograd.get_symbol(y)
