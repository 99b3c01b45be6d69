"""Arrays made from nothing but a shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.ir.op import Node, Op, constant
from ndengine.ops.elementwise import to_device
from ndengine.ops.families import View, composite
from ndengine.ops.samples import Sample, floats
from ndengine.ops.sparse.storage import with_storage
from ndengine.storage import dims, dtypes, views
from ndengine.storage.device import Device
from ndengine.storage.dtypes import FLOAT32, FLOAT64, INT64, DType
from ndengine.storage.spec import Shape, Spec


def _broadcast(xp: Any, x: Any, *, shape: Shape) -> Any:
    if type(x) is np.ndarray and x.size == 1 and x.ndim <= len(shape):  # several times quicker
        return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    return xp.broadcast_to(x, shape)


broadcast_to = View(
    "broadcast_to",
    doc="A read-only view that repeats x to fill a shape.",
    kernel=_broadcast,
    layout=lambda x, shape: views.broadcast(x, shape),
    grad={"x": lambda g: g},
    samples=[
        Sample(floats(3, 1), shape=(2, 3, 4), expect=lambda x: np.broadcast_to(x, (2, 3, 4))),
        Sample(floats(), shape=(2,), expect=lambda x: np.broadcast_to(x, (2,))),
        Sample(floats(3), shape=(4,), raises=ValueError),
    ],
)

#: Generated code reads these from its loop counters, so they take no memory.
positions = Op(
    "positions",
    doc="The int64 numbers from 0 up to a count.",
    kernel=lambda xp, *, count: xp.arange(count, dtype=INT64),
    infer=lambda count: Spec((count,), INT64),
    exact=True,
    samples=[Sample(count=5, expect=lambda: np.arange(5))],
)


def positions_along(shape: Shape, axis: int) -> Node:
    """Each element's position along one axis, in a shape that broadcasts to `shape`."""
    return positions(shape[axis]).reshape((shape[axis],) + (1,) * (len(shape) - 1 - axis))


def filled(value: Any, shape: Shape, dtype: DType) -> Node:
    """A node of one value, for use in rules and composites. It takes no memory."""
    return broadcast_to(constant(value, dtype), tuple(shape))


def spread(x: Node, shape: Shape) -> Node:
    """`x` broadcast to a shape; itself, with its storage type, if it has that shape."""
    return x if x.shape == shape else broadcast_to(x, shape)


def placed(x: Node, device: Device | None) -> Node:
    """`x` on a device. A value that is on none yet can be used anywhere as it is."""
    return x if device is None or x.spec.device in (None, device) else to_device(x, device)


def zeros_like(x: Node) -> Node:
    """Zeros with the shape and dtype of `x`."""
    return filled(0, x.shape, x.dtype)


@composite(
    samples=[
        Sample(2.5, shape=(2, 3), dtype=FLOAT32, expect=lambda v: np.full((2, 3), v, "float32")),
        Sample(
            floats(3), shape=(2, 3), dtype=FLOAT64, expect=lambda v: np.full((2, 3), v, "float64")
        ),
    ]
)
def full(value: Node, *, shape: Shape, dtype: DType | None, device: Device | None = None) -> Node:
    """An array of the given shape, filled with a value. With no dtype, it takes the value's."""
    if dtype is None:
        dtype = dtypes.promote_all([dtypes.BOOL], [value.dtype]) if value.spec.weak else value.dtype
    value = with_storage(value, "default").astype(dtype)
    return broadcast_to(placed(value, device), Spec(shape, dtype).shape)


@composite(samples=[Sample(floats(2, 3), 7, expect=np.full_like)])
def full_like(
    x: Node, value: Node, *, dtype: DType | None = None, device: Device | None = None
) -> Node:
    """An array with the shape, dtype and device of x, filled with a value."""
    return full.body(value, shape=x.shape, dtype=dtype or x.dtype, device=device or x.spec.device)


@composite(
    samples=[
        Sample(start=1, stop=8, step=3, dtype=INT64, expect=lambda: np.array([1, 4, 7])),
        Sample(start=1, stop=0, step=-0.25, dtype=FLOAT64, expect=lambda: np.arange(1, 0, -0.25)),
        Sample(start=0, stop=1, step=0, dtype=INT64, raises=ValueError),
    ]
)
def arange(
    *, start: float, stop: float, step: float, dtype: DType, device: Device | None = None
) -> Node:
    """Evenly spaced values from start up to, but not including, stop."""
    numbers = start, stop, step
    if step == 0 or not all(math.isfinite(dims.hint(n)) for n in numbers):
        raise ArgumentError(f"cannot count from {start} to {stop} in steps of {step}.")
    if dtypes.rank(dtype) < 2 and all(n % 1 == 0 for n in numbers):
        start, stop, step = map(dims.as_int, numbers)
        return (positions(max(0, -((start - stop) // step))) * step + start).astype(dtype)
    steps = positions(max(0, math.ceil((stop - start) / step))).astype(FLOAT64)
    return (steps * dims.as_float(step) + dims.as_float(start)).astype(dtype)
