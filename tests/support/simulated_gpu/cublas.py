"""The cuBLAS calls that ndengine makes, on raw addresses and by columns."""

import ctypes

import ml_dtypes
import numpy as np

from . import streams

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTED_IN = {68: np.float32, 77: np.float32, 70: np.float64}
_INVALID_VALUE = 7
_stream_of = {}
#: The dtype and the compute type of each product.
calls = []


def cublasCreate_v2(reference):
    reference._obj.value = len(_stream_of) + 1
    _stream_of[reference._obj.value] = 0


def cublasSetStream_v2(handle, stream):
    _stream_of[handle.value] = stream


def cublasSetMathMode(handle, mode):
    return 0 if mode in (0, 16) else _INVALID_VALUE


def cublasSetWorkspace_v2(handle, address, size):
    return 0 if address else _INVALID_VALUE


def _stack(address, code, lead, step, count, rows, cols):
    dtype = np.dtype(_DTYPES[code])
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    strides = [n * dtype.itemsize for n in (step, 1, lead)]
    return np.lib.stride_tricks.as_strided(
        first.view(f"u{dtype.itemsize}"), (count, rows, cols), strides
    ).view(dtype)


def cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, *rest):
    a, b, beta, c, (count, how, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    shapes = (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n), (m, n)
    if any(x[2] < max(1, shape[0]) for x, shape in zip((a, b, c), shapes, strict=True)):
        return _INVALID_VALUE
    wide = _COMPUTED_IN[how]
    number = np.ctypeslib.as_ctypes_type(wide)
    assert [number.from_address(x).value for x in (alpha, beta)] == [1, 0]
    calls.append((np.dtype(_DTYPES[a[1]]), how))

    def multiply():
        left, right, out = (
            _stack(*x, count, *shape) for x, shape in zip((a, b, c), shapes, strict=True)
        )
        left, right = left.mT if turn_a else left, right.mT if turn_b else right
        with np.errstate(all="ignore"):
            out[...] = left.astype(wide) @ right.astype(wide)

    streams.by_pointer[_stream_of[handle.value]].enqueue(multiply)
    return 0
