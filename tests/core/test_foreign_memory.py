"""Arrays that wrap one foreign buffer overlap just as views of one storage do."""

import numpy
import pytest
from helpers import leaf

from ndengine import autograd, np

WRAPPERS = {
    "from_numpy": np.from_numpy,
    "dlpack": np.from_dlpack,
    "round trip": lambda a: np.from_numpy(numpy.asarray(np.from_numpy(a), copy=False)),
}
WRITES = {
    "add": lambda xp, wrap, a: wrap(a).__iadd__(wrap(a.T)),
    "shift": lambda xp, wrap, a: wrap(a[1:]).__setitem__(..., wrap(a[:-1])),
    "out": lambda xp, wrap, a: xp.multiply(wrap(a[::-1]), 2, out=wrap(a)),
    "product": lambda xp, wrap, a: xp.matmul(wrap(a), xp.eye(len(a))[::-1], out=wrap(a)),
    "scatter": lambda xp, wrap, a: wrap(a).__setitem__(numpy.arange(len(a))[::-1], wrap(a)),
}


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("side", "times"), [(100, 20), (800, 1)])
def test_inputs_are_read_before_the_output_is_written(wrap, write, side, times):
    for _ in range(times):
        ours = numpy.arange(side * side, dtype="float32").reshape(side, side)
        theirs = ours.copy()
        WRITES[write](np, WRAPPERS[wrap], ours)
        WRITES[write](numpy, numpy.asarray, theirs)
        assert (ours == theirs).all()


def test_gradient_of_a_write_between_two_wrappers():
    a, w = numpy.array([1, 2], "float32"), leaf([3, 4])
    target = np.from_numpy(a)
    with autograd.record():
        np.multiply(np.from_numpy(a[::-1]), w, out=target)
    target.backward()
    assert a.tolist() == [6, 4] and w.grad.tolist() == [2, 1]
