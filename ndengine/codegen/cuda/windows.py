"""Loops over sliding windows of channel-last arrays, and pooling.

A loop has an axis for each axis of positions and of taps. Its counters say where a tap falls, and
`fetch` loads only what lies inside the image, so nothing is ever padded.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ndengine.codegen import scalar
from ndengine.codegen.cpu.tiling import Operand
from ndengine.codegen.cpu.windows import Window
from ndengine.codegen.cuda import tiling
from ndengine.codegen.cuda.launches import Launch
from ndengine.codegen.scalar import Expr
from ndengine.storage.dtypes import INT32, INT64
from ndengine.storage.spec import Shape, dense_strides


class Sliding(tiling.Nest):
    """A loop over the batch, the pixels, the taps and some axes of `channels`, in that order.

    The pixels are the window's positions; or, `backward`, the elements of its source.
    """

    def __init__(self, window: Window, batch: int, channels: Shape, backward: bool = False) -> None:
        pixels, rank = window.source if backward else window.target, len(window.kernel)
        super().__init__((batch, *pixels, *window.kernel, *channels))
        self.window = window
        self.pixels, self.taps = range(1, 1 + rank), range(1 + rank, 1 + 2 * rank)
        self.channels = range(1 + 2 * rank, len(self.shape))
        #: The axes of an image that has a value for each pixel.
        self.own = (0, *self.pixels, *self.channels)
        inside, self._positions = [], []
        axes = zip(self.pixels, self.taps, window.stride, window.dilate, window.pad, strict=True)
        for k, (pixel, tap, stride, dilate, pad) in enumerate(axes):
            if backward:
                place = self.counter({pixel: 1, tap: -dilate}, pad, INT32)
                self._positions.append(place / stride)
                inside += [self._positions[k] * stride == place, place >= 0]
                inside.append(self._positions[k] < self.counter({}, window.target[k], INT32))
            else:
                place = self.counter({pixel: stride, tap: dilate}, -pad, INT32)
                inside += [place >= 0, place < self.counter({}, window.source[k], INT32)]
        #: Whether the tap joins this pixel to one of the other image.
        self.inside: Expr = functools.reduce(operator.and_, inside)

    def tap_number(self) -> Expr:
        """The place of the tap in C order."""
        steps = dense_strides(self.window.kernel)
        return self.counter(dict(zip(self.taps, steps, strict=True)), 0, INT32)

    def covered(self, x: Operand, channels: Sequence[int]) -> Expr:
        """The element of a source under the tap, or zero. Its last axes are those `channels`."""
        window, steps = self.window, x.strides[1 : 1 + len(self.taps)]
        strides = dict(zip((0, *self.pixels, *channels), x.strides, strict=True))
        for k, step in enumerate(steps):
            strides |= {
                self.pixels[k]: step * window.stride[k],
                self.taps[k]: step * window.dilate[k],
            }
        corner = -sum(map(operator.mul, steps, window.pad))
        return self.fetch(x, strides, corner, self.inside, scalar.const(0, INT64))

    def covering(self, y: Operand, rest: Sequence[int]) -> Expr:
        """The element of a target whose tap is on this pixel, or zero. `rest` are its last axes."""
        steps, others = y.strides[1 : 1 + len(self.taps)], y.strides[1 + len(self.taps) :]
        moves = (
            scalar.cast(position, INT64) * self.counter({}, step, INT64)
            for position, step in zip(self._positions, steps, strict=True)
        )
        strides = dict(zip((0, *rest), (y.strides[0], *others), strict=True))
        return self.fetch(y, strides, 0, self.inside, functools.reduce(operator.add, moves))


def pool(
    x: Operand, chosen: Operand | None, out: Operand, window: Window, backward: bool
) -> list[Launch]:
    """Launches for the sum over each window, or for its transpose. See `ops.nn.pooling`."""
    nest = Sliding(window, x.shape[0], x.shape[-1:], backward)
    term = (nest.covering if backward else nest.covered)(x, nest.channels)
    if chosen is not None:
        number = nest.covering(chosen, nest.channels) if backward else nest.read(chosen, nest.own)
        term = scalar.where(scalar.cast(number, INT32) == nest.tap_number(), term, 0)
    nest.write(out, nest.own, scalar.fold("sum", term))
    return nest.launches(nest.taps)


def maximum(x: Operand, out: Sequence[Operand], window: Window) -> list[Launch]:
    """Launches for the largest tap of each window, and the number of the first such tap."""
    nest = Sliding(window, x.shape[0], x.shape[-1:])
    value, none = nest.covered(x, nest.channels), np.iinfo(INT32).max
    best = scalar.fold("max", scalar.where(nest.inside, value, -np.inf))
    wins = nest.inside & ((value == best) | scalar.isnan(value))
    first = scalar.fold("min", scalar.where(wins, nest.tap_number(), none))
    nest.write(out[0], nest.own, best)
    nest.write(out[1], nest.own, scalar.where(first == none, 0, first))
    return nest.launches(nest.taps)
