"""Graph passes, applied by name. docs/graphs.md lists them.

A pass is a function of a `Graph`. Its other parameters are filled, by name, from the graph's
`attrs`: the options given to `apply`, and whatever earlier passes found.

>>> import ndengine as mx
>>> net = mx.sym.FullyConnected(mx.sym.var("x"), num_hidden=3, name="fc")
>>> mx.passes.apply(net, "InferShape", shapes={"x": (8, 5)})["shape"]["fc_weight"]
(3, 5)
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ndengine import settings
from ndengine.errors import ArgumentError, DTypeError, MXNetError, ShapeError, blame
from ndengine.graph.infer.propagation import Propagation
from ndengine.graph.infer.shapes import Shapes
from ndengine.graph.infer.types import StorageTypes, Types
from ndengine.graph.passes import gradient, plans, rewrites
from ndengine.graph.passes.printing import graph_text
from ndengine.graph.vertex import Entry, Vertex, all_entries, variables, walk
from ndengine.ndarray import NDArray
from ndengine.storage.device import Device, current_device
from ndengine.storage.spec import Spec
from ndengine.symbol.functions import load_json
from ndengine.symbol.symbol import Symbol

Pass = Callable[..., "Graph"]
Given = Mapping[str, Any] | None

#: Every pass, by name.
registry: dict[str, Pass] = {}


@dataclass(frozen=True)
class Graph:
    """A symbol, with the options and findings of passes in `attrs`. `graph[key]` reads one."""

    symbol: Symbol
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return self.attrs[key]

    def found(self, **attrs: Any) -> Graph:
        """The same symbol with more `attrs`."""
        return Graph(self.symbol, {**self.attrs, **attrs})

    def rewritten(self, entries: Sequence[Entry]) -> Graph:
        """The same `attrs` with other outputs."""
        return Graph(type(self.symbol)(entries), self.attrs)

    def apply(self, *names: str, **options: Any) -> Graph:
        """Run passes in turn. This graph is left as it is."""
        if unknown := [name for name in names if name not in registry]:
            raise ArgumentError(f"passes: there is no {unknown[0]!r}, only {sorted(registry)}.")
        taken = {name: list(inspect.signature(registry[name]).parameters)[1:] for name in names}
        if unused := options.keys() - {key for keys in taken.values() for key in keys}:
            raise ArgumentError(f"passes: nothing takes {sorted(unused)}; the options are {taken}.")
        graph = self.found(**options)
        for name in names:
            if graph.symbol is None and name != "LoadJSON":
                raise ArgumentError(f"{name}: there is no symbol yet.")
            try:
                given = {key: graph[key] for key in taken[name] if key in graph.attrs}
                graph = registry[name](graph, **given)
            except MXNetError as error:
                raise blame(name, error) from error.__cause__
            settings.report(1, lambda: f"after {name}:\n{graph.symbol.debug_str()}")  # noqa: B023
        return graph


def apply(symbol: Any, *names: str, **options: Any) -> Graph:
    """Run passes in turn on a symbol or a `Graph`; or, starting with LoadJSON, on None."""
    if not isinstance(symbol, Graph | Symbol | None):
        raise DTypeError(f"passes: expected a symbol or a graph, got {type(symbol).__name__}.")
    return (symbol if isinstance(symbol, Graph) else Graph(symbol)).apply(*names, **options)  # type: ignore[arg-type]


def register(name: str) -> Callable[[Pass], Pass]:
    """A decorator that enters a function of a `Graph` in the registry."""

    def enter(function: Pass) -> Pass:
        if registry.setdefault(name, function) is not function:
            raise ArgumentError(f"passes: {name!r} is already registered.")
        return function

    return enter


def _order(graph: Graph) -> list[Vertex]:
    return walk(graph.symbol.entries)


def _by_name(facts: Propagation) -> dict[str, Any]:
    return {x.name: facts[x] for x in all_entries(facts.order)}


def _require_complete(facts: Propagation, error: type[MXNetError]) -> None:
    if facts.unknown():
        raise error(facts.shortfall())


def _shapes(graph: Graph, shapes: Given) -> Shapes:
    return Shapes(_order(graph), graph.symbol.given_shapes(shapes or {}))


@register("LoadJSON")
def _load_json(graph: Graph, json: str = "") -> Graph:
    """Replace the symbol by the one that `json` describes."""
    return Graph(load_json(json), graph.attrs)


@register("SaveJSON")
def _save_json(graph: Graph, shapes: Given = None, dtypes: Given = None) -> Graph:
    """Find "json". See `Symbol.tojson`."""
    return graph.found(json=graph.symbol.tojson(False, shapes=shapes, dtypes=dtypes))


@register("PrintGraphIR")
def _print_graph(graph: Graph, show: Sequence[str] = ("dtype", "shape", "stype")) -> Graph:
    """Find "graphir", the graph as text, with those findings of earlier passes in `show`."""
    tables = [graph[key] for key in show if key in graph.attrs]

    def describe(x: Entry) -> str:
        return " ".join(str(fact) for t in tables if (fact := t.get(x.name)) is not None)

    return graph.found(graphir=graph_text(graph.symbol.entries, describe))


@register("OrderMutation")
def _order_mutation(graph: Graph) -> Graph:
    """Order the readers and writers of each auxiliary state with control dependencies."""
    return graph.rewritten(rewrites.order_mutation(graph.symbol.entries))


@register("InferShape")
def _infer_shape(graph: Graph, shapes: Given = None, partial: bool = False) -> Graph:
    """Find the "shape" of each value. If `partial`, None may stand for a size or a shape."""
    facts = _shapes(graph, shapes)
    if not partial:
        _require_complete(facts, ShapeError)
    return graph.found(shape=_by_name(facts))


@register("InferType")
def _infer_type(
    graph: Graph, dtypes: Given = None, shapes: Given = None, partial: bool = False
) -> Graph:
    """Find the "dtype" of each value. If `partial`, None may stand for one."""
    facts = Types(_order(graph), dtypes or {}, _shapes(graph, shapes) if shapes else None)
    if not partial:
        _require_complete(facts, DTypeError)
    return graph.found(dtype=_by_name(facts))


@register("InferStorageType")
def _infer_storage(graph: Graph, stypes: Given = None) -> Graph:
    """Find the "stype" of each value and the "dispatch_mode" of each op."""
    facts = StorageTypes(_order(graph), stypes or {})
    modes = {vertex.name: mode for vertex, mode in facts.modes.items()}
    return graph.found(stype=_by_name(facts), dispatch_mode=modes)


@register("PlaceDevice")
def _place_device(
    graph: Graph, group2ctx: Given = None, default_device: Device | None = None
) -> Graph:
    """Find the "device" of each node from its `ctx_group`, and insert copies between devices."""
    entries, devices = rewrites.place_devices(
        graph.symbol.entries, group2ctx or {}, default_device or current_device(), {}
    )
    return graph.rewritten(entries).found(device={x.name: d for x, d in devices.items()})


@register("Gradient")
def _gradient(
    graph: Graph,
    xs: Sequence[Symbol | str] | None = None,
    head_grads: Sequence[Symbol | None] | None = None,
    aggregate: Callable[[list[Symbol]], Symbol] | None = None,
    zero: Callable[[Symbol], Symbol] | None = None,
    zero_ops: Sequence[str] = ("_zeros", "zeros_like"),
    mirror: bool | Callable[[Symbol], bool] = False,
) -> Graph:
    """Replace the outputs by their gradients for `xs`; by default, for every argument."""
    symbol, order, cls = graph.symbol, _order(graph), type(graph.symbol)
    named = variables(order)
    sources = []
    for x in symbol.list_arguments() if xs is None else xs:
        if isinstance(x, str) and x not in named:
            raise ArgumentError(f"the graph has no variable called {x!r}.")
        sources.append(Entry(named[x]) if isinstance(x, str) else x.only_entry("xs"))
    seeds = [None] * len(symbol) if head_grads is None else list(head_grads)
    if len(seeds) != len(symbol) or not sources:
        counts = f"{len(symbol)} outputs, {len(seeds)} head gradients and {len(sources)} xs"
        raise ArgumentError(f"got {counts}.")
    mirrored = {x for x in order if x.notes.get("__force_mirroring__") in ("1", "True", "true")}
    if callable(mirror):
        mirrored.update(x for x in order if x.op is not None and mirror(cls(x.outputs)))
    elif mirror:
        mirrored |= gradient.between_checkpoints(order)
    entries = gradient.gradient(
        symbol.entries,
        sources,
        [None if x is None else x.only_entry("head_grads") for x in seeds],
        aggregate=aggregate and (lambda xs: aggregate(list(cls(xs))).only_entry("aggregate")),
        zero=zero and (lambda x: zero(cls([x])).only_entry("zero")),
        is_zero=lambda vertex: vertex.kind in zero_ops,
        mirrored=mirrored,
    )
    return graph.rewritten(entries)


@register("EliminateDeadCode")
def _remove_dead_code(graph: Graph, keep: Sequence[int | str] | None = None) -> Graph:
    """Drop all that neither the outputs in `keep` (by default, all) nor an update needs."""
    symbol = graph.symbol.as_nd_ndarray()
    entries = symbol.entries if keep is None else [symbol[key].entries[0] for key in keep]
    return graph.rewritten(rewrites.remove_dead_code(entries))


@register("EliminateCommonExpr")
def _merge_common(graph: Graph) -> Graph:
    """Compute repeated expressions once. Random ops and updates are never merged."""
    return graph.rewritten(rewrites.merge_common(graph.symbol.entries))


@register("FoldConstants")
def _fold_constants(graph: Graph, constants: Mapping[str, NDArray] | None = None) -> Graph:
    """Compute now whatever depends on no variable but those in `constants`."""
    return graph.rewritten(rewrites.fold_constants(graph.symbol.entries, constants or {}))


def _compiled(graph: Graph, shapes: Given, dtypes: Given, train: bool) -> plans.Compiled:
    sizes = _shapes(graph, shapes)
    _require_complete(sizes, ShapeError)
    types = Types(sizes.order, dtypes or {}, sizes).assume_floats()
    inputs = map(Entry, sizes.variables.values())
    specs = {x.name: Spec(sizes[x], types[x], current_device()) for x in inputs}
    return plans.Compiled(graph.symbol.entries, specs, train)


@register("Fuse")
def _fuse(graph: Graph, shapes: Given = None, dtypes: Given = None, train: bool = False) -> Graph:
    """Find the "kernels" into which the compiler groups the graph."""
    return graph.found(kernels=_compiled(graph, shapes, dtypes, train).kernels())


@register("PlanMemory")
def _plan_memory(
    graph: Graph, shapes: Given = None, dtypes: Given = None, train: bool = False
) -> Graph:
    """Find the "memory_plan": where the compiler puts each value."""
    return graph.found(memory_plan=_compiled(graph, shapes, dtypes, train).memory_plan())


@register("PrintStoragePlan")
def _print_storage(graph: Graph, stypes: Given = None) -> Graph:
    """Find "storage_plan": as text, each op's storage types and the kernel that they select."""
    facts = StorageTypes(_order(graph), stypes or {})
    lines = [
        f"{vertex.name} ({vertex.kind}): {', '.join(facts[x] for x in vertex.entries) or 'nothing'}"
        f" -> {', '.join(facts[x] for x in vertex.outputs)}: {facts.modes[vertex].value}"
        for vertex in facts.order
        if vertex.op is not None
    ]
    return graph.found(storage_plan="\n".join(lines))
