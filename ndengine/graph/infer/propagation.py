"""Spread facts about values along a graph, in both directions, until nothing more is learnt."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from ndengine.errors import ArgumentError, blame
from ndengine.graph.infer.probing import REFUSALS
from ndengine.graph.vertex import Entry, Vertex, identity, variables


class Propagation:
    """What is known of each entry; None if nothing is. Subclasses say how one vertex adds to it.

    A vertex is looked at again only when one of its own entries has changed, and an entry changes
    only a few times, so the work is linear in the size of the graph.
    """

    title: str

    def __init__(self, order: Sequence[Vertex], given: Mapping[str, Any]) -> None:
        self.order, self.variables = order, variables(order)
        if strangers := [name for name in given if name not in self.variables]:
            raise ArgumentError(
                f"{self.title}: the graph has no input called {', '.join(map(repr, strangers))}."
                f" Its inputs are {_some(list(self.variables))}."
            )
        self._facts: dict[Any, Any] = {}
        self._touching: dict[Any, list[Vertex]] = defaultdict(list)
        calls = [vertex for vertex in order if vertex.op is not None]
        for vertex in calls:
            for entry in (*vertex.entries, *vertex.outputs):
                self._touching[identity(entry)].append(vertex)
        self._queue, self._queued = deque(calls), set(calls)
        for name, vertex in self.variables.items():
            fact = given.get(name)
            self._facts[name] = self.declared(vertex) if fact is None else fact
        self.settle()

    def declared(self, variable: Vertex) -> Any:
        """What the notes on a variable say."""
        raise NotImplementedError

    def refine(self, vertex: Vertex) -> None:
        """Store what follows from the op of `vertex`."""
        raise NotImplementedError

    def is_complete(self, fact: Any) -> bool:
        """Whether there is nothing left to learn."""
        return fact is not None

    def __getitem__(self, entry: Entry) -> Any:
        return self._facts.get(identity(entry))

    def __setitem__(self, entry: Entry, fact: Any) -> None:
        key = identity(entry)
        known = self._facts.get(key)
        if known is None or known != fact:
            self._facts[key] = fact
            fresh = [x for x in dict.fromkeys(self._touching[key]) if x not in self._queued]
            self._queue += fresh
            self._queued.update(fresh)

    def settle(self) -> None:
        """Go on until no vertex adds anything."""
        while self._queue:
            vertex = self._queue.popleft()
            self._queued.remove(vertex)
            try:
                self.refine(vertex)
            except (*REFUSALS, MemoryError) as error:  # a file can give an op any attributes
                named = vertex.blame(error)
                message = f"{named}{self._unknown_sentence()}"
                raise blame(self.title, type(named)(message)) from error

    def unknown(self) -> list[str]:
        """The names of the variables that are not fully known."""
        return [name for name in self.variables if not self.is_complete(self._facts[name])]

    def _unknown_sentence(self) -> str:
        return f" Arguments still unknown: {_some(names)}." if (names := self.unknown()) else ""

    def shortfall(self) -> str | None:
        """A message that names the first node left undecided, if there is one."""
        for vertex in self.order:
            needed = (*vertex.entries, *vertex.outputs) if vertex.op is not None else ()
            if not all(self.is_complete(self[x]) for x in needed):
                problem = f"too little is known to decide node {vertex.name!r} ({vertex.kind})."
                return f"{self.title}: {problem}{self._unknown_sentence()}"
        return f"{self.title}:{self._unknown_sentence()}" if self.unknown() else None


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
