"""Spread, weighted averages and quantiles, with or without the NaNs."""

from __future__ import annotations

import math
from math import nan

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.arrangement import moveaxis, take_along_axis
from ndengine.ops.array.creation import broadcast_to, filled
from ndengine.ops.array.shape import expand_dims, flat
from ndengine.ops.array.sorting import sort
from ndengine.ops.elementwise import ceil, floor, isnan, maximum, rint, where
from ndengine.ops.families import common_dtype, composite, normal_axes
from ndengine.ops.math.arithmetic import conjugate, real
from ndengine.ops.math.transcendental import sqrt
from ndengine.ops.reduce.masked import GAPPY
from ndengine.ops.reduce.reduction import Axis, mean, sum_
from ndengine.ops.samples import Sample, floats, like, uniform
from ndengine.storage import dtypes
from ndengine.storage.dtypes import FLOAT64, INT64, DType


def _wide(x: Node, dtype: DType | None = None) -> Node:
    """x in a dtype fit for a long calculation. float32 would round large integers."""
    dtype = dtype or x.dtype
    return x.astype(FLOAT64 if dtypes.rank(dtype) < 2 else dtypes.for_squares(dtype))


def _real_float(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtypes.to_float(dtype)


def _variance(
    x: Node,
    axis: Axis,
    keepdims: bool,
    dtype: DType | None,
    correction: float,
    skip_nan: bool,
    rooted: bool = False,
) -> Node:
    given = x.dtype
    x = _wide(x, None if x.dtype.kind == "c" else dtype)
    if skip_nan:
        gaps = isnan(x)
        x = where(gaps, 0, x)
        away = where(gaps, 0, x - sum_(x, axis, True) / sum_(~gaps, axis, True))
        freedom = sum_(~gaps, axis, keepdims).astype(_real_float(x.dtype)) - correction
        freedom = where(freedom > 0, freedom, nan)
    else:
        away = x - mean(x, axis, True)
        freedom = max(math.prod(x.shape[k] for k in normal_axes(axis, x.ndim)) - correction, 0)
    if rooted and not dtypes.is_half(given):  # the root may fit where the variance does not
        away = away.astype(dtypes.promote(away.dtype, FLOAT64))
    squares = real(away * conjugate(away)) if x.dtype.kind == "c" else away * away
    return sum_(squares, axis, keepdims) / freedom


@composite(
    hot=True,
    samples=[
        like(np.var, floats(3, 4), axis=1, correction=1),
        like(np.var, floats(3, 4), keepdims=True),
        Sample(GAPPY, axis=1, skip_nan=True, expect=lambda x: np.nanvar(x, 1)),
    ],
)
def var(
    x: Node,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    dtype: DType | None = None,
    correction: float = 0,
    skip_nan: bool = False,
) -> Node:
    """The variance along some axes: the summed squares, over the count less `correction`."""
    spread = _variance(x, axis, keepdims, dtype, correction, skip_nan)
    return spread.astype(dtype or _real_float(x.dtype))


@composite(
    hot=True, samples=[like(np.std, floats(3, 4), axis=0), like(np.std, floats(5), correction=1)]
)
def std(
    x: Node,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    dtype: DType | None = None,
    correction: float = 0,
    skip_nan: bool = False,
) -> Node:
    """The square root of the variance. Its gradient is zero where all elements are equal."""
    spread = _variance(x, axis, keepdims, dtype, correction, skip_nan, rooted=True)
    root = where(spread == 0, 0, sqrt(where(spread == 0, 1, spread)))
    return root.astype(dtype or _real_float(x.dtype))


@composite(
    samples=[
        Sample(
            floats(3, 4),
            uniform(1, 2, 3),
            axis=0,
            expect=lambda x, w: np.average(x, 0, w, returned=True),
        ),
        Sample(floats(3, 4), uniform(1, 2, 4), raises=ValueError),
    ]
)
def average(x: Node, weights: Node, *, axis: Axis = None, keepdims: bool = False) -> list[Node]:
    """The weighted average along some axes, and the sum of the weights."""
    axes, dtype = normal_axes(axis, x.ndim), dtypes.to_float(common_dtype([x, weights]))
    if weights.shape != x.shape and not weights.spec.weak:
        if axis is None or weights.shape != tuple(x.shape[k] for k in axes):
            raise ShapeError(f"weights of shape {weights.shape} do not fit {x.shape}, axis {axis}.")
        padded = weights.reshape(weights.shape + (1,) * (x.ndim - len(axes)))
        weights = moveaxis(padded, tuple(range(len(axes))), axes)
    x = _wide(x, common_dtype([x, weights]))
    weights = broadcast_to(weights.astype(x.dtype), x.shape)
    total = sum_(weights, axis, keepdims)
    return [(sum_(x * weights, axis, keepdims) / total).astype(dtype), total.astype(dtype)]


_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


@composite(
    samples=[
        *(
            Sample(
                floats(3, 6),
                0.3,
                axis=1,
                method=m,
                expect=lambda x, q, m=m: np.quantile(x, q, 1, method=m),
            )
            for m in _METHODS[1:]
        ),
        like(np.quantile, floats(3, 2, 4), uniform(0, 1, 2), axis=(0, 2), keepdims=True),
        Sample(GAPPY, 0.4, axis=1, skip_nan=True, expect=lambda x, q: np.nanquantile(x, q, 1)),
        Sample(floats(3), 0.5, method="cubic", raises=ValueError),
    ]
)
def quantile(
    x: Node,
    q: Node,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    method: str = "linear",
    skip_nan: bool = False,
    whole: int = 1,
) -> Node:
    """The values below which lie q parts in `whole` of the elements. The axes of q come first."""
    if method not in _METHODS:
        raise ArgumentError(f"method must be one of {_METHODS}, not {method!r}.")
    axes = normal_axes(axis, x.ndim)
    rest = tuple(n for k, n in enumerate(x.shape) if k not in axes)
    size = math.prod(x.shape[k] for k in axes)
    picks = method in ("lower", "higher", "nearest")
    dtype = x.dtype if picks else dtypes.to_float(x.dtype)
    if not size:
        result = filled(nan, q.shape + rest, dtypes.to_float(dtype))
    else:
        lines = moveaxis(x, axes, tuple(range(len(axes)))).reshape((size, *rest))
        part = flat(q.astype(FLOAT64)).reshape((q.size,) + (1,) * len(rest)) / whole
        result = _between(sort(lines if picks else _wide(lines), 0), part, method, skip_nan)
        result = result.astype(dtype).reshape(q.shape + rest)
    return expand_dims(result, tuple(q.ndim + k for k in axes)) if keepdims else result


def _between(lines: Node, part: Node, method: str, skip_nan: bool) -> Node:
    """The quantiles of lines that are sorted along the first axis."""
    valid = (part >= 0) & (part <= 1)
    last = maximum(sum_(~isnan(lines), 0, True) - 1, 0) if skip_nan else lines.shape[0] - 1
    place = where(valid, part, 0) * last

    def at(position: Node) -> Node:
        return take_along_axis(lines, position.astype(INT64), 0)

    if method in ("linear", "midpoint"):
        low, high = at(floor(place)), at(ceil(place))
        t = (place - floor(place)).astype(lines.dtype) if method == "linear" else 0.5
        # The first form is exact between equal neighbours, and the second suits infinities.
        gap = high - low
        result = where(
            gap - gap == 0, low + gap * t, where(low == high, low, (1 - t) * low + t * high)
        )
    else:
        result = at({"lower": floor, "higher": ceil, "nearest": rint}[method](place))
    if dtypes.rank(lines.dtype) < 2:
        return result
    return where(valid if skip_nan else valid & ~isnan(lines[-1:]), result, nan)
