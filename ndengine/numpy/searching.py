"""Sorting, searching and choosing elements."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ndengine.errors import ArgumentError
from ndengine.frontend.calls import require_default
from ndengine.numpy.calls import apply
from ndengine.ops import arrangement, elementwise, indexing, sorting

if TYPE_CHECKING:
    from ndengine.numpy.multiarray import ndarray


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
    return apply(indexing.take, (a, indices), (axis, mode), out)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> ndarray:
    """From each line along an axis, the elements that the matching line of indices names."""
    return apply(arrangement.take_along_axis, (arr, indices), (axis,))


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> ndarray:
    """Where values would go in a sorted vector: to the left or right of any equal elements."""
    return apply(sorting.searchsorted, (a if sorter is None else take(a, sorter), v), (side,))


__all__ = [
    "argsort", "nonzero", "searchsorted", "sort", "take", "take_along_axis", "where",
]  # fmt: skip
