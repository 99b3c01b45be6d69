"""Register what `optimize_for` can be asked for: partitioners and graph passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ndengine import passes
from ndengine.errors import ArgumentError, DTypeError
from ndengine.extension.partition import Partitioner, partition
from ndengine.graph.vertex import Entry, Vertex, rewritten
from ndengine.symbol import backends
from ndengine.symbol.backends import Backend
from ndengine.symbol.symbol import Symbol


def register_partitioner(name: str, *strategies: Partitioner) -> None:
    """Make `optimize_for(name)` partition with each strategy in turn."""
    if not all(isinstance(x, Partitioner) for x in strategies):
        raise DTypeError(f"register_partitioner: expected Partitioner objects, got {strategies}.")
    backends.partitioners[name] = functools.partial(partition, strategies=strategies)
    _enter_pass(name)


def register_pass(name: str) -> Callable[[Backend], Backend]:
    """A decorator that makes `optimize_for(name)` call a function from a `Request` to a symbol."""

    def enter(function: Backend) -> Backend:
        backends.graph_passes[name] = function
        _enter_pass(name)
        return function

    return enter


def _enter_pass(name: str) -> None:
    """Let `mx.passes.apply` run a backend among other passes, unless one of those has its name."""

    def run(
        graph: passes.Graph,
        args: dict[str, Any] | None = None,
        aux: dict[str, Any] | None = None,
        shapes: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> passes.Graph:
        result = graph.symbol.optimize_for(name, args, aux, None, shapes, dtypes, **options or {})
        return graph.rewritten(result.entries)

    passes.registry.setdefault(name, run)


def rewrite(symbol: Symbol, change: Callable[[Vertex, list[Any]], Symbol | None]) -> Symbol:
    """A copy of a graph, in which `change(node, inputs)` may give a symbol to replace each node.

    Nodes come inputs first. `inputs` are symbols, and have been rewritten already.
    """
    cls = type(symbol)

    def replacement(vertex: Vertex, original: Vertex) -> Any:
        result = change(vertex, [cls([x]) if type(x) is Entry else x for x in vertex.inputs])
        if result is not None and len(result) != vertex.count:
            raise ArgumentError(
                f"rewrite: node {vertex.name!r} has {vertex.count} outputs, not {len(result)}."
            )
        return None if result is None else result.entries

    return cls(rewritten(symbol.entries, replacement))
