"""The singleton does the work itself, and interceptors nest."""

from unittest import mock

import ndengine as mx
from ndengine.core import modes
from ndengine.imperative import runtime


def test_a_training_step_goes_through_the_singleton():
    x = mx.np.ones((3, 7, 2, 5))
    x.attach_grad()
    with (
        mock.patch.object(runtime, "record_op", wraps=runtime.record_op) as record,
        mock.patch.object(runtime, "backward", wraps=runtime.backward) as backward,
    ):
        with mx.autograd.record():
            y = mx.np.arctan(x)
        y.backward()
    assert (record.call_count, backward.call_count) == (1, 1)
    assert (x.grad == 0.5).all()


class Logging(modes.Interceptor):
    def __init__(self, name, log):
        self.name, self.log = name, log

    def apply(self, op, inputs, attrs, cls):
        self.log.append((self.name, op.name))
        with self.beneath():
            return runtime.invoke(op, inputs, attrs, cls)

    def assign(self, name, target, value):
        raise NotImplementedError


def test_interceptors_nest():
    log, x = [], mx.np.ones(2)
    with modes.intercepting(Logging("outer", log)), modes.intercepting(Logging("inner", log)):
        y = x + x
    assert log == [("inner", "add"), ("outer", "add")]
    assert y.tolist() == [2, 2]
