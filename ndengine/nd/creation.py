"""The functions of `nd` that make arrays."""

from __future__ import annotations

from typing import Any

from ndengine import conversion
from ndengine.frontend.calls import as_shape, call, new_array
from ndengine.nd.ndarray import NDArray
from ndengine.ndarray import NDArray as Handle
from ndengine.ops import creation
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device


def array(
    source_array: Any, ctx: Device | None = None, dtype: Any = None, *, device: Device | None = None
) -> NDArray:
    """A new array with a copy of the values."""
    if isinstance(source_array, Handle):
        device = device or ctx or source_array.device
    return new_array(
        NDArray, source_array, dtype, choose_device(device, ctx), conversion.mxnet_dtype
    )


def full(
    shape: Any,
    val: Any,
    ctx: Device | None = None,
    dtype: Any = None,
    out: Any = None,
    *,
    device: Device | None = None,
) -> NDArray:
    """An array of one value."""
    attrs = as_shape(shape), dtypes.as_dtype(dtype), choose_device(device, ctx)
    return call(creation.full, (val,), attrs, out, NDArray)


def zeros(
    shape: Any, ctx: Device | None = None, dtype: Any = None, *, device: Device | None = None
) -> NDArray:
    """An array of zeros."""
    return full(shape, 0, ctx, dtype, device=device)


def ones(
    shape: Any, ctx: Device | None = None, dtype: Any = None, *, device: Device | None = None
) -> NDArray:
    """An array of ones."""
    return full(shape, 1, ctx, dtype, device=device)


empty = zeros


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    *,
    ctx: Device | None = None,
    dtype: Any = None,
) -> NDArray:
    """Evenly spaced values."""
    start, stop = (0, start) if stop is None else (start, stop)
    return call(
        creation.arange,
        (),
        (start, stop, step, dtypes.as_dtype(dtype), choose_device(ctx)),
        None,
        NDArray,
    )
