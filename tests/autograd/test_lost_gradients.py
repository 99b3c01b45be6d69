"""A gradient is never dropped in silence, and everyday loops that drop none still run."""

import gc

import numpy
import pandas
import pytest
import scipy.signal
import scipy.special
from helpers import leaf

import ndengine as mx
from ndengine import autograd, gluon, nd, np
from ndengine.errors import AutogradError
from ndengine.ndarray import AGInfo

CONVERSIONS = {
    "asarray": numpy.asarray,
    "shared": lambda x: numpy.asarray(x, copy=False),
    "in a list": lambda x: numpy.array([x, x]),
    "elements": lambda x: numpy.array([x[0], x[1]]),
    "assignment": lambda x: numpy.zeros(2).__setitem__(..., x),
    "in place": lambda x: numpy.zeros(2).__iadd__(x),
    "scipy": lambda x: scipy.signal.lfilter([1, 2], [1], x),
    "ufunc": scipy.special.expit,
    "pandas": lambda x: pandas.DataFrame(numpy.asanyarray(x)),
    "classic": lambda x: numpy.asarray(x.as_nd_ndarray()),
    "sparse": lambda x: numpy.asarray(x.reshape(1, 2).as_nd_ndarray().tostype("csr")),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_numpy_does_not_take_an_array_that_needs_a_gradient(name):
    x = leaf([1, 2])
    with autograd.record():
        for array in x, x * 2:
            with pytest.raises(AutogradError, match="detach"):
                CONVERSIONS[name](array)
        CONVERSIONS[name](x.detach())
        with autograd.pause():
            CONVERSIONS[name](x)


def test_numpy_takes_what_no_gradient_can_reach():
    x = leaf([[1, 2]]).as_nd_ndarray()
    with autograd.record():
        assert numpy.asarray((x.argmax(1) == 1).mean()).tolist() == [1]
        assert numpy.asarray(x.astype("int32")).tolist() == (x * 1).asnumpy().tolist() == [[1, 2]]
        (loss := (x * x).sum()).backward()
        assert numpy.mean([loss * 2]) == 10


USES = {
    "operand": lambda h, x: h * x,
    "chain": lambda h, x: np.exp(h * 2) + x,
    "view": lambda h, x: h[::-1] * x,
    "part": lambda h, x: np.split(h, 2)[1] * x,
    "in place": lambda h, x: h.__imul__(x),
    "alone": lambda h, x: h * 2,
}


@pytest.mark.parametrize("name", USES)
def test_a_gradient_may_not_reach_a_freed_result(name, form):
    x, use = leaf([1, 2]), form(USES[name])
    for _ in range(20):
        with autograd.record():
            h = x * 3
        h.backward()
        assert h.detach().tolist() == [3, 6]
        with autograd.record():
            loss = use(h, x).sum()
        with pytest.raises(AutogradError, match="freed"):
            loss.backward()


def test_a_freed_result_that_gets_no_gradient_is_harmless():
    x = leaf([1, 2])
    with autograd.record():
        h = x * 3
    h.backward()
    with autograd.record():
        loss = np.where(h > 4, x * h.detach(), x) + x[h.argmin()]
    loss.backward()
    assert x.grad.tolist() == [3, 6]


def test_a_running_total_of_losses_keeps_no_tape(form):
    def entries():
        return sum(type(x) is AGInfo for x in gc.get_objects())

    x, total = leaf([1, 2]), np.zeros(2)
    before = entries()
    with autograd.record():
        for _ in range(100):
            (loss := x * x).backward()
            total += np.sqrt(loss) * 2
    assert total.tolist() == [200, 400] and entries() < before + 10


@pytest.mark.parametrize("how", ["by element", "whole", "cleared", "cleared through a view"])
def test_a_buffer_may_be_filled_again_at_each_step(how):
    x, buffer = leaf([1, 2]), np.zeros(2)
    first = buffer[:1]
    for _ in range(3):
        if how.startswith("cleared"):
            (buffer if how == "cleared" else buffer.reshape(1, 2))[:] = 0
        with autograd.record():
            if how == "by element":
                buffer[0], buffer[1] = x * x
            elif how == "whole":
                buffer[:] = x * x
            else:
                assert (first * x).tolist() == [0, 0]
                buffer += x * x
            loss = buffer.sum() + first.sum()
        loss.backward()
        assert x.grad.tolist() == [4, 4]


def test_attach_grad_starts_afresh():
    x = leaf([1, 2])
    with autograd.record():
        h = x * 3
    h.backward()
    h.attach_grad()
    for _ in range(2):
        with autograd.record():
            loss = h * h
        loss.backward()
        assert h.grad.tolist() == [6, 12]


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_gan_trains(hybrid):
    maker, judge = gluon.nn.Dense(3, "tanh"), gluon.nn.Dense(1)
    for net in maker, judge:
        net.initialize()
        net.hybridize(hybrid)
    trainers = [gluon.Trainer(net.collect_params(), "adam") for net in (maker, judge)]
    loss, ones, total = gluon.loss.SigmoidBCELoss(), nd.ones(8), 0
    for _ in range(12):
        with autograd.record():
            fake = maker(nd.random.normal(shape=(8, 2)))
            first = loss(judge(nd.ones((8, 3))), ones) + loss(judge(fake.detach()), ones * 0)
            first.backward()
        trainers[1].step(8)
        with autograd.record():
            second = loss(judge(fake), ones)
            second.backward()
            total = total + first.mean() + second.mean()
        trainers[0].step(8)
    assert maker.weight.grad().asnumpy().any() and 20 < total.asscalar() < 30


@pytest.mark.parametrize("hybrid", [False, True])
def test_truncated_backpropagation_through_time(hybrid):
    def gradient(detach):
        mx.random.seed(0)
        net = gluon.rnn.LSTM(4)
        net.initialize()
        net.hybridize(hybrid)
        state = net.begin_state(2)
        for _ in range(3):
            state = detach(state)
            with autograd.record():
                y, state = net(np.ones((5, 2, 3)), state)
            y.backward()
        return net.rnn_param.grad().tolist()

    def as_a_statement(state):
        for s in state:
            s.detach()
        return state

    assert gradient(as_a_statement) == gradient(lambda state: [s.detach() for s in state])
    with pytest.raises(AutogradError, match="detach"):
        gradient(lambda state: state)


def test_a_recorded_write_into_a_complex_array_is_refused_at_backward():
    x, z = leaf([1, 2]), np.zeros(3, "complex64")
    with autograd.record():
        z[1:] = x
        loss = abs(z)
    with pytest.raises(AutogradError):
        loss.backward()
