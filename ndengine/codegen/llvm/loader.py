"""Load a compiled kernel without LLVM, which takes longer to import than a short script to run.

Kernels for x86-64 Linux need one kind of relocation, a 64-bit address. `image_of` does the rest of
the linking when a kernel is compiled. LLVM's own linker takes whatever this cannot.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import struct
from typing import Any

#: The bytes; for each address to fill in, its place, its library symbol or "", and what to add;
#: and where each function starts.
Image = tuple[bytes, list[tuple[int, str, int]], dict[str, int]]

_HEADER = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_X86_64, _ABSOLUTE_64 = 62, 1
_PROGRAM_DATA, _SYMBOLS, _RELOCATIONS = 1, 2, 4
_WRITABLE, _ALLOCATED = 1, 2


def image_of(code: bytes) -> Image | None:
    """An object file laid out in one block, or None if it needs a real linker."""
    if not code.startswith(_HEADER) or struct.unpack_from("<H", code, 18) != (_X86_64,):
        return None
    (table,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = [struct.unpack_from("<IIQQQQIIQQ", code, table + 64 * k) for k in range(count)]
    contents = [code[start : start + size] for _, _, _, _, start, size, *_ in sections]
    block, starts = bytearray(), {}
    for number, (_, kind, flags, *_, alignment, _) in enumerate(sections):
        if flags & _ALLOCATED:
            if kind != _PROGRAM_DATA or flags & _WRITABLE:
                return None
            block += bytes(-len(block) % max(alignment, 1))
            starts[number] = len(block)
            block += contents[number]
    (listing,) = (k for k, section in enumerate(sections) if section[1] == _SYMBOLS)
    names, symbols, functions = contents[sections[listing][6]], [], {}
    for start, _, _, section, value, _ in struct.iter_unpack("<IBBHQQ", contents[listing]):
        name = names[start : names.index(0, start)].decode()
        symbols.append(("", starts[section] + value) if section in starts else (name, 0))
        if section in starts and name.startswith("k"):
            functions[name] = starts[section] + value
    addresses = []
    for section, entries in zip(sections, contents, strict=True):
        if section[1] == _RELOCATIONS:
            for place, kind, symbol, addend in struct.iter_unpack("<QIIq", entries):
                if kind != _ABSOLUTE_64 or section[7] not in starts:
                    return None
                name, value = symbols[symbol]
                addresses.append((starts[section[7]] + place, name, value + addend))
    return bytes(block), addresses, functions


@functools.cache
def library_address(name: str) -> int:
    """Where a function of Python or of the C library is."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


@functools.cache
def _protect() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(library_address("mprotect"))


def load(image: Image) -> dict[str, int] | None:
    """Map an image, and give its functions' addresses; or None if this process lacks a symbol."""
    block, addresses, functions = image
    memory = mmap.mmap(-1, len(block), mmap.MAP_PRIVATE)
    memory[:] = block
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    try:
        for place, name, addend in addresses:
            address = (library_address(name) if name else start) + addend
            struct.pack_into("<Q", memory, place, address)
    except AttributeError:
        return None
    if _protect()(start, len(block), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # threads run it until the process ends
    return {name: start + offset for name, offset in functions.items()}
