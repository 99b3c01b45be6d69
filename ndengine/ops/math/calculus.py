"""Sampled functions and polynomials: interpolation, integrals, slopes and convolution."""

from __future__ import annotations

from math import inf, pi

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.graph import check_count
from ndengine.ir.op import Node, Op, constant
from ndengine.ops.array.arrangement import at_least, flip, moveaxis
from ndengine.ops.array.creation import broadcast_to, filled, positions
from ndengine.ops.array.diagonals import diagonal
from ndengine.ops.array.indexing import take
from ndengine.ops.array.padding import pad
from ndengine.ops.array.shape import along, concatenate, flat, join
from ndengine.ops.array.sorting import argsort, searchsorted
from ndengine.ops.elementwise import absolute, clip, isnan, remainder, where
from ndengine.ops.families import common_dtype, composite, normal_axis, widening
from ndengine.ops.math.arithmetic import conjugate, real
from ndengine.ops.math.transcendental import sqrt
from ndengine.ops.reduce.cumulative import cumsum, diff
from ndengine.ops.reduce.reduction import sum_
from ndengine.ops.samples import Sample, floats, integers, like, uniform
from ndengine.storage import dtypes
from ndengine.storage.spec import Spec

_KNOTS = np.array([-1.5, -0.2, 0.3, 1.4])


def _floating(*operands: Node) -> list[Node]:
    dtype = dtypes.to_float(common_dtype(operands))
    return [x.astype(dtype) for x in operands]


def _vector(x: Node) -> Node:
    if x.ndim > 1 or not x.size:
        raise ShapeError(f"it needs a vector that is not empty, not shape {x.shape}.")
    return flat(x)


@composite(
    samples=[
        like(np.interp, floats(9), _KNOTS, floats(4), left=7),
        like(np.interp, floats(9), _KNOTS, floats(4), period=2),
        Sample(floats(2), floats(3), floats(4), raises=ValueError),
    ]
)
def interp(
    x: Node,
    knots: Node,
    values: Node,
    *,
    left: float | None = None,
    right: float | None = None,
    period: float | None = None,
) -> Node:
    """At each x, the broken line through some values at increasing knots."""
    dtype = dtypes.to_float(common_dtype([x, knots, values]))
    if _vector(knots).shape != values.shape or period == 0:
        raise ShapeError(
            f"knots {knots.shape}, values {values.shape} and period {period} do not fit."
        )
    x, knots = x.astype(dtypes.FLOAT64), knots.astype(dtypes.FLOAT64)
    values = values.astype(dtypes.promote(dtypes.widened(dtype), dtypes.FLOAT64))
    if period is not None:
        period, left, right = abs(period), None, None
        x, knots = remainder(x, period), remainder(knots, period)
        knots, values = take(knots, order := argsort(knots)), take(values, order)
        knots = join(knots[-1:] - period, knots, knots[:1] + period, axis=0)
        values = join(values[-1:], values, values[:1], axis=0)
    after = searchsorted(knots, x, "right")
    (x0, x1), (y0, y1) = (
        [take(a, k, mode="clip") for k in (after - 1, after)] for a in (knots, values)
    )
    inside = x1 > x0
    slope = (y1 - y0) / where(inside, x1 - x0, 1)
    y = where(inside, y0 + slope * where(inside, x - x0, 0), y0)
    y = where((x == x0) & isnan(y), y0, y)  # an infinite neighbour does not spoil a knot
    y = y if left is None else where(x < knots[0], left, y)
    y = y if right is None else where(x > knots[-1], right, y)
    return where(isnan(x), x, y).astype(dtype)


@composite(
    samples=[
        Sample(floats(4, 2), _KNOTS, axis=0, expect=lambda y, x: np.trapezoid(y, x, axis=0)),
        Sample(floats(2, 4), 0.5, spacing=True, expect=lambda y, dx: np.trapezoid(y, dx=dx)),
    ]
)
@widening
def trapezoid(y: Node, x: Node, *, axis: int = -1, spacing: bool = False) -> Node:
    """The integral of y along an axis by trapezoids. x is the places, or their `spacing`."""
    y, x = _floating(y, x)
    if not spacing:
        x = diff(x if x.ndim == 1 else moveaxis(x, axis, -1))
    y = moveaxis(y, axis, -1)
    return sum_(x * (y[..., 1:] + y[..., :-1]) / 2, -1)


