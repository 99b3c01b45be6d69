"""Making the entries of the tape. `backprop` walks them.

An entry refers to raw buffers and to earlier entries, never to arrays. So whatever backward does
not need is freed as soon as the user lets go of it, and the tape makes no reference cycles.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ndengine import settings
from ndengine._utils.hooks import Line, user_line
from ndengine.compiler.signature import Fit
from ndengine.compiler.vjp import Derivative
from ndengine.ndarray import FREE, FREED, AGInfo, NDArray, Part, materialize, snapshot, storage_of

#: The guard of something that cannot change.
UNGUARDED = FREE, FREE.version

new_entry: Callable[[type[AGInfo]], AGInfo]
#: Counts down, so that a heap gives the latest entry first. Odd numbers fit between entries.
next_order = itertools.count(0, -2).__next__
_order_of = operator.attrgetter("order")


class LocatedInfo(AGInfo):
    """An entry made under the `check` setting. `line` is the user's line that recorded it."""

    __slots__ = ("line",)
    line: Line | None


def _new_located(_: type[AGInfo]) -> AGInfo:
    info = LocatedInfo()
    info.line = user_line()
    return info


def _follow_settings() -> None:
    global new_entry
    new_entry = object.__new__ if settings.current.check == "off" else _new_located


_follow_settings()
settings.on_change.append(_follow_settings)


def entry(
    rule: Any = None,
    parents: Sequence[AGInfo] = (),
    saved: Sequence[Any] = (),
    guards: Any = (),
    fit: Fit = (),
) -> AGInfo:
    """A new entry, later than all others."""
    info = new_entry(AGInfo)
    info.rule = rule
    info.parents = parents
    info.saved = saved
    info.guards = guards
    info.mark = None
    info.fit = fit
    info.order = next_order()
    return info


def record(fit: Fit, parents: Sequence[AGInfo], values: Sequence[Any]) -> AGInfo:
    """The entry for one call. `values` are its operands, then all the outputs of its plan."""
    derivative: Derivative = fit[0]
    for parent in parents:
        if parent.rule is not FREED:
            break
    else:  # no gradient can come of it, so a running total of losses builds no chain
        return entry(FREED)
    saved, guards = [], []
    for k in derivative.residuals:
        x = values[k]
        if isinstance(x, NDArray) and x._var.exposed:  # no version would show a change to it
            saved.append(snapshot(x)._data)
            guards.append(UNGUARDED)
        elif isinstance(x, NDArray):
            var = x._var
            if var is FREE:
                var = storage_of(x)
            var.saved = True
            saved.append(x._data)
            guards.append((var, var.version))
        else:
            saved.append(x)
            guards.append(UNGUARDED)
    return entry(derivative, parents, saved, guards, fit)


def attach_outputs(hub: AGInfo, outputs: Sequence[NDArray]) -> None:
    """Give each of several outputs an entry of its own, whose parent is `hub`."""
    for number, x in enumerate(outputs):
        materialize(x)
        x._ag = entry(FREED) if hub.rule is FREED else entry(Part(number, len(outputs)), (hub,))


def between(heads: Sequence[AGInfo], targets: set[AGInfo]) -> set[AGInfo]:
    """The targets, and the entries on a path from a head to one of them."""
    oldest = max([info.order for info in targets])
    seen, stack, inner = set(heads), list(heads), []
    while stack:
        if (info := stack.pop()).rule is not None:
            inner.append(info)
            for parent in info.parents:
                if parent.order <= oldest and parent not in seen:
                    seen.add(parent)
                    stack.append(parent)
    needed = set(targets)
    for info in sorted(inner, key=_order_of, reverse=True):
        if info.rule is FREED or not needed.isdisjoint(info.parents):
            needed.add(info)
    return needed
