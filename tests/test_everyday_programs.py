"""Idioms of ordinary MXNet and NumPy programs that cross several parts of ndengine."""

import math

import numpy
import pytest

import ndengine as mx
from ndengine import autograd, gluon, nd, np
from ndengine.gluon import nn


def test_grad_gives_a_list_even_for_one_variable():
    x = np.array([1.0, 2.0])
    x.attach_grad()
    with autograd.record():
        slope = autograd.grad(x**3, x, create_graph=True)[0]
    slope.backward()
    assert (slope.tolist(), x.grad.tolist()) == ([3, 12], [6, 12])


def test_functions_of_plain_numbers_give_numbers():
    assert np.sqrt(2) == math.sqrt(2) and np.power(0.1, 3) == 0.1**3
    assert (np.round(2.567, 2), np.clip(0.1, 0, None), np.maximum(1, 2)) == (2.57, 0.1, 2)
    assert (np.ones(1, "float64") * np.log(10)).item() == math.log(10)
    scaled = np.ones(1, device=mx.cpu(1)) / np.sqrt(4)
    assert (scaled.item(), scaled.dtype) == (0.5, "float32")
    square = nn.HybridLambda(lambda x: x.reshape(int(np.sqrt(x.size)), -1))
    square.hybridize()
    assert square(np.ones(9)).shape == (3, 3)


@pytest.mark.parametrize("hybrid", [False, True])
def test_one_element_is_a_copy(hybrid):
    def swapped(x):
        y = x * 1
        y[0, 0], y[1][1] = y[1][1], y[0, 0]
        y[0, 1] += 10
        y[1, 0, ...][...] = 0
        return y

    block = nn.HybridLambda(swapped)
    block.hybridize(hybrid)
    x = np.array([[1, 2], [3, 4]])
    assert block(x).tolist() == [[4, 12], [0, 1]]
    x.attach_grad()
    with autograd.record():
        y = block(x)
    y.backward(np.array([[5, 6], [7, 8]]))
    assert x.grad.tolist() == [[8, 6], [0, 5]]


def test_split_gives_views():
    x = np.zeros((2, 3))
    np.array_split(x, 2, axis=-1)[1][:] = 1
    assert x.tolist() == [[0, 0, 1]] * 2
    with pytest.raises(ValueError, match="split: cannot cut axis 1"):
        np.hsplit(x, 2)


@pytest.mark.parametrize("space", [np, nd])
def test_a_hybridized_block_may_print(space, capsys):
    block = nn.HybridLambda(lambda x: print(x, [x], f"{x}") or x * 2)
    block.hybridize()
    assert block(space.ones(2)).tolist() == [2, 2]
    assert capsys.readouterr().out.count("<traced float32[2]>") == 3


@pytest.mark.parametrize(
    ("kind", "hybrid", "masked"), [(gluon.rnn.LSTM, True, False), (gluon.rnn.GRU, False, True)]
)
def test_padding_a_new_length_changes_no_result(kind, hybrid, masked):
    mx.random.seed(0)
    x, extra = np.random.normal(size=(2, 5, 3)), [np.array([5, 3])] * masked
    x.attach_grad()
    layer = kind(2, layout="NTC", bidirectional=True, use_sequence_length=masked)
    layer.initialize(mx.init.Normal(0.5))
    states = [np.random.normal(size=info["shape"]) for info in layer.state_info(2)]

    def results():
        with autograd.record():
            y, last = layer(x, states, *extra)
        autograd.backward([y, *last])
        return [z.asnumpy() for z in (y, *last, x.grad, layer.rnn_param.grad())]

    exact = results()
    layer._lengths = {20, 30, 40}
    assert [layer._padded_length(n) for n in (4, 5, 17, 20, 32)] == [None, 6, 24, None, 32]
    layer.hybridize(hybrid)
    for found, expected in zip(results(), exact, strict=True):
        numpy.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_classic_loop_over_numpy_data():
    data = gluon.data.ArrayDataset(numpy.eye(4, dtype="float32"), numpy.array([0, 1, 2, 0]))
    right = 0
    for x, label in gluon.data.DataLoader(data, 2):
        x = x.as_in_context(context=mx.cpu())
        right += (nd.argmax(x, axis=1) == label.astype("float32")).sum().asscalar()
    assert right == 3


def test_a_loader_makes_sparse_rows_dense():
    rows = nd.eye(3).tostype("csr")
    x, label = next(iter(gluon.data.DataLoader(gluon.data.ArrayDataset(rows, nd.arange(3)), 2)))
    assert (x.stype, x.tolist()) == ("default", [[[1, 0, 0]], [[0, 1, 0]]])
    assert label.tolist() == [0, 1]


def test_a_classic_loss_can_reshape_its_label():
    assert gluon.loss._reshape_like(nd, nd.arange(2), nd.ones((2, 1))).tolist() == [[0], [1]]
