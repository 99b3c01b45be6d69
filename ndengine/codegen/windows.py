"""Sliding windows over channel-last arrays."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from ndengine.storage.spec import Shape


@dataclass(frozen=True)
class Window:
    """Where a window lies, along each spatial axis.

    At position `p` of `target`, tap `t` of `kernel` covers element `p * stride + t * dilate - pad`
    of `source`. A tap that falls outside the source is padding.
    """

    source: Shape
    target: Shape
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    @property
    def count(self) -> int:
        """How many taps there are."""
        return math.prod(self.kernel)

    def taps(self) -> list[Shape]:
        """Every tap, in C order."""
        return list(itertools.product(*map(range, self.kernel)))

    def shift(self, tap: Shape) -> Shape:
        """The element that a tap covers at position 0."""
        return tuple(t * d - p for t, d, p in zip(tap, self.dilate, self.pad, strict=True))

    def overlap(self, tap: Shape) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Index the elements that a tap covers, and the positions at which it does, in a batch."""
        covered, positions = [slice(None)], [slice(None)]
        axes = zip(self.shift(tap), self.stride, self.source, self.target, strict=True)
        for shift, stride, size, count in axes:
            first = max(0, -(shift // stride))
            stop = max(first, min(count, -((shift - size) // stride)))
            covered.append(slice(first * stride + shift, stop * stride + shift, stride))
            positions.append(slice(first, stop))
        return tuple(covered), tuple(positions)
