"""What the formats share: reading with a budget, and moving bytes into and out of buffers."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from ndengine.errors import FormatError
from ndengine.storage import pool
from ndengine.storage.dtypes import BOOL, INT64, DType
from ndengine.storage.pool import Array
from ndengine.storage.sparse import KINDS, Sparse
from ndengine.storage.spec import MAX_NDIM, Shape

Buffer = Array | Sparse
#: The index arrays of each sparse storage type, in the order of MXNet's list files.
INDEX_ARRAYS = {"row_sparse": ("indices",), "csr": ("indptr", "indices")}
#: A zip member copies what passes through it, so large arrays move in pieces that stay in cache.
_PIECE = 1 << 18


def checked_shape(shape: Sequence[int]) -> Shape:
    """A shape from a file, once it is known that an array could have it."""
    if len(shape) > MAX_NDIM or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 59:
        raise FormatError(f"it is damaged: no array has the shape {tuple(shape)!s:.100}.")
    return tuple(shape)


def _bytes_of(values: Array) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


class Reader:
    """Reads from a stream that has `left` more bytes, and refuses to plan for more than those."""

    def __init__(self, stream: Any, left: int) -> None:
        self.stream, self.left = stream, left

    def require(self, count: int, what: str) -> None:
        """Raise unless `count` bytes remain."""
        if count > self.left:
            raise FormatError(
                f"it is cut short or damaged: {what} needs {count:,} bytes,"
                f" but only {self.left:,} remain."
            )

    def _fill(self, space: memoryview) -> None:
        self.left -= len(space)
        while space:
            count = self.stream.readinto(space[:_PIECE])
            if not count:
                raise FormatError("it ends before the size that it declares.")
            space = space[count:]

    def take(self, count: int, what: str) -> bytes:
        """The next bytes."""
        self.require(count, what)
        space = bytearray(count)
        self._fill(memoryview(space))
        return bytes(space)

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        """The next little-endian integers, in a layout of `struct`."""
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), what))

    def array(self, shape: Sequence[int], dtype: DType) -> Array:
        """The next elements, read straight into a new buffer."""
        shape = checked_shape(shape)
        self.require(math.prod(shape) * dtype.itemsize, f"an array of {dtype} and shape {shape}")
        values = pool.empty(shape, dtype)
        self._fill(_bytes_of(values))
        if dtype == BOOL:  # kernels rely on true being exactly 1
            np.minimum(values.view(np.uint8), 1, out=values.view(np.uint8))
        return values

    def finish(self) -> None:
        """Raise unless everything has been read."""
        if self.left:
            raise FormatError(f"it is damaged: {self.left:,} bytes follow the end of its contents.")


def write_values(stream: IO[bytes], values: Array) -> None:
    """Write the elements in C order."""
    space = _bytes_of(np.ascontiguousarray(values))
    for start in range(0, len(space), _PIECE):
        stream.write(space[start : start + _PIECE])


def sparse_buffer(stype: str, shape: Sequence[int], data: Array, **indices: Array) -> Sparse:
    """A sparse buffer from the parts in a file, which are checked in full."""
    shape = checked_shape(shape)
    if not shape or (stype == "csr" and len(shape) != 2):
        raise FormatError(f"it is damaged: a {stype} array cannot have the shape {shape}.")
    if any(x.dtype.kind not in "iu" for x in indices.values()):
        raise FormatError(f"it is damaged: the indices of a {stype} array are not integers.")
    parts = {name: x.astype(INT64, copy=False) for name, x in indices.items()}
    if not data.size and not parts["indices"].size:  # MXNet gives such parts arbitrary shapes
        kind = KINDS[stype]
        data = data.reshape(0, *kind.entries_shape(shape)[1:])
    buffer = KINDS[stype](data=data, shape=shape, **parts)  # type: ignore[call-arg]
    return buffer.in_order().validate()
