"""NumPy's npy and npz, with MXNet's additions: bfloat16, and a folder for each sparse array.

NumPy's reader does not serve. It refuses MXNet's name for bfloat16 and the header of a folder's
"format.npy", and it allocates whatever a header asks for.
"""

from __future__ import annotations

import functools
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO

import numpy as np

from ndengine.errors import ArgumentError, FormatError, blame
from ndengine.formats.buffers import INDEX_ARRAYS, Buffer, Reader, sparse_buffer, write_values
from ndengine.storage import dtypes
from ndengine.storage.pool import Array
from ndengine.storage.sparse import Sparse

NPY_MAGIC, ZIP_MAGICS = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
_BFLOAT16 = "<b2"
_FIELDS = (
    r"""descr['"]\s*:\s*['"]([<>|=]?[biufc]\d\d?)['"]""",
    r"""fortran_order['"]\s*:\s*(True|False)""",
    r"""shape['"]\s*:\s*\(([\d,L ]{0,1500})\)""",
)
_SAME_NAME = "it is damaged: two arrays have the same name."
#: The closing records of a zip archive, with the longest comment, fit in this many bytes.
_LONGEST_ENDING = 2**16 + 128
#: The most that each method of compression can expand its bytes.
_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def _header(reader: Reader) -> str:
    start = reader.take(8, "the header")
    if not start.startswith(NPY_MAGIC) or start[6] not in (1, 2, 3):
        raise FormatError(f"it is not in the npy format: it starts {start!r}.")
    (length,) = reader.numbers("H" if start[6] == 1 else "I", "the header")
    return reader.take(length, "the header").decode("latin-1")


def read_npy(reader: Reader) -> Array:
    """The array in an npy file."""
    header = _header(reader)
    fields = [match[1] for pattern in _FIELDS if (match := re.search(pattern, header))]
    if len(fields) < len(_FIELDS):
        raise FormatError(
            "it does not hold an array of numbers, and pickled objects are never read."
            f" Its header is {header.strip()!r:.120}."
        )
    code, fortran, sizes = fields
    dtype = dtypes.as_dtype("bfloat16" if code == _BFLOAT16 else code)
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    values = reader.array(shape[::-1] if fortran == "True" else shape, dtype)
    reader.finish()
    if code.startswith(">"):
        values.byteswap(inplace=True)
    return values.T.copy() if fortran == "True" else values


def write_npy(stream: IO[bytes], values: Array) -> None:
    """Write one array."""
    code = _BFLOAT16 if dtypes.is_bfloat16(values.dtype) else values.dtype.str
    header = {"descr": code, "fortran_order": False, "shape": values.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    write_values(stream, values)


def _check_members(members: list[zipfile.ZipInfo], size: int) -> None:
    names = [member.filename for member in members]
    if any(name.endswith("data.pkl") for name in names):
        raise FormatError(
            "it is a PyTorch checkpoint, which is a pickle. Save it as safetensors instead."
        )
    if others := [name for name in names if not name.endswith(".npy")]:
        raise FormatError(f"it is a zip archive, but not of arrays: it holds {others[0]!r:.80}.")
    if len(set(names)) < len(names):
        raise FormatError(_SAME_NAME)
    if sum(member.compress_size for member in members) > size:
        raise FormatError(f"it is damaged: it declares more than its own {size:,} bytes.")
    for member in members:
        if not 0 <= member.header_offset < size:
            raise FormatError(f"it is damaged: {member.filename!r:.80} lies outside it.")
        if member.compress_type not in _EXPANSION or member.flag_bits & 1:
            raise FormatError("it is encrypted, or compressed by a method other than deflate.")
        if member.file_size > member.compress_size * _EXPANSION[member.compress_type]:
            raise FormatError(
                f"it is damaged: {member.filename!r:.80} declares {member.file_size:,} bytes,"
                f" but has {member.compress_size:,}."
            )


def _declared_count(stream: IO[bytes]) -> int:
    """How many members the last record of an archive promises. `zipfile` never compares them."""
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _LONGEST_ENDING))
    before, _, record = stream.read().rpartition(ZIP_MAGICS[1])
    if before[-20:-16] == b"PK\x06\x07":  # Zip64 has a wider count, in a record before this one
        return int.from_bytes(before.rpartition(b"PK\x06\x06")[2][28:36], "little")
    return int.from_bytes(record[6:8], "little")


