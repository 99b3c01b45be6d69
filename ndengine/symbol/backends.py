"""`optimize_for`: describe a graph to a backend that an extension has registered, and run that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ndengine import nd
from ndengine.errors import ArgumentError, DTypeError, blame
from ndengine.graph.infer.shapes import Shapes, is_whole
from ndengine.graph.infer.types import StorageTypes, Types
from ndengine.graph.json.spelling import in_mxnet_ops
from ndengine.graph.vertex import Entry, Vertex, rewritten, variables, walk
from ndengine.ndarray import NDArray
from ndengine.ops.classic import TYPE_CODES
from ndengine.storage.device import Device
from ndengine.symbol.base import SymbolBase

#: The notes that give the shape and the dtype of each output of a node.
SHAPES, DTYPES = "__ext_shape__", "__ext_dtype__"


@dataclass
class Request:
    """What a backend gets: the `symbol`, the arrays that came with it, and `options` as text."""

    symbol: Any
    args: dict[str, Any]
    aux: dict[str, Any]
    options: dict[str, str]
    device: Device | None = None

    def add_argument(self, name: str, value: Any) -> Any:
        """A new variable, whose array joins the caller's arguments."""
        return self._add(self.args, name, value)

    def add_auxiliary(self, name: str, value: Any) -> Any:
        """A new variable, whose array joins the caller's auxiliary states."""
        return self._add(self.aux, name, value)

    def _add(self, arrays: dict[str, Any], name: str, value: Any) -> Any:
        if not isinstance(value, NDArray):
            value = nd.array(value, self.device, getattr(value, "dtype", None))
        arrays[name] = value
        return type(self.symbol)([Entry(Vertex(None, name))])


Backend = Callable[[Request], Any]

#: What `ndengine.extension` has registered, by name.
partitioners: dict[str, Backend] = {}
graph_passes: dict[str, Backend] = {}


def _annotated(entries: Sequence[Entry], shapes: Shapes, types: Types) -> list[Entry]:
    def annotate(vertex: Vertex, original: Vertex) -> Vertex:
        sizes = [list(s) if is_whole(s := shapes[x]) else [None] for x in original.outputs]
        names = [getattr(types[x], "name", None) for x in original.outputs]
        codes = [TYPE_CODES.index(name) if name in TYPE_CODES else -1 for name in names]
        notes = {SHAPES: str(sizes).replace(" ", ""), DTYPES: str(codes).replace(" ", "")}
        return replace(vertex, notes=vertex.notes | notes)

    return rewritten(entries, annotate)


def optimize(
    backend: str,
    request: Request,
    known: tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]] | None,
) -> Any:
    """Run a backend. `known` has the shapes, dtypes and storage types to infer from, if any."""
    run = partitioners.get(backend) or graph_passes.get(backend)
    if run is None:
        raise ArgumentError(
            f"optimize_for: there is no backend called {backend!r}, only"
            f" {sorted({*partitioners, *graph_passes})}. Load or import its extension first."
        )
    cls, entries = type(request.symbol), in_mxnet_ops(request.symbol.entries, {})
    order = walk(entries)
    before = variables(order)
    if known is not None:
        arrays = request.args | request.aux
        given = [
            {k: x for k, x in table.items() if k in before}
            | {k: getattr(x, fact) for k, x in arrays.items() if k in before}
            for table, fact in zip(known, ("shape", "dtype", "stype"), strict=True)
        ]
        shapes = Shapes(order, given[0])
        StorageTypes(order, given[2])
        entries = _annotated(entries, shapes, Types(order, given[1], shapes))
    request.symbol = cls(entries)
    try:
        result = run(request)
    except Exception as error:
        raise blame(f"optimize_for({backend!r})", error) from error
    if not isinstance(result, SymbolBase):
        raise DTypeError(f"optimize_for: {backend!r} gave a {type(result).__name__}, not a symbol.")
    for name in before.keys() - variables(walk(result.entries)).keys():
        request.args.pop(name, None)
        request.aux.pop(name, None)
    return cls(result.entries)
