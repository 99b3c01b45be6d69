"""Probability distributions beyond the uniform and the normal, and random choices.

A continuous distribution is a formula in its parameters and some standard noise, so a sample has
gradients for the parameters. The gamma distribution has no such formula; its gradient is that of
the quantile at which the sample lies. Counts and choices have none.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, DTypeError, ShapeError
from ndengine.ir.like_numpy import scipy_module
from ndengine.ir.op import Function, Node, Op, OpContext, constant
from ndengine.ops.elementwise import where
from ndengine.ops.families import Composite, broadcast_shapes, composite
from ndengine.ops.math.transcendental import exp, expm1, log, sqrt
from ndengine.ops.random.draws import random_bits
from ndengine.ops.reduce.reduction import max_, sum_
from ndengine.ops.samples import Sample, uniform
from ndengine.storage import dtypes
from ndengine.storage.device import Device
from ndengine.storage.dtypes import FLOAT64, INT64, UINT64, DType
from ndengine.storage.spec import Shape, Spec

REAL, POSITIVE, NON_NEGATIVE = "a real number", "positive", "zero or more"
COUNT, CHANCE, SOME_CHANCE = "a whole number, zero or more", "in [0, 1]", "in (0, 1]"

_DOMAINS: dict[str, Function] = {
    POSITIVE: lambda x: x > 0,
    NON_NEGATIVE: lambda x: x >= 0,
    COUNT: lambda x: (x >= 0) & (x % 1 == 0),
    CHANCE: lambda x: (x >= 0) & (x <= 1),
    SOME_CHANCE: lambda x: (x > 0) & (x <= 1),
}


def check_domain(values: Any, name: str, domain: str) -> Any:
    """Return a number or a buffer, unless some of it lies outside `domain`."""
    if domain != REAL and (valid := _DOMAINS[domain](values)) is not True and not np.all(valid):
        offender = np.extract(np.logical_not(valid), values)[0]
        raise ArgumentError(f"{name} must be {domain}, got {offender}.")
    return values


checked = Op(
    "checked_parameter",
    doc="The same values; it fails if one lies outside the domain of a distribution's parameter.",
    kernel=lambda xp, x, *, name, domain: check_domain(x, name, domain),
    infer=lambda x: Spec(x.shape, x.dtype),
    grad={"x": lambda g: g},
    samples=[Sample(uniform(1, 2, 3), name="scale", domain=POSITIVE, expect=lambda x: x)],
)

#: The methods of NumPy's generator that `noise` may call. Some can draw float32 directly.
_NARROW = ("standard_normal", "standard_exponential")
_METHODS = (
    *_NARROW, "standard_gamma", "standard_cauchy", "gumbel", "laplace", "logistic", "random",
    "poisson", "binomial", "geometric", "negative_binomial",
)  # fmt: skip


def _noise(
    xp: Any, seed: Any, *parameters: Any, method: str, shape: Shape, dtype: DType, ctx: OpContext
) -> Any:
    options = {"dtype": dtype} if method in _NARROW else {}
    return getattr(ctx.rng, method)(*parameters, size=shape, **options)


def _noise_spec(method: str, shape: Shape, dtype: DType) -> Spec:
    if method not in _METHODS:
        raise ArgumentError(f"there is no noise called {method!r}.")
    return Spec(shape, dtype)


def _noise_grad(g: Node, out: Node, parameters: Sequence[Node], method: str) -> list[Node | None]:
    if method == "standard_gamma":
        return [None, g * gamma_slope(parameters[0], out)]
    return [None] * (1 + len(parameters))


noise = Op(
    "random_noise",
    doc="The primitive under the distributions: a draw from one method of NumPy's generator.",
    kernel=_noise,
    infer=_noise_spec,
    grad=_noise_grad,
    cost=lambda shape: 15 * math.prod(shape),
    samples=[Sample(2.0, method="standard_gamma", shape=(3,), dtype=FLOAT64)],
)


def _gamma_slope(xp: Any, a: Any, x: Any) -> Any:
    """-(dP/da) / (dP/dx) for the distribution function P, which has no closed derivative in a."""
    special = scipy_module(xp, "special")
    a, x = a.astype(FLOAT64), x.astype(FLOAT64)
    step = 1e-5 * xp.minimum(a, xp.sqrt(a))
    # Differences are taken in the smaller tail, where they do not cancel.
    lower = special.gammainc(a - step, x) - special.gammainc(a + step, x)
    upper = special.gammaincc(a + step, x) - special.gammaincc(a - step, x)
    density = xp.exp((a - 1) * xp.log(x) - x - special.gammaln(a))
    return xp.where(x > 0, xp.where(x < a, lower, upper) / (2 * step * density), 0)


def _quantile_slope(a: Any, x: Any) -> Any:
    from scipy import special

    a = a.astype(FLOAT64)
    level = special.gammainc(a, x)
    return (special.gammaincinv(a + 1e-4, level) - special.gammaincinv(a - 1e-4, level)) / 2e-4


gamma_slope = Op(
    "gamma_sample_slope",
    doc="How a sample x of a standard gamma distribution moves with its shape parameter a.",
    kernel=_gamma_slope,
    infer=lambda a, x: Spec(broadcast_shapes(a.shape, x.shape), x.dtype),
    cost=lambda x: 500 * x.size,
    samples=[
        Sample(
            np.array([0.5, 3, 9], "float32"),
            np.array([0.1, 5, 7], "float32"),
            expect=_quantile_slope,
        )
    ],
)


def float_dtype(dtype: DType | None) -> DType:
    """The dtype of a continuous distribution."""
    if not dtypes.is_float(dtypes.as_dtype(dtype)):
        raise DTypeError(f"it draws floats, not {dtype}.")
    return dtypes.as_dtype(dtype)


def outcomes(p: Spec) -> int:
    """How many outcomes a distribution over the last axis of `p` has."""
    if not p.ndim or not p.shape[-1]:
        raise ShapeError(f"it needs a value for each outcome on a last axis, got shape {p.shape}.")
    return p.shape[-1]


def sample_shape(shape: Shape | None, *parameters: Shape) -> Shape:
    """The shape asked for, to which the parameters must broadcast; or else their common shape."""
    common = broadcast_shapes(*parameters)
    if shape is not None and broadcast_shapes(common, Spec(shape, INT64).shape) != shape:
        raise ShapeError(f"parameters of shape {common} do not broadcast to size {shape}.")
    return common if shape is None else shape


class Source:
    """Gives a formula its noise. Each draw is independent of the others."""

    def __init__(self, seed: Node, shape: Shape, dtype: DType) -> None:
        self.seed, self.shape, self.dtype = seed, shape, dtype
        self._draws = itertools.count()

    def __call__(self, method: str, *parameters: Node, dtype: DType | None = None) -> Node:
        number = next(self._draws)
        key = random_bits(self.seed, constant(number, UINT64), 64) if number else self.seed
        return noise(key, *parameters, method=method, shape=self.shape, dtype=dtype or self.dtype)

    def log_gamma(self, a: Node) -> Node:
        """The logarithm of a gamma sample. The sample itself underflows when `a` is small."""
        return log(self("standard_gamma", a + 1)) - self("standard_exponential") / a

    def mean_square(self, df: Node) -> Node:
        """A chi-square sample over its degrees of freedom."""
        return self("standard_gamma", df / 2) / (df / 2)


@dataclass(eq=False, repr=False)
class Distribution(Composite):
    """An op `(seed, *parameters, shape=None, dtype=None, device=None)`. The parameters broadcast.

    Attributes:
        domains: The values that each parameter may take, by name.
    """

    _: KW_ONLY
    domains: Mapping[str, str]

    def _parameters(self) -> list[inspect.Parameter]:
        seed, parameter, *attributes = super()._parameters()
        named = (parameter.replace(name=name, kind=seed.kind) for name in self.domains)
        return [seed, *named, *attributes]


def distribution(*, counts: bool = False, **domains: str) -> Callable[[Function], Distribution]:
    """Declare a formula `(source, *parameters)`. One that `counts` gives int64 by default."""

    def declare(formula: Function) -> Distribution:
        def body(
            seed: Node,
            *parameters: Node,
            shape: Shape | None = None,
            dtype: DType | None = None,
            device: Device | None = None,
        ) -> Node:
            dtype = dtypes.as_dtype(dtype or INT64) if counts else float_dtype(dtype)
            wide = FLOAT64 if counts else dtypes.widened(dtype)
            valid = [
                x.astype(wide) if domain == REAL else checked(x.astype(wide), name, domain)
                for x, (name, domain) in zip(parameters, domains.items(), strict=True)
            ]
            source = Source(seed, sample_shape(shape, *(x.shape for x in valid)), wide)
            return formula(source, *valid).astype(dtype)

        numbers = [1.0 if domain == COUNT else 0.5 for domain in domains.values()]
        return Distribution(
            f"random_{formula.__name__}",
            doc=inspect.getdoc(formula) or "",
            body=body,
            domains=domains,
            samples=[Sample(*numbers, shape=(2, 3), dtype=FLOAT64)],
        )

    return declare


@distribution(mean=REAL, sigma=NON_NEGATIVE)
def lognormal(draw: Source, mean: Node, sigma: Node) -> Node:
    """Floats whose logarithm is normal, with this mean and standard deviation."""
    return exp(mean + sigma * draw("standard_normal"))


@distribution(scale=NON_NEGATIVE)
def exponential(draw: Source, scale: Node) -> Node:
    """Floats with density proportional to exp(-x / scale)."""
    return scale * draw("standard_exponential")


@distribution(loc=REAL, scale=NON_NEGATIVE)
def gumbel(draw: Source, loc: Node, scale: Node) -> Node:
    """Floats from the Gumbel distribution of maxima."""
    return loc + scale * draw("gumbel")


@distribution(loc=REAL, scale=NON_NEGATIVE)
def laplace(draw: Source, loc: Node, scale: Node) -> Node:
    """Floats with density proportional to exp(-|x - loc| / scale)."""
    return loc + scale * draw("laplace")


@distribution(loc=REAL, scale=NON_NEGATIVE)
def logistic(draw: Source, loc: Node, scale: Node) -> Node:
    """Floats whose distribution function is sigmoid((x - loc) / scale)."""
    return loc + scale * draw("logistic")


@distribution()
def standard_cauchy(draw: Source) -> Node:
    """Floats with density proportional to 1 / (1 + x**2)."""
    return draw("standard_cauchy")


@distribution(scale=NON_NEGATIVE)
def rayleigh(draw: Source, scale: Node) -> Node:
    """The length of a vector of two centred normal numbers with this standard deviation."""
    return scale * sqrt(2 * draw("standard_exponential"))


@distribution(a=POSITIVE)
def weibull(draw: Source, a: Node) -> Node:
    """Floats whose a-th power is a standard exponential."""
    return draw("standard_exponential") ** (1 / a)


@distribution(a=POSITIVE)
def pareto(draw: Source, a: Node) -> Node:
    """Floats from zero up, with density a / (1 + x)**(a + 1)."""
    return expm1(draw("standard_exponential") / a)


@distribution(a=POSITIVE)
def power(draw: Source, a: Node) -> Node:
    """Floats from 0 to 1, with density a * x**(a - 1)."""
    return exp(-draw("standard_exponential") / a)


@distribution(concentration=NON_NEGATIVE, scale=NON_NEGATIVE)
def gamma(draw: Source, concentration: Node, scale: Node) -> Node:
    """Floats with density proportional to x**(concentration - 1) * exp(-x / scale)."""
    return scale * draw("standard_gamma", concentration)


@distribution(a=POSITIVE, b=POSITIVE)
def beta(draw: Source, a: Node, b: Node) -> Node:
    """Floats from 0 to 1, with density proportional to x**(a - 1) * (1 - x)**(b - 1)."""
    odds = draw.log_gamma(a) - draw.log_gamma(b)
    small = exp(where(odds < 0, odds, -odds))
    return where(odds < 0, small, 1) / (1 + small)


@distribution(df=POSITIVE)
def chisquare(draw: Source, df: Node) -> Node:
    """The sum of the squares of df standard normal numbers."""
    return 2 * draw("standard_gamma", df / 2)


@distribution(dfnum=POSITIVE, dfden=POSITIVE)
def f(draw: Source, dfnum: Node, dfden: Node) -> Node:
    """The ratio of two chi-square numbers, each over its degrees of freedom."""
    return draw.mean_square(dfnum) / draw.mean_square(dfden)


@distribution(df=POSITIVE)
def standard_t(draw: Source, df: Node) -> Node:
    """Floats from Student's t distribution."""
    return draw("standard_normal") / sqrt(draw.mean_square(df))


