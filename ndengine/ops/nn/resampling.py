"""Resizing channel-first images."""

from __future__ import annotations

import functools
import operator

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.creation import broadcast_to, positions
from ndengine.ops.array.indexing import take
from ndengine.ops.array.shape import concatenate
from ndengine.ops.elementwise import floor, maximum
from ndengine.ops.families import composite
from ndengine.ops.nn.convolution import deconvolution
from ndengine.ops.nn.layout import Sizes, channels_first, channels_last, float_dtypes, per_axis
from ndengine.ops.samples import Sample, floats
from ndengine.storage.dtypes import FLOAT64
from ndengine.storage.spec import Shape, Spec


def _image_size(x: Node) -> Shape:
    if x.ndim != 4:
        raise ShapeError(f"it needs shape (batch, channels, height, width), not {x.shape}.")
    return x.shape[2:]


def _enlarged(x: Node, size: Shape) -> Node:
    (height, width), (batch, channels) = _image_size(x), x.shape[:2]
    if not height or not width or size[0] % height or size[1] % width:
        raise ShapeError(f"an image of size {(height, width)} does not divide one of size {size}.")
    pixels = channels_last(x).reshape((batch, height, 1, width, 1, channels))
    blocks = (batch, height, size[0] // height, width, size[1] // width, channels)
    return channels_first(broadcast_to(pixels, blocks).reshape((batch, *size, channels)))


@composite(
    samples=[
        Sample(
            floats(2, 3, 1, 2),
            floats(2, 1, 2, 4),
            scale=2,
            expect=lambda x, y: np.hstack([x.repeat(2, 2).repeat(2, 3), y]),
        ),
        Sample(floats(2, 3, 4), scale=2, raises=ValueError),
    ]
)
def upsampling(x: Node, *others: Node, scale: int, multi_input_mode: str = "concat") -> Node:
    """Repeat each pixel `scale` times each way. Other images grow to the same size.

    They are then joined along the channels ("concat") or added ("sum").
    """
    if multi_input_mode not in ("concat", "sum"):
        raise ArgumentError(f"multi_input_mode is 'concat' or 'sum', not {multi_input_mode!r}.")
    size = tuple(map(operator.mul, _image_size(x), per_axis("scale", scale, 2, 1)))
    parts = [_enlarged(part, size) for part in (x, *others)]
    if multi_input_mode == "concat" and others:
        return concatenate(*parts, axis=1)
    return functools.reduce(operator.add, parts)


def bilinear_shapes(x: Node | Spec, scale: int) -> dict[str, Shape]:
    """The shape of the weight of `bilinear_upsampling`."""
    return {"weight": (x.shape[1], 1, *[2 * scale - scale % 2] * 2)}


@composite(
    fill=bilinear_shapes,
    samples=[
        Sample(floats(2, 3, 2, 2), floats(3, 1, 1, 1), scale=1, expect=lambda x, w: x * w[:, 0])
    ],
)
def bilinear_upsampling(x: Node, weight: Node, *, scale: int) -> Node:
    """Enlarge each channel by a deconvolution, whose weight `init.Bilinear` usually sets."""
    _image_size(x)
    kernel = bilinear_shapes(x, scale)["weight"][2:]
    return deconvolution.body(
        x, weight, kernel=kernel, stride=scale, pad=scale // 2, num_group=x.shape[1]
    )


def _interpolated(x: Node, axis: int, size: int, align_corners: bool) -> Node:
    old, index = x.shape[axis], positions(size).astype(FLOAT64)
    if align_corners:
        place = index * ((old - 1) / max(1, size - 1))
    else:
        place = maximum((index + 0.5) * (old / size) - 0.5, 0)
    before = floor(place)
    low, high = (take(x, before + step, axis, "clip") for step in (0, 1))
    share = (place - before).astype(x.dtype).reshape((size, *[1] * (x.ndim - 1 - axis)))
    return low * (1 - share) + high * share


@composite(
    samples=[
        Sample(
            floats(2, 3, 1, 2),
            size=(1, 3),
            expect=lambda x: np.stack([x[..., 0], x.mean(-1), x[..., 1]], -1),
        )
    ]
)
def bilinear_resize(x: Node, *, size: Sizes, align_corners: bool = True) -> Node:
    """Interpolate to a size, matching the corner pixels' centres or else their outer edges."""
    _image_size(x)
    dtype, wide = float_dtypes(x)
    x = x.astype(wide)
    for axis, length in enumerate(per_axis("size", size, 2, 1), 2):
        x = _interpolated(x, axis, length, align_corners)
    return x.astype(dtype)
