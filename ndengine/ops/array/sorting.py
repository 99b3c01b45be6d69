"""Sorting and searching."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.arrangement import line_indices
from ndengine.ops.array.creation import filled
from ndengine.ops.array.indexing import ARRAY, scatter_add
from ndengine.ops.families import no_gradient, normal_axis
from ndengine.ops.samples import Sample, floats, integers, like
from ndengine.storage import dtypes
from ndengine.storage.dtypes import INT64
from ndengine.storage.spec import Shape, Spec

_NANOSECONDS_PER_ELEMENT = 20
_TIED = np.resize([0.0, -np.nan, -0.0, np.inf, -2.5, np.nan, -1.0], (70, 2))


def _sorted_shape(x: Spec, axis: int | None) -> Shape:
    if axis is None:
        return (x.size,)
    normal_axis(axis, x.ndim)
    return x.shape


def _comparable(x: Any) -> Any:
    """NumPy's sort misplaces the NaNs of bfloat16."""
    return x.astype(dtypes.FLOAT32) if dtypes.is_bfloat16(x.dtype) else x


def _stable_order(xp: Any, x: Any, axis: int) -> Any:
    if x.dtype != dtypes.FLOAT32 or not 64 <= x.shape[axis] < 2**31:
        return x.argsort(axis, kind="stable")
    # NumPy's vector sort is not stable, but several times quicker. So each element becomes an
    # integer that sorts as it does, with its position in the low bits to break ties.
    x = x.swapaxes(axis, -1)
    x = xp.add(x, 0, out=xp.empty(x.shape, x.dtype))  # which makes -0.0 equal to 0.0
    xp.copyto(x, xp.nan, where=x != x)
    bits = x.view(dtypes.INT32)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    keys = xp.left_shift(bits, 32, dtype=INT64)
    keys |= xp.arange(x.shape[-1])
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys.swapaxes(axis, -1)


def _argsort(xp: Any, x: Any, *, axis: int | None = -1, descending: bool = False) -> Any:
    x, axis = (_comparable(x).ravel(), 0) if axis is None else (_comparable(x), axis)
    if not descending:
        return xp.ascontiguousarray(_stable_order(xp, x, axis))
    # Sorting the reversed line keeps equal elements in their order once it is turned back.
    order = xp.flip(_stable_order(xp, xp.flip(x, axis), axis), axis)
    return xp.subtract(x.shape[axis] - 1, order, out=xp.empty(x.shape, INT64))


argsort = Op(
    "argsort",
    doc="The positions that would sort each line along an axis. Equal elements keep their order.",
    kernel=_argsort,
    infer=lambda x, axis: Spec(_sorted_shape(x, axis), INT64),
    grad=no_gradient("x"),
    cost=lambda x: x.size * _NANOSECONDS_PER_ELEMENT,
    samples=[
        like(np.argsort, floats(3, 4), axis=0),
        Sample(_TIED, axis=0, expect=lambda x: np.argsort(x, 0, kind="stable")),
        Sample(np.array([1, 2, 1, 2]), descending=True, expect=lambda _: [[1, 3, 0, 2]]),
        Sample(floats(3), axis=1, raises=IndexError),
    ],
)


def _sort(xp: Any, x: Any, *, axis: int | None = -1, descending: bool = False, out: Any) -> None:
    axis = 0 if axis is None else axis
    if descending or dtypes.is_bfloat16(x.dtype):
        result = xp.sort(_comparable(x).reshape(out.shape), axis)
        out[...] = xp.flip(result, axis) if descending else result
    else:
        out.reshape(x.shape)[...] = x
        out.sort(axis)


def _sort_grad(g: Node, x: Node, axis: int | None, descending: bool) -> Node:
    places = line_indices(g, argsort(x, axis, descending), normal_axis(axis or 0, g.ndim))
    spread = scatter_add(filled(0, g.shape, g.dtype), g, *places, key=(ARRAY,) * g.ndim)
    return spread.reshape(x.shape)


sort = Op(
    "sort",
    doc="Each line along an axis, or the flattened array, in order. NaN counts as the largest.",
    kernel=_sort,
    infer=lambda x, axis: Spec(_sorted_shape(x, axis), x.dtype),
    grad={"x": _sort_grad},
    cost=lambda x: x.size * _NANOSECONDS_PER_ELEMENT / 4,
    samples=[
        like(np.sort, floats(3, 4), axis=0),
        like(np.sort, floats(2, 3), axis=None),
        Sample(floats(2, 4), descending=True, expect=lambda x: -np.sort(-x)),
    ],
)


def _search_spec(line: Spec, values: Spec, side: str) -> Spec:
    if line.ndim != 1:
        raise ShapeError(f"it searches a vector, not shape {line.shape}.")
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right', not {side!r}.")
    return Spec(values.shape, INT64)


searchsorted = Op(
    "searchsorted",
    doc="Where values would go in a sorted vector: to the left or right of any equal elements.",
    kernel=lambda xp, line, values, *, side="left", out: xp.copyto(
        out, xp.searchsorted(_comparable(line), values, side)
    ),
    infer=_search_spec,
    grad=no_gradient("line", "values"),
    cost=lambda values: values.size * _NANOSECONDS_PER_ELEMENT,
    samples=[like(np.searchsorted, np.arange(4.0), integers(-1, 5, 2, 3), side="right")],
)
