"""`SizeReads`: the sizes that traced code has read, for a graph that has to outlive its example.

Such a trace infers with plain numbers, since every op is inferred again when the graph runs. Only
`x.shape` gives `Dim`s: one symbol for each axis of each array, whatever its value. So the guards
are those of the traced code alone, and neither a size of 1 nor two equal sizes mean anything.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ndengine.ir.op import Attrs, Node, Op
from ndengine.storage import dims
from ndengine.storage.dims import Dim, Tracker
from ndengine.storage.spec import Shape

#: The note on a traced node that holds its `SizedCall`.
SIZES_NOTE = "sizes"


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a traced value."""

    node: Node
    number: int

    @property
    def size(self) -> int:
        """Its size in the example."""
        return self.node.shape[self.number]

    def __eq__(self, other: Any) -> bool:  # `==` on nodes would build one
        return type(other) is Axis and self.node is other.node and self.number == other.number

    def __hash__(self) -> int:
        return hash((self.node, self.number))


class SizedCall(NamedTuple):
    """A call as the traced code made it. `numbers` has the operands that are Dims, by position."""

    reads: SizeReads
    attrs: Attrs
    numbers: dict[int, Dim]


def sized_call(node: Node) -> SizedCall | None:
    """The call of a node with its Dims, if it was traced for a symbol."""
    notes: Mapping[str, Any] = node.notes or {}
    return notes.get(SIZES_NOTE)


def dims_in(thing: Any) -> list[Dim]:
    """The Dims in nested tuples."""
    found: list[Dim] = []
    dims.mapped(thing, found.append)
    return found


def paths_to_dims(thing: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Dim]]:
    """Each Dim in nested plain tuples, after the indices that lead to it."""
    if type(thing) is Dim:
        yield path, thing
    elif type(thing) is tuple:
        for k, part in enumerate(thing):
            yield from paths_to_dims(part, (*path, k))


def pin(thing: Any) -> None:
    """Tie the graph to the present value of each Dim in nested tuples."""
    dims.mapped(thing, Dim.pinned)


class SizeReads:
    """The symbols and guards of one trace. Its Dims act as plain numbers once it is closed."""

    def __init__(self) -> None:
        self.tracker = Tracker()
        self.tracker.active = True
        self.shapes: dict[Node, Shape] = {}
        #: What each symbol stands for, by its serial number.
        self.axes: dict[int, Axis] = {}

    def close(self) -> None:
        """End the trace."""
        self.tracker.active = False

    def shape_of(self, node: Node) -> Shape:
        """The shape of a traced value, as symbols."""
        if node not in self.shapes:
            shape: Any = tuple(map(self.tracker.unshared, node.shape))
            self.axes |= {size.serial: Axis(node, k) for k, size in enumerate(shape)}
            self.shapes[node] = shape
        return self.shapes[node]

    def call(self, op: Op, operands: Sequence[Any], attrs: Attrs, several: bool) -> SizedCall:
        """Note a call, and pin those of its sizes that a graph cannot leave open."""
        numbers = {k: x for k, x in enumerate(operands) if type(x) is Dim}
        found = dims_in(attrs)
        opaque = op.foreign or op.hidden_outputs or len(found) > len([*paths_to_dims(attrs)])
        for dim in (*found, *numbers.values()):
            if opaque or dim.tracker is not self.tracker:
                dim.pinned()
        if several:  # a number among the attributes may say how many results there are
            pin([x for x in attrs if type(x) is Dim])
        return SizedCall(self, attrs, numbers)
