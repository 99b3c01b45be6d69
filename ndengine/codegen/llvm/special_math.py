"""Special functions of float32.

They work in float64, so plain formulas are accurate even where their terms cancel. The gamma
function and its relatives reflect an argument below 0, step it up by the recurrence, and then use
the asymptotic series in the Bernoulli numbers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from math import inf, log, nan, pi, sqrt

from ndengine.codegen import scalar as s
from ndengine.codegen.llvm.vector_math import polynomial
from ndengine.codegen.scalar import Expr, rarely, where
from ndengine.storage.dtypes import FLOAT64

#: The product of this many of the largest float32 is a finite float64.
_STEPS = 7
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _widened(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return functools.wraps(function)(lambda x: s.cast(function(s.cast(x, FLOAT64)), x.dtype))


def _stepped(x: Expr) -> tuple[list[Expr], Expr]:
    """The reflected argument and those that the recurrence passes; and the one that it reaches."""
    start = where(x < 0, 1 - x, x)
    return [start, *(start + k for k in range(1, _STEPS))], start + _STEPS


def _series(inverse: Expr, divisor: Callable[[int], int]) -> Expr:
    return polynomial(inverse * inverse, tuple(b / divisor(n) for n, b in _BERNOULLI.items()))


def _sum_of_inverses(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, (1 / term for term in terms))


def _angle(x: Expr) -> Expr:
    """pi x, less a multiple of pi; so it is exactly 0 at the poles."""
    return pi * (x - s.rint(x))


def _log_gamma(x: Expr) -> Expr:
    passed, z = _stepped(x)
    stirling = (z - 0.5) * s.log(z) - z + log(2 * pi) / 2 + _series(1 / z, lambda n: n * n - n) / z
    value = stirling - s.log(s.abs(functools.reduce(operator.mul, passed)))
    value = rarely(x < 0, s.log(pi / s.abs(s.sin(_angle(x)))) - value, value)
    return where(s.abs(x) == inf, x, where((x == 1) | (x == 2), 0, value))


gammaln = _widened(_log_gamma)


@_widened
def gamma(x: Expr) -> Expr:
    """The gamma function."""
    whole = s.floor(x)
    sign = where((x < 0) & (s.floor(whole * 0.5) * 2 == whole), 1, x)
    return where((x < 0) & (x == whole), nan, s.copysign(s.exp(_log_gamma(x)), sign))


@_widened
def digamma(x: Expr) -> Expr:
    """The derivative of `gammaln`."""
    passed, z = _stepped(x)
    inverse = 1 / z
    value = s.log(z) - inverse * (0.5 + inverse * _series(inverse, lambda n: n))
    value -= _sum_of_inverses(passed)
    return rarely(x < 0, where(x == s.rint(x), nan, value - pi / s.tan(_angle(x))), value)


@_widened
def trigamma(x: Expr) -> Expr:
    """The derivative of `digamma`."""
    passed, z = _stepped(x)
    inverse = 1 / z
    value = inverse * (1 + inverse * (0.5 + inverse * _series(inverse, lambda _: 1)))
    value += _sum_of_inverses(term * term for term in passed)
    pole = pi / s.sin(_angle(x))
    return rarely(x < 0, where(x == -inf, inf, pole * pole - value), value)


@_widened
def erfinv(x: Expr) -> Expr:
    """The inverse of erf: Winitzki's estimate, then two steps of Halley's method."""
    a, tail = 0.147, s.log1p(-x * x)
    middle = 2 / (pi * a) + tail * 0.5
    y = s.copysign(s.sqrt(s.abs(s.sqrt(middle * middle - tail * (1 / a)) - middle)), x)
    y = where(s.abs(x) < 1e-3, x, y)  # there the estimate cancels
    for _ in range(2):
        newton = (s.erf(y) - x) * s.exp(y * y) * (sqrt(pi) / 2)
        y -= newton / (1 + y * newton)
    return where(s.abs(x) == 1, x * inf, where(x == 0, x, y))
