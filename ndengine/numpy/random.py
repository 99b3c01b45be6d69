"""Random arrays."""

from __future__ import annotations

from typing import Any

from ndengine.frontend.calls import as_shape, call
from ndengine.numpy.multiarray import ndarray
from ndengine.ops import random
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device
from ndengine.storage.random import seed

__all__ = ["normal", "seed", "uniform"]


def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Any = None,
    dtype: Any = None,
    device: Device | None = None,
    out: Any = None,
    ctx: Device | None = None,
) -> ndarray:
    """Floats spread evenly from low up to high."""
    attrs = (
        None if size is None else as_shape(size),
        dtypes.as_dtype(dtype),
        choose_device(device, ctx),
    )
    return call(random.uniform, (low, high), attrs, out, ndarray)


def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    size: Any = None,
    dtype: Any = None,
    device: Device | None = None,
    out: Any = None,
    ctx: Device | None = None,
) -> ndarray:
    """Floats from a normal distribution."""
    attrs = (
        None if size is None else as_shape(size),
        dtypes.as_dtype(dtype),
        choose_device(device, ctx),
    )
    return call(random.normal, (loc, scale), attrs, out, ndarray)