@composite(
    samples=[
        Sample(floats(2, 4), 0.5, axis=1, expect=lambda f, h: np.gradient(f, h, axis=1)),
        like(np.gradient, floats(4), _KNOTS, axis=0, edge_order=2),
        Sample(floats(1), 1, axis=0, raises=ValueError),
    ]
)
@widening
def slope(f: Node, x: Node, *, axis: int, edge_order: int = 1) -> Node:
    """The derivative along an axis by finite differences. x is the places, or their one spacing."""
    f, x = _floating(moveaxis(f, axis, -1), x)
    size = f.shape[-1]
    if edge_order not in (1, 2) or size <= edge_order or x.shape not in ((), (size,)):
        raise ShapeError(
            f"cannot take order {edge_order} differences of {size} values at {x.shape} places."
        )
    steps = diff(x) if x.ndim else broadcast_to(x, (size - 1,))

    def derivative(start: int, stop: int, place: int) -> Node:
        """For each three neighbours in a range, the slope of their parabola at one of them."""
        h = steps[start : stop - 1]
        slopes = diff(f[..., start:stop]) / h
        if stop - start == 2:
            return slopes if place != 1 else slopes[..., :0]
        bends = diff(slopes) / (h[1:] + h[:-1])
        if place == 2:
            return slopes[..., 1:] + bends * h[1:]
        return slopes[..., :-1] + bends * (h[:-1] if place else -h[:-1])

    first, last = derivative(0, edge_order + 1, 0), derivative(size - edge_order - 1, size, 2)
    middle = derivative(0, size, 1) if x.ndim else (f[..., 2:] - f[..., :-2]) / (2 * x)
    return moveaxis(concatenate(first, middle, last, axis=-1), -1, axis)


@composite(
    samples=[
        like(np.unwrap, uniform(-9, 9, 2, 6)),
        like(np.unwrap, uniform(0, 9, 6), period=3, discont=2),
    ]
)
def unwrap(
    p: Node, *, discont: float | None = None, axis: int = -1, period: float = 2 * pi
) -> Node:
    """p with whole periods added, so that neighbours along an axis are as close as they can be."""
    axis, half = normal_axis(axis, p.ndim), period / 2
    dtype = common_dtype([p, constant(period)])
    jumps = diff(p := _floating(p)[0], axis=axis)
    least = remainder(jumps + half, period) - half
    least = where((least == -half) & (jumps > 0), half, least)
    turns = where(absolute(jumps) < (half if discont is None else discont), 0, least - jumps)
    return (p + along(cumsum(turns, axis, None, True), axis, 0, p.shape[axis])).astype(dtype)


def _valid_part(g: Node, kernel: Node) -> Node:
    return convolve_full(g, flip(kernel))[kernel.size - 1 : g.size]


convolve_full: Op = Op(
    "convolve_full",
    doc="The primitive under `convolve`: every overlap of two vectors of one dtype.",
    kernel=lambda xp, a, v: xp.convolve(a, v),
    infer=lambda a, v: Spec((a.size + v.size - 1,), a.dtype),
    grad={"a": lambda g, v: _valid_part(g, v), "v": lambda g, a: _valid_part(g, a)},
    cost=lambda a, v: 5 * (a.size + v.size) + a.size * v.size / 8,
    samples=[like(np.convolve, floats(5), floats(3))],
)


@composite(
    samples=[
        like(np.convolve, floats(5), floats(2), mode="same"),
        like(np.convolve, integers(0, 9, 2), integers(0, 9, 4), mode="valid"),
        Sample(
            floats(2),
            floats(5),
            mode="same",
            correlate=True,
            expect=lambda a, v: np.correlate(a, v, "same"),
        ),
        Sample(floats(2), floats(2), mode="half", raises=ValueError),
    ]
)
def convolve(a: Node, v: Node, *, mode: str = "full", correlate: bool = False) -> Node:
    """The convolution or correlation of two vectors: "full", "same" or "valid"."""
    dtype = common_dtype([a, v])
    a, v = (_vector(x).astype(dtypes.widened(dtype)) for x in (a, v))
    if correlate:
        v = flip(conjugate(v) if dtype.kind == "c" else v)
    short, long = sorted((a.size, v.size))
    centre = (short - 1 + (correlate and a.size < v.size)) // 2
    parts = {"full": (0, None), "same": (centre, centre + long), "valid": (short - 1, long)}
    if mode not in parts:
        raise ArgumentError(f"mode must be one of {list(parts)}, not {mode!r}.")
    return along(convolve_full(a, v), 0, *parts[mode]).astype(dtype)


