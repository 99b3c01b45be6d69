"""Where the elements of a view lie. These follow NumPy, and also work on symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ndengine.errors import IndexingError, ShapeError
from ndengine.storage.dims import Dim
from ndengine.storage.spec import Shape, Spec, dense_strides


class Layout(NamedTuple):
    """A view's shape, and its strides and offset in elements. With no strides, it needs a copy."""

    shape: Shape
    strides: Shape | None
    offset: int = 0


def integer(x: Any) -> int:
    """`operator.index`, which leaves a `Dim` as it is."""
    return x if type(x) is Dim and x.terms is not None else operator.index(x)  # type: ignore[return-value]


def reshaped(x: Spec, shape: Sequence[int]) -> Layout:
    """The same elements in another shape, in which one size may be -1."""
    sizes = list(map(integer, shape))
    known = math.prod(size for size in sizes if size != -1)
    fits = known == x.size if -1 not in sizes else known > 0 and x.size % known == 0
    if not fits or sizes.count(-1) > 1 or any(size < -1 for size in sizes):
        raise ShapeError(f"cannot put the {x.size} elements of shape {x.shape} in shape {shape}.")
    new = tuple(x.size // known if size == -1 else size for size in sizes)
    if x.contiguous:
        return Layout(new, dense_strides(new))
    runs: list[tuple[int, int]] = []  # of axes that can be walked as one, the last first
    for size, step in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if size != 1:
            joins = runs and step == runs[-1][0] * runs[-1][1]
            runs.append((size * runs[-1][0], runs.pop()[1]) if joins else (size, step))
    strides, taken = [], 1
    for size in reversed(new):
        strides.append(0 if size == 1 else taken * runs[0][1])
        if size != 1 and (taken := taken * size) == runs[0][0]:
            runs, taken = runs[1:], 1
    return Layout(new, None if runs else tuple(reversed(strides)))


def permuted(x: Spec, axes: Sequence[int]) -> Layout:
    """The axes in another order."""
    return Layout(tuple(x.shape[k] for k in axes), tuple(x.strides[k] for k in axes))


def broadcast(x: Spec, shape: Sequence[int] | int) -> Layout:
    """The array repeated to fill a shape."""
    new = tuple(map(integer, shape if isinstance(shape, Sequence) else (shape,)))
    extra = len(new) - x.ndim
    if extra < 0 or any(n not in (1, m) for n, m in zip(x.shape, new[extra:], strict=True)):
        raise ShapeError(f"cannot broadcast shape {x.shape} to {new}.")
    return Layout(new, (0,) * extra + x.strides)


def sliced(size: int, start: Any, stop: Any, step: Any) -> tuple[int, int, int]:
    """The first position, the count and the step that a slice chooses along an axis."""
    step = 1 if step is None else integer(step)
    if not step:
        raise ShapeError("slice step cannot be zero")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = bound + size if (bound := integer(bound)) < 0 else bound
        return lowest if bound < lowest else highest if bound > highest else bound

    first = clipped(start, lowest if step > 0 else highest)
    reach = clipped(stop, highest if step > 0 else lowest) - first
    count = -(-reach // step)
    return first, 0 if count < 0 else count, step


def indexed(x: Spec, key: Sequence[Any]) -> Layout:
    """The result of a basic index, in which each slice is `(start, stop, step)`."""
    used = sum(part is not None and part is not ... for part in key)
    ellipses = sum(part is ... for part in key)
    if used > x.ndim:
        raise IndexingError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed"
        )
    if ellipses > 1:
        raise IndexingError("an index can only have a single ellipsis ('...')")
    axes: list[tuple[int, int]] = []
    axis = offset = 0
    for part in key if ellipses else (*key, ...):
        if part is None:
            axes.append((1, 0))
            continue
        if part is ...:
            end = axis + x.ndim - used
            axes, axis = [*axes, *zip(x.shape[axis:end], x.strides[axis:end], strict=True)], end
            continue
        size, stride = x.shape[axis], x.strides[axis]
        if type(part) is tuple:
            first, count, step = sliced(size, *part)
            axes.append((count, step * stride))
        elif -size <= (first := integer(part)) < size:
            first = first + size if first < 0 else first
        else:
            raise IndexingError(f"index {part} is out of bounds for axis {axis} with size {size}")
        axis, offset = axis + 1, offset + first * stride
    return Layout(tuple(size for size, _ in axes), tuple(step for _, step in axes), offset)
