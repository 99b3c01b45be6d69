"""Sums, extremes and statistics along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from ndengine.errors import ArgumentError
from ndengine.frontend.calls import optional_dtype
from ndengine.imperative import invoke
from ndengine.ir.op import Op
from ndengine.ndarray import NDArray
from ndengine.numpy.calls import apply, is_operand
from ndengine.numpy.multiarray import ndarray
from ndengine.ops import elementwise
from ndengine.ops.array import diagonals
from ndengine.ops.reduce import cumulative, masked, reduction, statistics


def _reduce(op: Op, a: Any, attrs: tuple[Any, ...], out: Any, initial: Any, where: Any) -> ndarray:
    if initial is None and (where is None or where is True):
        plain = out is None and isinstance(a, NDArray)
        return invoke(op, (a,), attrs) if plain else apply(op, (a,), attrs, out)
    inputs = a, True if where is None else where, *(() if initial is None else (initial,))
    return apply(masked.reduce_where, inputs, masked.reduce_where.pack(op.name, *attrs), out)


def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> ndarray:
    """The sum along some axes; by default, all. Integers add up in 64 bits."""
    return _reduce(reduction.sum_, a, (axis, keepdims, optional_dtype(dtype)), out, initial, where)


def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> ndarray:
    """The product along some axes; by default, all."""
    return _reduce(reduction.prod, a, (axis, keepdims, optional_dtype(dtype)), out, initial, where)


def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = None,
) -> ndarray:
    """The average along some axes; by default, all."""
    return _reduce(reduction.mean, a, (axis, keepdims, optional_dtype(dtype)), out, None, where)


def max(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> ndarray:
    """The largest element along some axes. Tied elements share the gradient."""
    return _reduce(reduction.max_, a, (axis, keepdims), out, initial, where)


def min(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> ndarray:
    """The smallest element along some axes. Tied elements share the gradient."""
    return _reduce(reduction.min_, a, (axis, keepdims), out, initial, where)


def any(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = None
) -> ndarray:
    """Whether any element is true along some axes."""
    return _reduce(reduction.any_, a, (axis, keepdims), out, None, where)


def all(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = None
) -> ndarray:
    """Whether every element is true along some axes."""
    return _reduce(reduction.all_, a, (axis, keepdims), out, None, where)


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """The largest element less the smallest, along some axes."""
    ends = max(a, axis, keepdims=keepdims), min(a, axis, keepdims=keepdims)
    return apply(elementwise.subtract, ends, (), out)


def argmax(a: Any, axis: int | None = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """The position of the first largest element along an axis, or in the flattened array."""
    return apply(reduction.argmax, (a,), (axis, keepdims), out)


def argmin(a: Any, axis: int | None = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """The position of the first smallest element along an axis, or in the flattened array."""
    return apply(reduction.argmin, (a,), (axis, keepdims), out)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> ndarray:
    """How many elements are not zero, along some axes."""
    return sum(apply(elementwise.not_equal, (a, 0)), axis, keepdims=keepdims)


def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, out: Any = None, *, dtype: Any = None
) -> ndarray:
    """The sum along a diagonal."""
    return sum(apply(diagonals.diagonal, (a,), (offset, axis1, axis2)), -1, dtype, out)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> ndarray:
    """The running sum along an axis, or of the flattened array."""
    return cumulative_sum(a, axis=axis, dtype=dtype, out=out)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> ndarray:
    """The running product along an axis, or of the flattened array."""
    return cumulative_prod(a, axis=axis, dtype=dtype, out=out)


def cumulative_sum(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> ndarray:
    """`cumsum`, optionally starting with the empty sum, 0."""
    return apply(cumulative.cumsum, (x,), (axis, optional_dtype(dtype), include_initial), out)


def cumulative_prod(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> ndarray:
    """`cumprod`, optionally starting with the empty product, 1."""
    return apply(cumulative.cumprod, (x,), (axis, optional_dtype(dtype), include_initial), out)


def _spread(name: str, op: Op, skip_nan: bool, doc: str) -> Callable[..., ndarray]:
    def function(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: float = 0,
    ) -> ndarray:
        if ddof and correction:
            raise ArgumentError(f"{op.name}: give `ddof` or `correction`, not both.")
        attrs = axis, keepdims, optional_dtype(dtype), ddof or correction, skip_nan
        return apply(op, (a,), attrs, out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


var = _spread(
    "var",
    statistics.var,
    False,
    "The variance: the summed squares over the count less `ddof`, also called `correction`.",
)
std = _spread(
    "std",
    statistics.std,
    False,
    "The square root of `var`. Its gradient is zero where all elements are equal.",
)
nanvar = _spread("nanvar", statistics.var, True, "`var` of the elements that are not NaN.")
nanstd = _spread("nanstd", statistics.std, True, "`std` of the elements that are not NaN.")


def average(
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    out: Any = None,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted average along some axes; with `returned`, the sum of the weights too."""
    result, total = apply(
        statistics.average, (a, 1 if weights is None else weights), (axis, keepdims)
    )
    result = result if out is None else apply(elementwise.copy, (result,), (), out)
    return (result, total) if returned else result


