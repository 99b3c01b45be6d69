"""NumPy's functions for files."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy

from ndengine.errors import blame
from ndengine.formats import arrays, text
from ndengine.formats.atomic import replacing
from ndengine.frontend.calls import require_default
from ndengine.ndarray import NDArray
from ndengine.numpy.creation import array, asarray
from ndengine.numpy.multiarray import ndarray

__all__ = ["genfromtxt", "load", "loadtxt", "save", "savetxt", "savez"]


def _with_suffix(file: Any, suffix: str) -> Any:
    is_name = isinstance(file, str | os.PathLike)
    return os.fspath(file).removesuffix(suffix) + suffix if is_name else file


def save(file: Any, arr: Any) -> None:
    """Write an array in NumPy's .npy format. A name that lacks that ending gets it."""
    arrays.save("save", _with_suffix(file, ".npy"), asarray(arr), "npy")


def savez(file: Any, *args: Any, allow_pickle: bool = False, **kwds: Any) -> None:
    """Write several arrays in NumPy's .npz format. A name that lacks that ending gets it."""
    named = {name: asarray(x) for name, x in arrays.numbered(args, kwds).items()}
    arrays.save("savez", _with_suffix(file, ".npz"), named, "npz")


def load(file: Any) -> Any:
    """The array, the list or the dict in a file of any format. It never unpickles."""
    return arrays.load("load", file, ndarray)


def _read(reader: Callable[..., Any], file: Any, args: Any, kwargs: dict[str, Any]) -> ndarray:
    device = kwargs.pop("device", None) or kwargs.pop("ctx", None)
    # NumPy gives "bytes" a meaning for converters, and reads such a file as Latin-1.
    encoding = {None: text.ENCODING, "bytes": "latin-1"}.get(given := kwargs.get("encoding"), given)
    with text.lines_of(reader.__name__, file, str(encoding)) as lines:
        keeps_marks = "converters" in kwargs and kwargs.get("comments", "#") is None
        values = reader(lines if keeps_marks else map(text.unmarked, lines), *args, **kwargs)
        return array(values, values.dtype, device)


def genfromtxt(fname: Any, *args: Any, **kwargs: Any) -> ndarray:
    """`loadtxt`, for a table with gaps. A cell that is not a number becomes NaN."""
    require_default("genfromtxt", usemask=(kwargs.get("usemask", False), False))
    return _read(numpy.genfromtxt, fname, args, kwargs)


def loadtxt(fname: Any, *args: Any, **kwargs: Any) -> ndarray:
    """Read a table of numbers, by default as float64. It takes NumPy's arguments, and `device`."""
    return _read(numpy.loadtxt, fname, args, kwargs)


def savetxt(fname: Any, X: Any, *args: Any, **kwargs: Any) -> None:
    """Write a table of numbers. It takes NumPy's arguments."""
    values = X.asnumpy() if isinstance(X, NDArray) else X
    try:
        if not isinstance(fname, str | os.PathLike):
            return numpy.savetxt(fname, values, *args, **kwargs)
        with replacing("savetxt", fname) as draft:
            numpy.savetxt(draft, values, *args, **kwargs)
    except (ValueError, TypeError) as error:
        raise blame(arrays.label("savetxt", fname), error) from None
