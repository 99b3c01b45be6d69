"""The supported dtypes, the default float, and how dtypes combine."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.errors import DTypeError

DType = np.dtype[Any]

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")

INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
COMPLEXES = frozenset({COMPLEX64, COMPLEX128})
#: Maps each spelling of a dtype that NumPy treats as equal, such as longlong, to one object.
_SUPPORTED: dict[DType, DType] = {
    d: d for d in (BOOL, FLOAT16, FLOAT32, FLOAT64, *INTEGERS, *COMPLEXES)
}

_default_float = FLOAT32


def bfloat16() -> DType:
    """The bfloat16 dtype. Its library takes longer to import than all of ndengine."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: DType) -> bool:
    """Whether this is bfloat16, which need not have been loaded."""
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    """Whether this is a real floating-point dtype."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def finfo(dtype: DType) -> Any:
    """`numpy.finfo`, for bfloat16 too."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def default_float() -> DType:
    """The dtype that floats get when nothing else decides."""
    return _default_float


def set_default_float(dtype: DType) -> None:
    """Change the default float for the whole process."""
    global _default_float
    if dtype != _default_float:
        _default_float = dtype
        settings.changed()


def as_dtype(value: Any) -> DType:
    """The supported dtype that `value` names. `None` means the default float."""
    if value is None:
        return _default_float
    try:
        dtype = bfloat16() if isinstance(value, str) and value == "bfloat16" else np.dtype(value)
        return dtype if is_bfloat16(dtype) else _SUPPORTED[dtype.newbyteorder("=")]
    except (KeyError, TypeError):
        raise DTypeError(f"{value!r} is not a supported dtype.") from None


def rank(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return 2 if is_float(dtype) else "bi c".find(dtype.kind.replace("u", "i"))


def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that a float's dtype wins over an integer's."""
    low, high = sorted((a, b), key=rank)
    if rank(low) < 2 <= rank(high) or a == b:
        return high
    return np.promote_types(*(FLOAT32 if is_bfloat16(d) else d for d in (a, b)))


def promote_all(arrays: list[DType], scalars: list[DType]) -> DType:
    """The common dtype of some arrays and Python scalars, of which only the kind counts."""
    if not arrays:
        return functools.reduce(promote, scalars)
    dtype = functools.reduce(promote, arrays)
    highest = max(map(rank, scalars), default=0)
    if highest <= rank(dtype):
        return dtype
    if highest == 1:
        return INT64
    return to_float(dtype) if highest == 2 else promote(to_float(dtype), COMPLEX64)


def to_float(dtype: DType) -> DType:
    """The dtype of `sqrt(x)`: integers and bools become the default float."""
    return dtype if rank(dtype) >= 2 else _default_float


def is_half(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def widened(dtype: DType) -> DType:
    """The dtype in which to do a long calculation: 16-bit floats are too narrow."""
    return FLOAT32 if is_half(dtype) else dtype


def for_squares(dtype: DType) -> DType:
    """`widened`, with room for the square of any 16-bit float. bfloat16 has float32's range."""
    return FLOAT64 if is_bfloat16(dtype) else widened(dtype)
