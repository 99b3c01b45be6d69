"""The Gradient pass: extend a graph with one `vjp` vertex for each vertex on the way back."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ndengine.graph.own_ops import barrier, random_vjp, vjp
from ndengine.graph.vertex import SAME_SEED, Entry, Vertex, identity, walk
from ndengine.ops import elementwise
from ndengine.ops.array import creation

Aggregate = Callable[[list[Entry]], Entry]


def _like(x: Entry, value: int, name: str) -> Entry:
    return Entry(Vertex(creation.full_like, name, (x, value), creation.full_like.pack()))


def _sum(parts: list[Entry]) -> Entry:
    return functools.reduce(
        lambda a, b: Entry(Vertex(elementwise.add, f"{b.vertex.name}_sum", (a, b))), parts
    )


def _flows_to(vertex: Vertex, position: int) -> bool:
    """Whether the op can pass a gradient to an input at all."""
    op = vertex.op
    assert op is not None
    name = op.inputs[min(position + op.random, len(op.inputs) - 1)]
    blocked = isinstance(op.grad, Mapping) and op.grad.get(name, False) is None
    return not (blocked or op.dynamic and op.grad is None or position in vertex.mutated)  # noqa: RUF021


def between_checkpoints(order: Sequence[Vertex]) -> set[Vertex]:
    """What to recompute so that about the square root of the values are kept at once."""
    calls = [x for x in order if x.op is not None]
    length = max(1, math.isqrt(len(calls)))
    stretch = {vertex: k // length for k, vertex in enumerate(calls)}
    crossing = {x.vertex for y in calls for x in y.entries if stretch.get(x.vertex) != stretch[y]}
    return set(calls) - crossing


class _Mirror:
    """Second copies of some forward vertices, for the backward pass to read."""

    def __init__(self, order: Sequence[Vertex], chosen: Collection[Vertex]) -> None:
        #: For each vertex, what backward reads in its place, once that is settled.
        self.twins = {
            x: x
            for x in order
            if x not in chosen or not x.entries or x.op is None or x.mutated or x.op.create_state
        }

    def inputs_of(self, vertex: Vertex, signal: Entry) -> tuple[Any, ...]:
        """The inputs of `vertex`, computed again once `signal` exists if they are mirrored."""
        for x in walk(vertex.entries, stop=self.twins):
            inputs = list(self._swapped(x))
            if inputs == list(x.inputs):
                # Without this the compiler would see the same work twice, and do it only once.
                k = inputs.index(x.entries[0])
                inputs[k] = Entry(Vertex(barrier, f"{x.name}_barrier", (inputs[k], signal)))
            twin = replace(x, name=f"{x.name}_mirror", inputs=tuple(inputs), notes=dict(x.notes))
            self.twins[x] = _repeating(x, twin)
        return self._swapped(vertex)

    def _swapped(self, vertex: Vertex) -> tuple[Any, ...]:
        return tuple(
            Entry(self.twins[x.vertex], x.number) if type(x) is Entry else x for x in vertex.inputs
        )


def _repeating(forward: Vertex, later: Vertex) -> Vertex:
    """Have `later` follow `forward`, and draw the same random numbers, where that matters."""
    assert forward.op is not None
    later.after = () if forward.is_pure else (forward,)
    if forward.op.random:
        later.notes[SAME_SEED] = "1"
    return later


def gradient(
    ys: Sequence[Entry],
    xs: Sequence[Entry],
    head_grads: Sequence[Entry | None],
    *,
    aggregate: Aggregate | None = None,
    zero: Callable[[Entry], Entry] | None = None,
    is_zero: Callable[[Vertex], bool] = lambda vertex: False,
    mirrored: Collection[Vertex] = (),
) -> list[Entry]:
    """The gradient of each of `xs`. A head gradient of None stands for ones.

    `aggregate` adds up several gradients of one value, and `zero` makes that of an unused one.
    Nothing flows from a vertex that `is_zero`. The `mirrored` vertices are computed again for the
    backward pass, so their first results need not be kept.
    """
    order = walk(ys)
    active = set(map(identity, xs))
    wanted: dict[Vertex, tuple[int, ...]] = {}
    for vertex in order:
        if positions := tuple(
            k
            for k, x in enumerate(vertex.inputs)
            if type(x) is Entry and identity(x) in active and _flows_to(vertex, k)
        ):
            wanted[vertex] = positions
            active.update(vertex.outputs)
    parts: dict[Any, list[Entry]] = defaultdict(list)
    for y, g in zip(ys, head_grads, strict=True):
        if g is None or not is_zero(g.vertex):
            parts[identity(y)].append(g or _like(y, 1, f"{y.vertex.name}_head_grad"))

    def total(x: Entry) -> Entry | None:
        found = parts[identity(x)]
        if len(found) > 1:
            found[:] = [(aggregate or _sum)(list(found))]
        return found[0] if found else None

    mirror = _Mirror(order, mirrored)
    for vertex in filter(wanted.__contains__, reversed(order)):
        totals = list(map(total, vertex.outputs))
        if not (seeds := list(filter(None, totals))):
            continue
        assert vertex.op is not None
        op = random_vjp if vertex.op.random else vjp
        seeded = tuple(itertools.compress(itertools.count(), totals))
        backward = Vertex(
            op,
            f"{vertex.name}_backward",
            (*mirror.inputs_of(vertex, seeds[0]), *seeds),
            op.pack(vertex.op, vertex.attrs, seeded, wanted[vertex]),
            len(wanted[vertex]),
            {k: v for k, v in vertex.notes.items() if k == "__ctx_group__"},
        )
        for k, g in zip(wanted[vertex], _repeating(vertex, backward).outputs, strict=True):
            parts[identity(vertex.inputs[k])].append(g)
    return [total(x) or (zero(x) if zero else _like(x, 0, f"{x.name}_zero_grad")) for x in xs]