@distribution(counts=True, p=CHANCE)
def bernoulli(draw: Source, p: Node) -> Node:
    """One with probability p, and otherwise zero."""
    return draw("random") < p


@distribution(counts=True, lam=NON_NEGATIVE)
def poisson(draw: Source, lam: Node) -> Node:
    """How many independent events occur when lam are expected."""
    return draw("poisson", lam, dtype=INT64)


@distribution(counts=True, n=COUNT, p=CHANCE)
def binomial(draw: Source, n: Node, p: Node) -> Node:
    """How many of n trials succeed, each with probability p."""
    return draw("binomial", n.astype(INT64), p, dtype=INT64)


@distribution(counts=True, p=SOME_CHANCE)
def geometric(draw: Source, p: Node) -> Node:
    """How many trials it takes to succeed, each with probability p."""
    return draw("geometric", p, dtype=INT64)


@distribution(counts=True, n=POSITIVE, p=SOME_CHANCE)
def negative_binomial(draw: Source, n: Node, p: Node) -> Node:
    """How many trials fail before n succeed, each with probability p."""
    return draw("negative_binomial", n, p, dtype=INT64)


@distribution(counts=True, mu=NON_NEGATIVE, alpha=NON_NEGATIVE)
def generalized_negative_binomial(draw: Source, mu: Node, alpha: Node) -> Node:
    """Counts with mean mu and variance mu + alpha * mu**2."""
    spread = where(alpha == 0, 1, alpha * draw("standard_gamma", 1 / where(alpha == 0, 1, alpha)))
    return draw("poisson", mu * spread, dtype=INT64)


@composite(
    "random_dirichlet",
    samples=[
        Sample(uniform(1, 2, 3), shape=(2,), differentiable=False),
        Sample(1.0, raises=ValueError),
    ],
)
def dirichlet(
    seed: Node,
    alpha: Node,
    *,
    shape: Shape | None = None,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Node:
    """Floats that add up to one along a last axis, with means proportional to alpha."""
    dtype = float_dtype(dtype)
    shape = (*sample_shape(shape, alpha.shape[:-1]), outcomes(alpha.spec))
    draw = Source(seed, shape, dtypes.widened(dtype))
    logs = draw.log_gamma(checked(alpha.astype(draw.dtype), "alpha", POSITIVE))
    weights = exp(logs - max_(logs, -1, True))
    return (weights / sum_(weights, -1, True)).astype(dtype)
