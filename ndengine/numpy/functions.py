"""The functions of `np`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ndengine import conversion
from ndengine.frontend.calls import as_shape, call, new_array, optional_dtype
from ndengine.imperative import invoke, invoke_into
from ndengine.ndarray import NDArray
from ndengine.numpy.multiarray import ndarray
from ndengine.ops import creation, elementwise, indexing, products, reduction, shape, transcendental
from ndengine.ops.registry import Op
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device


def array(
    object: Any, dtype: Any = None, device: Device | None = None, ctx: Device | None = None
) -> ndarray:
    """A new array with a copy of the values."""
    if isinstance(object, NDArray):
        device = device or ctx or object.device
    return new_array(ndarray, object, dtype, choose_device(device, ctx), conversion.mxnet_dtype)


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    device: Device | None = None,
    ctx: Device | None = None,
) -> ndarray:
    """An array of one value."""
    if dtype is None:
        dtype = getattr(fill_value, "dtype", {bool: bool, int: "int64"}.get(type(fill_value)))
    return invoke(
        creation.full,
        (fill_value,),
        (as_shape(shape), dtypes.as_dtype(dtype), choose_device(device, ctx)),
        ndarray,
    )


def zeros(
    shape: Any, dtype: Any = None, device: Device | None = None, ctx: Device | None = None
) -> ndarray:
    """An array of zeros."""
    return full(shape, 0, dtypes.as_dtype(dtype), device, ctx)


def ones(
    shape: Any, dtype: Any = None, device: Device | None = None, ctx: Device | None = None
) -> ndarray:
    """An array of ones."""
    return full(shape, 1, dtypes.as_dtype(dtype), device, ctx)


def zeros_like(a: Any, dtype: Any = None, device: Device | None = None) -> ndarray:
    """Zeros with the shape of an array."""
    return invoke(creation.full_like, (a, 0), (optional_dtype(dtype), device), ndarray)


def ones_like(a: Any, dtype: Any = None, device: Device | None = None) -> ndarray:
    """Ones with the shape of an array."""
    return invoke(creation.full_like, (a, 1), (optional_dtype(dtype), device), ndarray)


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    device: Device | None = None,
    ctx: Device | None = None,
) -> ndarray:
    """Evenly spaced values."""
    start, stop = (0, start) if stop is None else (start, stop)
    return invoke(
        creation.arange,
        (),
        (start, stop, step, dtypes.as_dtype(dtype), choose_device(device, ctx)),
        ndarray,
    )


def _unary(op: Op) -> Callable[..., ndarray]:
    def function(x: Any, out: Any = None) -> ndarray:
        return invoke(op, (x,), (), ndarray) if out is None else invoke_into(op, (x,), (), out)

    return function


def _binary(op: Op) -> Callable[..., ndarray]:
    def function(x1: Any, x2: Any, out: Any = None) -> ndarray:
        return (
            invoke(op, (x1, x2), (), ndarray) if out is None else invoke_into(op, (x1, x2), (), out)
        )

    return function


exp, log, tanh, sqrt = map(
    _unary, (transcendental.exp, transcendental.log, transcendental.tanh, transcendental.sqrt)
)
sin, cos, abs, rint = map(
    _unary, (transcendental.sin, transcendental.cos, elementwise.absolute, elementwise.rint)
)
add, multiply, maximum = map(_binary, (elementwise.add, elementwise.multiply, elementwise.maximum))
dot, matmul = map(_binary, (products.dot, products.matmul))


def where(condition: Any, x: Any, y: Any) -> ndarray:
    """x where the condition holds, and y elsewhere."""
    return invoke(elementwise.where, (condition, x, y), (), ndarray)


def sum(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> ndarray:
    """The sum along some axes."""
    return call(reduction.sum_, (a,), (axis, keepdims, dtype), out, ndarray)


def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> ndarray:
    """The average along some axes."""
    return call(reduction.mean, (a,), (axis, keepdims, dtype), out, ndarray)


def max(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """The largest element along some axes."""
    return call(reduction.max_, (a,), (axis, keepdims), out, ndarray)


def argmax(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> ndarray:
    """The position of the largest element."""
    return call(reduction.argmax, (a,), (axis, keepdims), out, ndarray)


def take(
    a: Any, indices: Any, axis: int | None = None, mode: str = "raise", out: Any = None
) -> ndarray:
    """The elements at some positions."""
    return call(indexing.take, (a, indices), (axis, mode), out, ndarray)


def concatenate(seq: Sequence[Any], axis: int | None = 0, out: Any = None) -> ndarray:
    """Join arrays along an existing axis."""
    return call(shape.concatenate, seq, (axis,), out, ndarray)


def stack(arrays: Sequence[Any], axis: int = 0, out: Any = None) -> ndarray:
    """Join arrays along a new axis."""
    return call(shape.stack, arrays, (axis,), out, ndarray)


ndarray.sum, ndarray.mean, ndarray.max, ndarray.argmax, ndarray.dot = sum, mean, max, argmax, dot  # type: ignore[attr-defined]
