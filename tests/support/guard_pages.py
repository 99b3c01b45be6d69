"""Arrays that lie against unreadable pages, so that a kernel which strays ends the process."""

import contextlib
import ctypes
import functools
import math
import mmap
import sys
from unittest import mock

import numpy as np

import ndengine as mx
from ndengine.storage import pool


def guarded(shape, dtype, at_end=True):
    """An array that touches an unreadable page at its end, or at its start."""
    if sys.platform == "win32":
        return np.empty(shape, dtype)
    page, nbytes = mmap.PAGESIZE, math.prod(shape) * np.dtype(dtype).itemsize
    inner = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[page : page + inner] = 0x55
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert _libc().mprotect(address, ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, memory, page + (inner - nbytes) * at_end)


@functools.cache
def _libc():
    return ctypes.CDLL(None)


@contextlib.contextmanager
def guarded_pool(at_end):
    """Generated kernels, whose outputs and temporaries are all guarded."""

    def allocator(shape, dtype):
        return functools.partial(guarded, shape, dtype, at_end)

    with (
        mock.patch.object(pool, "allocator", allocator),
        mock.patch.object(pool, "empty", functools.partial(guarded, at_end=at_end)),
        mock.patch.object(pool, "new_bytes", lambda count: guarded((count,), np.uint8, at_end)),
        mock.patch.multiple(pool, SMALLEST=0, LARGE=0),
        mock.patch("ndengine.codegen.cpu.entry.MAX_STACK_BYTES", 0),
        mx.settings.override(kernels="generated"),
    ):
        yield


def laid_out(values, strides, at_end=True):
    """A guarded copy of `values` with these strides, in elements."""
    reaches = [max(size - 1, 0) * step for size, step in zip(values.shape, strides, strict=True)]
    memory = guarded((sum(map(abs, reaches)) + 1,), values.dtype, at_end)
    start = -sum(min(reach, 0) for reach in reaches) * values.itemsize
    steps = [step * values.itemsize for step in strides]
    array = np.ndarray(values.shape, values.dtype, memory, start, steps)
    array[...] = values
    return array
