"""`Graph`: nodes as a function, and the walks over them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ndengine.errors import ArgumentError
from ndengine.ir.op import Node


def check_count(what: str, count: int, limit: int = 2**16) -> int:
    """`count`, unless it is absurd for something that tracing makes one by one.

    A few bytes of a file can ask for billions, which would take hours and all the memory.
    """
    if count > limit:
        raise ArgumentError(f"{what} can be at most {limit:,}, not {count:,}.")
    return count


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `inputs` to `outputs` that finally writes `stores`: (input, value) pairs."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    stores: Sequence[tuple[Node, Node]] = ()

    @property
    def results(self) -> list[Node]:
        """The outputs, then the stored values."""
        return [*self.outputs, *(value for _, value in self.stores)]

    def with_results(self, results: Sequence[Node]) -> Graph:
        """The same inputs and store targets, with other `results`."""
        count = len(self.outputs)
        stores = [(t, v) for (t, _), v in zip(self.stores, results[count:], strict=True)]
        return Graph(self.inputs, results[:count], stores)

    def __str__(self) -> str:
        names = {node: f"%{k}" for k, node in enumerate(self.inputs)}
        lines = [f"graph({', '.join(f'{names[x]}: {x.spec}' for x in self.inputs)})"]
        for node in ordered(self.results):
            if node.op is not None:
                names[node] = f"%{len(names)}"
                args = [names.get(x, "?") for x in node.inputs]
                args += [f"{k}={v}" for k, v in node.op.unpack(node.attrs).items()]
                lines.append(f"  {names[node]}: {node.spec} = {node.op.name}({', '.join(args)})")
        lines += [f"  {names[target]} <- {names[value]}" for target, value in self.stores]
        return "\n".join([*lines, f"  return {', '.join(names[x] for x in self.outputs)}"])


def ordered(results: Iterable[Node], stop: Container[Node] = frozenset()) -> list[Node]:
    """The nodes that `results` depend on, inputs first. It does not look behind those in `stop`."""
    seen = set(results)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node not in stop:
            for x in node.inputs:
                if x not in seen:
                    seen.add(x)
                    stack.append(x)
    return sorted(seen, key=lambda node: node.serial)


def rebuild(node: Node, inputs: Sequence[Node]) -> Any:
    """Apply the op of `node` to other inputs."""
    assert node.op is not None
    return node.op.apply(inputs, node.attrs)


def replay(
    results: Sequence[Node],
    given: dict[Node, Any],
    apply: Callable[[Node, list[Any]], Any] = rebuild,
    order: Iterable[Node] | None = None,
) -> list[Any]:
    """Evaluate `results` again from the `given` values, calling `apply(node, inputs)` for each op.

    `apply` returns a sequence for a hub. Placeholders that are not given stand for themselves.
    `order` replaces the order in which the nodes were made.
    """
    values = dict(given)
    for node in order or ordered(results, stop=given):
        if node in values:
            continue
        if node.op is None:
            values[node] = node
        elif node.op.name == "output":
            values[node] = values[node.inputs[0]][node.attrs[0]]
        else:
            values[node] = apply(node, [values[x] for x in node.inputs])
    return [values[node] for node in results]
