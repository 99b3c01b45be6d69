"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.creation import broadcast_to, positions_along
from ndengine.ops.elementwise import isnan, where
from ndengine.ops.families import (
    Composite,
    composite,
    no_gradient,
    normal_axes,
    normal_axis,
    reduction,
)
from ndengine.ops.samples import Sample, bools, floats, integers, uniform
from ndengine.storage import dtypes
from ndengine.storage.dtypes import BOOL, INT32, INT64, UINT64, DType
from ndengine.storage.spec import Shape, Spec

Axis = int | Sequence[int] | None

_SEARCHED_FROM = 4096


def _fold_samples(function: Callable[..., Any]) -> list[Sample]:
    return [
        Sample(
            uniform(0.5, 1.5, *shape),
            axes=axes,
            expect=lambda x, axes=axes: function(x, axes, keepdims=True),
        )
        for shape, axes in (((37,), (0,)), ((3, 20), (1,)), ((11, 5), (0,)), ((2, 3, 4), (0, 2)))
    ]


fold_sum = reduction(
    "fold_sum",
    "sum",
    "add",
    doc="The primitive under `sum`.",
    grad={"x": lambda g, x: broadcast_to(g, x.shape)},
    samples=_fold_samples(np.sum),
)


def _prod_grad(g: Node, x: Node, axes: tuple[int, ...]) -> Node:
    """The product of the other elements, without dividing by zero. Exact to second order."""
    zero = x == 0
    safe, at_zeros = where(zero, 1, x), where(zero, x, 0)
    other_zeros = fold_sum(zero.astype(INT64), axes) - zero.astype(INT64)
    # The one other zero, written so that its own derivative survives.
    lone_zero = fold_sum(at_zeros, axes) - at_zeros
    factor = where(other_zeros == 0, 1, where(other_zeros == 1, lone_zero, 0))
    return g * factor * (fold_prod(safe, axes) / safe)


fold_prod: Op = reduction(
    "fold_prod",
    "prod",
    "multiply",
    doc="The primitive under `prod`.",
    grad={"x": _prod_grad},
    samples=[
        *_fold_samples(np.prod),
        Sample(
            np.array([[0.0, 2, 3], [0, 0, 5]]), axes=(1,), expect=lambda x: x.prod(1, keepdims=True)
        ),
    ],
)


def _extreme_grad(g: Node, x: Node, out: Node, axes: tuple[int, ...]) -> Node:
    """Tied elements share the gradient evenly."""
    chosen = (x == out) | isnan(x)
    return where(chosen, g / fold_sum(chosen.astype(dtypes.widened(g.dtype)), axes), 0)


fold_max, fold_min = (
    reduction(
        f"fold_{fold}",
        fold,
        f"{fold}imum",
        doc=f"The primitive under `{fold}`.",
        grad={"x": _extreme_grad},
        exact=True,
        samples=_fold_samples(getattr(np, fold)),
    )
    for fold in ("max", "min")
)


def _reduce(
    fold: Op, x: Node, axis: Axis, keepdims: bool, dtype: DType, divide: bool = False
) -> Node:
    axes = tuple(sorted(normal_axes(axis, x.ndim)))
    wide = dtypes.widened(dtype)
    result = fold(x.astype(wide), axes)
    if divide:
        result = result / math.prod(x.shape[k] for k in axes)
    result = result.astype(dtype)
    return (
        result if keepdims else result.reshape([n for k, n in enumerate(x.shape) if k not in axes])
    )


def accumulator(x: Node, dtype: DType | None) -> DType:
    """The dtype of a sum or product of the elements of x, unless one is asked for."""
    if dtype is not None:
        return dtypes.as_dtype(dtype)
    return x.dtype if dtypes.rank(x.dtype) >= 2 else UINT64 if x.dtype.kind == "u" else INT64


def _samples(function: Callable[..., Any], draw: Callable[..., Any] = floats) -> list[Sample]:
    calls: list[tuple[Shape, dict[str, Any]]] = [
        ((), {}),
        ((3, 4), {}),
        ((3, 4), {"axis": -1}),
        ((2, 3, 4), {"axis": (0, 1), "keepdims": True}),
        ((0, 3), {"axis": 1}),
    ]
    good = [
        Sample(draw(*shape), expect=lambda x, kw=kw: function(x, **kw), **kw) for shape, kw in calls
    ]
    return [*good, Sample(draw(3), axis=1, raises=IndexError)]


@composite(samples=[*_samples(np.sum), Sample(integers(0, 99, 40, dtype="int8"), expect=np.sum)])
def sum_(x: Node, *, axis: Axis = None, keepdims: bool = False, dtype: DType | None = None) -> Node:
    """The sum along some axes; by default, all. Integers add up in 64 bits."""
    return _reduce(fold_sum, x, axis, keepdims, accumulator(x, dtype))


@composite(samples=_samples(np.prod))
def prod(x: Node, *, axis: Axis = None, keepdims: bool = False, dtype: DType | None = None) -> Node:
    """The product along some axes; by default, all."""
    return _reduce(fold_prod, x, axis, keepdims, accumulator(x, dtype))


