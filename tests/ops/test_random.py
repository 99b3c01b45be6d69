"""`np.random`: the distributions against SciPy's, their gradients, and bad parameters."""

import numpy as onp
import pytest
from helpers import assert_close, check_gradient, leaf
from scipy import stats

import ndengine as mx
from ndengine import autograd, np
from ndengine.imperative import invoke
from ndengine.ops.random import categorical, distributions

N = 4000
CONTINUOUS = [
    ("uniform", (-1.0, 3.0), stats.uniform(-1, 4)),
    ("normal", (1.0, 2.0), stats.norm(1, 2)),
    ("lognormal", (0.5, 0.7), stats.lognorm(0.7, scale=onp.exp(0.5))),
    ("laplace", (1.0, 2.0), stats.laplace(1, 2)),
    ("logistic", (1.0, 2.0), stats.logistic(1, 2)),
    ("gumbel", (1.0, 2.0), stats.gumbel_r(1, 2)),
    ("exponential", (3.0,), stats.expon(scale=3)),
    ("rayleigh", (2.0,), stats.rayleigh(scale=2)),
    ("weibull", (1.5,), stats.weibull_min(1.5)),
    ("pareto", (6.0,), stats.lomax(6)),
    ("power", (2.5,), stats.powerlaw(2.5)),
    ("gamma", (0.6, 2.0), stats.gamma(0.6, scale=2)),
    ("beta", (0.5, 3.0), stats.beta(0.5, 3)),
    ("beta", (2.0, 2.0), stats.beta(2, 2)),
    ("chisquare", (3.0,), stats.chi2(3)),
    ("f", (9.0, 9.0), stats.f(9, 9)),
    ("standard_t", (3.0,), stats.t(3)),
    ("standard_cauchy", (), stats.cauchy()),
    ("standard_normal", (), stats.norm()),
    ("random", (), stats.uniform()),
]
DISCRETE = [
    ("bernoulli", (0.3,), stats.bernoulli(0.3)),
    ("poisson", (2.5,), stats.poisson(2.5)),
    ("binomial", (7, 0.3), stats.binom(7, 0.3)),
    ("geometric", (0.4,), stats.geom(0.4)),
    ("negative_binomial", (3, 0.6), stats.nbinom(3, 0.6)),
    ("generalized_negative_binomial", (2.0, 0.5), stats.nbinom(2, 0.5)),
    ("generalized_negative_binomial", (2.0, 0.0), stats.poisson(2)),
]


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(7)
    with mx.settings.override(kernels="reference"):
        yield


def assert_frequencies(values, probabilities):
    counts = onp.bincount(values.asnumpy().astype(int).ravel(), minlength=len(probabilities))
    assert stats.chisquare(counts, onp.multiply(probabilities, values.size)).pvalue > 1e-3


@pytest.mark.parametrize(("name", "parameters", "law"), CONTINUOUS)
def test_continuous_distribution(name, parameters, law):
    sample = getattr(np.random, name)(*parameters, size=N)
    assert (sample.shape, sample.dtype) == ((N,), "float32")
    assert stats.kstest(sample.asnumpy(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_noise_has_right_tails_and_no_pattern(dtype):
    with mx.settings.override(kernels="auto"):
        first, second = (np.random.normal(size=2_000_000, dtype=dtype).asnumpy() for _ in range(2))
    edges = [-onp.inf, *onp.arange(-4, 4.1, 0.25), onp.inf]
    expected = onp.diff(stats.norm.cdf(edges)) * first.size
    assert stats.chisquare(onp.histogram(first, edges)[0], expected).pvalue > 1e-3
    for a, b in ((first[1:], first[:-1]), (first, second), (first**2, second**2)):
        assert abs(onp.corrcoef(a, b)[0, 1]) < 3e-3
    mx.random.seed(7)
    assert_close(np.random.normal(size=1000, dtype=dtype), first[:1000])


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(0, np.array([1, -1])),
        lambda: mx.nd.random.normal(0, -1, 3),
        lambda: mx.sym.random.normal(0, -1, 3).eval()[0],
    ],
)
def test_a_negative_scale_is_refused(draw, kernels):
    with mx.settings.override(kernels=kernels), pytest.raises(ValueError, match="negative"):
        draw().asnumpy()


