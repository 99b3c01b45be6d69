"""A result that fits in 16 bits is right, even when the squares and sums on the way do not fit."""

import numpy
import pytest

import ndengine as mx
from ndengine import autograd, gluon, nd, np, npx

each = pytest.mark.parametrize
halves = each("dtype", ["float16", "bfloat16"])


def image(x):
    return x.reshape(1, 2, 2, -1)


def affine(x, size):
    return np.ones(size, x.dtype), np.zeros(size, x.dtype)


def standardized(x, axis, eps):
    return (x - x.mean(axis, keepdims=True)) / numpy.sqrt(x.var(axis, keepdims=True) + eps)


def both(function):
    return lambda x: function(np, x), lambda x: function(numpy, x)


#: Each function, and the same in NumPy. These also cover the range of bfloat16.
NORMS = {
    "norm": both(lambda xp, x: xp.linalg.norm(x)),
    "norm_3": both(lambda xp, x: xp.linalg.norm(x, 3, 1)),
    "classic_norm": (nd.norm, numpy.linalg.norm),
    "sparse_norm": (lambda x: nd.norm(x.tostype("csr")), numpy.linalg.norm),
    "std": both(lambda xp, x: xp.std(x, 1)),
    "corrcoef": both(lambda xp, x: xp.corrcoef(x)),
    "average": both(lambda xp, x: xp.average(x, weights=abs(x))),
    "hypot": both(lambda xp, x: xp.hypot(x[:2], x[2:])),
    "l2": (npx.l2_normalization, lambda x: x / numpy.sqrt((x * x).sum(1)[:, None] + 1e-10)),
    "lp_pooling": (
        lambda x: npx.pooling(image(x), pool_type="lp", p_value=3, global_pool=True),
        lambda x: numpy.linalg.norm(x.reshape(2, -1), 3, 1),
    ),
}
OTHERS = {
    "norm_20": both(lambda xp, x: xp.linalg.norm(x, 20, 1)),
    "cond": both(lambda xp, x: xp.linalg.cond(x[:, :4], "fro")),
    "var": both(lambda xp, x: xp.var(x, 1)),
    "mean": both(lambda xp, x: xp.mean(x)),
    "cumsum": both(lambda xp, x: xp.cumsum(x / 4, 1)),
    "cov": both(lambda xp, x: xp.cov(x, aweights=abs(x[0]))),
    "cross": both(lambda xp, x: xp.cross(x[:2, :3], x[2:, :3])),
    "trapezoid": both(lambda xp, x: xp.trapezoid(x, dx=1e-3)),
    "arctan": both(lambda xp, x: xp.arctan(x)),
    "moments": (lambda x: nd.moments(x, axes=1)[1], lambda x: x.var(1)),
    "square_sum": (nd._internal._square_sum, lambda x: (x * x).sum()),
    "multi_sum_sq": (nd.multi_sum_sq, lambda x: (x * x).sum()),
    "syrk": (lambda x: nd.linalg.syrk(x, alpha=1e-5), lambda x: x @ x.T * 1e-5),
    "cold_softmax": (
        lambda x: npx.softmax(x, temperature=1e-3),
        lambda x: (e := numpy.exp((x - x.max(1)[:, None]) * 1e3)) / e.sum(1)[:, None],
    ),
    "softsign": (npx.softsign, lambda x: x / (1 + abs(x))),
    "layer_norm": (
        lambda x: npx.layer_norm(x, *affine(x, x.shape[1])),
        lambda x: standardized(x, 1, 1e-5),
    ),
    "group_norm": (
        lambda x: npx.group_norm(image(x), *affine(x, 2), eps=1e-5),
        lambda x: standardized(x, None, 1e-5),
    ),
    "batch_norm": (
        lambda x: npx.batch_norm(image(x), *affine(x, 2), np.zeros(2), np.ones(2)),
        lambda x: standardized(x.reshape(2, -1), 1, 1e-3),
    ),
    "mean_pooling": (
        lambda x: npx.pooling(image(x), pool_type="avg", global_pool=True),
        lambda x: x.reshape(2, -1).mean(1),
    ),
}


def wide(x):
    return x.asnumpy().astype("float64")


def value_and_gradient(function, x):
    x.attach_grad()
    with autograd.record():
        y = function(x)
    y.backward(np.array(numpy.resize([1, 0.5, 0.25], y.shape), y.dtype))
    return y, x.grad


def assert_rounded(got, exact):
    info, exact = np.finfo(got.dtype), numpy.reshape(exact, got.shape)
    fits = abs(exact) < 0.9 * float(info.max)
    slack = 4 * float(info.eps) * abs(exact[fits]).max(initial=0) + float(info.smallest_subnormal)
    numpy.testing.assert_allclose(wide(got)[fits], exact[fits], 0, slack)


def check(name, dtype, size, length):
    function, witness = (NORMS | OTHERS)[name]
    x = np.array(numpy.random.default_rng(0).normal(size, 0.3 * size, (4, length)), dtype)
    (y, grad), exact = (value_and_gradient(function, v) for v in (x, x.astype("float64")))
    assert_rounded(y, witness(wide(x)))
    if numpy.isfinite(wide(y)).all():
        assert_rounded(grad, wide(exact[1]))


@each("name", NORMS | OTHERS)
def test_float16(name):
    with mx.settings.override(kernels="reference"):
        for size in 300, 1e-4:
            for length in 6, 3000:
                check(name, "float16", size, length)


@each("name", NORMS)
def test_the_range_of_bfloat16(name):
    with mx.settings.override(kernels="reference"):
        for size in 1e25, 1e-25:
            check(name, "bfloat16", size, 6)


@each("name", ["norm", "std", "moments", "layer_norm"])
def test_generated_code(name):
    check(name, "float16", 300, 3000)


@each("size", [1e25, 1e-25])
@each("name", ["norm_3", "std", "corrcoef", "hypot"])
def test_the_range_of_float32(name, size):
    function, witness = NORMS[name]
    x = np.array(numpy.random.default_rng(0).normal(0, size, (4, 6)), "float32")
    numpy.testing.assert_allclose(wide(function(x)), witness(wide(x)), 1e-5)


def test_many_small_terms():
    terms = [nd.array([x], dtype="float16") for x in (2048, 1, 1, 1, 1)]
    assert nd.add_n(*terms).item() == 2052
    table = np.ones((2, 1), "float16")
    _, grad = value_and_gradient(lambda x: npx.embedding(np.zeros(6000), x), table)
    assert grad.tolist() == [[3500], [0]]


@halves
@each(("low", "high"), [(0, 1), (1, 2), (-0.1, 0.1), (-2, -1), (100.3, 300), (-6e4, 6e4)])
def test_uniform_stays_within_its_bounds(dtype, low, high):
    mx.random.seed(0)
    x = wide(np.random.uniform(low, high, 50000, dtype))
    assert low <= x.min() and x.max() < high
    assert abs(x.mean() - (low + high) / 2) < 0.005 * (high - low)


@halves
def test_rare_draws(dtype):
    mx.random.seed(0)
    assert np.isfinite(-np.log(-np.log(np.random.uniform(size=50000, dtype=dtype)))).all()
    assert not npx.random.bernoulli(logit=np.full(100000, 8.5, dtype)).all()


def test_an_imported_network_keeps_wide_running_statistics():
    data = mx.sym.var("data")
    block = gluon.SymbolBlock(mx.sym.BatchNorm(data, momentum=0, name="n"), data)
    block.initialize()
    block.cast("float16")
    with autograd.record():
        block(np.array([[300], [-300]], "float16"))
    assert block.collect_params()["n_moving_var"].data().item() == 90000
