"""Saving and loading `nd` arrays."""

from __future__ import annotations

import io
from typing import Any

from ndengine.errors import DTypeError
from ndengine.formats import arrays
from ndengine.formats.arrays import File
from ndengine.nd.ndarray import NDArray
from ndengine.util import is_np_shape


def save(fname: File, data: Any) -> None:
    """Write an array, a list of arrays or a dict of arrays in MXNet's list format."""
    arrays.save("save", fname, data, "list", is_np_shape(), with_devices=True)


def _load(caller: str, file: File) -> Any:
    found = arrays.load(caller, file, NDArray)
    return found if isinstance(found, list | dict) else [found]


def load(fname: File) -> Any:
    """The list or the dict of arrays in a file of any format."""
    return _load("load", fname)


def load_frombuffer(buf: bytes | bytearray | memoryview) -> Any:
    """`load`, from the bytes of a file.

    >>> import io
    >>> from ndengine import nd
    >>> nd.save(file := io.BytesIO(), {"x": nd.ones(2)})
    >>> nd.load_frombuffer(file.getvalue())["x"].asnumpy()
    array([1., 1.], dtype=float32)
    """
    if not isinstance(buf, bytes | bytearray | memoryview):
        raise DTypeError(f"load_frombuffer: expected bytes, got {type(buf).__name__}.")
    return _load("load_frombuffer", io.BytesIO(buf))
