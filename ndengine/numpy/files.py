"""NumPy's functions for binary files."""

from __future__ import annotations

import os
from typing import Any

from ndengine.formats import arrays
from ndengine.numpy.creation import asarray
from ndengine.numpy.multiarray import ndarray

__all__ = ["load", "save", "savez"]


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
