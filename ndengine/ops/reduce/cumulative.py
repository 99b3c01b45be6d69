"""Running sums and products, and the differences that undo them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.ir.graph import check_count
from ndengine.ir.op import Node, Op
from ndengine.ops.array.arrangement import flat_or_axis, flip
from ndengine.ops.array.creation import broadcast_to, filled
from ndengine.ops.array.shape import along, concatenate, join
from ndengine.ops.families import common_dtype, composite, normal_axis
from ndengine.ops.reduce.reduction import accumulator
from ndengine.ops.samples import Sample, floats, integers, like
from ndengine.storage import dtypes
from ndengine.storage.dtypes import BOOL, DType
from ndengine.storage.spec import Shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """A shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def _scan(name: str, ufunc: str, grad: Callable[..., Node], samples: list[Sample]) -> Op:
    return Op(
        f"scan_{name}",
        doc=f"The primitive under `cum{name}`.",
        kernel=lambda xp, x, *, axis, out: getattr(xp, ufunc).accumulate(x, axis, x.dtype, out),
        infer=lambda x: x,
        grad={"x": grad},
        cost=lambda x: 2 * x.size,
        samples=samples,
    )


scan_sum: Op = _scan(
    "sum",
    "add",
    lambda g, axis: flip(scan_sum(flip(g, axis), axis), axis),
    [like(np.cumsum, floats(3, 4), axis=1)],
)


def _shifted(x: Node, axis: int, steps: int, fill: float) -> Node:
    """x moved toward the end of an axis, or toward its start if `steps` is negative."""
    edge = filled(fill, resized(x.shape, axis, abs(steps)), x.dtype)
    if steps > 0:
        return join(edge, along(x, axis, None, -steps), axis=axis)
    return join(along(x, axis, -steps, None), edge, axis=axis)


def _scan_prod_grad(g: Node, x: Node, out: Node, axis: int) -> Node:
    """Solve t[i] = g[i] + x[i + 1] t[i + 1] by doubling. It never divides, so zeros are fine."""
    if not x.size:
        return g
    total, factor, reach = g, _shifted(x, axis, -1, 0), 1
    while reach < x.shape[axis]:
        total = total + factor * _shifted(total, axis, -reach, 0)
        factor, reach = factor * _shifted(factor, axis, -reach, 0), 2 * reach
    return total * _shifted(out, axis, 1, 1)


scan_prod = _scan(
    "prod",
    "multiply",
    _scan_prod_grad,
    [like(np.cumprod, np.array([[2.0, 0, 3, 0, 5], [1, 2, 3, 4, 5]]), axis=1)],
)


def _running(scan: Op, x: Node, axis: int | None, dtype: DType | None, first: int | None) -> Node:
    x, axis = flat_or_axis(x.reshape(x.shape or (1,)), axis)
    dtype = accumulator(x, dtype)
    result = scan(x.astype(dtypes.widened(dtype)), axis).astype(dtype)
    if first is None:
        return result
    return join(filled(first, resized(x.shape, axis, 1), dtype), result, axis=axis)


@composite(
    samples=[
        like(np.cumsum, floats(2, 3)),
        like(np.cumulative_sum, integers(0, 99, 9, dtype="int8"), include_initial=True),
    ]
)
def cumsum(
    x: Node, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Node:
    """The running sum along an axis, or of the flattened array."""
    return _running(scan_sum, x, axis, dtype, 0 if include_initial else None)


@composite(samples=[like(np.cumprod, floats(3, 2), axis=0)])
def cumprod(
    x: Node, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Node:
    """The running product along an axis, or of the flattened array."""
    return _running(scan_prod, x, axis, dtype, 1 if include_initial else None)


def _less(later: Node, earlier: Node) -> Node:
    return later != earlier if later.dtype == BOOL else later - earlier


@composite(
    samples=[
        like(np.diff, floats(4, 3), n=2, axis=0),
        Sample(floats(2, 3), 1.0, before=True, expect=lambda x, v: np.diff(x, prepend=v)),
    ]
)
def diff(x: Node, *ends: Node, n: int = 1, axis: int = -1, before: bool = False) -> Node:
    """The n-th differences of neighbours along an axis.

    The `ends` are joined to x first: after it, except that the first goes `before` if that is set.
    """
    axis = normal_axis(axis, x.ndim)
    if n < 0:
        raise ArgumentError(f"the order cannot be negative, got {n}.")
    if ends and n:
        edge = resized(x.shape, axis, 1)
        parts: list[Any] = [
            end if end.ndim else broadcast_to(end.astype(common_dtype([x, end])), edge)
            for end in ends
        ]
        x = concatenate.body(*parts[:before], x, *parts[before:], axis=axis)
    for _ in range(check_count("n", n) // 2):  # two orders in one pass over memory
        first, middle, last = (along(x, axis, *span) for span in ((0, -2), (1, -1), (2, None)))
        x = _less(_less(last, middle), _less(middle, first))
    if n % 2:
        x = _less(along(x, axis, 1, None), along(x, axis, None, -1))
    return x
