"""The user's own spans, counters and marks. They are logged only while the profiler runs."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator
from time import perf_counter_ns as now
from typing import Self

from ndengine.errors import ArgumentError, MXNetError
from ndengine.profiler.log import Table, log
from ndengine.profiler.probes import span, thread

#: Chrome has no scope for a task or for a marker alone, so those are marks on a thread.
_MARK_SCOPES = {"global": "global", "process": "process"} | dict.fromkeys(
    ("thread", "task", "marker"), "thread"
)


@contextlib.contextmanager
def scope(name: str = "<unk>:", append_mode: bool = True) -> Iterator[None]:
    """Time a block, and label the ops that it calls, wherever they come to run.

    With `append_mode`, the label starts with that of the enclosing scope, as in "epoch:forward".
    """
    outer, name = thread.scope, str(name).removesuffix(":")
    thread.scope = label = f"{outer}:{name}" if append_mode and outer else name
    start = now()
    try:
        yield
    finally:
        thread.scope = outer
        span("X", "scope", label, start)


class _Named:
    def __init__(self, name: str) -> None:
        self.name = str(name)

    def __str__(self) -> str:
        return self.name


class Domain(_Named):
    """A section of the table, for tasks, frames, counters and markers that belong together."""

    def new_task(self, name: str) -> Task:
        """A `Task` in this domain."""
        return Task(self, name)

    def new_frame(self, name: str) -> Frame:
        """A `Frame` in this domain."""
        return Frame(self, name)

    def new_counter(self, name: str, value: float | None = None) -> Counter:
        """A `Counter` in this domain."""
        return Counter(self, name, value)

    def new_marker(self, name: str) -> Marker:
        """A `Marker` in this domain."""
        return Marker(self, name)


class _Span(_Named):
    def __init__(self, category: str, name: str) -> None:
        super().__init__(name)
        self._category = category
        self._start: int | None = None

    def start(self) -> None:
        """Start timing."""
        self._start = now()

    def stop(self) -> None:
        """Log the time since `start`."""
        if self._start is None:
            raise MXNetError(f"stop: {type(self).__name__} {self.name!r} has not been started.")
        span("b", self._category, self.name, self._start)
        self._start = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Task(_Span):
    """A piece of work, from `start` to `stop`. It may overlap others, and end on another thread."""

    def __init__(self, domain: Domain, name: str) -> None:
        super().__init__(str(domain), name)


class Frame(_Span):
    """One round of something that repeats, such as a training step."""

    def __init__(self, domain: Domain, name: str) -> None:
        super().__init__(f"{domain},frame", name)


class Event(_Span):
    """A span that belongs to no domain."""

    def __init__(self, name: str) -> None:
        super().__init__("event", name)


class Counter(_Named):
    """A number that is plotted against time."""

    def __init__(self, domain: Domain, name: str, value: float | None = None) -> None:
        super().__init__(name)
        self._category, self._value = str(domain), 0.0
        if value is not None:
            self.set_value(value)

    def set_value(self, value: float) -> None:
        """Give it a new value."""
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ArgumentError(f"Counter: {self.name!r} needs a finite number, not {value!r}.")
        with log.lock:
            self._value = float(value)
            log.count(Table.COUNTERS, self._category, self.name, self._value)
            log.note("C", self._category, self.name, time := now(), time, {self.name: self._value})

    def increment(self, delta: float = 1) -> None:
        """Add to it."""
        with log.lock:
            self.set_value(self._value + delta)

    def decrement(self, delta: float = 1) -> None:
        """Subtract from it."""
        self.increment(-delta)

    def __iadd__(self, delta: float) -> Self:
        self.increment(delta)
        return self

    def __isub__(self, delta: float) -> Self:
        self.decrement(delta)
        return self


class Marker(_Named):
    """Marks instants in the trace."""

    def __init__(self, domain: Domain, name: str) -> None:
        super().__init__(name)
        self._category = f"{domain},instant_marker"

    def mark(self, scope: str = "process") -> None:
        """Mark this instant. `scope` says across how much of the trace the mark is drawn."""
        if scope not in _MARK_SCOPES:
            raise ArgumentError(f"mark: scope must be one of {list(_MARK_SCOPES)}, not {scope!r}.")
        log.note(
            "i", self._category, self.name, time := now(), time, {"scope": _MARK_SCOPES[scope]}
        )
