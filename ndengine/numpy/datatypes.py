"""Dtypes, constants, and questions about dtypes."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass, fields
from typing import Any

import numpy
from numpy import (
    bool,
    bool_,
    complex64,
    complex128,
    complexfloating,
    double,
    dtype,
    float16,
    float32,
    float64,
    floating,
    generic,
    half,
    inexact,
    int8,
    int16,
    int32,
    int64,
    int_,
    intc,
    integer,
    intp,
    min_scalar_type,
    number,
    signedinteger,
    single,
    uint,
    uint8,
    uint16,
    uint32,
    uint64,
    unsignedinteger,
)

from ndengine.errors import ArgumentError, DTypeError
from ndengine.ndarray import NDArray
from ndengine.numpy.calls import as_operand
from ndengine.numpy.multiarray import ndarray
from ndengine.storage import dtypes
from ndengine.storage.device import Device
from ndengine.storage.dims import hint
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import SCALARS

boolean_dtypes = [bool]
integer_dtypes = [int8, int16, int32, int64, uint8, uint16, uint32, uint64]
floating_dtypes = [float16, float32, float64]
numeric_dtypes = [*integer_dtypes, *floating_dtypes, complex64, complex128]

e, pi, euler_gamma = math.e, math.pi, numpy.euler_gamma
inf = PINF = math.inf
nan = NaN = NAN = math.nan
NINF, PZERO, NZERO = -math.inf, 0.0, -0.0
newaxis = None

#: NumPy's letters for each of the Array API standard's kinds of dtype.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, NDArray | numpy.ndarray) else dtypes.as_dtype(x)


def astype(
    x: Any, dtype: Any, /, *, copy: builtins.bool = True, device: Device | None = None
) -> ndarray:
    """The values in another dtype. Without `copy`, an array that has it is returned as it is."""
    result = as_operand(x).astype(dtype, copy=copy)
    return result if device is None else result.to_device(device)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arithmetic on these arrays, dtypes and Python numbers gives."""
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: it needs at least one array or dtype.")
    given = [*map(hint, arrays_and_dtypes)]
    scalars = [SCALARS[type(x)].dtype for x in given if type(x) in SCALARS]
    arrays = [_dtype_of(x) for x in given if type(x) not in SCALARS]
    return dtypes.promote_all(arrays or [dtypes.BOOL], scalars)


def promote_types(type1: Any, type2: Any) -> DType:
    """The dtype that arithmetic on arrays of two dtypes gives."""
    return dtypes.promote(dtypes.as_dtype(type1), dtypes.as_dtype(type2))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> builtins.bool:
    """Whether NumPy's casting rule allows a conversion. A "safe" one keeps every value."""
    return numpy.can_cast(_dtype_of(from_), dtypes.as_dtype(to), casting)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether a dtype is a given one, or of a kind such as "integral", or any in a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    dtype = dtypes.as_dtype(dtype)
    if not isinstance(kind, str):
        return dtype == dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype: the kinds are {list(_KINDS)}, not {kind!r}.")
    return ("f" if dtypes.is_float(dtype) else dtype.kind) in _KINDS[kind]


def issubdtype(arg1: Any, arg2: Any) -> builtins.bool:
    """Whether a dtype lies under another in NumPy's hierarchy. bfloat16 counts as a float."""
    if arg2 in (floating, inexact, number) and "bfloat16" in str(arg1):
        return True
    return numpy.issubdtype(arg1, arg2)


def iscomplexobj(x: Any) -> builtins.bool:
    """Whether the dtype of x is complex."""
    return as_operand(x).dtype in dtypes.COMPLEXES


def isrealobj(x: Any) -> builtins.bool:
    """Whether the dtype of x is not complex."""
    return not iscomplexobj(x)


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a float dtype, as Python numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    resolution: float
    dtype: DType


def finfo(dtype: Any) -> FloatInfo:
    """The limits of a float dtype, or of the parts of a complex one."""
    if dtypes.rank(dtype := _dtype_of(dtype)) < 2:
        raise DTypeError(f"finfo: {dtype} is not a float dtype.")
    info = dtypes.finfo(dtype)
    limits = (float(getattr(info, field.name)) for field in fields(FloatInfo)[1:-1])
    return FloatInfo(info.bits, *limits, dtype=info.dtype)  # type: ignore[misc, arg-type]


def iinfo(dtype: Any) -> numpy.iinfo[Any]:
    """The limits of an integer dtype."""
    if (dtype := _dtype_of(dtype)) not in dtypes.INTEGERS:
        raise DTypeError(f"iinfo: {dtype} is not an integer dtype.")
    return numpy.iinfo(dtype)


__all__ = [
    "NAN", "NINF", "NZERO", "NaN", "PINF", "PZERO", "astype", "bool", "bool_", "boolean_dtypes",
    "can_cast", "complex128", "complex64", "complexfloating", "double", "dtype", "e", "euler_gamma",
    "finfo", "float16", "float32", "float64", "floating", "floating_dtypes", "generic", "half",
    "iinfo", "inexact", "inf", "int16", "int32", "int64", "int8", "int_", "intc", "integer",
    "integer_dtypes", "intp", "iscomplexobj", "isdtype", "isrealobj", "issubdtype",
    "min_scalar_type", "nan", "newaxis", "number", "numeric_dtypes", "pi", "promote_types",
    "result_type", "signedinteger", "single", "uint", "uint16", "uint32", "uint64", "uint8",
    "unsignedinteger",
]  # fmt: skip
