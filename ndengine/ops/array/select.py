"""Choosing among arrays, and writing where a mask holds."""

from __future__ import annotations

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.arrangement import lifted, take_along_axis
from ndengine.ops.array.creation import broadcast_to, filled
from ndengine.ops.array.indexing import ARRAY, bounded, fit_value, scatter_add
from ndengine.ops.array.shape import stack
from ndengine.ops.elementwise import where
from ndengine.ops.families import broadcast_shapes, common_dtype, composite
from ndengine.ops.samples import Sample, bools, floats, integers
from ndengine.storage import dtypes


@composite(
    samples=[
        Sample(floats(3, 2), bools(3), floats(), expect=lambda x, m, v: np.where(m[:, None], v, x))
    ]
)
def fill_where(x: Node, mask: Node, value: Node) -> Node:
    """A copy of x after `x[mask] = value`, for one number. It needs no positions, so it fuses."""
    mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
    return where(mask, fit_value(value, (), x.dtype), x)


@composite(
    samples=[
        Sample(
            integers(-3, 3, 4),
            floats(3, 4),
            floats(4),
            mode="wrap",
            expect=lambda i, *xs: np.choose(i, xs, mode="wrap"),
        )
    ]
)
def choose(index: Node, *choices: Node, mode: str = "raise") -> Node:
    """At each place, the element of the array whose number the index has there."""
    shape = broadcast_shapes(index.shape, *(x.shape for x in choices))
    dtype = common_dtype([*choices, filled(0, (), dtypes.BOOL)])
    options = stack(*(broadcast_to(x.astype(dtype), shape) for x in choices))
    return take_along_axis(options, lifted(bounded(index, len(choices), mode), options.ndim), 0)[0]


@composite(
    samples=[
        Sample(
            np.zeros(4, int),
            np.array([3, 0, 3]),
            floats(3),
            expect=lambda _, i, w: np.bincount(i, w),
        ),
        Sample(np.zeros(4, int), np.array([3, 0, 3]), floats(1), raises=ValueError),
    ]
)
def tally(bins: Node, index: Node, weights: Node) -> Node:
    """An array like `bins` that holds the sum of the weights whose index names each place."""
    if weights.shape != index.shape:
        raise ShapeError(f"weights of shape {weights.shape} do not match shape {index.shape}.")
    dtype = dtypes.to_float(weights.dtype)
    wide = dtypes.promote(dtypes.widened(dtype), dtypes.FLOAT64)  # one by one, float32 would drift
    return scatter_add(
        filled(0, bins.shape, wide), weights.astype(wide), index, key=(ARRAY,)
    ).astype(dtype)
