"""The functions of `np` against NumPy, finite differences and real MXNet."""

import contextlib
import inspect
import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy
import pytest
from helpers import assert_close, check_gradient, leaf
from np_calls import COMMON, VALUES, evaluate
from places import SUPPORT

import ndengine as mx
from ndengine import np
from ndengine.core import modes
from ndengine.tracing.tracer import tracer

#: Calls that MXNet does not have.
BEYOND = """
np.r_[u, 0.5, 1:3]; np.c_[u, u]; np.mgrid[0:2, 0:1:3j]; np.ogrid[0:2, 1:4]; np.isreal(a * 1j * m)
np.vectorize(max)(a, u); np.fromiter(range(3), 'int8'); np.frombuffer(j.tobytes(), 'int64')
(np.putmask(a, m, u[:2]), a)[1]; (np.place(a, m, u[:2]), a)[1]; np.eye(2, k=2**63); c.strides
np.repeat(np.tile(v, 8), np.tile(i, 10)); np.delete(np.tile(c, 2), np.arange(48) % 3 > 0)
np.pad(np.tile(v, 9), 11, 'reflect'); np.gradient(u[:2], u[1:]); np.round(a * 1j); np.delete(u, i)
np.exp2(u); np.sinc(u); np.nextafter(a, b); np.angle(a); np.imag(a); np.conj(a * 1j)
np.real(a * 1j); np.geomspace(1, 100, 3); np.linspace(u, 2, 3, axis=1, retstep=True)
np.linspace(-3, 3, 5, dtype=int); np.linspace(0, 1, 1); np.linspace(0, 1, 0)
np.zeros_like(a, shape=(3,)); np.array(u, ndmin=3); np.fromfunction(lambda p, q: p - q, (2, 3))
np.meshgrid(u, v, sparse=True); np.block([[a, b], [b, a]])
np.add(a, b, out=np.ones_like(a), where=m); np.multiply(i, j, dtype='float64'); np.clip(a, min=0)
np.sum(a, axis=1, where=m); np.max(a, axis=0, initial=1, where=m); np.min(a[:0], initial=3)
np.max(j, initial=0, where=i > 1); np.mean(a, where=m); np.all(a > 0, where=m)
np.nanmean(g, axis=0); np.cumulative_sum(a, axis=1, include_initial=True); np.cumulative_prod(i)
np.cumsum(m); np.var(j); np.average(c, axis=(2, 0), weights=c[:, 0].T + 9); np.median(g, axis=1)
np.median(n[1]); np.median(j); np.quantile(c, [0, 0.4, 1], axis=(0, 2), keepdims=True)
np.percentile(j, 40, method='nearest'); np.reshape(a, (3, 2), order='F'); np.ravel(a, 'F')
np.matrix_transpose(c); np.unstack(c, axis=1); np.repeat(v[:4], i); np.roll(c, (1, -5), (0, 2))
np.delete(a, m[0], axis=1); np.tile(v[0], 2); np.insert(a, [1], [[7], [8]], axis=1)
np.insert(v, slice(1, 4), 0); np.pad(u, 7, 'wrap'); np.pad(a, 2, 'mean', stat_length=2)
np.pad(j, 2, 'median'); np.pad(a, (2, 0), 'linear_ramp', end_values=3); np.diff(m)
np.diff(a, prepend=0, append=b); np.gradient(s); np.gradient(a, u, axis=1, edge_order=2)
np.trapezoid(a, b); np.trapezoid(c, dx=2, axis=0); np.convolve(u, v); np.polyder(v, 2)
np.interp(a, u, b[0], period=1); np.interp(n, [0, 3], [1, 2]); np.cov(a, fweights=i[:3] + 1)
np.cov(u); np.piecewise(a, [a < 0, a > 1], [abs, 5, lambda x: x * x])
np.apply_over_axes(np.sum, c, [0, 2]); np.apply_along_axis(np.diag, 0, a)
np.ravel_multi_index((i, i), (3, 3)); np.histogramdd(s, 2)[0]; np.unique_all(i)
np.unique_counts(i)[1].sum(); np.broadcast_shapes((2, 1), (3,)); np.sort(n, axis=None)
np.searchsorted(v, 3, sorter=np.argsort(v)); np.isclose(n, n, equal_nan=True); np.modf(n)
divmod(a, 2); (np.put(a, [0, -1], [8, 9]), a)[1]; (np.fill_diagonal(s, u[:2]), s)[1]
(a.fill(3), a)[1]; (np.fill_diagonal(t := np.zeros((5, 2)), 1, wrap=True), t)[1]
(np.copyto(a, b, where=m), a)[1]; (np.put_along_axis(a, i[:2, None], 9, 1), a)[1]
(np.nan_to_num(n, copy=False), n)[1]; np.append(u, 1.5); np.hstack([0.5, u]); np.sum([a, b], axis=0)
u + [1, v[0], 2]; np.array([[0.1, 0.2], [u[0], 3]]); np.unstack(u[:0]); 2.0 in a; round(v[2])
a.nbytes; np.trace(s, dtype='float64'); np.sqrt(2); np.hypot(3, 4); np.sum([1, 2])
"""
CALLS = [*COMMON, *(call for line in BEYOND.strip().splitlines() for call in line.split("; "))]


