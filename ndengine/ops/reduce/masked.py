"""Reductions that leave some elements out."""

from __future__ import annotations

from math import inf, nan

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.ir.op import Node, registry
from ndengine.ops.array.creation import broadcast_to, filled
from ndengine.ops.elementwise import isnan, maximum, minimum, where
from ndengine.ops.families import composite
from ndengine.ops.reduce.reduction import Axis, all_, any_, argmax, max_, min_, sum_
from ndengine.ops.samples import Sample, bools, floats
from ndengine.storage import dtypes
from ndengine.storage.dtypes import BOOL, DType

GAPPY = np.array([[1.0, nan, 4, 2], [3, 5, nan, nan]])
_IDENTITIES = {"sum": 0, "prod": 1, "mean": 0, "any": False, "all": True}


def _extreme_from(
    x: Node, mask: Node, initial: Node, fold: str, axis: Axis, keepdims: bool
) -> Node:
    initial = initial.astype(x.dtype)
    if not x.size:
        return broadcast_to(initial, sum_(x, axis, keepdims).shape)
    combine = maximum if fold == "max" else minimum
    # Masked elements take a value that cannot win, so that they share no gradient in a tie.
    worst = (min_ if fold == "max" else max_)(where(isnan(x), initial, x))
    if dtypes.rank(x.dtype) == 2:
        worst = filled(-inf if fold == "max" else inf, (), x.dtype)
    found = registry[fold](where(mask, x, worst), axis, keepdims)
    return where(any_(mask, axis, keepdims), combine(found, initial), initial)


@composite(
    samples=[
        Sample(
            floats(3, 4),
            bools(4),
            2,
            fold="prod",
            axis=1,
            expect=lambda x, m, i: x.prod(1, initial=i, where=m),
        ),
        Sample(
            floats(3, 4),
            bools(3, 4),
            0,
            fold="max",
            axis=0,
            expect=lambda x, m, i: x.max(0, initial=i, where=m),
        ),
        Sample(GAPPY, GAPPY > 0, fold="mean", expect=lambda x, m: x.mean(where=m)),
        Sample(floats(3), bools(3), fold="min", raises=ValueError),
    ]
)
def reduce_where(
    x: Node,
    mask: Node,
    initial: Node | None = None,
    *,
    fold: str,
    axis: Axis = None,
    keepdims: bool = False,
    dtype: DType | None = None,
) -> Node:
    """The reduction called `fold`, of an initial value and the elements where a mask holds."""
    mask = broadcast_to(mask.astype(BOOL), x.shape)
    if fold in ("max", "min") and initial is not None:
        return _extreme_from(x, mask, initial, fold, axis, keepdims)
    if fold not in _IDENTITIES:
        raise ArgumentError(f"{fold} with `where` needs an `initial` value.")
    x = where(mask, x, filled(_IDENTITIES[fold], (), x.dtype))
    if fold == "mean":
        wide = dtypes.FLOAT64 if dtypes.rank(x.dtype) < 2 else dtypes.widened(x.dtype)
        total = sum_(x.astype(wide), axis, keepdims) / sum_(mask, axis, keepdims)
        return total.astype(dtype or dtypes.to_float(x.dtype))
    result = registry[fold](x if dtype is None else x.astype(dtype), axis, keepdims)
    if initial is not None:
        initial = initial.astype(result.dtype)
        result = result + initial if fold == "sum" else result * initial
    return result.astype(dtype or result.dtype)


@composite(samples=[Sample(GAPPY, fill=7, expect=lambda x: np.nan_to_num(x, nan=7))])
def without_nan(x: Node, *, fill: float) -> Node:
    """x with a number in place of each NaN."""
    return x if dtypes.rank(x.dtype) < 2 else where(isnan(x), fill, x)


@composite(samples=[Sample(GAPPY, axis=0, largest=False, expect=lambda x: np.nanmin(x, 0))])
def nan_extreme(
    x: Node, *, axis: Axis = None, keepdims: bool = False, largest: bool = True
) -> Node:
    """The largest or smallest element that is not NaN; NaN if there is none."""
    found = (max_ if largest else min_)(without_nan(x, -inf if largest else inf), axis, keepdims)
    return found if dtypes.rank(x.dtype) < 2 else where(all_(isnan(x), axis, keepdims), nan, found)


@composite(samples=[Sample(GAPPY, axis=1, expect=lambda x: np.nanargmax(x, 1))])
def nan_position(
    x: Node, *, axis: int | None = None, keepdims: bool = False, largest: bool = True
) -> Node:
    """Where the first largest or smallest element is, leaving out NaN; -1 if all are NaN."""
    chosen = x == nan_extreme(x, axis, True, largest)
    return where(any_(chosen, axis, keepdims), argmax(chosen, axis, keepdims), -1)
