"""A loop along the first axis, whose step is compiled once, however long the sequences are.

A step is a function `step(states, rows, constants, *options)` of lists of nodes. It returns the
next states, which have the shapes and dtypes of the old, and some outputs. Generated code must be
able to compute all of it. Without generated code, and for its gradient, the loop is unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from ndengine.codegen.cpu.runtime import Repeat, Step, hoist
from ndengine.codegen.cpu.tiling import Memory, Operand
from ndengine.ir.graph import Graph
from ndengine.ir.op import Attrs, Inferred, Node, placeholder
from ndengine.ops.array.shape import stack
from ndengine.ops.families import Composite
from ndengine.ops.nn.layout import is_tiled
from ndengine.storage.spec import Spec

Nodes = list[Node]


@dataclass(frozen=True)
class Body:
    """A step with its options, and how many of the operands are states and sequences."""

    step: Callable[..., tuple[Nodes, Nodes]]
    options: tuple[Any, ...]
    states: int
    sequences: int
    reverse: bool

    def __str__(self) -> str:
        return f"{self.step.__name__}{self.options}"

    def parts(self, operands: Sequence[Any]) -> list[list[Any]]:
        """The states, the sequences and the constants."""
        end = self.states + self.sequences
        return [[*operands[: self.states]], [*operands[self.states : end]], [*operands[end:]]]

    def times(self, operands: Sequence[Any]) -> Sequence[int]:
        """The rows of the sequences, in the order in which they are visited."""
        return range(operands[self.states].shape[0])[:: -1 if self.reverse else 1]

    def graph(self, operands: Sequence[Spec | Operand]) -> Graph:
        """One step. Its outputs are the next states, then the step's own."""
        states, sequences, constants = self.parts(operands)
        inputs = [
            [placeholder(Spec(x.shape, x.dtype)) for x in states],
            [placeholder(Spec(x.shape[1:], x.dtype, None, x.strides[1:])) for x in sequences],
            [placeholder(Spec(x.shape, x.dtype, None, x.strides)) for x in constants],
        ]
        new, outputs = self.step(*inputs, *self.options)
        return Graph([x for part in inputs for x in part], [*new, *outputs])


def _unrolled(*operands: Node, body: Body) -> Nodes:
    (states, sequences, constants), rows = body.parts(operands), {}
    for time in body.times(operands):
        states, rows[time] = body.step(
            states, [x[time] for x in sequences], constants, *body.options
        )
    columns = zip(*(rows[time] for time in sorted(rows)), strict=True)
    return [*states, *(stack(*column) for column in columns)]


def _rolled(
    operands: Sequence[Operand],
    out: Sequence[Operand],
    body: Body,
    used: Sequence[bool],
    invariants: Container[Memory],
    lower: Callable[[Graph, Sequence[int]], tuple[list[Step], list[Memory]]],
    copy: Callable[[Operand, Operand], list[Step]],
) -> list[Step | Repeat]:
    """The steps of one turn, repeated with their pointers moved to each turn's rows."""
    graph, turns = body.graph(operands), operands[body.states].shape[0]
    kept = [k for k in range(len(out)) if k < body.states or used[k]]
    wanted = Graph(graph.inputs, [graph.outputs[k] for k in kept])
    initial, sequences, constants = body.parts(operands)
    lasting = all(x.memory in invariants for x in constants)
    turn, memories = lower(
        wanted, body.parts(range(len(operands)))[2] if lasting or turns > 1 else []
    )
    # States go back and forth between the halves of a pair.
    pairs = [Operand.scratch((2, *x.shape), x.dtype) for x in initial]

    def half(pair: Operand, number: int) -> Operand:
        return pair.window(pair.shape[1:], pair.strides[1:], number * pair.strides[0])

    def place(x: Operand, first: int = 0, per_turn: int = 0, if_odd: int = 0) -> Any:
        row = x.strides[0] * x.unit if x.strides else 0
        return x.memory, x.offset * x.unit + first * row, per_turn * row, if_odd * row

    rows = (turns - 1, -1) if body.reverse else (0, 1)
    places = [
        *(place(pair, 0, 0, 1) for pair in pairs),
        *(place(x, *rows) for x in sequences),
        *map(place, constants),
        *(place(pair, 1, 0, -1) for pair in pairs),
        *(place(out[k], *rows) for k in kept[body.states :]),
    ]
    moved = [step.moved(dict(zip(memories, places, strict=True))) for step in turn]
    repeat = Repeat(turns, [step for step in moved if not step.invariant])
    return [
        *(step for x, pair in zip(initial, pairs, strict=True) for step in copy(x, half(pair, 0))),
        *hoist([step for step in moved if step.invariant], lasting),
        repeat,
        *(
            step
            for pair, x in zip(pairs, out, strict=False)
            for step in copy(half(pair, turns % 2), x)
        ),
    ]


class _Scan(Composite):
    def _infer(self, specs: tuple[Spec, ...], attrs: Attrs) -> Inferred:
        (body,) = attrs
        results, count = body.graph(specs).outputs, specs[body.states].shape[0]
        shapes = [((count,) if k >= body.states else ()) + x.shape for k, x in enumerate(results)]
        return Inferred(tuple(map(Spec, shapes, (x.dtype for x in results))), True)


_scan = _Scan(
    "scan",
    body=_unrolled,
    native=_rolled,
    native_if=lambda operands: is_tiled(operands[0]) and all(x.size for x in operands),
    registered=False,
)


def scan(
    step: Callable[..., tuple[Nodes, Nodes]],
    states: Nodes,
    sequences: Nodes,
    constants: Nodes,
    *options: Any,
    reverse: bool = False,
) -> tuple[Nodes, Nodes]:
    """The last states, and each output of the steps, stacked in the order of the sequences."""
    body = Body(step, options, len(states), len(sequences), reverse)
    results = _scan(*states, *sequences, *constants, body=body)
    return [*results[: len(states)]], [*results[len(states) :]]
