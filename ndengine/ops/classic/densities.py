"""The probability of samples under a distribution, with one row of samples for each parameter."""

from __future__ import annotations

import math

from ndengine.errors import ShapeError
from ndengine.ir.op import Function, Node
from ndengine.ops.classic.table import classic, signed
from ndengine.ops.elementwise import where
from ndengine.ops.families import widening
from ndengine.ops.math.special import gammaln
from ndengine.ops.math.transcendental import exp, log
from ndengine.ops.reduce.reduction import sum_


def _density(name: str, parameters: str, logarithm: Function, event: int = 0) -> None:
    """`event` is the number of axes that one sample has."""

    @widening
    def body(sample: Node, *values: Node, is_log: bool) -> Node:
        rank = values[0].ndim - event
        if sample.shape[:rank] != values[0].shape[:rank] or sample.ndim < values[0].ndim:
            raise ShapeError(f"samples of shape {sample.shape} do not fit {values[0].shape}.")
        ones = (1,) * (sample.ndim - values[0].ndim)
        result = logarithm(
            sample, *(x.reshape(x.shape[:rank] + ones + x.shape[rank:]) for x in values)
        )
        return result if is_log else exp(result)

    doc = f"The {name.replace('_', ' ')} density at each sample, or its logarithm."
    signed(body, ["sample", *parameters.split()], {"is_log": False})
    classic(f"_random_pdf_{name}", f"random_pdf_{name}", doc=doc)(body)


def _times_log(factor: Node, x: Node) -> Node:
    """factor * log(x), taking 0 * log(0) as 0."""
    return factor * log(where((factor == 0) & (x == 0), 1, x))


def _uniform(x: Node, low: Node, high: Node) -> Node:
    return where((x < low) | (x > high), -math.inf, -log(high - low))


def _normal(x: Node, mu: Node, sigma: Node) -> Node:
    distance = (x - mu) / sigma
    return -0.5 * distance * distance - log(sigma * math.sqrt(2 * math.pi))


def _gamma(x: Node, alpha: Node, rate: Node) -> Node:
    return alpha * log(rate) + _times_log(alpha - 1, x) - rate * x - gammaln(alpha)


def _failures(x: Node, k: Node, p: Node) -> Node:
    return gammaln(x + k) - gammaln(x + 1) - gammaln(k) + k * log(p) + _times_log(x, 1 - p)


def _dirichlet(x: Node, alpha: Node) -> Node:
    return sum_(_times_log(alpha - 1, x) - gammaln(alpha), -1) + gammaln(sum_(alpha, -1))


_density("uniform", "low high", _uniform)
_density("normal", "mu sigma", _normal)
_density("gamma", "alpha beta", _gamma)
_density("exponential", "lam", lambda x, lam: log(lam) - lam * x)
_density("poisson", "lam", lambda x, lam: _times_log(x, lam) - lam - gammaln(x + 1))
_density("negative_binomial", "k p", _failures)
_density(
    "generalized_negative_binomial",
    "mu alpha",
    lambda x, mu, alpha: _failures(x, 1 / alpha, 1 / (1 + mu * alpha)),
)
_density("dirichlet", "alpha", _dirichlet, event=1)
