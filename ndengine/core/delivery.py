"""Put the gradients that a walk of the tape has found into the arrays that their marks name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ndengine.core.backprop import Flows, Raw
from ndengine.core.dispatch import Runtime
from ndengine.core.tape import entry
from ndengine.errors import AutogradError
from ndengine.ir.op import OpReq
from ndengine.ndarray import FREE, AGInfo, Mark, NDArray, ready, wrap
from ndengine.ops.array import creation
from ndengine.ops.elementwise import copy
from ndengine.ops.sparse.storage import sparse_zeros
from ndengine.storage import dtypes

#: `backward` delivers the gradient of such a mark as soon as it is final, and then makes the call.
watchers: dict[Mark, Callable[[], None]] = {}


def clear(runtime: Runtime, x: NDArray) -> None:
    """Set an array to zero, with no recording. For a sparse one this takes no time."""
    if x.stype == "default":
        runtime.write(creation.full_like, (x, 0), (None, None), (x,), OpReq.kWriteTo)
    else:
        runtime.write(sparse_zeros, (), (x.shape, x.dtype, x.stype, x.device), (x,), OpReq.kWriteTo)


def deliver(runtime: Runtime, found: dict[AGInfo, Raw | None]) -> None:
    """Honour the write request of each entry that has a mark."""
    for info, g in found.items():
        mark = info.mark
        if mark is None:
            continue
        grad = mark.grad
        if g is None:
            _deliver_zero(runtime, mark)
        elif g[0] is grad._data:
            pass  # it was computed there
        elif (
            g[2]
            and g[1] is grad._kind
            and info.rule is None
            and mark.req is OpReq.kWriteTo
            and not grad._var.shared
        ):
            grad._data, grad._var = g[0], FREE  # nobody can tell this from a copy
        else:
            runtime.write(copy, (wrap(NDArray, g[0], g[1]),), (), (grad,), mark.req)
            ready(grad)  # the engine does not know whose buffer that copy reads
        mark.fresh = True


def _deliver_zero(runtime: Runtime, mark: Mark) -> None:
    if dtypes.rank(mark.grad.dtype) < 2:
        raise AutogradError(
            f"backward: an array of {mark.grad.dtype} has no gradient. Convert it to a float dtype"
            " before `attach_grad()`."
        )
    if mark.req is not OpReq.kAddTo:
        clear(runtime, mark.grad)


class _Delivery:
    """The rule of an extra entry, which hands over the gradients of some watched leaves."""

    def __init__(self, leaves: list[AGInfo], found: dict[AGInfo, Any]) -> None:
        self.leaves, self.found = leaves, found

    def through(self, info: AGInfo, g: Any, which: Any, mode: Any) -> Flows:
        for leaf in filter(self.found.__contains__, self.leaves):
            deliver(mode.runtime, {leaf: self.found.pop(leaf)})
            if leaf.mark is not None and (watcher := watchers.get(leaf.mark)):
                watcher()
        return ()


def early_deliveries(heads: Iterable[AGInfo], found: dict[AGInfo, Any]) -> list[tuple[AGInfo, Any]]:
    """Flows that make the walk deliver each watched leaf right after the oldest use of it."""
    oldest: dict[AGInfo, int] = {}
    seen = set(stack := list(heads))
    while stack:
        info = stack.pop()
        for parent in info.parents:
            if parent.rule is None:
                if parent.mark in watchers:
                    oldest[parent] = max(info.order, oldest.get(parent, info.order))
            elif parent not in seen:
                seen.add(parent)
                stack.append(parent)
    due = defaultdict(list)
    for leaf, order in oldest.items():
        due[order].append(leaf)
    flows = []
    for order, leaves in due.items():
        flows.append((extra := entry(_Delivery(leaves, found)), True))
        extra.order = order + 1
    return flows