def operands(dtype="float32"):
    return {k: np.array(x, dtype if x.dtype.kind == "f" else None) for k, x in VALUES.items()}


def assert_same(results, expected):
    for result, want in zip(results, expected, strict=True):
        assert not isinstance(result, numpy.ndarray)
        assert_close(result, want, 2e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("call", CALLS)
def test_values_are_those_of_numpy(call):
    expected = evaluate(numpy, call, {name: x.copy() for name, x in VALUES.items()})
    results = evaluate(np, call, operands())
    assert_same(results, expected)
    assert all(x.device is mx.cpu() for x in results if isinstance(x, np.ndarray))
    if not call.startswith("np.arange"):
        kinds = [[numpy.asarray(x).dtype.kind for x in side] for side in (results, expected)]
        assert kinds[0] == kinds[1]
    if "float64" not in call and "float_power" not in call:
        assert all(x.dtype != "float64" for x in results if isinstance(x, np.ndarray))


@pytest.mark.parametrize("call", CALLS[::3])
def test_a_traced_call_gives_the_same_values(call):
    expected, arrays = evaluate(np, call, operands()), operands()
    with modes.intercepting(tracer):
        results = evaluate(np, call, {name: x.copy() for name, x in arrays.items()})
    assert_same(results, expected)


FORWARD_ONLY = "i0 frexp spacing histogram unique( polydiv poly( polyfit roots vectorize".split()


def floats_in(call):
    return [name for name in "abuvsc" if name in compile(call, "", "eval").co_names]


@pytest.mark.parametrize("call", [call for call in CALLS if floats_in(call) and "1j" not in call])
def test_a_gradient_is_right_or_refused(call):
    """Whatever the function, recording must not lose an operand's effect on a float result."""
    names = floats_in(call)
    # Moved off the round numbers, at which functions such as floor jump.
    rng = numpy.random.default_rng(0)
    values = [VALUES[name] + rng.uniform(0.01, 0.04, VALUES[name].shape) for name in names]

    def function(arrays):
        given = operands("float64") | {name: x * 1 for name, x in zip(names, arrays, strict=True)}
        results = [y for y in evaluate(np, call, given) if isinstance(y, np.ndarray)]
        return [*(y for y in results if y.size), *arrays]

    refused = any(f"np.{name}" in call for name in FORWARD_ONLY)
    outcome = (
        pytest.raises(mx.MXNetError, match="no gradient") if refused else contextlib.nullcontext()
    )
    with outcome, mx.settings.override(kernels="reference"):
        check_gradient(function, values, range(len(names)))


@pytest.mark.parametrize(
    ("function", "point", "slope"),
    [
        (np.std, [2, 2, 2], [0, 0, 0]),
        (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: np.arctan2(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: np.logaddexp(x[0], x[1]), [-numpy.inf, 1000], [0, 1]),
        (np.cumprod, [2, 0, 3], [1, 8, 0]),
        (np.nansum, [1, numpy.nan], [1, 0]),
        (np.nanmean, [1, numpy.nan, 3], [0.5, 0, 0.5]),
        (np.nanmax, [4, numpy.nan, 4], [0.5, 0, 0.5]),
        (np.nanvar, [1, numpy.nan, 3], [-1, 0, 1]),
        (np.median, [5, 1, 3, 9], [0.5, 0, 0.5, 0]),
        (lambda x: np.fmax(x[0], x[1]), [numpy.nan, 1], [0, 1]),
        (lambda x: np.clip(x, 0, None), [-1, 0, 1], [0, 1, 1]),
        (lambda x: np.vander(x, 3), [0, 1], [1, 3]),
        (lambda x: np.modf(x)[0], [-2, 0, 2], [1, 1, 1]),
        (np.sinc, [0], [0]),
    ],
)
def test_gradients_at_the_edges(function, point, slope):
    x = leaf(point)
    with mx.autograd.record():
        y = function(x)
    y.backward()
    assert_close(x.grad, slope)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ("np.arange(3)", "float32"),
        ("np.arange(2**24, 2**24 + 2)", "int64"),
        ("np.array([1, 2])", "float32"),
        ("np.array([2**24 + 1])", "int64"),
        ("np.asarray([1, 2])", "int64"),
        ("np.exp([1])", "float32"),
        ("np.add([1], 2.5)", "float32"),
        ("np.sqrt(np.float64(2))", "float64"),
        ("np.full(2, 1.5)", "float32"),
        ("np.full(2, True)", "bool"),
        ("np.full(2, 1j)", "complex64"),
        ("np.linspace(0, 1, 2)", "float32"),
        ("np.mean(i)", "float32"),
        ("np.std(a * 1j)", "float32"),
        ("np.sort(a.astype(np.bfloat16))", "bfloat16"),
        ("np.cumsum(a.astype('float16'))", "float16"),
    ],
)
def test_default_dtypes(call, dtype):
    assert evaluate(np, call, operands())[0].dtype.name == dtype


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("np.split(v, 2)", ValueError),
        ("np.quantile(v, 2)", ValueError),
        ("np.pad(v, 1, 'edge', constant_values=1)", ValueError),
        ("np.reshape(a.T, 6, copy=False)", ValueError),
        ("np.asarray([1], copy=False)", ValueError),
        ("np.where(m, a)", ValueError),
        ("np.var(a, ddof=1, correction=1)", ValueError),
        ("np.bincount(-j)", ValueError),
        ("np.concatenate(3)", TypeError),
        ("np.add(a, b, axis=1)", TypeError),
        ("np.gcd(a, b)", TypeError),
        ("np.sort(a, axis=2)", IndexError),
        ("np.take(a, [0, 3], axis=1)", IndexError),
        ("np.full(2, 1, order='F')", NotImplementedError),
    ],
)
def test_bad_input_names_the_function(call, error):
    with pytest.raises(error, match=f"^{call[3 : call.index('(')]}: ") as caught:
        evaluate(np, call, operands())
    assert isinstance(caught.value, mx.MXNetError)


