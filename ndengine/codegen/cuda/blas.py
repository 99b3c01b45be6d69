"""Matrix products through cuBLAS.

CuPy refuses its own cuBLAS calls while a graph is being recorded, so the library is called
directly, through handles that each keep one stream and one workspace for good.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.codegen.cpu.tiling import Axis, Memory, Operand, merged
from ndengine.codegen.cuda import tiling
from ndengine.codegen.cuda.launches import Enqueue, Launch, Locate
from ndengine.errors import MXNetError
from ndengine.storage import dtypes
from ndengine.storage import gpu as gpus
from ndengine.storage.gpu import Gpu
from ndengine.storage.spec import Spec

#: cuBLAS's numbers for dtypes, and for ways to compute: in float32, in float64, and with TF32.
_DTYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_FLOAT32, _FLOAT64, _TF32 = 68, 70, 77
_ANY_ALGORITHM = -1
#: The math mode that keeps the partial sums of 16-bit products in float32.
_FULL_PRECISION_SUMS = 16
#: What NVIDIA recommends for its largest chips.
_WORKSPACE_BYTES = 32 << 20
#: Sizes and leading dimensions are C ints.
_LARGEST = 2**31 - 1
#: More separate calls than this cost more than making the operands contiguous.
_MOST_CALLS = 4

_MATRIX = c_void_p, c_int, c_int, c_longlong
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (
        c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, *[c_int] * 3,
    ),
}  # fmt: skip


@functools.cache
def _library() -> Any:
    found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
    library = ctypes.CDLL(found.abs_path)
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise MXNetError(f"{name} failed with status {status}.")


@functools.cache
def _handles(gpu: Gpu) -> tuple[dict[int, c_void_p], Any]:
    """A handle for each stream that products are launched on, and the workspace that they share."""
    handles, workspace = {}, gpus.cupy().empty(_WORKSPACE_BYTES, np.uint8)
    for stream in (gpu.compute, gpu.recording):
        handle = handles[stream.ptr] = c_void_p()
        _call("cublasCreate_v2", ctypes.byref(handle))
        _call("cublasSetMathMode", handle, _FULL_PRECISION_SUMS)
        _call("cublasSetStream_v2", handle, stream.ptr)
        _call("cublasSetWorkspace_v2", handle, workspace.data.ptr, _WORKSPACE_BYTES)
    return handles, workspace


def _layout(x: Operand) -> tuple[bool, int] | None:
    """Whether a matrix is stored by columns, and its leading dimension; None if it has none."""
    sizes, steps = x.shape[-2:], x.spread(x.shape)[-2:]
    for by_columns in (False, True):
        (lines, length), (lead, step) = (p[::-1] if by_columns else p for p in (sizes, steps))
        lead = length if lines == 1 else lead
        if (length == 1 or step == 1) and length <= lead <= _LARGEST:
            return by_columns, lead
    return None


class _Product:
    """`count` products at even steps. cuBLAS stores by columns, so it is asked for B.T @ A.T."""

    def __init__(self, a: Operand, b: Operand, out: Operand, stack: Axis) -> None:
        self._operands, self._stack = (a, b, out), stack
        self.memories: list[Memory] = [a.memory, b.memory, out.memory]

    def bind(self, locate: Locate, gpu: Gpu) -> Enqueue:
        a, _, out = self._operands
        layouts: list[Any] = list(map(_layout, self._operands))
        places = [locate(x.memory) for x in self._operands]
        matrices = [
            (slot, start + x.offset * x.unit, (_DTYPES[x.dtype.name], lead, step))
            for x, (slot, start), (_, lead), step in zip(
                self._operands, places, layouts, self._stack.strides, strict=True
            )
        ]
        sizes = layouts[1][0], layouts[0][0], out.shape[-1], out.shape[-2], a.shape[-1]
        factors, handles = np.array([1, 0], dtypes.widened(a.dtype)), _handles(gpu)[0]
        fast = settings.current.tf32 and a.dtype == dtypes.FLOAT32
        how = _FLOAT64 if a.dtype == dtypes.FLOAT64 else _TF32 if fast else _FLOAT32
        one, zero = factors.ctypes.data, factors.ctypes.data + factors.itemsize
        self._factors = factors  # cuBLAS reads them by address

        def enqueue(addresses: Sequence[int], bits: Sequence[int], stream: Any) -> None:
            left, right, result = ((addresses[s] + start, *rest) for s, start, rest in matrices)
            _call(
                "cublasGemmStridedBatchedEx", handles[stream.ptr], *sizes, one, *right, *left,
                zero, *result, self._stack.size, how, _ANY_ALGORITHM,
            )  # fmt: skip

        return enqueue


def can_multiply(a: Spec, b: Spec) -> bool:
    """Whether `matmul` takes these operands."""
    return a.dtype.name in _DTYPES and a.size > 0 and max(*a.shape, *b.shape) <= _LARGEST


def _stacks(*operands: Operand) -> list[Axis]:
    shape = operands[-1].shape
    strides = zip(*(x.spread(shape)[:-2] for x in operands), strict=True)
    axes = [Axis(n, False, steps) for n, steps in zip(shape, strides, strict=False) if n > 1]
    return sorted(merged(axes), key=lambda axis: axis.size) or [Axis(1, False, (0, 0, 0))]


def matmul(a: Operand, b: Operand, out: Operand) -> list[Launch]:
    """Launches for `out = a @ b`, summed in at least float32. Rows of `out` are contiguous."""
    launches: list[Launch] = []
    *outer, _ = _stacks(a, b, out)
    scattered = np.prod([axis.size for axis in outer]) > _MOST_CALLS
    operands = [a, b, out]
    for k, x in enumerate((a, b)):
        if scattered or _layout(x) is None or min(x.strides) < 0:
            stack = out.shape[:-2] if scattered else x.shape[:-2]
            operands[k] = Operand.scratch((*stack, *x.shape[-2:]), x.dtype)
            launches += tiling.copy(x, operands[k])
    *outer, longest = _stacks(*operands)
    for index in itertools.product(*(range(axis.size) for axis in outer)):
        offsets = (
            sum(n * axis.strides[k] for n, axis in zip(index, outer, strict=True)) for k in range(3)
        )
        a, b, c = (x.window(x.shape, x.strides, n) for x, n in zip(operands, offsets, strict=True))
        launches.append(_Product(a, b, c, longest))
    return launches