@composite(samples=[like(np.polyval, floats(4), floats(2, 3))])
@widening
def polyval(p: Node, x: Node) -> Node:
    """A polynomial, given by its coefficients from the highest power down, at each x."""
    if not p.ndim:
        raise ShapeError("the coefficients cannot be a 0-d array.")
    y = filled(0, x.shape, common_dtype([p, x]))
    for k in range(check_count("the number of coefficients", p.shape[0])):
        y = y * x + p[k] if k else y + p[k]
    return y


@composite(samples=[like(np.polyadd, floats(2), floats(4))])
def polyadd(a: Node, b: Node) -> Node:
    """The sum of two polynomials."""
    first, second = (pad(_vector(x), (max(a.size, b.size) - x.size, 0)) for x in (a, b))
    return first + second


@composite(samples=[like(np.polyder, floats(4), m=2)])
def polyder(p: Node, *, m: int = 1) -> Node:
    """The m-th derivative of a polynomial."""
    if m < 0:
        raise ArgumentError(f"the order cannot be negative, got {m}.")
    p = _vector(p)
    for _ in range(check_count("m", m)):
        p = (p * flip(positions(p.size)))[:-1]
    return p


@composite(samples=[Sample(floats(3), floats(2), m=2, expect=lambda p, k: np.polyint(p, 2, k))])
def polyint(p: Node, k: Node, *, m: int = 1) -> Node:
    """The m-th integral of a polynomial, with a constant for each integration or one for all."""
    if m < 0 or 1 != k.size < m:
        raise ArgumentError(f"cannot integrate {m} times with {k.size} constants.")
    p, k = _floating(_vector(p), k)
    for step in range(check_count("m", m)):
        p = join(p / flip(positions(p.size) + 1), flat(k)[step % k.size, None], axis=0)
    return p


def _variables(x: Node, rowvar: bool) -> Node:
    if x.ndim > 2:
        raise ShapeError(f"it needs a vector or a matrix, not shape {x.shape}.")
    return at_least(x, 2) if rowvar or x.ndim < 2 else x.mT


@composite(
    samples=[
        Sample(
            uniform(1, 2, 5),
            1,
            floats(5, 2),
            floats(5),
            rowvar=False,
            expect=lambda a, f, x, y: np.cov(x, y, False, aweights=a),
        ),
        Sample(1, 1, floats(3, 5), normalise=True, expect=lambda a, f, x: np.corrcoef(x)),
    ]
)
def cov(
    aweights: Node,
    fweights: Node,
    *parts: Node,
    rowvar: bool = True,
    ddof: float = 1,
    normalise: bool = False,
) -> Node:
    """The covariances of some variables, or with `normalise` their correlations.

    Each observation counts `fweights` times, with the importance `aweights`.
    """
    x = _floating(concatenate(*(_variables(part, rowvar) for part in parts)))[0]
    dtype = x.dtype
    # A correlation fits in any float, even where the covariances under it do not.
    x = x.astype(dtypes.promote(dtype, dtypes.FLOAT64) if normalise else dtypes.for_squares(dtype))
    aweights, fweights = (w.astype(real(x).dtype) for w in (aweights, fweights))
    weights = broadcast_to(aweights * fweights, x.shape[1:])
    total = sum_(weights)
    away = x - sum_(x * weights, 1, True) / total
    freedom = clip(total - ddof * sum_(weights * aweights) / total, 0, inf).astype(total.dtype)
    result = away @ conjugate(away * weights).mT / freedom
    if normalise:
        spread = sqrt(real(diagonal(result)))
        result = result / spread / spread[:, None]
        result = result if dtype.kind == "c" else clip(result, -1, 1)
    return result.astype(dtype).reshape(result.shape if result.size != 1 else ())