def test_every_function_has_help_and_pickles():
    for name in np.__all__:
        function = getattr(np, name)
        if inspect.isfunction(function):
            assert function.__doc__ and inspect.signature(function) is not None, name
            assert pickle.loads(pickle.dumps(function)) is function


def test_both_module_names_import():
    import ndengine.np.random

    import ndengine.numpy

    assert ndengine.np is ndengine.numpy
    assert ndengine.np.random is ndengine.numpy.random


ORACLE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "real-mxnet-2.0.0b1")
_ASK_MXNET = """
import inspect, json, sys
import numpy
from mxnet import np
from np_calls import COMMON, VALUES, evaluate

values = {}
for call in set(COMMON) - {"np.histogram(v, bins=3, range=(0, 9))"}:  # that one aborts MXNet
    arrays = {name: np.array(x, dtype=x.dtype) for name, x in VALUES.items()}
    try:
        results = [x.asnumpy() if hasattr(x, "asnumpy") else x for x in evaluate(np, call, arrays)]
        values[call] = [(numpy.shape(x), numpy.ravel(x).tolist()) for x in results]
    except Exception:
        values[call] = None
names = {}
for name, thing in vars(np).items():
    if name[0] != "_" and not inspect.ismodule(thing):
        own = inspect.isfunction(thing) and name not in np.fallback.__all__
        parameters = inspect.signature(thing).parameters.values() if own else ()
        names[name] = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
json.dump({"values": values, "names": names}, open(sys.argv[1], "w"))
"""
#: NumPy has removed the financial functions, so in MXNet they only raise.
ABSENT = {"mirr", "npv", "pmt", "ppmt", "pv", "rate"}
#: Calls that MXNet refuses. Their values are checked against NumPy's above.
DIFFERENT = {
    "np.ldexp(v[:4], i)",
    "np.sum(a, initial=2)",
    "np.insert(a, 1, values=5.0, axis=1)",
    "a.prod(axis=0)",
}


@pytest.fixture(scope="module")
def mxnet(tmp_path_factory):
    if not (ORACLE / "ready").exists():
        pytest.skip(f"MXNet 2.0 is not installed in {ORACLE}")
    answers = tmp_path_factory.mktemp("mxnet") / "answers.json"
    command = [ORACLE / "bin" / "python", "-c", _ASK_MXNET, answers]
    subprocess.run(command, cwd=SUPPORT, check=True, capture_output=True)
    return json.loads(answers.read_text())


def test_names_and_keywords_of_mxnet_exist(mxnet):
    missing = {name for name in mxnet["names"] if not hasattr(np, name)}
    assert missing == ABSENT
    for name, keywords in mxnet["names"].items():
        if keywords:
            ours = inspect.signature(getattr(np, name)).parameters
            missing |= {f"{name}({keyword})" for keyword in keywords if keyword not in ours}
    assert missing == ABSENT


def test_values_are_those_of_mxnet(mxnet):
    different = set()
    for call, answer in mxnet["values"].items():
        try:
            assert answer is not None
            expected = [numpy.reshape(values, shape) for shape, values in answer]
            assert_same(evaluate(np, call, operands()), expected)
        except (AssertionError, ValueError):
            different.add(call)
    assert different == DIFFERENT
