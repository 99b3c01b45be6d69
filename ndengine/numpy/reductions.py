"""Sums, extremes and statistics along axes."""

from __future__ import annotations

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


def _spread(
    op: Op,
    a: Any,
    axis: Any,
    dtype: Any,
    out: Any,
    keepdims: bool,
    lost: tuple[float, float],
    skip_nan: bool,
) -> ndarray:
    if lost[0] and lost[1]:
        raise ArgumentError(f"{op.name}: give `ddof` or `correction`, not both.")
    return apply(
        op, (a,), (axis, keepdims, optional_dtype(dtype), lost[0] or lost[1], skip_nan), out
    )


def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> ndarray:
    """The variance: the summed squares over the count less `ddof`, also called `correction`."""
    return _spread(statistics.var, a, axis, dtype, out, keepdims, (ddof, correction), False)


def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> ndarray:
    """The square root of `var`. Its gradient is zero where all elements are equal."""
    return _spread(statistics.std, a, axis, dtype, out, keepdims, (ddof, correction), False)


def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> ndarray:
    """`var` of the elements that are not NaN."""
    return _spread(statistics.var, a, axis, dtype, out, keepdims, (ddof, correction), True)


def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> ndarray:
    """`std` of the elements that are not NaN."""
    return _spread(statistics.std, a, axis, dtype, out, keepdims, (ddof, correction), True)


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


def _quantile(
    a: Any, q: Any, axis: Any, out: Any, keepdims: bool, method: str, skip_nan: bool, whole: int
) -> ndarray:
    if not is_operand(q):
        fractions = numpy.asarray(q, float)
        if not ((fractions >= 0) & (fractions <= whole)).all():
            name = "quantile" if whole == 1 else "percentile"
            raise ArgumentError(f"{name}: q must lie between 0 and {whole}, got {q}.")
        q = fractions if fractions.ndim else float(fractions)
    return apply(statistics.quantile, (a, q), (axis, keepdims, method, skip_nan, whole), out)


def quantile(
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
    """The values below which lie the fractions q of the elements. The axes of q come first."""
    return _quantile(a, q, axis, out, keepdims, interpolation or method, False, 1)


def percentile(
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
    """`quantile`, with q in percent."""
    return _quantile(a, q, axis, out, keepdims, interpolation or method, False, 100)


def nanquantile(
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
    """`quantile` of the elements that are not NaN."""
    return _quantile(a, q, axis, out, keepdims, interpolation or method, True, 1)


def nanpercentile(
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
    """`percentile` of the elements that are not NaN."""
    return _quantile(a, q, axis, out, keepdims, interpolation or method, True, 100)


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
