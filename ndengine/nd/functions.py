"""The functions of `nd` that are more than an operator of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.core import conversion, modes
from ndengine.frontend.calls import as_shape, call, new_array, require_default
from ndengine.frontend.classic import operator_function
from ndengine.imperative import invoke
from ndengine.ir.op import Function, Op
from ndengine.nd import op
from ndengine.nd.ndarray import NDArray
from ndengine.numpy import forwarded, interop
from ndengine.numpy.dlpack import from_dlpack as _from_dlpack
from ndengine.ops import elementwise
from ndengine.ops.array import arrangement, creation
from ndengine.ops.classic import TABLE
from ndengine.ops.sparse.storage import sparse_zeros
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device
from ndengine.storage.dtypes import FLOAT32, DType

__all__ = [
    "add", "arange", "array", "concatenate", "divide", "empty", "equal", "eye", "from_dlpack",
    "from_numpy", "full", "greater", "greater_equal", "histogram", "lesser", "lesser_equal",
    "linspace", "logical_and", "logical_or", "logical_xor", "maximum", "minimum", "modulo",
    "moveaxis", "multiply", "not_equal", "onehot_encode", "ones", "power", "split_v2", "subtract",
    "to_dlpack_for_read", "to_dlpack_for_write", "true_divide", "zeros",
]  # fmt: skip


def _classic_dtype(data: Any, values: Any) -> DType:
    """float32, unless that would round an integer or drop an imaginary part."""
    dtype = conversion.natural_dtype(data, values)
    if dtype.kind in "iu":
        return FLOAT32 if conversion.fits_float32(values) else dtype
    return dtype if dtype.kind == "c" else FLOAT32


def array(
    source_array: Any, ctx: Device | None = None, dtype: Any = None, *, device: Device | None = None
) -> NDArray:
    """A new array with a copy of the values. It is float32, unless they are an ndengine array's."""
    if conversion.is_scipy_sparse(source_array):
        return conversion.from_scipy(source_array, dtype, choose_device(device, ctx))
    if getattr(source_array, "stype", "default") != "default":
        return source_array.astype(dtype or source_array.dtype).to_device(
            choose_device(device, ctx)
        )
    return new_array(NDArray, source_array, dtype, choose_device(device, ctx), _classic_dtype)


def full(
    shape: Any,
    val: Any,
    ctx: Device | None = None,
    dtype: Any = None,
    out: NDArray | None = None,
    *,
    device: Device | None = None,
) -> NDArray:
    """An array of one value."""
    if out is not None:
        ctx, dtype = ctx or out.device, out.dtype if dtype is None else dtype
    dtype = FLOAT32 if dtype is None else dtypes.as_dtype(dtype)
    return call(
        creation.full, (val,), (as_shape(shape), dtype, choose_device(device, ctx)), out, NDArray
    )


def _constant(name: str, value: int, doc: str) -> Function:
    def function(
        shape: Any,
        ctx: Device | None = None,
        dtype: Any = None,
        stype: str | None = None,
        *,
        out: NDArray | None = None,
        name: str | None = None,
        device: Device | None = None,
    ) -> NDArray:
        if stype not in (None, "default") and not value:
            attrs = as_shape(shape), dtypes.as_dtype(dtype), stype, choose_device(device, ctx)
            return call(sparse_zeros, (), attrs, out, NDArray)
        require_default(function.__name__, stype=(stype or "default", "default"))
        return full(shape, value, ctx, dtype, out, device=device)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


zeros = _constant("zeros", 0, "An array of zeros.")
ones = _constant("ones", 1, "An array of ones.")
empty = _constant("empty", 0, "An array whose values are not to be relied on.")


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> NDArray:
    """Join arrays along an existing axis. Without always_copy, a lone array is not copied."""
    return arrays[0] if len(arrays) == 1 and not always_copy else op.concat(*arrays, dim=axis)


def moveaxis(tensor: NDArray, source: Any, destination: Any) -> NDArray:
    """A copy with some axes moved to other positions."""
    return invoke(arrangement.moveaxis, (tensor,), (source, destination), NDArray).copy()


def split_v2(
    ary: NDArray, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False
) -> Any:
    """Cut an axis into a number of equal parts, or at some positions."""
    return NDArray.split_v2(ary, indices_or_sections, axis, squeeze_axis)


def onehot_encode(indices: NDArray, out: NDArray) -> NDArray:
    """Fill each row of out with a 1 at its index, and 0 elsewhere."""
    return op.one_hot(indices, out.shape[-1], dtype=out.dtype, out=out)


def histogram(a: NDArray, bins: Any = 10, range: Any = None) -> list[NDArray]:
    """The count in each bin, and the edges. `bins` is their number, or an array of the edges."""
    return [x.as_nd_ndarray() for x in forwarded.histogram(a, bins, range)]


def from_numpy(ndarray: Any, zero_copy: bool = True) -> NDArray:
    """An array with the values and the dtype of a NumPy array, and by default its very memory."""
    return interop.from_numpy(ndarray, zero_copy).as_nd_ndarray()


def from_dlpack(dlpack: Any) -> NDArray:
    """An array that shares the memory of a DLPack capsule, or of another library's array."""
    return _from_dlpack(dlpack).as_nd_ndarray()


to_dlpack_for_read, to_dlpack_for_write = NDArray.to_dlpack_for_read, NDArray.to_dlpack_for_write


def _operator(name: str, core: Op) -> Function:
    def function(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, NDArray) or not (np.isscalar(lhs) and np.isscalar(rhs)):
            return invoke(core, (lhs, rhs), (), NDArray)
        with modes.changed(interceptors=()):  # a traced result could not be read
            return invoke(core, (lhs, rhs), (), NDArray).item()

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{core.doc} Either operand may be a number, and two numbers give a number."
    return function


def _broadcasting(name: str) -> Function:
    return _operator(name, TABLE[f"broadcast_{name}"])


add, subtract = _operator("add", elementwise.add), _operator("subtract", elementwise.subtract)
multiply = _operator("multiply", elementwise.multiply)
divide = true_divide = _operator("divide", TABLE["broadcast_div"])
modulo, power = _operator("modulo", elementwise.remainder), _broadcasting("power")
maximum, minimum = _broadcasting("maximum"), _broadcasting("minimum")
equal, not_equal = _broadcasting("equal"), _broadcasting("not_equal")
greater, greater_equal = _broadcasting("greater"), _broadcasting("greater_equal")
lesser, lesser_equal = _broadcasting("lesser"), _broadcasting("lesser_equal")
logical_and, logical_or = _broadcasting("logical_and"), _broadcasting("logical_or")
logical_xor = _broadcasting("logical_xor")

arange = operator_function("_arange", NDArray, "arange")
linspace = operator_function("_linspace", NDArray, "linspace")
eye = operator_function("_eye", NDArray, "eye")