@pytest.mark.parametrize(("name", "parameters", "law"), DISCRETE)
def test_discrete_distribution(name, parameters, law):
    sample = invoke(getattr(distributions, name), parameters, ((N,), None, None), np.ndarray)
    assert sample.dtype == "int64"
    points = onp.arange(12)
    observed = (sample.asnumpy()[:, None] <= points).mean(0)
    assert abs(observed - law.cdf(points)).max() < 0.03


@pytest.mark.parametrize(("name", "parameters"), [case[:2] for case in CONTINUOUS[2:11]])
def test_a_sample_is_a_smooth_function_of_its_parameters(name, parameters):
    def function(arrays):
        mx.random.seed(1)
        return [invoke(getattr(distributions, name), arrays, ((2, 3), onp.dtype(float), None))]

    values = [onp.full(3, value) for value in parameters]
    check_gradient(function, values, range(len(values)), order=2)


@pytest.mark.parametrize(
    ("name", "parameters", "slopes"),
    [
        ("gamma", (0.3, 2.0), (2.0, 0.3)),
        ("gamma", (500.0, 1.0), (1.0, 500.0)),
        ("chisquare", (3.0,), (1.0,)),
        ("beta", (0.5, 1.5), (1.5 / 4, -0.5 / 4)),
    ],
)
def test_gradients_of_gamma_samples_average_to_that_of_the_mean(name, parameters, slopes):
    leaves = [leaf(value) for value in parameters]
    with autograd.record():
        mean = getattr(np.random, name)(*leaves, size=5 * N).mean()
    mean.backward()
    onp.testing.assert_allclose([x.grad.item() for x in leaves], slopes, rtol=0.04)


def test_tiny_concentrations_do_not_underflow():
    assert abs(np.random.beta(1e-3, 3e-3, N).mean().item() - 0.25) < 0.03
    sample = np.random.dirichlet([1e-3, 1e-3, 2e-3], N).asnumpy()
    assert_close(sample.sum(1), onp.ones(N))
    assert_close(sample.mean(0), [0.25, 0.25, 0.5], 0.03)


def test_parameters_broadcast():
    sample = np.random.gamma(np.array([1, 10, 100]), np.array([[1], [2]]), size=(N, 2, 3))
    assert_close(sample.mean(0), [[1, 10, 100], [2, 20, 200]], 0.04)
    assert np.random.laplace(np.zeros((2, 1)), np.ones(3)).shape == (2, 3)
    assert np.random.rayleigh().shape == np.random.rand().shape == ()
    assert np.random.randn(2, 0, dtype="float16").dtype == "float16"


@pytest.mark.parametrize("name", ["uniform", "normal", "exponential"])
def test_out_gets_a_draw_for_each_element(name):
    out = np.zeros(50, "float64", device=mx.cpu(1))
    assert getattr(np.random, name)(out=out) is out
    assert len(set(out.asnumpy())) == 50


def test_device_follows_the_parameters():
    assert np.random.gumbel(np.zeros(2, device=mx.cpu(1))).device is mx.cpu(1)
    assert np.random.gumbel(size=2, ctx=mx.cpu(1)).device is mx.cpu(1)
    assert np.random.choice(3, 2, ctx=mx.cpu(1)).device is mx.cpu(1)


def test_the_seed_fixes_every_draw():
    def draws():
        mx.random.seed(3)
        return [np.random.beta(1, 2, 4).asnumpy().tolist() for _ in range(2)]

    first, second = draws()
    assert [first, second] == draws() and first != second


def test_integers_and_choices():
    assert_frequencies(np.random.randint(4, size=N), [0.25] * 4)
    assert_frequencies(np.random.randint(-1, 1, N, "int8") + 1, [0.5] * 2)
    assert np.random.randint(np.array([3, 9]), np.array([4, 10])).asnumpy().tolist() == [3, 9]
    assert_frequencies(np.random.choice(3, N, p=[0.1, 0.2, 0.7]), [0.1, 0.2, 0.7])
    assert_frequencies(np.random.choice(np.array([2, 1, 0]), N, p=[0.1, 0.2, 0.7]), [0.7, 0.2, 0.1])
    assert sorted(np.random.choice(9, 9, replace=False).asnumpy()) == list(range(9))
    rows = invoke(categorical.categorical, (np.array([[1, 3], [0, 2]]),), ((N,),))
    assert_frequencies(rows[0], [0.25, 0.75])
    assert rows[1].asnumpy().all()