def _quantile(name: str, whole: int, skip_nan: bool, doc: str) -> Callable[..., ndarray]:
    def function(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = None,
        method: str = "linear",
        keepdims: bool = False,
        *,
        interpolation: str | None = None,
    ) -> ndarray:
        if not is_operand(q):
            fractions = numpy.asarray(q, float)
            if not ((fractions >= 0) & (fractions <= whole)).all():
                kind = "quantile" if whole == 1 else "percentile"
                raise ArgumentError(f"{kind}: q must lie between 0 and {whole}, got {q}.")
            q = fractions if fractions.ndim else float(fractions)
        attrs = axis, keepdims, interpolation or method, skip_nan, whole
        return apply(statistics.quantile, (a, q), attrs, out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


quantile = _quantile(
    "quantile",
    1,
    False,
    "The values below which lie the fractions q of the elements. The axes of q come first.",
)
percentile = _quantile("percentile", 100, False, "`quantile`, with q in percent.")
nanquantile = _quantile("nanquantile", 1, True, "`quantile` of the elements that are not NaN.")
nanpercentile = _quantile(
    "nanpercentile", 100, True, "`percentile` of the elements that are not NaN."
)


def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = None, keepdims: bool = False
) -> ndarray:
    """The middle value along some axes."""
    return quantile(a, 0.5, axis, out, keepdims=keepdims)


def nanmedian(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = None, keepdims: bool = False
) -> ndarray:
    """`median` of the elements that are not NaN."""
    return nanquantile(a, 0.5, axis, out, keepdims=keepdims)


def _without_nan(a: Any, fill: float) -> ndarray:
    return apply(masked.without_nan, (a,), (fill,))


def nansum(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> ndarray:
    """`sum` of the elements that are not NaN."""
    return sum(_without_nan(a, 0), axis, dtype, out, keepdims)


def nancumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> ndarray:
    """`cumsum`, with NaN counted as 0."""
    return cumsum(_without_nan(a, 0), axis, dtype, out)


def nanprod(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> ndarray:
    """`prod` of the elements that are not NaN."""
    return prod(_without_nan(a, 1), axis, dtype, out, keepdims)


def nancumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> ndarray:
    """`cumprod`, with NaN counted as 1."""
    return cumprod(_without_nan(a, 1), axis, dtype, out)


def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> ndarray:
    """`mean` of the elements that are not NaN."""
    return mean(a, axis, dtype, out, keepdims, where=apply(elementwise.equal, (a, a)))


def nanmax(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """`max` of the elements that are not NaN; NaN if there are none."""
    return apply(masked.nan_extreme, (a,), (axis, keepdims, True), out)


def nanargmax(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> ndarray:
    """`argmax` of the elements that are not NaN; -1 if there are none."""
    return apply(masked.nan_position, (a,), (axis, keepdims, True), out)


def nanmin(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """`min` of the elements that are not NaN; NaN if there are none."""
    return apply(masked.nan_extreme, (a,), (axis, keepdims, False), out)


def nanargmin(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> ndarray:
    """`argmin` of the elements that are not NaN; -1 if there are none."""
    return apply(masked.nan_position, (a,), (axis, keepdims, False), out)


amax, amin, product, alltrue, sometrue = max, min, prod, all, any


__all__ = [
    "all", "alltrue", "amax", "amin", "any", "argmax", "argmin", "average", "count_nonzero",
    "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "max", "mean", "median", "min",
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin",
    "nanpercentile", "nanprod", "nanquantile", "nanstd", "nansum", "nanvar", "percentile", "prod",
    "product", "ptp", "quantile", "sometrue", "std", "sum", "trace", "var",
]  # fmt: skip
