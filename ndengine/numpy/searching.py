"""Sorting, searching and choosing elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy

from ndengine.core.conversion import arrays_within
from ndengine.errors import ArgumentError, DTypeError, ShapeError
from ndengine.frontend.calls import as_shape, require_default
from ndengine.frontend.indexing import check_range
from ndengine.ndarray import NDArray
from ndengine.numpy.calls import apply, as_operand, several, values_for
from ndengine.numpy.creation import arange, asarray, zeros_like
from ndengine.numpy.forwarded import argpartition, flatnonzero, unravel_index
from ndengine.numpy.manipulation import expand_dims, moveaxis, ravel, resize, stack
from ndengine.numpy.multiarray import ndarray
from ndengine.ops import elementwise
from ndengine.ops.array import arrangement, indexing, sorting
from ndengine.ops.array import select as choosing
from ndengine.storage.spec import Shape


def _direction(descending: Any) -> bool:
    """NumPy has the algorithm's name in this position, and every algorithm gives one order."""
    return not isinstance(descending, str) and bool(descending)


def sort(
    a: Any,
    axis: int | None = -1,
    descending: bool = False,
    stable: bool | None = True,
    *,
    kind: str | None = None,
    order: None = None,
) -> ndarray:
    """A copy with each line along an axis in order. NaN counts as the largest value."""
    require_default("sort", order=(order, None))
    return apply(sorting.sort, (a,), (axis, _direction(descending)))


def argsort(
    a: Any,
    axis: int | None = -1,
    descending: bool = False,
    stable: bool | None = True,
    *,
    kind: str | None = None,
    order: None = None,
) -> ndarray:
    """The positions that would sort each line along an axis. It is always stable."""
    require_default("argsort", order=(order, None))
    return apply(sorting.argsort, (a,), (axis, _direction(descending)))


def nonzero(a: Any) -> tuple[ndarray, ...]:
    """The positions of the elements that are not zero, as one array for each axis."""
    return tuple(apply(indexing.nonzero, (a,)))


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """x where the condition holds, and y elsewhere. With only a condition, `nonzero`."""
    if (x is None) != (y is None):
        raise ArgumentError("where: give both x and y, or neither.")
    return nonzero(condition) if x is None else apply(elementwise.where, (condition, x, y))


def take(
    a: Any, indices: Any, axis: int | None = None, mode: str = "raise", out: Any = None
) -> ndarray:
    """The elements at some positions along an axis, or in the flattened array."""
    known = isinstance(indices, int | list | numpy.ndarray) and not arrays_within(indices)
    if known and mode == "raise" and isinstance(a, NDArray) and -a.ndim <= (axis or 0) < a.ndim:
        check_range("take", numpy.asarray(indices), a.size if axis is None else a.shape[axis])
    return apply(indexing.take, (a, indices), (axis, mode), out)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> ndarray:
    """From each line along an axis, the elements that the matching line of indices names."""
    return apply(arrangement.take_along_axis, (arr, indices), (axis,))


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> ndarray:
    """Where values would go in a sorted vector: to the left or right of any equal elements."""
    return apply(sorting.searchsorted, (a if sorter is None else take(a, sorter), v), (side,))


def msort(a: Any) -> ndarray:
    """`sort` along the first axis."""
    return sort(a, 0)