def test_multinomial():
    counts = np.random.multinomial(10, [0.2, 0.3, 0.1], size=N).asnumpy()
    assert counts.dtype == "int64" and (counts.sum(1) == 10).all()
    assert_close(counts.mean(0), [2, 3, 5], 0.03)
    # In float32 these add up to slightly more than one.
    assert np.random.multinomial(5, [0.1] * 10 + [0]).sum().item() == 5


@pytest.mark.parametrize("cov", [[[2, 1], [1, 3]], [[1, 2], [2, 4]], [[0, 0], [0, 1]]])
def test_multivariate_normal(cov):
    sample = np.random.multivariate_normal([[1, -1], [0, 9]], cov, 5 * N).asnumpy()
    assert_close(sample.mean(0), [[1, -1], [0, 9]], 0.04)
    assert_close(onp.cov(sample.reshape(-1, 4).T), onp.kron(onp.eye(2), cov), 0.07)


@pytest.mark.parametrize("make", [np.array, onp.array, lambda x: x.tolist()])
def test_shuffle_keeps_rows_whole(make):
    rows = onp.arange(40.0).reshape(20, 2)
    x = make(rows)
    assert np.random.shuffle(x) is None
    after = np.array(x).asnumpy().tolist()
    assert after != rows.tolist() and sorted(after) == rows.tolist()


def test_a_generator_draws_what_numpys_does():
    ours, theirs = np.random.default_rng(5), onp.random.default_rng(5)
    assert ours.normal(np.zeros(3), scale=2).dtype == "float32"
    theirs.normal(size=3)
    assert_close(ours.random(3, dtype="float64"), theirs.random(3))
    assert_close(ours.integers(9, size=4), theirs.integers(9, size=4))
    x, y = np.arange(9), onp.arange(9)
    ours.shuffle(x), theirs.shuffle(y)
    assert_close(x, y)
    with autograd.record(), pytest.raises(mx.MXNetError, match="no gradients"):
        ours.normal(leaf(0.0))
    with pytest.raises(mx.MXNetError, match=r"^gamma: "):
        ours.gamma(-1)


def test_permutation_is_even_and_leaves_its_input():
    x = np.arange(3)
    assert_frequencies(np.stack([np.random.permutation(x)[0] for _ in range(300)]), [1 / 3] * 3)
    assert_close(x, [0, 1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.normal(0, -1), "scale must be zero or more, got -1"),
        (lambda r: r.weibull(0), "a must be positive, got 0"),
        (lambda r: r.gamma(float("nan")), "got nan"),
        (lambda r: r.binomial(2.5, 0.5), "whole number"),
        (lambda r: r.randint(3, 3), "no numbers from 3 up to 3"),
        (lambda r: r.beta(np.ones(3), 1, size=1), r"\(3,\) do not broadcast to size \(1,\)"),
        (lambda r: r.gamma(1, dtype="int32"), "floats, not int32"),
        (lambda r: r.pareto(1, size=-1), "negative"),
        (lambda r: r.choice(0), "1 of 0 items"),
        (lambda r: r.choice(3, p=[0.5, 0.5]), "as many probabilities"),
        (lambda r: r.shuffle((1, 2)), "tuple"),
        (lambda r: r.power(np.array([1, -2])).asnumpy(), "a must be positive, got -2"),
        (lambda r: r.multivariate_normal([0], [[-1]]).asnumpy(), "negative eigenvalue -1"),
        (lambda r: r.multivariate_normal([0, 0], [[1, 1], [0, 1]]).asnumpy(), "not symmetric"),
        (lambda r: r.choice(2, p=[0.5, 0.2]).asnumpy(), "add up to 1"),
        (lambda r: r.multinomial(2, [0.9, 0.9, 0]).asnumpy(), "more than 1"),
    ],
)
def test_bad_parameter(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call(np.random)


def test_a_second_derivative_of_a_gamma_sample_is_refused():
    with pytest.raises(mx.MXNetError, match="no gradient"):
        autograd.hessian(np.random.gamma)(np.array(2.0))
