"""Small helpers with which a front-end function hands its arguments to an op."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.core import conversion, modes
from ndengine.errors import DTypeError, UnsupportedError
from ndengine.imperative import invoke, invoke_into
from ndengine.ir.op import Attrs, Op
from ndengine.ndarray import Handle, NDArray, class_for
from ndengine.ops import elementwise
from ndengine.ops.array import creation, shape
from ndengine.storage import dtypes
from ndengine.storage.device import Device
from ndengine.storage.spec import Shape


def call(op: Op, inputs: Sequence[Any], attrs: Attrs, out: Any, cls: type[NDArray]) -> Any:
    """Apply an op, into `out` if that is given."""
    return invoke(op, inputs, attrs, cls) if out is None else invoke_into(op, inputs, attrs, out)


def as_shape(sizes: Any) -> Shape:
    """A shape from one size or a sequence of them."""
    if type(sizes) is tuple:
        for size in sizes:
            if type(size) is not int:
                break
        else:
            return sizes
    try:
        if isinstance(sizes, tuple | list) or getattr(sizes, "ndim", False):
            return tuple(map(operator.index, sizes))
        return (operator.index(sizes),)
    except TypeError:
        raise DTypeError(f"a shape must be made of integers, got {sizes!r}.") from None


def optional_dtype(dtype: Any) -> dtypes.DType | None:
    """A dtype, or None if the op is to choose."""
    return None if dtype is None else dtypes.as_dtype(dtype)


def require_default(function: str, **arguments: tuple[Any, Any]) -> None:
    """Refuse arguments, each given as (value, default), that would otherwise be ignored."""
    for name, (value, default) in arguments.items():
        if value is not default and not (np.isscalar(value) and value == default):
            raise UnsupportedError(f"{function}: {name}={value!r} is not supported.")


def new_array(cls: type[Handle], data: Any, dtype: Any, device: Device, default: Any) -> Handle:
    """A new array with the values of `data`. Arrays within `data` keep their history."""
    if isinstance(data, NDArray):
        attrs = data.shape, optional_dtype(dtype) or data.dtype, device
        return recast(invoke(creation.full, (data,), attrs), cls)
    if conversion.is_symbol(data):
        return (
            data
            if dtype is None
            else invoke(elementwise.cast, (data,), (optional_dtype(dtype), False))
        )
    array = conversion.from_data(cls, data, dtype, device, default)
    # In a graph the data is a constant, which each run must copy before it may change it.
    return array if modes.thread.modes.intercept is None else invoke(elementwise.copy, (array,))


def _assemble(
    cls: type[Handle], data: Any, arrays: list[Any], dtype: Any, device: Device, default: Any
) -> Handle:
    """Stack nested lists that hold `arrays`. Numbers among them take their dtype if they can."""
    known = [x.dtype for x in arrays if isinstance(x, NDArray)]
    common = dtypes.promote_all([dtypes.BOOL, *known], [])

    def fitting(numbers: Any, values: Any) -> dtypes.DType:
        fits = dtypes.rank(common) >= max(2, dtypes.rank(values.dtype))
        return common if fits else default(numbers, values)

    return invoke(shape.stack, [new_array(cls, x, dtype, device, fitting) for x in data], (0,))


conversion.assemble = _assemble


def recast(array: NDArray, cls: type[Handle]) -> Handle:
    """Give a handle that nobody else has seen yet another front end's class."""
    array.__class__ = class_for(cls, array._spec)
    return array  # type: ignore[return-value]
