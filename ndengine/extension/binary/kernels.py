"""Run a library's kernels. The arguments of a call are laid out once for each signature."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.extension.binary.calls import (
    NULL,
    Library,
    LibraryCall,
    Pointer,
    address_of,
    callback_errors,
    lock,
    shape_tables,
    strings,
    table,
    type_code,
)
from ndengine.extension.operators import Context
from ndengine.graph.infer.types import STORAGE_CODES
from ndengine.storage import pool, random
from ndengine.storage.device import Device
from ndengine.storage.dtypes import UINT8
from ndengine.storage.sparse import CSR, Sparse

#: An array's data pointer follows its object header; see `codegen.cpu.runtime`.
_DATA = object.__basicsize__
_word_at = c_void_p.from_address
#: A library may cache on a tensor's version. No two calls get the same, so it is never misled.
versions = itertools.count(1)

#: The workspace and the outputs of the call in progress.
_workspace: list[Any] = []
_outputs: list[Any] = []


def data_address(array: Any) -> int | None:
    """Where the elements of a NumPy array start."""
    return _word_at(id(array) + _DATA).value


def _allocate_workspace(cookie: int, size: int) -> int | None:
    try:
        _workspace.append(pool.empty((size,), UINT8))
    except Exception as error:
        callback_errors.append(error)
        return None
    return data_address(_workspace[-1])


def _allocate_sparse(
    cookie: int, index: int, entries: int, rows: int, data: Any, indices: Any, indptr: Any
) -> None:
    try:
        output = _outputs[index]
        _workspace.append(dict(vars(output)))  # the library may still hold an earlier allocation
        Context.allocate(output, entries)
        data[0], indices[0] = data_address(output.data), data_address(output.indices)
        if rows:
            output.indptr = np.zeros(rows, np.int64)
            indptr[0] = data_address(output.indptr)
    except Exception as error:
        callback_errors.append(ArgumentError(f"it cannot allocate output {index}: {error}"))


_WORKSPACE = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int)(_allocate_workspace)
_SPARSE = ctypes.CFUNCTYPE(None, c_void_p, *[c_int] * 3, *[POINTER(c_void_p)] * 3)(_allocate_sparse)


class _Engines:
    """The 1024 `std::mt19937` that kernels draw from. Each is 624 words and a position."""

    def __init__(self) -> None:
        self.words = np.empty((1024, 625), np.uint64)
        self.seed: list[int] | None = None

    def reseed(self) -> None:
        """Give them the states that MXNet would, for the latest seed."""
        self.seed, source = random.latest, np.random.RandomState(0)
        for k, engine in enumerate(self.words):
            source.seed((127 * self.seed[0] + k) % 2**32)
            # After one draw the words are twisted, so position 0 is valid in every C++ library.
            source.bytes(4)
            engine[:624], engine[624] = source.get_state()[1], 0  # type: ignore[index]


_engines = _Engines()


class _Tensors:
    """The tables that describe the inputs, or the outputs, of a call."""

    def __init__(self, buffers: Sequence[Any], device: Device) -> None:
        count = self.count = len(buffers)
        self.data, self.indices, self.indptr = ((c_void_p * count)() for _ in range(3))
        self.entries, self.rows = (c_int64 * count)(), (c_int64 * count)()
        self.versions = (c_size_t * count)()
        self.stypes = table(
            c_int, (STORAGE_CODES.index(getattr(x, "stype", "default")) for x in buffers)
        )
        self.arguments = (
            *shape_tables(c_int64, [x.shape for x in buffers]),
            self.data,
            table(c_int, (type_code(x.dtype) for x in buffers)),
            self.versions,
            strings(["cpu"] * count),
            table(c_int, [device.device_id] * count),
            count,
        )

    def point_at(self, buffers: Sequence[Any], version: int) -> None:
        for k, x in enumerate(buffers):
            self.versions[k] = version
            if isinstance(x, Sparse):
                parts = [x.data, x.indices, x.indptr] if isinstance(x, CSR) else [x.data, x.indices]
                parts = [np.ascontiguousarray(part) for part in parts]
                _workspace.append(parts)
                x, self.entries[k] = parts[0], len(parts[1])
                self.indices[k] = data_address(parts[1])
                if len(parts) == 3:
                    self.indptr[k], self.rows[k] = data_address(parts[2]), len(parts[2])
            self.data[k] = _word_at(id(x) + _DATA).value


class LibraryKernel:
    """A call of `entry` for operands like these. `first` are the arguments before the tensors."""

    def __init__(
        self,
        library: Library,
        entry: str,
        first: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        device: Device,
    ) -> None:
        self.inputs, self.outputs = sides = _Tensors(inputs, device), _Tensors(outputs, device)
        fields = "stypes", "indices", "indptr", "entries", "rows"
        self.call = LibraryCall(
            library, entry, *first, *self.inputs.arguments, *self.outputs.arguments,
            Pointer(address_of(_WORKSPACE)), NULL, NULL, NULL, NULL,
            Pointer(address_of(_SPARSE)), NULL,
            *(getattr(side, field) for field in fields for side in sides),
            Pointer(_engines.words.ctypes.data), NULL,
        )  # fmt: skip

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Any], state: int = 0) -> None:
        with lock:
            if _engines.seed is not random.latest:
                _engines.reseed()
            version = next(versions)
            try:
                self.inputs.point_at(inputs, version)
                self.outputs.point_at(outputs, version)
                _outputs[:] = outputs
                if state:
                    self.call.words[2] = state
                self.call()
            finally:
                _workspace.clear()
                _outputs.clear()
