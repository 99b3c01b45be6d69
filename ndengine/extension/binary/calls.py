"""`Library`: the entry points of one library, and the C forms of what they take."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any

from ndengine.errors import ArgumentError, DTypeError, MXNetError
from ndengine.extension.binary import guard
from ndengine.ops.classic import TYPE_CODES
from ndengine.storage import dtypes

#: Libraries keep their messages and share their random states without a lock of their own.
lock = threading.RLock()
#: What callbacks have raised during the call in progress. C code cannot be told.
callback_errors: list[BaseException] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

_DTYPES = TYPE_CODES[:7]
_REQUIRED = (
    "initialize", "_msgSize", "_msgGet", "_opRegSize", "_opRegGet", "_opCallFree",
    "_opCallFCompute", "_partRegSize", "_passRegSize",
)  # fmt: skip


def type_code(dtype: Any) -> int:
    """The library's number for a dtype; -1 for None."""
    if dtype is not None and dtype.name not in _DTYPES:
        raise DTypeError(f"a library's arrays cannot be {dtype}, only {', '.join(_DTYPES)}.")
    return -1 if dtype is None else _DTYPES.index(dtype.name)


def dtype_of(code: int) -> Any:
    """Undo `type_code`."""
    if not -1 <= code < len(_DTYPES):
        raise DTypeError(f"the library gave {code}, which is not the number of a dtype.")
    return None if code < 0 else dtypes.as_dtype(_DTYPES[code])


def table(kind: Any, values: Iterable[Any]) -> Any:
    """A C array."""
    values = list(values)
    return (kind * len(values))(*values)


def strings(texts: Iterable[str]) -> Any:
    """A C array of strings."""
    return table(c_char_p, (text.encode() for text in texts))


def pairs(texts: Mapping[str, str]) -> tuple[Any, Any, int]:
    """Attributes or options: their keys, their values, and how many there are."""
    return strings(texts), strings(texts.values()), len(texts)


def shape_tables(kind: Any, shapes: Sequence[Sequence[int]]) -> tuple[Any, Any]:
    """A C array of shapes whose sizes are of this kind, and one of their ranks."""
    if kind is not c_int64 and any(size >> 32 for shape in shapes for size in shape):
        raise ArgumentError(f"a library takes no size of 2**32 or more; got {list(shapes)}.")
    rows = table(ctypes.POINTER(kind), (table(kind, shape) for shape in shapes))
    return rows, table(c_int, map(len, shapes))


def read(kind: Any, address: int | None, count: int) -> list[Any]:
    """The elements of a C array."""
    return list((kind * count).from_address(address)) if address else []


def text_at(address: int | None) -> str:
    """A C string."""
    return ctypes.string_at(address).decode(errors="replace") if address else ""


def address_of(function: Any) -> int:
    """Where a C function is."""
    return ctypes.cast(function, c_void_p).value or 0


class Pointer(int):
    """An address. A plain int is passed as a C int."""


NULL = Pointer(0)


class LibraryCall:
    """A call of an entry point that can be made many times. It keeps its arguments alive.

    An argument is an int, a `Pointer`, a ctypes object (passed by address) or a string.
    """

    def __init__(self, library: Library, name: str, *arguments: Any, void: bool = False) -> None:
        self.library, self.void = library, void
        self.held = [
            ctypes.create_string_buffer(x.encode()) if isinstance(x, str) else x for x in arguments
        ]
        values = (x if isinstance(x, int) else ctypes.addressof(x) for x in self.held)
        self.words = table(c_int64, (library.address(name), *values))
        kinds = "".join("i" if type(x) is int else "p" for x in arguments)
        self._guard, self._start = guard.guard(kinds, library.runtime), ctypes.addressof(self.words)

    def __call__(self) -> int:
        """The status, which is not 0 unless the entry point is `void`. Hold the lock."""
        status = self._guard(self._start)
        if callback_errors:
            error = callback_errors[0]
            callback_errors.clear()
            raise error
        if status == guard.THREW:
            raise self.library.failure(f"the library threw a C++ exception: {guard.thrown[0]}")
        if not status and not self.void:
            raise self.library.failure("the library reported a failure")
        return status


class Library:
    """An open library. It is never closed."""

    def __init__(self, path: str) -> None:
        self._handle = ctypes.CDLL(path, mode=os.RTLD_LOCAL | os.RTLD_LAZY)
        self._messages_seen = 0
        self.version = ctypes.CFUNCTYPE(c_int)(self.address("_opVersion"))()
        if self.version not in (10, 11):
            raise ArgumentError(
                f"it was built against version {self.version} of lib_api.h, not 10 or 11."
            )
        for name in _REQUIRED:
            self.address(name)
        # A library that has its runtime linked in may hide it.
        shown = all(hasattr(self._handle, name) for name in guard.RUNTIME)
        runtime = self._handle if shown else ctypes.CDLL("libstdc++.so.6")
        self.runtime = tuple(address_of(runtime[name]) for name in guard.RUNTIME)
        self.free = ctypes.CFUNCTYPE(None, c_void_p)(self.address("_opCallFree"))

    def address(self, name: str) -> int:
        """Where an entry point is."""
        try:
            return address_of(getattr(self._handle, name))
        except AttributeError:
            raise ArgumentError(
                f"it is not an extension library for MXNet, as it has no function {name}."
            ) from None

    def call(self, name: str, *arguments: Any) -> None:
        """Call an entry point that reports success or failure."""
        with lock:
            LibraryCall(self, name, *arguments)()

    def ask(self, name: str, *arguments: Any) -> int:
        """Call an entry point that returns a number, or nothing."""
        with lock:
            return LibraryCall(self, name, *arguments, void=True)()

    def take(self, kind: Any, address: int | None, count: int) -> list[Any]:
        """The elements of an array that the library has allocated for us, which is then freed."""
        values = read(kind, address, count)
        self.free(address)
        return values

    def take_text(self, address: int | None) -> str:
        """Like `take`, for a string."""
        text = text_at(address)
        self.free(address)
        return text

    def failure(self, summary: str) -> MXNetError:
        """An error with the messages that the library has left since the last one."""
        first, self._messages_seen = self._messages_seen, self.ask("_msgSize")
        lines = []
        for k in range(first, self._messages_seen):
            self.ask("_msgGet", k, text := c_void_p())
            lines.append(text_at(text.value).strip())
        return MXNetError("\n".join([f"{summary}{':' if lines else '.'}", *lines]))
