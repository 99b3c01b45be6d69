"""Evenly spaced values, grids and windows."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan, pi

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.arrangement import flip, moveaxis
from ndengine.ops.array.creation import broadcast_to, filled, placed, positions, positions_along
from ndengine.ops.array.shape import stack
from ndengine.ops.elementwise import floor, where
from ndengine.ops.families import broadcast_shapes, common_dtype, composite
from ndengine.ops.math.transcendental import cos
from ndengine.ops.samples import Sample, floats, like, uniform
from ndengine.storage import dtypes
from ndengine.storage.device import Device
from ndengine.storage.dtypes import FLOAT64, INT64, DType
from ndengine.storage.spec import Shape


def _float_of(operands: Sequence[Node]) -> DType:
    """The float dtype of a result, to which Python numbers contribute only their kind."""
    arrays = [x.dtype for x in operands if not x.spec.weak] or [dtypes.default_float()]
    return dtypes.to_float(dtypes.promote_all(arrays, [x.dtype for x in operands if x.spec.weak]))


@composite(
    gives_list=True,
    samples=[
        Sample(
            floats(2),
            floats(),
            num=4,
            axis=1,
            expect=lambda a, b: np.linspace(a, b, 4, retstep=True, axis=1),
        ),
        Sample(
            floats(),
            floats(),
            2,
            num=2,
            scale="power",
            expect=lambda a, b, c: (np.logspace(a, b, 2, base=c), b - a),
        ),
        Sample(
            uniform(1, 2),
            uniform(1, 2),
            num=5,
            scale="geometric",
            expect=lambda a, b: (np.geomspace(a, b, 5), (b - a) / 4),
        ),
        Sample(0, 1, num=-1, raises=ValueError),
    ],
)
def spaced(
    start: Node,
    stop: Node,
    base: Node | None = None,
    *,
    num: int,
    endpoint: bool = True,
    dtype: DType | None = None,
    axis: int = 0,
    scale: str = "linear",
    device: Device | None = None,
) -> list[Node]:
    """Values from start to stop on a "linear", "power" or "geometric" scale; and the step."""
    if num < 0:
        raise ArgumentError(f"the number of values cannot be negative, got {num}.")
    natural = _float_of([start, stop])
    wide = dtypes.promote(dtypes.widened(natural), FLOAT64)
    shape, steps = broadcast_shapes(start.shape, stop.shape), num - endpoint
    start, stop = (placed(x.astype(wide), device) for x in (start, stop))
    step = (stop - start) / steps if steps > 0 else filled(nan, shape, wide)
    count = positions_along((num, *shape), 0).astype(FLOAT64)
    if scale == "geometric":
        values = start * (stop / start) ** (count / max(steps, 1))
    else:
        values = where(count == 0, start, start + count * step)
    if endpoint and num > 1:
        values = where(count == steps, stop, values)
    if base is not None:
        values = base.astype(wide) ** values
    elif dtype is not None and dtypes.rank(dtype) == 1 and scale == "linear":
        values = floor(values)
    return [moveaxis(values, 0, axis).astype(dtype or natural), step.astype(natural)]


@composite(
    gives_list=True,
    samples=[
        like(np.meshgrid, floats(2), floats(3), floats(1)),
        like(np.meshgrid, floats(2), floats(3), indexing="ij", sparse=True),
        Sample(floats(2), indexing="yx", raises=ValueError),
    ],
)
def meshgrid(*lines: Node, indexing: str = "xy", sparse: bool = False) -> list[Node]:
    """The coordinates of the grid that some vectors span. With "xy", the first two axes swap."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    spread = [
        x.reshape([x.size if k == axis else 1 for k in range(len(lines))])
        for x, axis in zip(lines, axes, strict=True)
    ]
    shape = broadcast_shapes(*(x.shape for x in spread))
    return spread if sparse else [broadcast_to(x, shape) for x in spread]


@composite(samples=[like(np.indices, dimensions=(2, 3), dtype=INT64)])
def indices(*, dimensions: Shape, dtype: DType, device: Device | None = None) -> Node:
    """For each axis of a shape, every element's position along it."""
    if not dimensions:
        return filled(0, (0,), dtype)
    return stack(*meshgrid(*map(positions, dimensions), indexing="ij")).astype(dtype)


@composite(samples=[like(np.vander, floats(3)), like(np.vander, floats(3), N=2, increasing=True)])
def vander(x: Node, *, N: int | None = None, increasing: bool = False) -> Node:
    """A matrix whose N columns are powers of a vector, the highest first unless `increasing`."""
    if x.ndim != 1:
        raise ShapeError(f"it needs a vector, not shape {x.shape}.")
    powers = positions(x.size if N is None else N)
    powers = powers.astype(common_dtype([x, powers]))
    return x.reshape((x.size, 1)) ** (powers if increasing else flip(powers))


@composite(
    samples=[Sample(size=5, weights=(0.54, 0.46), dtype=FLOAT64, expect=lambda: np.hamming(5))]
)
def cosine_window(
    *, size: int, weights: Sequence[float], dtype: DType, device: Device | None = None
) -> Node:
    """A symmetric window that is a weighted sum of cosines of whole multiples of an angle."""
    if size < 2:
        return filled(1, (max(size, 0),), dtype)
    angle = (2 * positions(size) + (1 - size)).astype(FLOAT64) * (pi / (size - 1))
    terms = [weight * cos(k * angle) for k, weight in enumerate(weights)]
    return sum(terms[1:], terms[0]).astype(dtype)
