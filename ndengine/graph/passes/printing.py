"""A graph as stable text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ndengine.graph.json.attribute_text import shown_attrs
from ndengine.graph.vertex import Entry, variables, walk


def graph_text(outputs: Sequence[Entry], describe: Callable[[Entry], str] = lambda x: "") -> str:
    """One line for each op. `describe` gives a remark, such as a shape, to put after a value."""
    order = walk(outputs)
    numbers = {vertex: k for k, vertex in enumerate(x for x in order if x.op is not None)}

    def used(x: Any) -> str:
        if type(x) is not Entry:
            return repr(x)
        part = f".{x.number}" if x.vertex.count > 1 else ""
        return f"%{numbers.get(x.vertex, x.vertex.name)}{part}"

    def made(x: Entry) -> str:
        return f"{used(x)}: {remark}" if (remark := describe(x)) else used(x)

    lines = [f"Graph({', '.join(made(Entry(x)) for x in variables(order).values())}) {{"]
    for vertex in numbers:
        arguments = [*map(used, vertex.inputs), *map("=".join, shown_attrs(vertex).items())]
        call = f"{vertex.kind}({', '.join(arguments)})"
        if vertex.after:
            call += f" after {', '.join(f'%{numbers.get(x, x.name)}' for x in vertex.after)}"
        lines.append(f"  {', '.join(map(made, vertex.outputs))} = {call}  # {vertex.name}")
    return "\n".join([*lines, f"  ret {', '.join(map(used, outputs))}", "}"])
