"""Load and save arrays: tell the formats apart, and go between handles and raw buffers."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from ndengine.core.conversion import buffer_on_host
from ndengine.errors import ArgumentError, DTypeError, FormatError, blame
from ndengine.formats import ndarray_list, numpy_files
from ndengine.formats.atomic import FileName, replacing
from ndengine.formats.buffers import Buffer, Reader
from ndengine.ndarray import CLASS_FOR_STORAGE, NDArray, wrap
from ndengine.storage import dtypes
from ndengine.storage.device import cpu
from ndengine.storage.sparse import Sparse
from ndengine.storage.spec import Spec

#: The name of a file, or one that is open in binary mode.
File = FileName | IO[bytes]

#: How the files start that are most often mistaken for one of arrays, and what to say of each.
_MISTAKES = {
    rb"\Z": "it is empty.",
    rb"version https://git-lfs": "it is a Git LFS pointer. Fetch the file with `git lfs pull`.",
    rb"(\xef\xbb\xbf)?\s*<": "it is an HTML or XML page. Download the file itself.",
    rb"\x80[\x02-\x05]": "it is a pickle, as are old PyTorch checkpoints and MXNet's trainer"
    " states. Reading one can run code, so ndengine never does.",
    rb"(\xef\xbb\xbf)?\s*\{": "it is JSON. If it is a graph, open it with `sym.load`.",
    rb"\x1f\x8b": "it is compressed with gzip. Unpack it first.",
    rb"\x89HDF": "it is an HDF5 file.",
}
_SAFETENSORS_KINDS = {
    "BOOL": "bool", "I": "int", "U": "uint", "F": "float", "BF": "bfloat", "C": "complex",
}  # fmt: skip
#: How many bytes tell the formats apart.
START = 64


def format_of(start: bytes) -> str | None:
    """The format of arrays that a file with these first bytes has, if any."""
    # Safetensors starts with the length of its header, which can look like any magic number.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if start.startswith(ndarray_list.MAGIC):
        return "list"
    if start.startswith(numpy_files.ZIP_MAGICS):
        return "npz"
    return "npy" if start.startswith(numpy_files.NPY_MAGIC) else None


def _safetensors_dtype(code: str) -> dtypes.DType:
    kind, bits = re.findall(r"(\D*)(.*)", code)[0]
    return dtypes.as_dtype(_SAFETENSORS_KINDS.get(kind, kind) + bits)


def _distinct(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise FormatError("it is damaged: two arrays have the same name.")


def _skip_header(reader: Reader) -> None:
    """Pass a safetensors header. The library has checked it, except for repeated names."""
    header = reader.take(reader.numbers("Q", "the header")[0], "the header")
    json.loads(header, object_pairs_hook=_distinct)


def _read_safetensors(reader: Reader, file: File) -> dict[str, Buffer]:
    import safetensors

    try:
        if not isinstance(file, str | os.PathLike):
            contents = reader.take(reader.left, "its contents")
            whole = safetensors.deserialize(contents)  # type: ignore[no-untyped-call]
            _skip_header(Reader(io.BytesIO(contents), len(contents)))
            return {
                name: Reader(io.BytesIO(x["data"]), len(x["data"])).array(
                    x["shape"], _safetensors_dtype(x["dtype"])
                )
                for name, x in whole
            }
        with safetensors.safe_open(file, "numpy", backend="pread") as opened:
            entries = {name: opened.get_slice(name) for name in opened.offset_keys()}
            # The library has checked that the arrays follow the header with no gaps. Reading them
            # into our own buffers is ten times as quick as having it make them.
            _skip_header(reader)
            return {
                name: reader.array(x.get_shape(), _safetensors_dtype(x.get_dtype()))
                for name, x in entries.items()
            }
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is a safetensors file, but cut short or damaged: {error}") from None


def _read(stream: IO[bytes], file: File) -> Any:
    if not stream.seekable():
        stream = file = io.BytesIO(stream.read())
    origin, start = stream.tell(), stream.read(START)
    reader = Reader(stream, stream.seek(0, os.SEEK_END) - origin)
    stream.seek(origin)
    match format_of(start):
        case "list":
            return ndarray_list.read(reader)
        case "npy":
            return numpy_files.read_npy(reader)
        case "npz":
            return numpy_files.read_npz(reader)
        case "safetensors":
            return _read_safetensors(reader, file)
    causes = (cause for pattern, cause in _MISTAKES.items() if re.match(pattern, start))
    raise FormatError(next(causes, f"it is not a file of arrays: it starts {start[:16]!r}."))


def _handle(buffer: Buffer, cls: type[NDArray]) -> NDArray:
    if isinstance(buffer, Sparse):
        spec = Spec(buffer.shape, buffer.dtype, cpu(), stype=buffer.stype)
        return wrap(CLASS_FOR_STORAGE[buffer.stype], buffer, spec)
    return wrap(cls, buffer, Spec(buffer.shape, buffer.dtype, cpu()))


def label(caller: str, file: File) -> str:
    """What a message about this file starts with."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return caller if name is None else f"{caller}: {name}"


