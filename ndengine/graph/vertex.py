"""`Vertex`: one variable or op call in a symbol's graph. Unlike a `Node`, it has no shape or dtype.

Invariants:
  * A graph is a list of entries; it contains whatever they reach. A vertex's inputs never change.
  * Variables with the same name are the same input.
  * A random op's key is not among its inputs, and `train=None` stays None, until the graph runs.
  * Nothing here recurses, so a graph may be of any depth.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ndengine.errors import MXNetError, blame
from ndengine.ir.op import Attrs, Op
from ndengine.ops.classic import Bound, Classic, input_names, mxnet_name

#: A note on a random vertex: it repeats the draw of the first vertex that it comes `after`.
SAME_SEED = "__same_seed__"
#: A note on a variable: the graph is valid only for an array with this many axes.
RANK = "__ndim__"


class Entry(NamedTuple):
    """One output of a vertex."""

    vertex: Vertex
    number: int = 0

    @property
    def name(self) -> str:
        """The name that `list_outputs` shows."""
        vertex = self.vertex
        if vertex.op is None:
            return vertex.name
        return f"{vertex.name}_output{self.number if vertex.count > 1 else ''}"


#: An input of a vertex: an `Entry` or a Python scalar.
Operand = Any


@dataclass(eq=False, repr=False, slots=True)
class Vertex:
    """A call of `op` with `count` outputs, or a variable if `op` is None.

    `notes` are annotations, which do not change values. The vertices in `after` run first.
    """

    op: Op | None
    name: str
    inputs: tuple[Operand, ...] = ()
    attrs: Attrs = ()
    count: int = 1
    notes: dict[str, str] = field(default_factory=dict)
    after: tuple[Vertex, ...] = ()

    @property
    def outputs(self) -> list[Entry]:
        """An entry for each output."""
        return [Entry(self, k) for k in range(self.count)]

    @property
    def entries(self) -> list[Entry]:
        """The inputs that are not scalars."""
        return [x for x in self.inputs if type(x) is Entry]

    @property
    def named_attrs(self) -> dict[str, Any]:
        """The attributes by name."""
        return {} if self.op is None else self.op.unpack(self.attrs)

    @property
    def slots(self) -> Sequence[str]:
        """The op's names for the inputs. If it is variadic, the last stands for many."""
        op = self.op
        if isinstance(op, Classic | Bound):
            return input_names(op, self.attrs)
        return () if op is None else op.inputs[op.random :]

    @property
    def mutated(self) -> list[int]:
        """The positions of the inputs that the op changes."""
        return [] if self.op is None else [k - self.op.random for k in self.op.mutated]

    @property
    def is_pure(self) -> bool:
        """Whether this is an op that has no effect besides its outputs, and draws nothing."""
        op = self.op
        return op is not None and not (op.random or op.mutated or op.create_state)

    @property
    def kind(self) -> str:
        """The op's name for people; "null" for a variable."""
        return "null" if self.op is None else mxnet_name(self.op)

    def with_attrs(self, **changes: Any) -> Vertex:
        """A copy in which some attributes differ."""
        return replace(self, attrs=tuple((self.named_attrs | changes).values()))

    def blame(self, error: BaseException) -> MXNetError:
        """Restate an error so that it names this vertex."""
        return blame(f"node {self.name!r}", error)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


def walk(outputs: Iterable[Entry], stop: Container[Vertex] = frozenset()) -> list[Vertex]:
    """The vertices that `outputs` need, depth first and inputs first, leaving out `stop`."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack = [(x.vertex, False) for x in outputs][::-1]
    while stack:
        vertex, opened = stack.pop()
        if opened:
            order.append(vertex)
        elif vertex not in seen and vertex not in stop:
            seen.add(vertex)
            stack.append((vertex, True))
            stack += [(x, False) for x in reversed(vertex.after)]
            stack += [(x.vertex, False) for x in reversed(vertex.entries)]
    return order


def variables(order: Iterable[Vertex]) -> dict[str, Vertex]:
    """The first variable of each name."""
    found: dict[str, Vertex] = {}
    for vertex in order:
        if vertex.op is None:
            found.setdefault(vertex.name, vertex)
    return found


def mutated_variables(order: Iterable[Vertex]) -> set[str]:
    """The names of the auxiliary states: the variables that some op changes."""
    changed = (vertex.inputs[k] for vertex in order for k in vertex.mutated)
    return {x.vertex.name for x in changed if type(x) is Entry and x.vertex.op is None}


def identity(entry: Entry) -> Any:
    """What tells values apart: the name of a variable, or else the entry."""
    return entry.vertex.name if entry.vertex.op is None else entry


def all_entries(order: Iterable[Vertex]) -> Iterator[Entry]:
    """Every output of every vertex."""
    return (entry for vertex in order for entry in vertex.outputs)


def rewritten(
    outputs: Sequence[Entry], change: Callable[[Vertex, Vertex], Vertex | Sequence[Entry] | None]
) -> list[Entry]:
    """A new graph, made by calling `change(vertex, original)` on each vertex, inputs first.

    `vertex` is `original` on the rewritten inputs. `change` returns what replaces it, or None.
    """
    results: dict[Vertex, Sequence[Entry]] = {}
    for original in walk(outputs):
        vertex = original
        if original.op is not None:
            inputs = tuple(
                results[x.vertex][x.number] if type(x) is Entry else x for x in original.inputs
            )
            after = tuple(results[x][0].vertex for x in original.after)
            vertex = replace(original, inputs=inputs, after=after, notes=dict(original.notes))
        result = change(vertex, original) or vertex
        results[original] = result.outputs if isinstance(result, Vertex) else result
    return [results[x.vertex][x.number] for x in outputs]
