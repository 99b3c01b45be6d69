"""The generated special functions, against SciPy's in float64."""

import functools

import numpy as np
import pytest
from scipy import special

import ndengine as mx
from ndengine.imperative import invoke
from ndengine.ir.op import registry

EDGES = [0, 0.5, 1, 2, 3, 1.4616321, 2.4570247, 1e-45, 3e38, np.inf, np.nan]


def arguments(largest):
    rng = np.random.default_rng(0)
    near = np.add.outer([0, 1, 2, 1.4616321, 7], 10 ** rng.uniform(-8, 0, 500) * [[-1], [1]])
    sizes = [*10 ** rng.uniform(-44, np.log10(largest), 5000), *rng.uniform(0, 40, 5000)]
    positive = np.array([*EDGES, *near.ravel(), *sizes], "float32")
    return np.concatenate([positive, -positive])


def gamma(x):
    """With C99's values at the poles, where SciPy 1.14 always gives infinity."""
    return np.select([x == 0, (x < 0) & (x == np.floor(x))], [1 / x, np.nan], special.gamma(x))


@pytest.mark.parametrize(
    ("name", "attrs", "expected", "largest"),
    [
        ("gammaln", (), special.gammaln, 3e38),
        ("gamma", (), gamma, 3e38),
        ("digamma", (), special.digamma, 3e38),
        ("erfinv", (), special.erfinv, 1),
        # SciPy takes one step for each whole number below 0.
        ("polygamma", (1,), functools.partial(special.polygamma, 1), 1e4),
    ],
)
def test_float32_results_are_within_an_ulp(name, attrs, expected, largest):
    x = arguments(largest)
    got = invoke(registry[name], (mx.np.array(x),), attrs).asnumpy()
    with np.errstate(all="ignore"):
        wanted = expected(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(got, wanted, rtol=1.2e-7, atol=2e-45)
    underflows = (wanted == 0) & (x != 0)
    assert np.array_equal(np.signbit(got[underflows]), np.signbit(wanted[underflows]))