def partition(
    a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> ndarray:
    """A copy with the k-th smallest element of each line in place, and none larger before it."""
    return take_along_axis(a, argpartition(a, kth, axis, kind, order), axis)


def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> ndarray:
    """The slices along an axis, or the elements, at which a vector of conditions holds."""
    return take(a, flatnonzero(condition), axis, out=out)


def extract(condition: Any, arr: Any) -> ndarray:
    """The elements at which a condition holds, with both arrays flattened."""
    return compress(condition, arr)


def trim_zeros(filt: Any, trim: str = "fb") -> ndarray:
    """A view of a vector without the zeros at its front ("f") and its back ("b")."""
    filt, trim = as_operand(filt), trim.lower()
    if filt.ndim != 1 or trim not in ("f", "b", "fb", "bf"):
        raise ArgumentError(f"trim_zeros: cannot trim {trim!r} from shape {filt.shape}.")
    if not (kept := flatnonzero(filt)).size:
        return filt[:0]
    return filt[kept.item(0) if "f" in trim else 0 : kept.item(-1) + 1 if "b" in trim else None]


def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> ndarray:
    """At each place, the element of the array whose number `a` has there."""
    return apply(choosing.choose, (a, *several("choose", choices)), (mode,), out)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> ndarray:
    """At each place, the element of the choice that goes with the first condition to hold."""
    if not len(condlist) == len(choicelist) > 0:
        raise ArgumentError(
            f"select: got {len(condlist)} conditions and {len(choicelist)} choices."
        )
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> ndarray:
    """Each function or constant where its condition holds. One more is for all other places."""
    x = as_operand(x)
    masks = [
        as_operand(c).astype(bool)
        for c in (condlist if isinstance(condlist, list | tuple) else [condlist])
    ]
    if len(funclist) == len(masks) + 1:
        masks.append(select(masks, [False] * len(masks), True))
    if len(funclist) != len(masks):
        raise ArgumentError(
            f"piecewise: got {len(masks)} conditions and {len(funclist)} functions."
        )
    result = zeros_like(x)
    for mask, function in zip(masks, funclist, strict=True):
        result[mask] = function(x[mask], *args, **kw) if callable(function) else function
    return result


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> ndarray:
    """The results of a function on each line along an axis, whose place their axes take."""
    lines = moveaxis(arr, axis, -1)
    axis %= lines.ndim
    results = stack(
        [as_operand(func1d(lines[k], *args, **kwargs)) for k in numpy.ndindex(lines.shape[:-1])]
    )
    results, new = results.reshape(lines.shape[:-1] + results.shape[1:]), results.ndim - 1
    return moveaxis(results, range(-new, 0), range(axis, axis + new))


def apply_over_axes(func: Callable[[Any, int], Any], a: Any, axes: Any) -> ndarray:
    """Apply `func(a, axis)` for each axis in turn, keeping any axis that it removes."""
    a = as_operand(a)
    for axis in as_shape(axes):
        result = func(a, axis % a.ndim)
        a = result if result.ndim == a.ndim else expand_dims(result, axis)
    return a


def _destination(name: str, a: Any) -> ndarray:
    if not isinstance(a, NDArray):
        raise DTypeError(f"{name}: it writes to an ndengine array, not to a {type(a).__name__}.")
    return asarray(a)


def _repeated(name: str, target: NDArray, values: Any, shape: Shape) -> ndarray:
    values = values_for(target, values)
    if not values.size and all(shape):
        raise ShapeError(f"{name}: there are no values for the {math.prod(shape)} places.")
    return resize(values, shape)


def _mask_for(name: str, target: NDArray, mask: Any) -> ndarray:
    with target.device:
        mask = as_operand(mask)
    if mask.size != target.size:
        raise ShapeError(f"{name}: a mask of shape {mask.shape} does not fit shape {target.shape}.")
    return mask.reshape(target.shape)


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Write values, repeated if need be, at some positions of the flattened array."""
    a = _destination("put", a)
    places = take(arange(a.size, dtype="int64", device=a.device), ravel(ind), mode=mode)
    values = _repeated("put", a, v, places.shape)
    (a if a.ndim else a[None])[unravel_index(places, a.shape or 1)] = values


def putmask(a: Any, mask: Any, values: Any) -> None:
    """Where a mask holds, write the value at the same position of `values`, repeated to fit."""
    a = _destination("putmask", a)
    a[...] = where(_mask_for("putmask", a, mask), _repeated("putmask", a, values, a.shape), a)


def place(arr: Any, mask: Any, vals: Any) -> None:
    """Where a mask holds, write values one after another, starting again if they run out."""
    arr = _destination("place", arr)
    put(arr, flatnonzero(_mask_for("place", arr, mask)), vals)


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    """Write values at the places that `take_along_axis` would read."""
    arr = _destination("put_along_axis", arr)
    numbers = arange(arr.size, dtype="int64", device=arr.device).reshape(arr.shape)
    arr[unravel_index(take_along_axis(numbers, indices, axis), arr.shape)] = values


def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    """Write values, repeated if need be, along the main diagonal. With `wrap`, it starts again."""
    a = _destination("fill_diagonal", a)
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeError(f"fill_diagonal: shape {a.shape} has no main diagonal.")
    rows = numpy.arange(len(a) if wrap else min(a.shape))
    columns = rows % (a.shape[1] + 1)
    rows, columns = (line[columns < a.shape[1]] for line in (rows, columns))
    a[(rows, *[columns] * (a.ndim - 1))] = (
        val if numpy.isscalar(val) else _repeated("fill_diagonal", a, val, rows.shape)
    )


def array_equiv(a1: Any, a2: Any) -> bool:
    """Whether two arrays broadcast together and are then equal."""
    try:
        return bool(apply(elementwise.equal, (a1, a2)).all())
    except ShapeError:
        return False


__all__ = [
    "apply_along_axis", "apply_over_axes", "argsort", "array_equiv", "choose", "compress",
    "extract", "fill_diagonal", "msort", "nonzero", "partition", "piecewise", "place", "put",
    "put_along_axis", "putmask", "searchsorted", "select", "sort", "take", "take_along_axis",
    "trim_zeros", "where",
]  # fmt: skip
