"""Operators that make arrays from shapes."""

from __future__ import annotations

import math

from ndengine.errors import ArgumentError
from ndengine.ir.op import Node
from ndengine.ops.array import creation as core
from ndengine.ops.array import diagonals
from ndengine.ops.array.shape import concatenate
from ndengine.ops.classic.attributes import Position
from ndengine.ops.classic.table import classic
from ndengine.ops.elementwise import floor_divide
from ndengine.ops.families import normal_axis
from ndengine.ops.sparse.storage import is_sparse, sparse_zeros
from ndengine.storage import dims
from ndengine.storage.device import Device
from ndengine.storage.dtypes import FLOAT32, FLOAT64, INT64, DType, rank
from ndengine.storage.spec import Shape


@classic("_full")
def full(
    *, shape: Shape = (), device: Device | None = None, dtype: DType = FLOAT32, value: float
) -> Node:
    """An array of one value."""
    return core.filled(value, shape, dtype)


def _constant(word: str, value: int, *aliases: str) -> None:
    def new(*, shape: Shape = (), device: Device | None = None, dtype: DType = FLOAT32) -> Node:
        return core.filled(value, shape, dtype)

    def like(data: Node, *, dtype: DType | None = None, device: Device | None = None) -> Node:
        if is_sparse(data) and not value:
            return sparse_zeros(data.shape, dtype or data.dtype, data.spec.stype)
        return core.filled(value, data.shape, dtype or data.dtype)

    classic(f"_{word}", f"_npi_{word}", *aliases, doc=f"An array of {word}.")(new)
    classic(f"{word}_like", doc=f"An array of {word} with the shape of the data.")(like)


_constant("zeros", 0, "_zeros_without_dtype")
_constant("ones", 1)


def _progression(start: float, step: float, repeat: int, count: int, dtype: DType) -> Node:
    if repeat < 1:
        raise ArgumentError(f"repeat must be positive, not {repeat}.")
    steps = core.positions(count) if repeat == 1 else floor_divide(core.positions(count), repeat)
    if rank(dtype) < 2 and start % 1 == step % 1 == 0:
        return (steps * dims.as_int(step) + dims.as_int(start)).astype(dtype)
    return (steps.astype(FLOAT64) * dims.as_float(step) + dims.as_float(start)).astype(dtype)


@classic("_arange", "_npi_arange")
def arange(
    *,
    start: Position,
    stop: Position | None = None,
    step: Position = 1,
    repeat: int = 1,
    infer_range: bool = False,
    device: Device | None = None,
    dtype: DType = FLOAT32,
) -> Node:
    """Evenly spaced values from start up to, but not including, stop; each `repeat` times."""
    if stop is None and infer_range:
        raise ArgumentError("it cannot work out stop from the rest of a graph. Use arange_like.")
    start, stop = (0, start) if stop is None else (start, stop)
    count = core.arange(start=start, stop=stop, step=step, dtype=dtype).size
    return _progression(start, step, repeat, count * repeat, dtype)


@classic("_contrib_arange_like", "_npx_arange_like")
def arange_like(
    data: Node,
    *,
    start: float = 0.0,
    step: float = 1.0,
    repeat: int = 1,
    device: Device | None = None,
    axis: int | None = None,
) -> Node:
    """Evenly spaced values in the shape of the data, or as many as one of its axes has."""
    shape = data.shape if axis is None else (data.shape[normal_axis(axis, data.ndim)],)
    return _progression(start, step, repeat, math.prod(shape), data.dtype).reshape(shape)


@classic("_linspace")
def linspace(
    *,
    start: Position,
    stop: Position,
    num: int,
    endpoint: bool = True,
    device: Device | None = None,
    dtype: DType = FLOAT32,
) -> Node:
    """num evenly spaced values from start to stop, which is left out unless it is the endpoint."""
    return _progression(start, (stop - start) / max(1, num - endpoint), 1, num, dtype)


@classic("_eye")
def eye(
    *, N: int, M: int = 0, k: int = 0, device: Device | None = None, dtype: DType = FLOAT32
) -> Node:
    """A matrix with N rows, M or else N columns, and ones on diagonal k."""
    return diagonals.eye(N, M or N, k, dtype, None)


@classic("shape_array", "_npx_shape_array")
def shape_array(data: Node) -> Node:
    """The shape, as an int64 array."""
    sizes = (core.filled(size, (1,), INT64) for size in data.shape)
    return concatenate(core.filled(0, (0,), INT64), *sizes)


@classic()
def size_array(data: Node) -> Node:
    """The number of elements, as an int64 array of shape (1,)."""
    return core.filled(data.size, (1,), INT64)
