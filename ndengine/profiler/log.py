"""What the profiler has gathered: running totals, and the latest events. Both are bounded."""

from __future__ import annotations

import collections
import copy
import enum
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

#: The trace keeps this many events, and then drops the oldest.
MAX_EVENTS = 200_000
#: Each table has this many rows. Later names share one more.
MAX_ROWS = 5000
_OVERFLOW = "too many names", "all others"


class Table(enum.Enum):
    """A set of rows. The user's spans have their own, so that they cannot crowd out the ops."""

    WORK = enum.auto()
    SPANS = enum.auto()
    MEMORY = enum.auto()
    COUNTERS = enum.auto()


@dataclass(slots=True)
class Row:
    """A summary of some numbers."""

    count: int = 0
    total: float = 0
    min: float = math.inf
    max: float = -math.inf

    @property
    def avg(self) -> float:
        """Their mean."""
        return self.total / self.count


Rows = dict[tuple[str, str], Row]


class Event(NamedTuple):
    """One entry of the trace. `phase` is Chrome's letter for its kind; times are nanoseconds."""

    phase: str
    category: str
    name: str
    start: int
    duration: int
    thread: int | None
    thread_name: str
    details: Mapping[str, Any]


class Log:
    """Any thread may add to it. What arrives while it is not `active` is left out."""

    def __init__(self) -> None:
        self.active = False
        self.lock = threading.RLock()
        self.clear_rows()
        self.clear_events()

    def clear_rows(self) -> None:
        """Start the tables afresh."""
        self._tables: dict[Table, Rows] = {table: {} for table in Table}

    def clear_events(self) -> None:
        """Start the trace afresh."""
        self._events, self._seen = collections.deque[Event](maxlen=MAX_EVENTS), 0

    def count(self, table: Table, category: str, name: str, value: float) -> None:
        """Add a number to a row."""
        with self.lock:
            if not self.active:
                return
            rows, key = self._tables[table], (category, name)
            if key not in rows and len(rows) >= MAX_ROWS:
                key = _OVERFLOW
            row = rows.get(key) or Row()
            row.count, row.total = row.count + 1, row.total + value
            row.min, row.max = min(row.min, value), max(row.max, value)
            rows[key] = row

    def note(
        self, phase: str, category: str, name: str, start: int, end: int, details: Mapping[str, Any]
    ) -> None:
        """Add an event of the calling thread to the trace."""
        thread = threading.current_thread()
        event = Event(
            phase, category, name, start, end - start, thread.native_id, thread.name, details
        )
        with self.lock:
            if self.active:
                self._events.append(event)
                self._seen += 1

    def tables(self, reset: bool) -> dict[Table, Rows]:
        """A copy of the tables."""
        with self.lock:
            tables = copy.deepcopy(self._tables)
            if reset:
                self.clear_rows()
        return tables

    def events(self) -> tuple[list[Event], int]:
        """A copy of the trace, and how many events it has dropped."""
        with self.lock:
            return list(self._events), self._seen - len(self._events)


log = Log()