def _sparse_members(prefix: str, stype: str) -> dict[str, str]:
    return {part: prefix + part for part in ("data", *INDEX_ARRAYS[stype], "shape", "format")}


def _read_members(archive: zipfile.ZipFile, size: int) -> dict[str, Buffer]:
    # An entry for a folder is empty.
    listed = [x for x in archive.infolist() if x.file_size or not x.filename.endswith("/")]
    _check_members(listed, size)
    members = {member.filename.removesuffix(".npy"): member for member in listed}

    def dense(name: str) -> Array:
        try:
            with archive.open(members[name]) as stream:
                return read_npy(Reader(stream, members[name].file_size))
        except (ValueError, TypeError) as error:
            raise blame(repr(name), error) from None

    @functools.cache
    def stype_of(prefix: str) -> str | None:
        """The storage type of the array in a folder; or, as SciPy saves one, in the whole file."""
        if (member := members.get(f"{prefix}format")) is None:
            return None
        with archive.open(member) as stream:
            reader = Reader(stream, member.file_size)
            if not re.search(r"[<|][SsU]\d", _header(reader)):  # it holds no text
                return None
            text = reader.take(min(reader.left, 64), "a storage type").decode("latin-1")
        if (stype := text.replace("\0", "")) in ("bsr", "coo", "csc", "dia"):
            raise FormatError(f"it holds a SciPy matrix in {stype} form. Save `matrix.tocsr()`.")
        whole = stype in INDEX_ARRAYS and members.keys() >= {
            *_sparse_members(prefix, stype).values()
        }
        return stype if whole else None

    arrays: dict[str, Buffer] = {}
    taken = {"_is_array"} if stype_of("") else set()  # SciPy's note of the class
    for name in members:
        folder, slash, part = name.rpartition("/")
        if name in taken:
            continue
        if (stype := stype_of(folder + slash)) is None or part not in _sparse_members("", stype):
            arrays[name] = dense(name)
            continue
        names = _sparse_members(folder + slash, stype)
        if folder in members or folder in arrays:
            raise FormatError(_SAME_NAME)
        taken.update(names.values())
        parts = {part: dense(member) for part, member in names.items() if part != "format"}
        shape = parts.pop("shape")
        if shape.ndim != 1 or shape.dtype.kind not in "iu":
            raise FormatError(f"it is damaged: the shape of {folder!r} is not a list of integers.")
        arrays[folder] = sparse_buffer(stype, shape.tolist(), **parts)
    return arrays


def read_npz(reader: Reader) -> dict[str, Buffer]:
    """The arrays in an npz file, in the order in which they were saved."""
    try:
        with zipfile.ZipFile(reader.stream) as archive:
            if (found := len(archive.infolist())) != (count := _declared_count(reader.stream)):
                raise FormatError(f"it is damaged: its directory lists {found} of {count} members.")
            return _read_members(archive, reader.left)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError) as error:
        raise FormatError(f"it is a zip archive that is cut short or damaged: {error}") from None


def write_npz(stream: IO[bytes], arrays: Mapping[str, Buffer]) -> None:
    """Write named arrays, without compression."""
    members: list[tuple[str, Array]] = []
    for name, x in arrays.items():
        if isinstance(x, Sparse):
            known = {"shape": np.array(x.shape, dtypes.INT64), "format": np.array(x.stype, "S")}
            for part, member in _sparse_members(f"{name}/", x.stype).items():
                members.append((member, known[part] if part in known else getattr(x, part)))
        else:
            members.append((name, x))
    if len(dict(members)) < len(members) or any("\0" in name for name in arrays):
        raise ArgumentError("a name has a NUL in it, or is also that of a part of a sparse array.")
    if long := [name for name, _ in members if len(f"{name}.npy".encode()) >> 16]:
        raise ArgumentError(f"the name {long[0]!r:.40}... is too long for a zip archive.")
    with zipfile.ZipFile(stream, "w") as archive:
        for name, values in members:
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.file_size = values.nbytes  # from which it decides whether to use Zip64
            with archive.open(entry, "w") as inner:
                write_npy(inner, values)