@composite(samples=_samples(np.mean))
def mean(x: Node, *, axis: Axis = None, keepdims: bool = False, dtype: DType | None = None) -> Node:
    """The average along some axes; by default, all."""
    dtype = dtypes.to_float(x.dtype) if dtype is None else dtypes.as_dtype(dtype)
    if dtypes.rank(x.dtype) < 2 or dtypes.rank(dtype) < 2:  # float32 would round large integers
        return _reduce(fold_sum, x, axis, keepdims, dtypes.FLOAT64, divide=True).astype(dtype)
    return _reduce(fold_sum, x, axis, keepdims, dtype, divide=True)


@composite(samples=[*_samples(np.max), Sample(floats(0), raises=ValueError)])
def max_(x: Node, *, axis: Axis = None, keepdims: bool = False) -> Node:
    """The largest element along some axes; by default, all."""
    return _reduce(fold_max, x, axis, keepdims, x.dtype)


@composite(samples=_samples(np.min))
def min_(x: Node, *, axis: Axis = None, keepdims: bool = False) -> Node:
    """The smallest element along some axes; by default, all."""
    return _reduce(fold_min, x, axis, keepdims, x.dtype)


#: Unlike a generated fold, NumPy stops at the first element that decides.
_search = Op(
    "search",
    kernel=lambda xp, x, *, name: getattr(x, name)(),
    infer=lambda: Spec((), BOOL),
    cost=lambda x: x.size / 64,
    registered=False,
)


def _logical(name: str, fold: Op, x: Node, axis: Axis, keepdims: bool) -> Node:
    stored = x.op is None and x.dtype == BOOL and x.spec.stype == "default"
    if stored and axis is None and x.size >= _SEARCHED_FROM:
        return _search(x, name).reshape((1,) * (x.ndim * keepdims))
    return _reduce(fold, x, axis, keepdims, BOOL)


@composite(samples=[*_samples(np.any, bools), Sample(np.arange(5000) == 4999, expect=np.any)])
def any_(x: Node, *, axis: Axis = None, keepdims: bool = False) -> Node:
    """Whether any element is true along some axes; by default, all."""
    return _logical("any", fold_sum, x, axis, keepdims)


@composite(samples=[*_samples(np.all, bools), Sample(np.arange(5000) != 4999, expect=np.all)])
def all_(x: Node, *, axis: Axis = None, keepdims: bool = False) -> Node:
    """Whether every element is true along some axes; by default, all."""
    return _logical("all", fold_prod, x, axis, keepdims)


def sum_to(g: Node, shape: Shape) -> Node:
    """Undo broadcasting: add up `g` until it has `shape`."""
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(k for k, size in enumerate(padded) if size == 1)
    return sum_(g, axis=axes, keepdims=True).reshape(shape)


def _position_spec(x: Spec, axis: int | None, keepdims: bool) -> Spec:
    axes = range(x.ndim) if axis is None else [normal_axis(axis, x.ndim)]
    if any(x.shape[k] == 0 for k in axes):
        raise ShapeError(f"there is nothing to choose from in shape {x.shape}, axis {axis}.")
    return Spec(
        tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes),
        INT64,
    )


def _position_of(name: str, word: str, fold: Op) -> Op:
    function = getattr(np, name)
    search = Op(
        f"{name}_search",
        kernel=lambda xp, x, *, axis, keepdims: getattr(x, name)(axis, keepdims=keepdims),
        infer=_position_spec,
        grad=no_gradient("x"),
        registered=False,
    )

    def body(x: Node, *, axis: int | None = None, keepdims: bool = False) -> Node:
        looped = x.dtype.kind in "fi" and dtypes.widened(x.dtype) == x.dtype
        # NumPy is quick along one long line, but slow from one line to the next.
        if axis is None or x.ndim < 2 or not looped or not _SEARCHED_FROM <= x.size < 2**31:
            return search(x, axis, keepdims)
        axes = (normal_axis(axis, x.ndim),)
        is_best = (x == fold(x, axes)) | (x != x)
        places = where(is_best, positions_along(x.shape, axes[0]).astype(INT32), 2**31 - 1)
        first = fold_min(places, axes).astype(INT64)
        return first.reshape(_position_spec(x.spec, axis, keepdims).shape)

    tied = np.resize(np.array([1, 3, 3, -2, -2, np.nan, 0], "float32"), (1100, 4))
    return Composite(
        name,
        doc=f"The position of the first {word} element along an axis, or in the flattened array.",
        body=body,
        samples=[
            Sample(floats(3, 4), expect=function),
            Sample(floats(3, 4), axis=0, keepdims=True, expect=lambda x: function(x, 0)[None]),
            Sample(tied, axis=1, expect=lambda x: function(x, 1)),
            Sample(floats(70, 61), axis=0, expect=lambda x: function(x, 0)),
            Sample(floats(0), raises=ValueError),
        ],
    )


argmax = _position_of("argmax", "largest", fold_max)
argmin = _position_of("argmin", "smallest", fold_min)
