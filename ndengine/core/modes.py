"""The flags that each thread has for itself."""

from __future__ import annotations

import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class NumpyShape(enum.IntEnum):
    """Whether shapes follow NumPy, where 0 is a size. If not, 0 in a symbol's shape is unknown."""

    Off = 0
    ThreadLocalOn = 1
    GlobalOn = 2


class OptConstraint(enum.IntFlag):
    """Optimisations that must leave alone the nodes traced while the flag is set."""

    Nothing = 0
    DisableAMP = 1


class Modes:
    """One thread's flags.

    While `intercept` is set, ops are handed to it instead of being run. That is how deferred
    compute, hybridize and symbols get their graphs from ordinary array code.
    """

    __slots__ = ("constraint", "intercept", "numpy_shape", "outer", "recording", "training")

    def __init__(self) -> None:
        self.recording = self.training = self.numpy_shape = False
        self.constraint = OptConstraint.Nothing
        self.intercept: Any = None
        #: What the enclosing autograd scopes have to restore, as a linked list.
        self.outer: Any = None


class _PerThread(threading.local):
    # One lookup in a thread-local object costs as much as ten in a plain one.
    def __init__(self) -> None:
        self.modes = Modes()


thread = _PerThread()


@contextmanager
def changed(**flags: Any) -> Iterator[None]:
    """Set some of this thread's flags until the block ends."""
    modes = thread.modes
    before = {name: getattr(modes, name) for name in flags}
    try:
        for name, value in flags.items():
            setattr(modes, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(modes, name, value)
