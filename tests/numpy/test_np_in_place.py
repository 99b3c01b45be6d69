"""What NumPy does in place is done in place here, or refused."""

import numpy
import pytest
from helpers import deferring_everything, leaf, on_workers

import ndengine as mx
from ndengine import autograd, nd, np, sym

PROGRAMS = """
x.sort()
x.sort(0, "stable")
x.T[::-1].sort()
x[:, 1:].sort(axis=-1, kind="mergesort")
[row.sort() for row in x]
x.partition((0, 1))
x.T.put([1, 2], [0.1, 0.2])
np.put(i, [1], [2**60 + 1])
np.putmask(x, [True, False] * 3, [0.1, 0.2])
np.putmask(i, i < 0, 0.5)
np.place(x, x > 2, [0.1, 0.2])
np.fill_diagonal(x, [0.1, 0.2])
np.copyto(x, [0.1, 0.2, 0.3], where=x > 2)
np.copyto(i, x[0], "unsafe", i < 0)
np.nan_to_num(plain, copy=False)
np.add.at(x.T, [0, 0], 0.1)
np.negative.at(x, [0])
np.meshgrid(x[0], x[1, 1:], copy=False, sparse=True)[1][1] = 9
z.real[...] = 0
z[::-1].imag[0] = 7
z.real += z.imag
z.imag = z.real[::-1]
z *= z.real
part = np.imag(z); z += 1j; x[0, :2] = part
part = z.real * 2; z.real = 0; x[0, :2] = part
""".strip().splitlines()


def outcome(xp, program):
    arrays = {
        "x": xp.asarray(numpy.array([[3.1, 1, 2], [6, 0, 4]])),
        "i": xp.asarray(numpy.array([2**40 + 1, -1, 5])),
        "z": xp.asarray(numpy.array([1 + 2j, 5 + 3j])),
        "plain": numpy.array([numpy.nan]),
    }
    exec(program, {"np": xp, **arrays})
    return repr({name: x.tolist() for name, x in arrays.items()})


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_changes_what_numpy_changes(program):
    expected = outcome(numpy, program)
    assert outcome(np, program) == expected
    for mode in (on_workers, deferring_everything):
        with mode():
            assert outcome(np, program) == expected


@pytest.mark.parametrize(
    "program",
    [
        "x.sort(None)",
        "x.sort(-1, True)",
        "x.partition(1, None)",
        "np.broadcast_to(x[0], (2, 3)).sort()",
        "x.shape = (6,)",
        "x.flat = 0",
        "x.resize((3, 2))",
        "x.imag = 1",
        "x.imag[0] = 1",
        "np.put(x, [0], [])",
        "np.place(x, [True, False], 1)",
        "np.putmask(x, [True, False, True], 1)",
        "np.copyto(i, x[0])",
        "np.copyto(x, i, casting='no')",
    ],
)
def test_it_is_refused(program):
    with pytest.raises((mx.MXNetError, AttributeError)):
        outcome(np, program)


def test_sort_gives_nothing_but_classic_arrays_and_symbols_give_a_copy():
    x, classic = np.array([1, 3, 2]), nd.array([3, 1, 2])
    assert x.sort(descending=True) is None and x.tolist() == [3, 2, 1]
    assert classic.sort().tolist() == [1, 2, 3] and classic.tolist() == [3, 1, 2]
    assert sym.var("x").as_np_ndarray().sort().eval(x=x)[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("order", [np.ndarray.sort, lambda x: x.partition((0, 1))])
def test_sort_is_recorded_and_traced(hybrid, order):
    def ranked(x):
        y = x * 1
        order(y[1:])
        return y * np.arange(4)

    net, x = mx.gluon.nn.HybridLambda(ranked), leaf([9, 3, 1, 2])
    net.hybridize(hybrid)
    with autograd.record():
        y = net(x)
        with pytest.raises(mx.MXNetError, match="attached gradient"):
            x.sort()
    y.backward()
    assert y.tolist() == [0, 1, 4, 9] and x.grad.tolist() == [0, 3, 1, 2]


def test_complex_parts_are_views_in_a_hybridized_block():
    def phase_only(x):
        z = np.fft.fft(x)
        before = z.imag
        z.real = 0
        z += 1j
        return z.real + before

    net, x = mx.gluon.nn.HybridLambda(phase_only), np.array([1, 2, 3, 4])
    net.hybridize()
    assert net(x).tolist() == phase_only(x).tolist() == [1, 3, 1, -1]


@pytest.mark.parametrize("program", ["z = np.fft.fft(x)", "z.imag = x", "z[::-1].real[1:] = x[1:]"])
def test_no_gradient_is_lost_in_a_complex_part(program):
    names = {"np": np, "x": leaf([1, 2]), "z": np.zeros(2, "complex64")}
    with pytest.raises(mx.MXNetError, match="complex"):
        with autograd.record():
            exec(program, names)
            loss = (names["z"].real + names["z"].imag + names["x"]).sum()
        loss.backward()
