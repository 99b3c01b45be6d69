"""Turn a trace that read sizes into a graph that is right at any shape, or refuses it.

A size in a call becomes MXNet's operators if `size_spelling` can say it, and otherwise a
`with_sizes` vertex. A guard becomes a `check_sizes` vertex, unless the graph implies it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ndengine.graph.from_nodes import Converter
from ndengine.graph.infer.provenance import (
    TAKE_THEIR_SHAPE,
    Provenance,
    Size,
    evaluated,
    symbols_in,
)
from ndengine.graph.json.size_spelling import SizeSpeller
from ndengine.graph.json.spelling import Unspellable
from ndengine.graph.size_ops import check_sizes, random_with_sizes, with_sizes
from ndengine.graph.vertex import RANK, Entry, Operand, Vertex, walk
from ndengine.ir.graph import ordered
from ndengine.ir.op import Node
from ndengine.ops import elementwise
from ndengine.storage import dims
from ndengine.storage.dims import Dim, Tracker
from ndengine.tracing.sizes import Axis, SizeReads, paths_to_dims, sized_call

#: A size, a relation such as "<=", and a number.
Check = tuple[Dim, str, float]
#: Up to here `arange` gives float32. MXNet's always does, so that is not worth a check.
_EXACT_IN_FLOAT32 = 2**24
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "below": "<"}


class _Steps:
    """Writes Dims as the steps of `size_ops`."""

    def __init__(self, axes: dict[int, Axis], sources: Iterable[Node] = ()) -> None:
        self.axes, self.sources = axes, {node: k for k, node in enumerate(sources)}
        self.steps: dict[tuple[Any, ...], int] = {}

    def _add(self, *step: Any) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def of(self, x: Any) -> int:
        """The step that gives a number."""
        if type(x) is not Dim:
            return self._add("float", x) if type(x) is float else self._add("int", int(x))
        if x.op == "symbol":
            axis = self.axes[x.serial]
            source = self.sources.setdefault(axis.node, len(self.sources))
            return self._add("size", source, axis.number)
        if x.op != "sum":
            return self._add(x.op, *map(self.of, x.args))
        terms = [
            functools.reduce(functools.partial(self._add, "mul"), map(self.of, factors))
            for factors in x.products()
        ]
        return functools.reduce(functools.partial(self._add, "add"), terms)


class SizedConverter(Converter):
    """`is_input(node)` says whether a placeholder may take any shape.

    `is_known(node)` says whether `variable` has an entry for it. `reads` are those of the trace; by
    default, those that its nodes were made under.
    """

    def __init__(
        self,
        variable: Callable[[Node], Operand],
        is_input: Callable[[Node], bool],
        is_known: Callable[[Node], bool] = lambda node: True,
        reads: Iterable[SizeReads] = (),
    ) -> None:
        super().__init__(variable)
        self.is_input, self.is_known, self.reads = is_input, is_known, dict.fromkeys(reads)
        #: Here sizes that are always equal share a symbol, unlike in the trace.
        self.tracker = Tracker()
        self.tracker.active = True
        self.symbols: dict[Axis, Dim] = {}
        self.axes: dict[int, Axis] = {}
        self.provenance: Provenance | None = None
        #: The checks to make once a node exists.
        self.checks: dict[Node, list[Check]] = defaultdict(list)
        self.checkers: list[Vertex] = []
        #: The nodes whose shapes the traced code read, and all that those were computed from.
        self.seen: set[Node] = set()
        self._makeable: dict[Node, bool] = {}

    def convert(
        self, outputs: Sequence[Node], stores: Sequence[tuple[Node, Node]] = ()
    ) -> list[Entry]:
        self._analyse([*outputs, *(value for _, value in stores)])
        if self.provenance is None:
            return super().convert(outputs, stores)
        needed = [*outputs, *(x for store in stores for x in store)]
        needed += [x for checks in self.checks.values() for x in self._sources([*checks])]
        for node in self._closure(needed, self._sources_of_call):
            self.values[node] = self._checked(node, self._value(node))
        heads = super().convert(outputs, stores)
        for k, head in enumerate(heads if self.checkers else ()):
            reached = set(walk([head]))
            if missed := tuple(x for x in self.checkers if x not in reached):
                heads[k] = Entry(Vertex(elementwise.copy, self.name(), (head,), after=missed))
        return heads

    def _value(self, node: Node) -> Any:
        value = super()._value(node)
        if node.op is None and node in self.seen and self.is_input(node):
            return Entry(replace(value.vertex, notes=value.vertex.notes | {RANK: str(node.ndim)}))
        return value

    # What the trace knew

    @staticmethod
    def _closure(nodes: Sequence[Node], sources: Callable[[Node], list[Node]]) -> list[Node]:
        """Some nodes and all that they need, for values or for sizes, in order."""
        found: dict[Node, None] = {}
        while nodes:
            fresh = [x for x in ordered(nodes, stop=found) if x not in found]
            found |= dict.fromkeys(fresh)
            nodes = [x for node in fresh for x in sources(node) if x not in found]
        return sorted(found, key=lambda node: node.serial)

    def _can_be_made(self, node: Node) -> bool:
        if node not in self._makeable:
            for x in ordered([node], stop=self._makeable):
                if x not in self._makeable:
                    parts = map(self._makeable.get, x.inputs)
                    self._makeable[x] = all(parts) if x.op else self.is_known(x)
        return self._makeable[node]

    def _analyse(self, results: Sequence[Node]) -> None:
        uses: list[Node] = []

        def read_for(reads: SizeReads, thing: Any, pinned_too: bool = False) -> list[Node]:
            nodes = [reads.axes[x.serial].node for x in symbols_in(thing, pinned_too=pinned_too)]
            uses.extend(nodes)
            return [*filter(self._can_be_made, nodes)]  # the sizes of others are plain numbers

        def sources(node: Node) -> list[Node]:
            if (call := sized_call(node)) is None:
                return []
            self.reads[call.reads] = None
            return read_for(call.reads, (call.attrs, [*call.numbers.values()]))

        order = self._closure(results, sources)
        guards = [(reads, x) for reads in self.reads for x in reads.tracker.guarded.values()]
        guarded = [node for reads, x in guards for node in read_for(reads, x, True)]
        # Code that has seen a shape knows its rank, and `squeeze` alone lets sizes decide that.
        self.seen = set(ordered(node for reads in self.reads for node in reads.shapes))
        squeezed = [x for x in self.seen if x.op and "squeeze" in x.op.name and None in x.attrs]
        if not uses and not squeezed:
            return
        order = self._closure([*order, *guarded, *filter(self._can_be_made, squeezed)], sources)
        self.provenance = Provenance(order, self.is_input)
        for reads, dim in guards:
            self._keep(reads, dim)
        for node, axes in self.provenance.rank_depends_on.items():
            for axis in axes if node in self.seen else ():
                size = self._dim(self.provenance.shape(axis.node)[axis.number])
                self._require(size, "==" if axis.size == 1 else "!=", 1)

    def _dim(self, size: Size) -> Any:
        if not isinstance(size, Axis):
            return size
        if size not in self.symbols:
            symbol = self.symbols[size] = self.tracker.unshared(size.size)
            self.axes[symbol.serial] = size
        return self.symbols[size]

    def _in_graph(self, reads: SizeReads, thing: Any, pinned_too: bool = False) -> Any:
        """Nested tuples with the Dims of the trace replaced by those of the graph."""
        provenance = self.provenance
        assert provenance is not None
        return evaluated(
            thing, lambda x: self._dim(provenance.size(reads, x)), pinned_too=pinned_too
        )

    def _sources(self, thing: Any) -> list[Node]:
        return [self.axes[x.serial].node for x in symbols_in(thing, pinned_too=True)]

    def _sources_of_call(self, node: Node) -> list[Node]:
        if (call := sized_call(node)) is None:
            return []
        return self._sources(self._in_graph(call.reads, (call.attrs, [*call.numbers.values()])))

    # Guards

    def _require(self, size: Any, relation: str, number: float) -> None:
        if type(size) is not Dim or math.isinf(number):
            return
        # Unless dividing by it has narrowed them, its bounds hold for any shape.
        narrowed = size.serial in self.tracker.guarded
        low, high = (-math.inf, math.inf) if narrowed else (size.low, size.high)
        implied = {
            "==": low == high,
            "!=": not low <= number <= high,
            ">=": low >= number,
            "<=": high <= number or number == _EXACT_IN_FLOAT32,
        }
        if not implied[relation]:
            last = max(self._sources(size), key=lambda node: node.serial)
            self.checks[last].append((size, relation, number))

    def _keep(self, reads: SizeReads, guarded: Dim) -> None:
        """Require what a guard of the trace does."""
        checks = [(guarded, ">=", guarded.low), (guarded, "<=", guarded.high)]
        if guarded.op == "eq":
            checks = [(guarded.args[0], "==" if guarded.value else "!=", guarded.args[1])]
        elif guarded.low == guarded.high:
            checks = [(guarded, "==", guarded.low)]
        for dim, relation, number in checks:
            self._require(self._in_graph(reads, dim, pinned_too=True), relation, number)

    def _text(self, x: Any) -> str:
        if type(x) is not Dim:
            return str(x)
        if x.op == "symbol":
            source, number = self._source(x)
            return f"{source.vertex.name}.shape[{number}]"
        if x.op == "sum":
            terms = (" * ".join(map(self._text, factors[::-1])) for factors in x.products())
            return f"({' + '.join(terms)})".replace("+ -1 * ", "- ").replace("+ -", "- ")
        a, b = map(self._text, x.args)
        return f"({a} {_SIGNS[x.op]} {b})" if x.op in _SIGNS else f"{x.op}({a}, {b})"

    def _checked(self, node: Node, value: Any) -> Any:
        """The value of a node, behind the checks that can be made once it exists."""
        if node not in self.checks:
            return value
        self.values[node], steps = value, _Steps(self.axes, [node])
        checks = dict.fromkeys(
            (steps.of(size), relation, number, self._text(size))
            for size, relation, number in self.checks[node]
        )
        attrs = check_sizes.pack(tuple(steps.steps), tuple(checks))
        inputs = tuple(self.values[x] for x in steps.sources)
        self.checkers.append(Vertex(check_sizes, self.name(), inputs, attrs))
        return Entry(self.checkers[-1])

    # Calls

    def _call(self, node: Node, vertex: Vertex) -> Vertex:
        if self.provenance is None or (call := sized_call(node)) is None:
            return vertex
        op = vertex.op
        assert op is not None
        attrs, numbers = self._in_graph(call.reads, (call.attrs, [*call.numbers.values()]))
        places = dict(paths_to_dims(attrs))
        given = {k: x for k, x in zip(call.numbers, numbers, strict=True) if type(x) is Dim}
        if not places and not given:
            return vertex
        # The vertex has been told to follow the mode and the default device.
        varying = {path[0] for path in places}
        attrs = tuple(attrs[k] if k in varying else x for k, x in enumerate(vertex.attrs))
        inputs = tuple(given.get(k, x) for k, x in enumerate(vertex.inputs, op.random))
        for shape_of in self._shape, self._shape_as_written:
            with contextlib.suppress(Unspellable):
                speller = SizeSpeller(replace(vertex, inputs=inputs, attrs=attrs), self._source)
                return speller.spelled(node, shape_of)
        steps = _Steps(self.axes)
        in_attrs = tuple((path, steps.of(x)) for path, x in places.items())
        in_operands = tuple((k, steps.of(x)) for k, x in given.items())
        caller = random_with_sizes if op.random else with_sizes
        attrs = caller.pack(
            op, vertex.attrs, len(steps.sources), tuple(steps.steps), in_attrs, in_operands
        )
        inputs = *(x for x in inputs if type(x) is not Dim), *map(self.values.get, steps.sources)
        return replace(vertex, op=caller, inputs=inputs, attrs=attrs)

    def _shape(self, node: Node) -> tuple[Any, ...]:
        assert self.provenance is not None
        return tuple(map(self._dim, self.provenance.shape(node)))

    def _shape_as_written(self, node: Node) -> tuple[Any, ...]:
        """`_shape`, with the expression for each size that an earlier call was given as one."""

        def written(size: Any) -> Any:
            axis = self.axes[size.serial]
            call = sized_call(axis.node) if axis.node.op in TAKE_THEIR_SHAPE else None
            if call is None or type(call.attrs[0]) is not tuple:
                return size
            given = self._in_graph(call.reads, call.attrs[0][axis.number])
            return given if type(given) is Dim and given.low >= 0 else size

        return dims.mapped(self._shape(node), written)

    def _source(self, symbol: Dim) -> tuple[Entry, int]:
        axis = self.axes[symbol.serial]
        return self.values[axis.node], axis.number
