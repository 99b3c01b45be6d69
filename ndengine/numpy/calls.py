"""How the functions of `np` hand their arguments to ops.

They must not read an operand's shape or dtype, because it may be a symbol, which has neither.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy

from ndengine.core import conversion
from ndengine.core.view_history import needs_gradient
from ndengine.errors import AutogradError, DTypeError, MXNetError, TraceError, blame
from ndengine.frontend.calls import as_array, new_array
from ndengine.imperative import invoke, invoke_into
from ndengine.ir.op import Attrs, Op
from ndengine.ndarray import NDArray
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.array.numpy_fallback import INPUT, numpy_call
from ndengine.storage import dtypes
from ndengine.storage.device import current_device
from ndengine.storage.dims import Dim
from ndengine.storage.spec import SCALARS

Function = TypeVar("Function", bound=Callable[..., Any])

NUMBERS = frozenset({*SCALARS, Dim, *(numpy.dtype(code).type for code in "?bhilqBHILQefdFD")})
_INT = frozenset([int])


def is_operand(x: Any) -> bool:
    """Whether `x` is an array or a symbol, as opposed to data that one could be made from."""
    return isinstance(x, NDArray) or conversion.is_symbol(x)


def as_operand(x: Any) -> Any:
    """An array or a symbol as it is, and anything else as a new array."""
    if is_operand(x):
        return x
    return as_array(ndarray, x, None, current_device())


def values_for(target: NDArray, values: Any) -> Any:
    """Values in the dtype of the array that is to hold them, and never rounded to another first."""
    if is_operand(values):
        return values.astype(target.dtype, copy=False)
    return new_array(ndarray, values, target.dtype, target.device, None)


def apply(op: Op, inputs: Sequence[Any], attrs: Attrs = (), out: Any = None) -> Any:
    """Apply an op, into `out` if that is given. Of operands that are all numbers, one is made an
    array, so that floats get the default dtype."""
    if inputs and type(inputs[0]) in NUMBERS and all(type(x) in NUMBERS for x in inputs):
        inputs = (as_operand(inputs[0]), *inputs[1:])
    if out is None:
        return invoke(op, inputs, attrs, ndarray)
    return invoke_into(op, inputs, attrs, out[0] if type(out) is tuple and len(out) == 1 else out)


def check_no_gradient(name: str, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """Refuse float results that would silently cut recorded operands off from their gradients."""
    if any(needs_gradient(x) for x in operands if isinstance(x, NDArray)):
        if any(dtypes.rank(numpy.result_type(getattr(x, "dtype", x))) >= 2 for x in results):
            raise AutogradError(
                f"{name}: it has no gradient, but an operand needs one. Pass `x.detach()` if no"
                " gradient is to flow through it."
            )


def _template(value: Any, operands: list[Any]) -> Any:
    """An argument with its arrays moved to `operands`."""
    if is_operand(value) or isinstance(value, numpy.ndarray):
        operands.append(value)
        return INPUT
    nested = isinstance(value, list | tuple | range)
    return tuple(_template(x, operands) for x in value) if nested else value


def call_numpy(name: str, *args: Any, **keywords: Any) -> Any:
    """Have NumPy compute one of the functions that have no gradient."""
    operands: list[Any] = []
    attrs = name, *_template((args, list(keywords.items())), operands)
    try:
        result = apply(numpy_call, operands, (*attrs, None if operands else current_device()))
    except MXNetError as error:
        error.args = (str(error).removeprefix(f"{numpy_call.name}: "),)
        raise blame(name, error) from None
    check_no_gradient(name, operands, result if isinstance(result, list) else [result])
    return tuple(result) if isinstance(result, list) else result


def plain(value: Any) -> Any:
    """A number or numbers as an attribute: arrays and sequences become tuples."""
    kind = type(value)
    if kind is int or value is None or (kind is tuple and _INT.issuperset(map(type, value))):
        return value
    if conversion.is_symbol(value):
        raise TraceError("this argument decides a shape, so it takes numbers and not a symbol.")
    if isinstance(value, NDArray | numpy.ndarray | numpy.generic):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def several(name: str, arrays: Any) -> tuple[Any, ...]:
    """The members of a sequence of arrays."""
    try:
        return tuple(arrays)
    except TypeError:
        message = f"{name}: expected a sequence of arrays, got {type(arrays).__name__}."
        raise DTypeError(message) from None


def named(function: Function, name: str, doc: str) -> Function:
    """Give a function from a factory the name and text that `help` shows and `pickle` looks up."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "ndengine.numpy", doc
    return function
