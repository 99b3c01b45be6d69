"""MXNet's own format: a count, the arrays, and then their names if they have some.

The first number of each array says which of four versions it has. Version 0 has no such number,
and starts with the rank. Version 2 added sparse arrays; 3 added 0-d and empty ones.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import IO

import numpy as np

from ndengine.errors import DTypeError, FormatError, blame
from ndengine.formats.buffers import INDEX_ARRAYS, Buffer, Reader, sparse_buffer, write_values
from ndengine.storage import dtypes
from ndengine.storage.device import Device
from ndengine.storage.sparse import Sparse
from ndengine.storage.spec import MAX_NDIM, Shape

MAGIC = struct.pack("<Q", 0x112)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_STYPES = "default", "row_sparse", "csr"
_DTYPES = (
    "float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool", "int16", "uint16",
    "uint32", "uint64", "bfloat16",
)  # fmt: skip
_CPU = 1, 0


def _coded(reader: Reader, names: Sequence[str], what: str) -> str:
    (code,) = reader.numbers("i", what)
    if not 0 <= code < len(names):
        raise FormatError(f"it is damaged: {code} is not the code of {what}.")
    return names[code]


def _dtype(reader: Reader) -> dtypes.DType:
    return dtypes.as_dtype(_coded(reader, _DTYPES, "a dtype"))


def _sizes(reader: Reader, rank: int, layout: str) -> Shape:
    if not 0 <= rank <= MAX_NDIM:
        raise FormatError(f"it is damaged: an array cannot have {rank} axes.")
    return reader.numbers(f"{rank}{layout}", "a shape")


def _shape(reader: Reader) -> Shape:
    (rank,) = reader.numbers("i", "a shape")
    return (-1,) if rank == -1 else _sizes(reader, rank, "q")


def _read_array(reader: Reader) -> Buffer:
    (version,) = reader.numbers("I", "an array")
    stype = _coded(reader, _STYPES, "a storage type") if version in (_V2, _V3) else "default"
    stored = () if stype == "default" else _shape(reader)
    shape = _shape(reader) if version in (_V1, _V2, _V3) else _sizes(reader, version, "I")
    if -1 in shape if version == _V3 else not shape:  # an array that never had a shape
        return np.empty(0, dtypes.FLOAT32)
    reader.numbers("ii", "a device")
    dtype = _dtype(reader)
    if stype == "default":
        return reader.array(shape, dtype)
    forms = {name: (_dtype(reader), _shape(reader)) for name in INDEX_ARRAYS[stype]}
    # MXNet may write the stored shape before it knows the count, but not that of the indices.
    data = reader.array((*forms["indices"][1][:1], *stored[1:]), dtype)
    indices = {name: reader.array(size, kind) for name, (kind, size) in forms.items()}
    return sparse_buffer(stype, shape, data, **indices)


def read(reader: Reader) -> list[Buffer] | dict[str, Buffer]:
    """The arrays of a file that starts with `MAGIC`."""
    count = reader.numbers("QQQ", "the header")[2]
    reader.require(4 * count, f"a list of {count:,} arrays")
    arrays = []
    for k in range(count):
        try:
            arrays.append(_read_array(reader))
        except ValueError as error:
            raise blame(f"array {k + 1} of {count}", error) from None
    (named,) = reader.numbers("Q", "the count of names")
    if named not in (0, count):
        raise FormatError(f"it is damaged: it has {count} arrays and {named} names.")
    names = [reader.take(reader.numbers("Q", "a name")[0], "a name").decode() for _ in range(named)]
    reader.finish()
    if len(set(names)) < named:
        raise FormatError("it is damaged: two arrays have the same name.")
    return dict(zip(names, arrays, strict=True)) if named else arrays


def _packed_shape(shape: Shape) -> bytes:
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def _packed_dtype(dtype: dtypes.DType) -> bytes:
    if dtype.name not in _DTYPES:
        raise DTypeError(f"MXNet's list format has no {dtype}. Use `npx.savez`.")
    return struct.pack("<i", _DTYPES.index(dtype.name))


def write(
    stream: IO[bytes],
    arrays: Sequence[Buffer],
    names: Sequence[str],
    numpy_shapes: bool,
    devices: Sequence[Device] = (),
) -> None:
    """Write version 2; or, for `numpy_shapes` and for arrays that need those, version 3."""
    dense = [x for x in arrays if not isinstance(x, Sparse)]
    # MXNet reads only one version at a time, and sparse arrays only in version 2.
    needed = any(not x.ndim or not x.size for x in dense)
    version = _V3 if needed or (numpy_shapes and len(dense) == len(arrays)) else _V2
    stream.write(MAGIC + struct.pack("<QQ", 0, len(arrays)))
    for x, device in itertools.zip_longest(arrays, devices):
        place = (device.device_typeid, device.device_id) if device and device.is_gpu else _CPU
        if isinstance(x, Sparse):
            header = struct.pack("<Ii", _V2, _STYPES.index(x.stype)) + _packed_shape(x.data.shape)
            parts = [x.data, *(getattr(x, name) for name in INDEX_ARRAYS[x.stype])]
        else:
            header, parts = struct.pack("<Ii", version, 0), [x]
        header += _packed_shape(x.shape) + struct.pack("<ii", *place) + _packed_dtype(x.dtype)
        header += b"".join(_packed_dtype(p.dtype) + _packed_shape(p.shape) for p in parts[1:])
        stream.write(header)
        for part in parts:
            write_values(stream, part)
    stream.write(struct.pack("<Q", len(names)))
    for name in map(str.encode, names):
        stream.write(struct.pack("<Q", len(name)) + name)