def load(caller: str, file: File, cls: type[NDArray]) -> Any:
    """The array, list of arrays or dict of arrays in a file of any format, on the CPU."""
    if not (isinstance(file, str | os.PathLike) or hasattr(file, "readinto")):
        raise DTypeError(f"{caller}: expected a name or a binary file, got {type(file).__name__}.")
    try:
        if isinstance(file, str | os.PathLike):
            with open(file, "rb") as stream:
                found = _read(stream, file)
        else:
            found = _read(file, file)
    except UnicodeDecodeError as error:
        cause = FormatError(f"it is damaged: a name is not UTF-8 ({error}).")
        raise blame(label(caller, file), cause) from None
    except (OSError, ValueError, TypeError, MemoryError) as error:
        raise blame(label(caller, file), error) from None
    if isinstance(found, dict):
        return {name: _handle(x, cls) for name, x in found.items()}
    return [_handle(x, cls) for x in found] if isinstance(found, list) else _handle(found, cls)


def load_named(caller: str, file: File, cls: type[NDArray]) -> dict[str, Any]:
    """`load`, for a file whose arrays must have names."""
    found = load(caller, file, cls)
    if isinstance(found, NDArray) or (isinstance(found, list) and found):
        raise FormatError(f"{label(caller, file)}: its arrays have no names.")
    return found or {}


def _buffer(x: Any) -> Buffer:
    """The memory of an array once its values are there, which is no copy unless it is on a GPU."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x, dtypes.as_dtype(x.dtype))
    if not isinstance(x, NDArray):
        raise DTypeError(f"only arrays can be saved, not a {type(x).__name__}.")
    buffer = buffer_on_host(x)
    return buffer.validate() if isinstance(buffer, Sparse) else buffer


def _named_buffers(arrays: Mapping[str, Any]) -> dict[str, Buffer]:
    if others := [name for name in arrays if not isinstance(name, str)]:
        raise DTypeError(f"the names of arrays must be strings, unlike {others[0]!r}.")
    return {name: _buffer(x) for name, x in arrays.items()}


def numbered(args: Sequence[Any], kwds: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `savez`, all with names."""
    first = {f"arr_{k}": x for k, x in enumerate(args)}
    if taken := sorted(first.keys() & kwds.keys()):
        raise ArgumentError(f"savez: {taken} are the names of arrays given by position.")
    return {**first, **kwds}


def _write_safetensors(draft: FileName, arrays: Any) -> None:
    import safetensors.numpy

    if not isinstance(arrays, dict) or any(isinstance(x, Sparse) for x in arrays.values()):
        raise ArgumentError("safetensors holds only dense arrays with names.")
    if "__metadata__" in arrays:
        raise ArgumentError("safetensors keeps the name '__metadata__' for itself.")
    try:
        dense = {name: np.require(x, requirements="C") for name, x in arrays.items()}
        safetensors.numpy.save_file(dense, draft)
    except safetensors.SafetensorError as error:
        raise (OSError if "I/O" in str(error) else ValueError)(str(error)) from None


def _write(stream: IO[bytes], buffers: Any, format: str, *list_options: Any) -> None:
    if format == "npz":
        numpy_files.write_npz(stream, buffers)
    elif format == "npy":
        numpy_files.write_npy(stream, buffers[0])
    elif isinstance(buffers, dict):
        ndarray_list.write(stream, [*buffers.values()], [*buffers], *list_options)
    else:
        ndarray_list.write(stream, buffers, [], *list_options)


def save(
    caller: str,
    file: File,
    data: Any,
    format: str,
    numpy_shapes: bool = False,
    *,
    with_devices: bool = False,
) -> None:
    """Write an array, a list or a dict as "list", "npy" or "npz".

    A name that ends in ".safetensors" chooses that format instead. `with_devices` has a list record
    which GPU each array is on, and not the CPU for all.
    """
    try:
        if isinstance(data, Mapping):
            buffers: Any = _named_buffers(data)
            data = list(data.values())
        else:
            data = data if isinstance(data, list | tuple) else [data]
            buffers = list(map(_buffer, data))
        devices = [x.device if with_devices and isinstance(x, NDArray) else cpu() for x in data]
        if hasattr(file, "write"):
            return _write(file, buffers, format, numpy_shapes, devices)  # type: ignore[arg-type]
        with replacing(caller, file) as draft:
            if os.fspath(file).endswith(".safetensors"):
                return _write_safetensors(draft, buffers)
            with draft.open("wb") as stream:
                _write(stream, buffers, format, numpy_shapes, devices)
    except (ValueError, TypeError) as error:
        raise blame(label(caller, file), error) from None
