"""Padding, and inserting and deleting lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.graph import check_count
from ndengine.ir.op import Node
from ndengine.ops.array.arrangement import flat_or_axis, flip, lifted, moveaxis, rearranged
from ndengine.ops.array.creation import broadcast_to, filled, positions_along
from ndengine.ops.array.indexing import check_fits, index_update
from ndengine.ops.array.shape import along, join
from ndengine.ops.elementwise import floor, rint
from ndengine.ops.families import composite
from ndengine.ops.reduce.cumulative import resized
from ndengine.ops.reduce.reduction import max_, mean, min_
from ndengine.ops.reduce.statistics import quantile
from ndengine.ops.samples import Sample, floats, like
from ndengine.storage import dims, dtypes

_COPYING = ("edge", "reflect", "symmetric", "wrap")
STATISTICS: dict[str, Any] = {
    "maximum": max_,
    "minimum": min_,
    "mean": mean,
    "median": lambda x, axis, keepdims: quantile(x, 0.5, axis, keepdims),
}
_MODES = ("constant", "empty", "linear_ramp", *_COPYING, *STATISTICS)


def _pairs(value: Any, ndim: int) -> list[Any]:
    """A (before, after) pair for each axis, from one number, one pair or all of them."""

    def stretched(items: Any, count: int) -> list[Any]:
        items = list(items) if isinstance(items, tuple | list) else [items]
        if len(items) not in (1, count):
            raise ShapeError(f"{value} is not a pair for each of {ndim} axes.")
        return items if len(items) == count else items * count

    nested = isinstance(value, tuple | list) and any(isinstance(x, tuple | list) for x in value)
    return [stretched(pair, 2) for pair in stretched(value if nested else [value], ndim)]


def _copied(x: Node, axis: int, width: Sequence[int], mode: str) -> Node:
    """x with margins that are copies of its own elements, along one axis."""
    size, (before, after), skip = x.shape[axis], width, int(mode == "reflect")
    if mode == "edge":
        edges = along(x, axis, 0, 1), along(x, axis, -1, None)
        first, last = map(broadcast_to, edges, (resized(x.shape, axis, n) for n in width))
    elif before + skip > size or after + skip > size:  # a margin goes over x more than once
        check_count(f"a margin in mode {mode!r}", max(width), 2**24)
        return rearranged(x, axis, lambda line: np.pad(line, width, mode))  # type: ignore[call-overload]
    else:
        head, tail = (after, before) if mode == "wrap" else (before, after)
        first, last = (
            along(x, axis, skip, skip + head),
            along(x, axis, size - skip - tail, size - skip),
        )
        first, last = (last, first) if mode == "wrap" else (flip(first, axis), flip(last, axis))
    return join(*(part for part in (first, x, last) if part.shape[axis]), axis=axis)


def _margin(x: Node, axis: int, width: int, mode: str, value: Any) -> Node:
    """What goes before x along an axis."""
    shape = resized(x.shape, axis, width)
    if mode == "constant":
        return filled(value or 0, shape, x.dtype)
    whole = dtypes.rank(x.dtype) < 2
    if mode == "linear_ramp":
        edge, start = (
            along(x, axis, 0, 1).astype(dtypes.promote(x.dtype, dtypes.FLOAT64)),
            value or 0,
        )
        ramp = positions_along(shape, axis) * ((edge - start) / max(width, 1)) + start
        return (floor(ramp) if whole else ramp).astype(x.dtype)
    part = along(x, axis, 0, value)
    if whole and mode in ("mean", "median"):
        level = rint(STATISTICS[mode](part.astype(dtypes.FLOAT64), axis, True))
    else:
        level = STATISTICS[mode](part, axis, True)
    return broadcast_to(level.astype(x.dtype), shape)


@composite(
    samples=[
        like(np.pad, floats(2, 3), pad_width=((1, 0), (2, 1))),
        like(np.pad, floats(2, 3), pad_width=(4, 1), mode="reflect"),
        like(np.pad, floats(2, 3), pad_width=1, mode="maximum"),
        like(np.pad, floats(3), pad_width=2, mode="linear_ramp"),
        Sample(
            floats(2, 2),
            pad_width=1,
            values=(7, 8),
            expect=lambda x: np.pad(x, 1, constant_values=(7, 8)),
        ),
        Sample(floats(3), pad_width=-1, raises=ValueError),
    ]
)
def pad(x: Node, *, pad_width: Any, mode: str = "constant", values: Any = None) -> Node:
    """x with margins of (before, after) elements along each axis.

    `values` are the constants, the ends of a linear ramp, or the lengths that a statistic covers.
    """
    if mode not in _MODES:
        raise ArgumentError(f"mode must be one of {_MODES}, not {mode!r}.")
    mode, widths = "constant" if mode == "empty" else mode, _pairs(pad_width, x.ndim)
    if not all(isinstance(n, int | np.integer) and n >= 0 for pair in widths for n in pair):
        raise ArgumentError(f"the widths must be integers that are not negative, got {pad_width}.")
    if mode == "constant" and not isinstance(values, Sequence):
        sides = list(zip(widths, x.shape, strict=True))
        ground = filled(values or 0, tuple(sum(pair) + size for pair, size in sides), x.dtype)
        return index_update(ground, x, tuple((a, a + size, None) for (a, _), size in sides))
    for axis, (width, value) in enumerate(zip(widths, _pairs(values, x.ndim), strict=True)):
        if any(width) and mode != "constant" and not x.shape[axis]:
            raise ShapeError(f"mode {mode!r} cannot extend the empty axis {axis} of {x.shape}.")
        if any(width) and mode in _COPYING:
            x = _copied(x, axis, width, mode)
        elif any(width):
            before = _margin(x, axis, width[0], mode, value[0])
            after = flip(_margin(flip(x, axis), axis, width[1], mode, value[1]), axis)
            x = join(before, x, after, axis=axis)
    return x


def _thawed(obj: Any) -> Any:
    """The positions that `insert` and `delete` take. ("slice", start, stop, step) is a slice."""
    if isinstance(obj, tuple):
        return slice(*obj[1:]) if obj[:1] == ("slice",) else list(obj)
    return obj


@composite(
    samples=[
        like(np.delete, floats(3, 4), obj=(0, -1), axis=1),
        Sample(floats(5), obj=("slice", 1, None, 2), expect=lambda x: x[::2]),
        Sample(floats(3), obj=3, raises=IndexError),
    ]
)
def delete(x: Node, *, obj: Any, axis: int | None = None) -> Node:
    """x without some positions along an axis, or of the flattened array."""
    x, axis = flat_or_axis(x, axis)
    if isinstance(obj, int) and type(obj) is not bool and -x.shape[axis] <= obj < x.shape[axis]:
        place = obj + x.shape[axis] if obj < 0 else obj
        return join(along(x, axis, None, place), along(x, axis, place + 1, None), axis=axis)
    return rearranged(x, axis, lambda line: np.delete(line, _thawed(obj)))


@composite(
    samples=[
        Sample(floats(3, 2), floats(3), obj=1, axis=1, expect=lambda x, v: np.insert(x, 1, v, 1)),
        Sample(floats(4), floats(2), obj=(3, 0), expect=lambda x, v: np.insert(x, [3, 0], v)),
    ]
)
def insert(x: Node, values: Node, *, obj: Any, axis: int | None = None) -> Node:
    """x with values put before some positions along an axis, or of the flattened array."""
    x, axis = flat_or_axis(x, axis)
    places, size = _thawed(obj), x.shape[axis]
    values = lifted(values.astype(x.dtype), x.ndim)
    count = len(range(size)[places]) if isinstance(places, slice) else np.size(dims.hint(places))
    if count == 1:  # any number of lines can go to one place
        values = values if isinstance(obj, tuple) else moveaxis(values, 0, axis)
        count = values.shape[axis]
    check_fits(values.shape, resized(x.shape, axis, count))
    values = broadcast_to(values, resized(x.shape, axis, count))
    if isinstance(places, int) and -size <= places <= size:
        return join(along(x, axis, None, places), values, along(x, axis, places, None), axis=axis)
    both = join(x, values, axis=axis)
    return rearranged(both, axis, lambda line: np.insert(line[:size], places, line[size:]))
