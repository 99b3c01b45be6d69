"""`Partitioner`: put a subgraph op in place of each subgraph that a backend chooses."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ndengine.errors import ArgumentError
from ndengine.extension.selection import ANY, UNSUPPORTED, ByLabel, Search, Selector
from ndengine.graph.json import codec
from ndengine.graph.vertex import Entry, Vertex, mutated_variables, rewritten, variables, walk
from ndengine.ops.classic.attributes import attribute_texts
from ndengine.ops.classic.table import BODY, TABLE
from ndengine.symbol.backends import DTYPES, SHAPES, Request
from ndengine.symbol.symbol import Symbol


class Partitioner:
    """One strategy of a backend. It chooses nodes by `supported_ops`, `labels` or `selector`.

    `nodes` are the graph's vertices, in the order of its JSON.
    """

    #: The name of the `SubgraphOperator` that takes the place of each subgraph.
    subgraph_op: str
    #: The names of the operators that may be in a subgraph.
    supported_ops: Collection[str] = ()

    def labels(self, nodes: Sequence[Vertex], request: Request) -> Sequence[int]:
        """A number for each node. Neighbours join if theirs are equal, or one of them is `ANY`."""
        return [ANY if node.kind in self.supported_ops else UNSUPPORTED for node in nodes]

    def selector(self, nodes: Sequence[Vertex], request: Request) -> Selector:
        """What grows the subgraphs."""
        labels = self.labels(nodes, request)
        if len(labels) != len(nodes):
            raise ArgumentError(f"there are {len(nodes)} nodes, but {len(labels)} labels.")
        return ByLabel(labels)

    def review(self, body: Symbol, number: int, request: Request) -> Mapping[str, Any] | None:
        """More attributes for the op of a subgraph; or None, to leave those nodes as they are."""
        return {}


class _Use(NamedTuple):
    """One input of a vertex. `rank` is when a depth-first walk is done with it."""

    rank: int
    consumer: Vertex
    position: int

    @property
    def entry(self) -> Entry:
        return self.consumer.inputs[self.position]


def _ranked_uses(top: Vertex) -> Iterator[_Use]:
    seen, stack, rank = {top}, [(top, 0)], 0
    while stack:
        vertex, k = stack.pop()
        if k == len(vertex.inputs):
            continue
        x = vertex.inputs[k]
        if type(x) is Entry and x.vertex not in seen:
            seen.add(x.vertex)
            stack += [(vertex, k), (x.vertex, 0)]
            continue
        stack.append((vertex, k + 1))
        if type(x) is Entry:
            yield _Use(rank := rank + 1, vertex, k)


def _described(entries: Sequence[Entry]) -> dict[str, str]:
    """The notes that give the shapes and dtypes of some values, as far as those are known."""
    notes = {}
    for key, pattern in ((SHAPES, r"\[[^\[\]]*\]"), (DTYPES, r"-?\d+")):
        texts = [re.findall(pattern, x.vertex.notes.get(key, "")[1:-1]) for x in entries]
        items = [found[x.number] for found, x in zip(texts, entries, strict=True) if found]
        notes[key] = f"[{','.join(items)}]"
    return notes


class _Surgery:
    """Works on a private copy of a graph, whose vertices it changes in place."""

    def __init__(self, request: Request, partitioner: Partitioner) -> None:
        self.request, self.partitioner = request, partitioner
        self.dedup = request.options.get("dedup_subgraph") == "True"
        # Variables of one name become one vertex, as they are in the JSON of MXNet's symbols.
        first: dict[str, Vertex] = {}
        copy = rewritten(
            request.symbol.entries, lambda x, _: None if x.op else first.setdefault(x.name, x)
        )
        self.top, self.order = Vertex(None, "", tuple(copy)), walk(copy)
        self.auxiliary = mutated_variables(self.order)
        #: For each vertex, the uses of its outputs; and the rank of each of its own inputs.
        self.readers: dict[Vertex, set[_Use]] = defaultdict(set)
        self.uses: dict[Vertex, list[_Use]] = defaultdict(list)
        roots = [Entry(x) for vertex in self.order for x in vertex.after]
        for use in _ranked_uses(Vertex(None, "", (Entry(self.top), *roots))):
            self._note(use)

    def _note(self, use: _Use) -> None:
        self.readers[use.entry.vertex].add(use)
        self.uses[use.consumer].append(use)

    def run(self) -> Sequence[Entry]:
        order = self.order
        place = {vertex: k for k, vertex in enumerate(order)}
        needs = [[place[x] for x in (*(e.vertex for e in v.entries), *v.after)] for v in order]
        # A control dependency cannot lead into or out of a subgraph.
        fixed = {place[x] for vertex in order if vertex.after for x in (vertex, *vertex.after)}
        search = Search(needs, {k for k, vertex in enumerate(order) if vertex.op is None}, fixed)
        self.request.symbol = type(self.request.symbol)(self.top.inputs)
        groups = list(search.subgraphs(self.partitioner.selector(order, self.request)))
        for number, group in enumerate(groups):
            self._replace([order[k] for k in group], number)
        return self.top.inputs

    def _variable(self, entry: Entry, counts: Counter[str], taken: Collection[str]) -> Vertex:
        while (name := f"{entry.name}{counts[entry.name]}") in taken:
            counts[entry.name] += 1
        outer = entry.vertex
        notes = {key: text for key, text in _described([entry]).items() if key in outer.notes}
        notes["isArg"] = str(outer.op is None)
        if outer.op is None:
            notes["argName"] = outer.name
        notes["isAux"] = str(outer.op is None and outer.name in self.auxiliary)
        return Vertex(None, name, notes=notes)

    def _replace(self, members: Sequence[Vertex], number: int) -> None:
        inside = set(members)
        incoming = (x for v in members for x in self.uses[v] if x.entry.vertex not in inside)
        outgoing = (x for v in members for x in self.readers[v] if x.consumer not in inside)
        entering, leaving = (sorted(uses, key=lambda x: x.rank) for uses in (incoming, outgoing))

        counts: Counter[str] = Counter()
        sources: dict[str, _Use] = {}
        stand_ins: dict[Any, Vertex] = {}
        inputs = {vertex: list(vertex.inputs) for vertex in members}
        for use in entering:
            # Two variables for one state would each be updated alone.
            shared = self.dedup or use.entry.name in self.auxiliary
            if (key := use.entry if shared else use) not in stand_ins:
                stand_ins[key] = self._variable(use.entry, counts, sources)
                sources[stand_ins[key].name] = use
            inputs[use.consumer][use.position] = Entry(stand_ins[key])
        twins = {vertex: replace(vertex) for vertex in members}

        def within(x: Any) -> Any:
            return (
                Entry(twins[x.vertex], x.number) if type(x) is Entry and x.vertex in inside else x
            )

        for vertex, twin in twins.items():
            twin.inputs = tuple(map(within, inputs[vertex]))
        results = [use.entry for use in leaving]
        results = list(dict.fromkeys(results)) if self.dedup else results
        numbers = {x: k for k, x in reversed(list(enumerate(results)))}
        body = list(map(within, results))

        attrs = self.partitioner.review(Symbol(body), number, self.request)
        if attrs is None:
            return
        operands = [sources[name] for name in variables(walk(body))]
        texts = {**_described(results), **attrs, BODY: codec.dumps(body)}
        op = TABLE.get(self.partitioner.subgraph_op)
        if op is None or op.bind is None:
            raise ArgumentError(f"no extension has an op called {self.partitioner.subgraph_op!r}.")
        bound = op.bind(attribute_texts(texts))
        vertex = codec.bound_call(bound, f"_op{number}", [use.entry for use in operands])
        vertex.notes = {key: bound.texts[key] for key in (SHAPES, DTYPES)}
        for use in entering:
            self.readers[use.entry.vertex].discard(use)
        for position, use in enumerate(operands):
            self._note(_Use(use.rank, vertex, position))
        for use in leaving:
            changed = list(use.consumer.inputs)
            changed[use.position] = Entry(vertex, numbers[use.entry])
            use.consumer.inputs = tuple(changed)
            self.readers[vertex].add(use)


def partition(request: Request, strategies: Sequence[Partitioner]) -> Symbol:
    """The graph of a request, after each strategy in turn has partitioned it."""
    for partitioner in strategies:
        request.symbol = type(request.symbol)(_Surgery(request, partitioner).run())
    return request.symbol
