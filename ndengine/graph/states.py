"""`States`: what the stateful ops of an executor or a static block keep from one call to the next.

Such ops run in the calling thread, in the order in which the program called them, whether it is
compiled or not. So a node is known as the n-th run of its op within a call, and its state outlasts
any trace.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ndengine.ir.op import Op

#: How many pairs of a node and a signature one owner keeps states for.
_MOST = 1 << 16


class Loan:
    """One call's use of a state. The tape holds it for as long as a backward pass may need it."""

    __slots__ = ("__weakref__", "state")

    def __init__(self, state: Any) -> None:
        self.state = state


class _Kept:
    def __init__(self, state: Any) -> None:
        self.state = state
        self.borrower: Callable[[], Loan | None] = lambda: None


class _PerThread(threading.local):
    #: The states of the call under way, and how often each op has run in it.
    call: tuple[States, Counter[Op]] | None = None


_thread = _PerThread()


@contextlib.contextmanager
def using(states: States | None) -> Iterator[None]:
    """Make the block one call of the owner of `states`. With None, each op gets a new state."""
    outer, _thread.call = _thread.call, None if states is None else (states, Counter())
    try:
        yield
    finally:
        _thread.call = outer


def in_use() -> States | None:
    """The states of the call under way, if it keeps any."""
    return _thread.call and _thread.call[0]


class States:
    """With `overlapping`, a recorded call may still get its backward pass after later calls.

    Those must not overwrite what it left in its state, so they get other states until then.
    """

    def __init__(self, overlapping: bool = True) -> None:
        self.overlapping = overlapping
        self.nodes: dict[Hashable, tuple[threading.RLock, list[_Kept]]] = {}

    @contextlib.contextmanager
    def lend(
        self, op: Op, signature: Hashable, create: Callable[[], Any], recorded: bool
    ) -> Iterator[Loan]:
        """The state for the next run of `op`, which no other thread gets until the block ends."""
        assert _thread.call is not None
        runs = _thread.call[1]
        runs[op] += 1
        lock, kept = self._node((op, runs[op], signature))
        with lock:
            free = next((x for x in kept if x.borrower() is None), None)
            if free is None:
                kept.append(free := _Kept(create()))
            yield (loan := Loan(free.state))
            if recorded and self.overlapping:
                free.borrower = weakref.ref(loan)

    def _node(self, key: Hashable) -> tuple[threading.RLock, list[_Kept]]:
        if (node := self.nodes.get(key)) is None:
            node = self.nodes.setdefault(key, (threading.RLock(), []))
            if len(self.nodes) > _MOST:
                del self.nodes[next(iter(self.nodes))]
        return node
