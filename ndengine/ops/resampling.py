"""Enlarging and cropping channel-first images."""

from __future__ import annotations

import functools
import operator

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ops.convolution import deconvolution
from ndengine.ops.creation import broadcast_to
from ndengine.ops.families import composite
from ndengine.ops.layout import Sizes, channels_first, channels_last, per_axis
from ndengine.ops.node import Node
from ndengine.ops.samples import Sample, floats
from ndengine.ops.shape import concatenate
from ndengine.storage.spec import Shape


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


@composite(
    fill=lambda x, scale: {"weight": (x.shape[1], 1, *[2 * scale - scale % 2] * 2)},
    samples=[
        Sample(floats(2, 3, 2, 2), floats(3, 1, 1, 1), scale=1, expect=lambda x, w: x * w[:, 0])
    ],
)
def bilinear_upsampling(x: Node, weight: Node, *, scale: int) -> Node:
    """Enlarge each channel by a deconvolution, which interpolates if `init.Bilinear` set its weight."""
    _image_size(x)
    kernel = 2 * scale - scale % 2
    return deconvolution.body(
        x, weight, kernel=kernel, stride=scale, pad=scale // 2, num_group=x.shape[1]
    )


@composite(
    samples=[
        Sample(floats(2, 3, 4, 5), h_w=(2, 3), center_crop=True, expect=lambda x: x[..., 1:3, 1:4]),
        Sample(floats(1, 1, 4, 5), floats(1, 1, 2, 2), offset=(3, 0), raises=ValueError),
    ]
)
def crop(
    x: Node,
    like: Node | None = None,
    *,
    offset: Sizes = (0, 0),
    h_w: Sizes = (0, 0),
    center_crop: bool = False,
) -> Node:
    """Cut out a rectangle of size h_w, or the size of `like`, at an offset or at the centre."""
    height, width = _image_size(x)
    rows, cols = per_axis("h_w", h_w, 2, 1) if like is None else _image_size(like)
    centre = (height - rows) // 2, (width - cols) // 2
    top, left = centre if center_crop else per_axis("offset", offset, 2, 0)
    if top + rows > height or left + cols > width:
        raise ShapeError(f"a crop of {(rows, cols)} at {(top, left)} does not fit in {x.shape}.")
    return x[..., top : top + rows, left : left + cols]
