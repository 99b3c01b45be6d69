"""Small helpers with which a front-end function hands its arguments to an op."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.core import operands
from ndengine.errors import DTypeError, UnsupportedError
from ndengine.imperative import invoke, invoke_into, runtime
from ndengine.ir.op import Attrs, Op
from ndengine.ndarray import NDArray
from ndengine.storage import dtypes
from ndengine.storage.spec import Shape
from ndengine.storage.views import integer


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
            return tuple(map(integer, sizes))
        return (integer(sizes),)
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


#: `operands.as_array` and `operands.new_array`, on the one runtime.
as_array = functools.partial(operands.as_array, runtime)
new_array = functools.partial(operands.new_array, runtime)
