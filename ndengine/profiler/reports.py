"""The log as a table, as JSON in MXNet's layout, and in Chrome's trace event format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from ndengine._utils.text import aligned, printable
from ndengine.profiler.log import Event, Rows, Table

#: {"Time", "Memory" or "Counters": {category: {name: {column: number}}}}
Summary = dict[str, dict[str, dict[str, dict[str, float]]]]

#: For each table: its part of the summary, and how many of its own units make one of that part's.
_PARTS = {
    Table.WORK: ("Time", 1e6),
    Table.SPANS: ("Time", 1e6),
    Table.MEMORY: ("Memory", 1e3),
    Table.COUNTERS: ("Counters", 1),
}
_HEADINGS = {
    "Time": ("Total Count", "Time (ms)", "Min Time (ms)", "Max Time (ms)", "Avg Time (ms)"),
    "Memory": ("Total Count", "Min Use (kB)", "Max Use (kB)", "Avg Use (kB)"),
    "Counters": ("Total Count", "Min", "Max", "Avg"),
}
_FIRST = {"operator": 0, "planning": 1, "compiling": 2}


def summary(tables: Mapping[Table, Rows], sort_by: str, ascending: bool) -> Summary:
    """The rows by category, in order."""
    parts: Summary = {part: {} for part in _HEADINGS}
    for table, (part, unit) in _PARTS.items():
        rows = list(tables[table].items())
        rows.sort(key=lambda item: getattr(item[1], sort_by), reverse=not ascending)
        rows.sort(key=lambda item: (_FIRST.get(item[0][0], len(_FIRST)), item[0][0]))
        columns = (["Total"] if part == "Time" else []) + ["Min", "Max", "Avg"]
        for (category, name), row in rows:
            numbers = {column: getattr(row, column.lower()) / unit for column in columns}
            parts[part].setdefault(category, {})[name] = {"Count": row.count, **numbers}
    return parts


def as_json(parts: Summary) -> str:
    """A summary for programs."""
    return json.dumps({**parts, "Unit": {"Time": "ms", "Memory": "kB"}}, indent=2)


def as_table(parts: Summary) -> str:
    """A summary for people."""
    lines = ["Profile Statistics:"]
    for part, categories in parts.items():
        for category, rows in categories.items():
            cells = [("Name", *_HEADINGS[part])]
            for name, row in rows.items():
                count, *numbers = row.values()
                cells.append((printable(name), str(count), *(f"{x:.4f}" for x in numbers)))
            title = printable(category)
            lines += ["", title, "=" * len(title), *aligned(cells, numbers=True)]
    return "\n".join(lines) + "\n"


def _trace_events(events: Sequence[Event]) -> Iterator[dict[str, Any]]:
    process = {"pid": os.getpid()}
    yield {"ph": "M", "name": "process_name", **process, "args": {"name": "ndengine"}}
    for thread, name in {event.thread: event.thread_name for event in events}.items():
        yield {"ph": "M", "name": "thread_name", **process, "tid": thread, "args": {"name": name}}
    origin = min((event.start for event in events), default=0)
    for number, event in enumerate(events):
        entry: dict[str, Any] = {
            "ph": event.phase, "cat": event.category, "name": event.name, **process,
            "tid": event.thread, "ts": (event.start - origin) / 1e3, "args": event.details,
        }  # fmt: skip
        if event.phase == "X":
            entry["dur"] = event.duration / 1e3
        elif event.phase == "i":
            entry["s"] = event.details["scope"][0]
        elif event.phase == "b":  # it need not nest within a thread's events, so it has two ends
            entry["id"] = number
            yield entry
            entry = entry | {"ph": "e", "ts": (event.start + event.duration - origin) / 1e3}
        yield entry


def write_trace(file: IO[bytes], events: Sequence[Event], dropped: int) -> None:
    """Write the events one at a time, so that the text is never all in memory."""
    file.write(b'{"displayTimeUnit": "ms", "otherData": {"dropped_events": %d},' % dropped)
    separator = b' "traceEvents": [\n'
    for entry in _trace_events(events):
        file.write(separator + json.dumps(entry).encode())
        separator = b",\n"
    file.write(b"\n]}\n")
