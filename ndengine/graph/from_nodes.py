"""Turn typed nodes, which tracing and the tape give, into vertices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ndengine.core import modes
from ndengine.graph.own_ops import assign
from ndengine.graph.vertex import Entry, Operand, Vertex, walk
from ndengine.imperative import FOLLOWS_MODE_NOTE, invoke
from ndengine.ir.graph import ordered
from ndengine.ir.op import Node, literal, output
from ndengine.ops import elementwise
from ndengine.ops.array import creation, indexing, shape
from ndengine.storage import random
from ndengine.storage.device import current_device
from ndengine.tracing.sizes import SIZES_NOTE


def portable(vertex: Vertex) -> Vertex:
    """Leave the default device to whoever runs the graph."""
    default = vertex.named_attrs.get("device") is current_device()
    if default and vertex.op is not elementwise.to_device:
        return vertex.with_attrs(device=None)
    return vertex


class Converter:
    """`variable(node)` gives the entry for a placeholder. `name()` names each new vertex."""

    def __init__(
        self, variable: Callable[[Node], Operand], name: Callable[[], str] | None = None
    ) -> None:
        numbers = itertools.count()
        self.variable, self.name = variable, name or (lambda: f"node_{next(numbers)}")
        self.values: dict[Node, Any] = {}
        #: For a node that is a mutated input afterwards, the vertex that changed it.
        self.writers: dict[Node, Vertex] = {}

    def convert(
        self, outputs: Sequence[Node], stores: Sequence[tuple[Node, Node]] = ()
    ) -> list[Entry]:
        """The entries of `outputs`. Running them also does the `stores`."""
        for node in ordered([*outputs, *itertools.chain(*stores)], stop=self.values):
            if node not in self.values:
                self.values[node] = self._value(node)
        heads = [self._array(x) for x in outputs]
        effects = []
        for target, value in stores:
            if value in self.writers:
                effects.append(self.writers[value])
            else:
                inputs = self.values[target], self._array(value)
                readers = tuple(x.vertex for x in heads)
                effects.append(Vertex(assign, self.name(), inputs, after=readers))
        reached = set(walk(heads)) if effects else set()
        if late := tuple(x for x in effects if x not in reached):
            heads[0] = Entry(Vertex(elementwise.copy, self.name(), (heads[0],), after=late))
        return heads

    def _array(self, node: Node) -> Entry:
        value = self.values[node]
        if type(value) is Entry:
            return value
        attrs = creation.full.pack((), node.dtype)
        return Entry(Vertex(creation.full, self.name(), (value,), attrs))

    def _value(self, node: Node) -> Any:
        op = node.op
        if op is None:
            return None if node.spec is random.KEY else self.variable(node)
        if op is literal:
            self.values[node] = node.attrs[0].value
            return self.values[node] if node.spec.weak else self._array(node)
        if op is output:
            return self._part(node)
        inputs = [self.values[x] for x in node.inputs[op.random :]]
        if op is indexing.stored and node.inputs[1] in self.writers and inputs[0] == inputs[1]:
            self.writers[node] = self.writers[node.inputs[1]]
            return inputs[0]
        if node.spec.weak:  # arithmetic on Python scalars
            with modes.changed(interceptors=()):
                return invoke(op, inputs, node.attrs).item()
        if op in (indexing.window, indexing.window_update):
            # Their strides suit one shape alone, so another must be an error.
            fixed = Vertex(shape.reshape, self.name(), (inputs[0],), (node.inputs[0].shape,))
            inputs[0] = Entry(fixed)
        notes = dict(node.notes or {})
        notes.pop(SIZES_NOTE, None)
        count = len(node.specs) - op.hidden_outputs
        after = tuple(dict.fromkeys(self.writers[x] for x in node.inputs if x in self.writers))
        vertex = Vertex(op, self.name(), tuple(inputs), node.attrs, count, notes, after)
        if notes.pop(FOLLOWS_MODE_NOTE, None):
            vertex = vertex.with_attrs(train=None)
        return Entry(self._call(node, portable(vertex)))

    def _call(self, node: Node, vertex: Vertex) -> Vertex:
        """What stands for a node, given its call with the numbers of the example."""
        return vertex

    def _part(self, node: Node) -> Entry:
        hub, number = self.values[node.inputs[0]].vertex, node.attrs[0]
        if number < hub.count:
            return Entry(hub, number)
        self.writers[node] = hub
        return hub.inputs[hub.mutated[number - hub.count]]
