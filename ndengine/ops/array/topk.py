"""The primitives under `topk` and under the checks that a graph makes of its own values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Op
from ndengine.ops.families import no_gradient
from ndengine.ops.samples import Sample, bools, floats, integers
from ndengine.storage import dtypes
from ndengine.storage.dtypes import BOOL, INT64
from ndengine.storage.spec import Spec

#: Selecting before sorting pays when a line is this many times longer than what is wanted of it.
_SELECT_FROM = 32


def _top_positions(xp: Any, x: Any, *, k: int, largest: bool) -> Any:
    key = x.astype(dtypes.widened(x.dtype), copy=False)
    if key.dtype.kind == "f":
        key = xp.fmin(key, xp.inf)  # NaN counts as the largest
    if largest:
        key = -key if key.dtype.kind == "f" else ~key
    if k == 1:
        return key.argmin(-1, keepdims=True)
    if not k or x.shape[-1] < _SELECT_FROM * k:
        return key.argsort(-1, kind="stable")[..., :k]
    worst = xp.partition(key, k - 1)[..., k - 1 : k]
    chosen = key <= worst
    if xp.count_nonzero(chosen) > worst.size * k:  # of those tied for last place, the first get in
        better, tied = key < worst, key == worst
        chosen = better | (tied & (tied.cumsum(-1) <= k - better.sum(-1, keepdims=True)))
    found = (xp.flatnonzero(chosen) % x.shape[-1]).reshape(*x.shape[:-1], k)
    order = xp.take_along_axis(key, found, -1).argsort(kind="stable")
    return xp.take_along_axis(found, order, -1)


def _top_spec(x: Spec, k: int) -> Spec:
    if not x.ndim or not 0 <= k <= x.shape[-1]:
        raise ShapeError(f"cannot choose {k} elements along the last axis of shape {x.shape}.")
    return Spec((*x.shape[:-1], k), INT64)


top_positions = Op(
    "top_positions",
    doc="Where the k largest or smallest elements of each row are, in order. Ties keep theirs.",
    kernel=_top_positions,
    infer=_top_spec,
    grad=no_gradient("x"),
    cost=lambda x: 4 * x.size,
    samples=[
        Sample(floats(2, 5), k=3, largest=True, expect=lambda x: np.argsort(-x)[:, :3]),
        Sample(
            integers(0, 20, 3, 99),
            k=3,
            largest=False,
            expect=lambda x: x.argsort(stable=True)[:, :3],
        ),
        Sample(np.array([1, np.nan, 3]), k=2, largest=True, expect=lambda _: np.array([1, 2])),
        Sample(floats(2), k=3, largest=True, raises=ValueError),
    ],
)


def _require(xp: Any, condition: Any, *, message: str) -> Any:
    if not np.all(condition):
        raise ArgumentError(message)
    return xp.array(True)


constraint_check = Op(
    "constraint_check",
    doc="True if every element is; otherwise it fails with the message.",
    kernel=_require,
    infer=lambda: Spec((), BOOL),
    grad=no_gradient("condition"),
    samples=[
        Sample(integers(1, 9, 3), message="no", expect=np.all),
        Sample(bools(99), message="no", raises=ValueError),
    ],
)
