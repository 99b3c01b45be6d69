"""Working with other libraries: shared memory, NumPy's dispatch and printing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy
from numpy import (
    errstate,
    get_printoptions,
    isscalar,
    iterable,
    ndindex,
    printoptions,
    s_,
    set_printoptions,
    seterr,
)

from ndengine.errors import DeviceError, UnsupportedError
from ndengine.ndarray import NDArray, materialize, overlaps
from ndengine.numpy.calls import check_no_gradient
from ndengine.numpy.creation import array, asarray
from ndengine.numpy.multiarray import ndarray
from ndengine.storage import gpu


def from_numpy(ndarray: Any, zero_copy: bool = True) -> ndarray:
    """An array with the values and the dtype of a NumPy array, and by default its very memory."""
    return asarray(ndarray, copy=not zero_copy)


def _share(test: Callable[..., bool], a: Any, b: Any, max_work: Any) -> bool:
    for x in (a, b):
        if isinstance(x, NDArray):
            materialize(x)
    if isinstance(a, NDArray) and isinstance(b, NDArray) and (a._data is None or b._data is None):
        return overlaps(a, b)
    a, b = (gpu.outline(x._data if isinstance(x, NDArray) else x) for x in (a, b))
    return test(a, b) if max_work is None else test(a, b, max_work)


def shares_memory(a: Any, b: Any, max_work: int | None = None) -> bool:
    """Whether two arrays have an element at the same address."""
    return _share(numpy.shares_memory, a, b, max_work)


def may_share_memory(a: Any, b: Any, max_work: int | None = None) -> bool:
    """Whether the memory that two arrays span overlaps."""
    return _share(numpy.may_share_memory, a, b, max_work)


def fromiter(iter: Any, dtype: Any, count: int = -1) -> ndarray:
    """A vector of the first `count` numbers that an iterable gives; by default, all."""
    return asarray(numpy.fromiter(iter, dtype, count))


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0) -> ndarray:
    """A vector with a copy of some bytes."""
    return asarray(numpy.frombuffer(buffer, dtype, count, offset))


def _unwrapped(name: str, x: Any, copies: list[tuple[Any, Any]]) -> Any:
    """An argument with NumPy copies in place of its arrays. Each pair is added to `copies`."""
    if isinstance(x, NDArray):
        if x.device.is_gpu:
            raise DeviceError(
                f"{name}: this call would run in NumPy, on the CPU, but an array is on"
                f" {x.device}. If that is meant, copy it first with `asnumpy` or `to_device`."
            )
        copies.append((x, x.asnumpy()))
        return copies[-1][1]
    return type(x)(_unwrapped(name, part, copies) for part in x) if type(x) in (list, tuple) else x


def in_numpy(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function on NumPy copies of the arrays, and write back any that it changes."""
    copies: list[tuple[Any, Any]] = []
    args = _unwrapped(name, args, copies)
    result = function(*args, **{key: _unwrapped(name, x, copies) for key, x in kwargs.items()})
    results = result if isinstance(result, list | tuple) else [result]
    numbers = [x for x in results if isinstance(x, numpy.ndarray | numpy.generic | float)]
    changed = [(x, values) for x, values in copies if values.tobytes() != x._data.tobytes()]
    check_no_gradient(name, [x for x, _ in copies], numbers + [values for _, values in changed])
    for x, values in changed:
        x[...] = values
    return result


def ufunc_method(name: str, method: str, *args: Any, **kwargs: Any) -> Any:
    """Have NumPy compute a call such as `add.at` or `maximum.accumulate`. It has no gradient."""
    result = in_numpy(f"{name}.{method}", getattr(getattr(numpy, name), method), args, kwargs)
    if result is None or kwargs.get("out") is not None:
        return kwargs.get("out")
    return array(result, result.dtype, args[0].device if isinstance(args[0], NDArray) else None)


def _counterpart(function: Any) -> Any:
    """Our function with the name and the place of one of NumPy's, or None."""
    place = getattr(function, "__module__", "numpy")
    if place not in ("numpy", "numpy.linalg", "numpy.fft"):
        return None
    return getattr(sys.modules[f"ndengine.{place}"], function.__name__, None)


def _is_familiar(kind: type) -> bool:
    """Whether a type has no behaviour of its own to lose, as a masked array or a Series has."""
    return (
        issubclass(kind, NDArray) or kind is numpy.ndarray or not hasattr(kind, "__array_ufunc__")
    )


def array_function(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Serve a call of a NumPy function: with ours if that takes the arguments, else on copies."""
    outs = args[0] if function is numpy.copyto and args else kwargs.get("out")
    into_numpy = any(
        isinstance(x, numpy.ndarray) for x in (outs if type(outs) is tuple else [outs])
    )
    if not into_numpy and all(map(_is_familiar, types)) and (ours := _counterpart(function)):
        with contextlib.suppress(TypeError, UnsupportedError):
            return ours(*args, **kwargs)
    return in_numpy(function.__name__, function, args, kwargs)


def array_ufunc(ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """Serve a call of a ufunc, or of one of its methods."""
    if method == "__call__" and getattr(numpy, ufunc.__name__, None) is ufunc:
        return array_function(ufunc, map(type, inputs), inputs, kwargs)
    return in_numpy(ufunc.__name__, getattr(ufunc, method), inputs, kwargs)


__all__ = [
    "errstate", "from_numpy", "frombuffer", "fromiter",
    "get_printoptions", "isscalar", "iterable", "may_share_memory", "ndindex",
    "printoptions", "s_", "set_printoptions", "seterr", "shares_memory",
]  # fmt: skip
