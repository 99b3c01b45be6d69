"""A symbol as a table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ndengine.errors import DTypeError, ShapeError
from ndengine.graph.infer.shapes import Shapes, is_whole
from ndengine.graph.interpreter import optional_labels
from ndengine.graph.vertex import Entry, Vertex, mutated_variables, walk
from ndengine.symbol.symbol import Symbol


def inferred_shapes(caller: str, symbol: Symbol, given: Mapping[str, Any] | None) -> Shapes:
    """What is known of a symbol's shapes. If some are `given`, they have to decide the others."""
    if not isinstance(symbol, Symbol):
        raise DTypeError(f"{caller}: expected a symbol, got {type(symbol).__name__}.")
    shapes = Shapes(walk(symbol.entries), symbol.given_shapes(given or {}))
    if given and shapes.unknown():
        raise ShapeError(f"{caller}: {shapes.shortfall()}")
    return shapes


def weights_of(symbol: Symbol) -> set[str]:
    """The names of the variables that layers take as weights or states, and not as data."""
    order = walk(symbol.entries)
    layers = (x for x in order if x.op is not None and (x.op.fill or "weight" in x.op.inputs))
    later = {x.vertex.name for layer in layers for x in layer.entries[1:] if x.vertex.op is None}
    return later - optional_labels(order, symbol.entries)


def shape_text(shape: Sequence[int | None] | None) -> str:
    """A shape without its batch size, as "3x28x28"."""
    return "x".join("?" if size is None else str(size) for size in (shape or ())[1:])


def print_summary(
    symbol: Symbol,
    shape: Mapping[str, Any] | None = None,
    line_length: int = 120,
    positions: Sequence[float] = (0.44, 0.64, 0.74, 1.0),
) -> None:
    """Print each layer's output shape, number of trained parameters, and inputs.

    `shape` gives the shapes of the data. `positions` are where the columns end, as fractions of the
    line or in characters. A shared weight is counted at its first use.
    """
    shapes = inferred_shapes("print_summary", symbol, shape)
    ends = [int(line_length * p) if positions[-1] <= 1 else int(p) for p in positions]
    weights = weights_of(symbol) - set(shape or ())
    uncounted = weights - mutated_variables(shapes.order)

    def row(*fields: Any) -> str:
        line = ""
        for text, end in zip(fields, ends, strict=True):
            line = f"{line}{text}"[: end - 1].ljust(end)
        return line.rstrip()

    def is_shown(vertex: Vertex) -> bool:
        return vertex.op is not None or vertex.name not in weights

    layers, total = [], 0
    for vertex in filter(is_shown, shapes.order):
        own = {x.name: shapes[x] for x in vertex.entries if not x.vertex.op and x.name in uncounted}
        uncounted -= own.keys()
        count = sum(math.prod(sizes) for sizes in own.values() if is_whole(sizes))
        total += count
        first, *others = [x.vertex.name for x in vertex.entries if is_shown(x.vertex)] or [""]
        title = f"{vertex.name}({vertex.kind})"
        lines = [row(title, shape_text(shapes[Entry(vertex)]), count, first)]
        layers.append("\n".join([*lines, *(row("", "", "", name) for name in others)]))
    thin, thick = "_" * line_length, "=" * line_length
    heading = row("Layer (type)", "Output Shape", "Param #", "Previous Layer")
    body = f"\n{thin}\n".join(layers)
    print(thin, heading, thick, body, thick, f"Total params: {total}", thin, sep="\n")
