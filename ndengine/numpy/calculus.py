"""Differences, integrals, interpolation, polynomials and correlation."""

from __future__ import annotations

from math import pi
from typing import Any

from ndengine.errors import ArgumentError
from ndengine.numpy.calls import apply, as_operand, plain
from ndengine.numpy.elementwise import negative
from ndengine.numpy.manipulation import concatenate, ndim, ravel
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.math import calculus
from ndengine.ops.reduce import cumulative


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> ndarray:
    """The n-th differences of neighbours along an axis, after joining any values to its ends."""
    ends = [end for end in (prepend, append) if end is not None]
    return apply(cumulative.diff, (a, *ends), (n, axis, prepend is not None))


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> ndarray:
    """The differences of neighbours in the flattened array, between any values for its ends."""
    return concatenate([x for x in (to_begin, diff(ravel(ary)), to_end) if x is not None], None)


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """The derivative along each axis by finite differences, given a spacing or places for each."""
    f, axis = as_operand(f), plain(axis)
    axes = range(ndim(f)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if len(varargs) not in (0, 1, len(axes)):
        raise ArgumentError(f"gradient: got {len(varargs)} spacings for {len(axes)} axes.")
    places = varargs if len(varargs) > 1 else (varargs or (1,)) * len(axes)
    slopes = [
        apply(calculus.slope, (f, x), (k, edge_order)) for k, x in zip(axes, places, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> ndarray:
    """The integral along an axis by the trapezoid rule, at the places x or with the spacing dx."""
    return apply(calculus.trapezoid, (y, dx if x is None else x), (axis, x is None))


def interp(
    x: Any,
    xp: Any,
    fp: Any,
    left: float | None = None,
    right: float | None = None,
    period: float | None = None,
) -> ndarray:
    """At each x, the broken line through the values fp at the increasing places xp."""
    return apply(calculus.interp, (x, xp, fp), plain((left, right, period)))


def unwrap(
    p: Any, discont: float | None = None, axis: int = -1, *, period: float = 2 * pi
) -> ndarray:
    """p with whole periods added, so that neighbours along an axis are as close as they can be."""
    return apply(calculus.unwrap, (p,), plain((discont, axis, period)))


def convolve(a: Any, v: Any, mode: str = "full") -> ndarray:
    """The convolution of two vectors: "full", "same" or "valid"."""
    return apply(calculus.convolve, (a, v), (mode, False))


def correlate(a: Any, v: Any, mode: str = "valid") -> ndarray:
    """The cross-correlation of two vectors: "full", "same" or "valid"."""
    return apply(calculus.convolve, (a, v), (mode, True))


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
) -> ndarray:
    """The covariances of variables, which are rows unless `rowvar` is false."""
    weights = (1 if w is None else w for w in (aweights, fweights))
    attrs = rowvar, int(not bias) if ddof is None else ddof, False
    return apply(calculus.cov, (*weights, m, *(() if y is None else (y,))), attrs)


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> ndarray:
    """The correlation coefficients of variables, which are rows unless `rowvar` is false."""
    return apply(calculus.cov, (1, 1, x, *(() if y is None else (y,))), (rowvar, 1, True))


def polyval(p: Any, x: Any) -> ndarray:
    """A polynomial, given by its coefficients from the highest power down, at each x."""
    return apply(calculus.polyval, (p, x))


def polyadd(a1: Any, a2: Any) -> ndarray:
    """The sum of two polynomials."""
    return apply(calculus.polyadd, (a1, a2))


def polysub(a1: Any, a2: Any) -> ndarray:
    """The difference of two polynomials."""
    return polyadd(a1, negative(a2))


def polymul(a1: Any, a2: Any) -> ndarray:
    """The product of two polynomials. Leading zeros stay."""
    return convolve(a1, a2)


def polyder(p: Any, m: int = 1) -> ndarray:
    """The m-th derivative of a polynomial."""
    return apply(calculus.polyder, (p,), (m,))


def polyint(p: Any, m: int = 1, k: Any = None) -> ndarray:
    """The m-th integral of a polynomial, with a constant k for each integration or one for all."""
    return apply(calculus.polyint, (p, 0 if k is None else k), (m,))


trapz = trapezoid


__all__ = [
    "convolve", "corrcoef", "correlate", "cov", "diff", "ediff1d", "gradient", "interp", "polyadd",
    "polyder", "polyint", "polymul", "polysub", "polyval", "trapezoid", "trapz", "unwrap",
]  # fmt: skip
