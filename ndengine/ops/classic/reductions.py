"""Reductions, sorting and products."""

from __future__ import annotations

from ndengine.ops import reduction
from ndengine.ops.classic.table import at_least_1d, classic
from ndengine.ops.families import normal_axes
from ndengine.ops.node import Node
from ndengine.ops.samples import Sample, floats
from ndengine.storage.spec import Shape


@classic("sum", "sum_axis", samples=[Sample(floats(2, 3), expect=lambda x: x.sum()[None])])
def sum_(
    data: Node, *, axis: Shape | None = None, keepdims: bool = False, exclude: bool = False
) -> Node:
    """The sum along some axes."""
    axes = normal_axes(axis or None, data.ndim)
    if exclude and axis:
        axes = tuple(k for k in range(data.ndim) if k not in axes)
    return at_least_1d(reduction.sum_(data, axes, keepdims))
