"""Arrays built with the syntax of indexing, and loops over elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from ndengine.errors import UnsupportedError
from ndengine.numpy.creation import array, asarray
from ndengine.numpy.interop import in_numpy
from ndengine.numpy.manipulation import atleast_1d, column_stack, concatenate
from ndengine.numpy.multiarray import ndarray


class _Indexed:
    """A function that is called with square brackets, so that its arguments can be slices."""

    def __init__(self, function: Callable[[Any], Any], doc: str) -> None:
        self._function, self.__doc__ = function, doc

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


def _ours(result: Any) -> Any:
    return tuple(map(array, result)) if isinstance(result, tuple) else array(result)


def _parts(name: str, key: Any) -> list[Any]:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, str) for part in parts):
        raise UnsupportedError(f"{name}: directives such as {parts[0]!r} are not supported.")
    return [array(numpy.r_[part]) if isinstance(part, slice) else part for part in parts]


r_ = _Indexed(
    lambda key: concatenate([atleast_1d(x) for x in _parts("r_", key)]),
    "`r_[a, 1, 2:5]` joins arrays, numbers and ranges along the first axis.",
)
c_ = _Indexed(
    lambda key: column_stack(_parts("c_", key)),
    "`c_[a, b]` joins arrays along the second axis. Vectors count as columns.",
)
mgrid = _Indexed(
    lambda key: _ours(numpy.mgrid[key]),
    "`mgrid[0:2, 0:1:5j]` stacks the coordinates of a grid. An imaginary step is a count.",
)
ogrid = _Indexed(
    lambda key: _ours(numpy.ogrid[key]), "`mgrid`, as a tuple of arrays that broadcast to the grid."
)


def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], ndarray]]:
    """Each element's index and value."""
    arr = asarray(arr)
    return ((index, arr[index]) for index in numpy.ndindex(arr.shape))


def vectorize(pyfunc: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A function of arrays that calls a function of numbers on each element. It has no gradient."""
    looped = numpy.vectorize(pyfunc, **options)

    @functools.wraps(pyfunc)
    def function(*args: Any, **kwargs: Any) -> Any:
        return _ours(in_numpy("vectorize", looped, args, kwargs))

    return function


__all__ = [
    "c_", "mgrid", "ndenumerate", "ogrid", "r_", "vectorize",
]  # fmt: skip
