"""A library's partitioners and graph passes. Graphs go both ways as JSON."""

from __future__ import annotations

import ctypes
import graphlib
import json
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndengine import nd
from ndengine.errors import ArgumentError, UnsupportedError
from ndengine.extension.binary.calls import (
    NULL,
    Library,
    Pointer,
    address_of,
    callback_errors,
    dtype_of,
    pairs,
    shape_tables,
    strings,
    table,
    text_at,
    type_code,
)
from ndengine.extension.binary.kernels import data_address, versions
from ndengine.extension.partition import Partitioner
from ndengine.extension.selection import UNSUPPORTED, Selector
from ndengine.graph.json import codec
from ndengine.graph.json.attribute_text import parse_json
from ndengine.graph.vertex import Vertex
from ndengine.storage.device import Device
from ndengine.symbol import Symbol
from ndengine.symbol.backends import Request

_Allocator = ctypes.CFUNCTYPE(
    None, c_void_p, POINTER(c_int64), c_int, c_char_p, c_int, c_int, c_char_p, c_int,
    POINTER(c_void_p),
)  # fmt: skip


def graph_text(symbol: Any) -> str:
    """A graph as JSON that the library's reader can take."""
    text = codec.dumps(symbol.entries)
    if '\\\\"' in text.replace('\\\\\\"', ""):
        raise UnsupportedError("a library cannot read a name or an attribute that ends in '\\'.")
    return text


def _in_order(text: str) -> str:
    """A pass's graph without the nodes that it has cut off, and with inputs before their users."""
    document = parse_json(text)
    nodes, needs = document["nodes"], dict[int, list[int]]()
    stack = [entry[0] for entry in document["heads"]]
    while stack:
        if (k := stack.pop()) not in needs:
            needs[k] = [entry[0] for entry in nodes[k]["inputs"]]
            stack += needs[k]
    try:
        place = {k: n for n, k in enumerate(graphlib.TopologicalSorter(needs).static_order())}
    except graphlib.CycleError:
        raise ArgumentError("the graph that it made has a cycle.") from None
    document["nodes"] = [nodes[k] for k in place]
    for entries in (document["heads"], *(node["inputs"] for node in document["nodes"])):
        for entry in entries:
            entry[0] = place[entry[0]]
    return json.dumps(document)


class _Parameters:
    """Named arrays as a library takes them. It gets copies, and what it changes is copied back."""

    def __init__(self, arrays: Mapping[str, Any], names: Any = None) -> None:
        self.arrays = {k: x for k, x in arrays.items() if names is None or k in names}
        self.copies = [x.asnumpy() for x in self.arrays.values()]
        count = len(self.copies)
        self.arguments = (
            strings(self.arrays),
            count,
            table(c_void_p, map(data_address, self.copies)),
            *shape_tables(c_int64, [x.shape for x in self.copies]),
            table(c_int, (type_code(x.dtype) for x in self.copies)),
            table(c_size_t, [next(versions)] * count),
            strings(["cpu"] * count),
            table(c_int, (x.device.device_id for x in self.arrays.values())),
        )

    def copy_back(self) -> None:
        for array, values in zip(self.arrays.values(), self.copies, strict=True):
            if array.asnumpy().tobytes() != values.tobytes():
                array[slice(None) if array.ndim else ()] = values


class _Selector(Selector):
    def __init__(self, library: Library, instance: Pointer) -> None:
        self.library, self.instance = library, instance

    def _decides(self, entry: str, *nodes: int) -> bool:
        self.library.ask(entry, self.instance, *nodes, answer := c_int())
        return bool(answer.value)

    def select(self, node: int) -> bool:
        return self._decides("_partCallSelect", node)

    def select_input(self, node: int, input_node: int) -> bool:
        return self._decides("_partCallSelectInput", node, input_node)

    def select_output(self, node: int, output_node: int) -> bool:
        return self._decides("_partCallSelectOutput", node, output_node)

    def filter(self, candidates: list[int]) -> Sequence[int]:
        given, kept, count = table(c_int, candidates), c_void_p(), c_int()
        self.library.ask("_partCallFilter", self.instance, given, len(given), kept, count)
        return self.library.take(c_int, kept.value, count.value)

    def reset(self) -> None:
        self.library.ask("_partCallReset", self.instance)


class Strategy(Partitioner):
    """One strategy of a library's partitioner."""

    def __init__(self, library: Library, partitioner: int, index: int) -> None:
        fields = name, *functions, op = [c_void_p() for _ in range(5)]
        library.ask("_partRegGet", partitioner, index, *fields)
        self.library, self.subgraph_op = library, text_at(op.value)
        self._labels, self._selector, self._review = (Pointer(x.value or 0) for x in functions)
        if not self._labels and not self._selector:
            raise ArgumentError(
                f"its strategy {text_at(name.value)} has no SupportedOps and no CreateSelector."
            )

    def labels(self, nodes: Sequence[Vertex], request: Request) -> Sequence[int]:
        found = table(c_int, [UNSUPPORTED] * len(nodes))
        arguments = graph_text(request.symbol), len(nodes), found, *pairs(request.options)
        self.library.call("_partCallSupportedOps", self._labels, *arguments)
        return list(found)

    def selector(self, nodes: Sequence[Vertex], request: Request) -> Selector:
        if self._labels:
            return super().selector(nodes, request)
        made = c_void_p()
        arguments = graph_text(request.symbol), made, *pairs(request.options)
        self.library.call("_partCallCreateSelector", self._selector, *arguments)
        if not made.value:
            raise self.library.failure("the library made no selector")
        return _Selector(self.library, Pointer(made.value))

    def review(self, body: Symbol, number: int, request: Request) -> Mapping[str, Any] | None:
        if not self._review:
            return {}
        # The library finds an array only through a variable of the body.
        names = {x.attr("argName") for x in body.get_inputs()} | set(body.list_inputs())
        args, aux = _Parameters(request.args, names), _Parameters(request.aux, names)
        accepted, keys, values, count = c_int(), c_void_p(), c_void_p(), c_int()
        self.library.call(
            "_partCallReviewSubgraph", self._review, graph_text(body), number, accepted,
            *pairs(request.options), keys, values, count, *args.arguments, *aux.arguments,
        )  # fmt: skip
        args.copy_back()
        aux.copy_back()
        take, take_text = self.library.take, self.library.take_text
        columns = (map(take_text, take(c_void_p, x.value, count.value)) for x in (keys, values))
        attrs = dict(zip(*columns, strict=True))
        return attrs if accepted.value else None


@dataclass
class GraphPass:
    """One of a library's passes."""

    library: Library
    name: str
    function: Pointer

    @staticmethod
    def of(library: Library, index: int) -> GraphPass:
        """Ask for a pass."""
        library.ask("_passRegGet", index, function := c_void_p(), name := c_void_p())
        return GraphPass(library, text_at(name.value), Pointer(function.value or 0))

    def __call__(self, request: Request) -> Symbol:
        made: list[tuple[Any, str, Any, tuple[str, int]]] = []

        def allocate(
            cookie: int, shape: Any, rank: int, device: bytes, device_id: int, code: int,
            name: bytes, is_arg: int, data: Any,
        ) -> None:  # fmt: skip
            try:
                values = np.zeros(shape[:rank], dtype_of(code))
                add = request.add_argument if is_arg else request.add_auxiliary
                data[0] = data_address(values)
                made.append((add, name.decode(), values, (device.decode(), device_id)))
            except Exception as error:
                callback_errors.append(error)

        callback = _Allocator(allocate)
        args, aux, result = _Parameters(request.args), _Parameters(request.aux), c_void_p()
        self.library.call(
            "_passCallGraphPass", self.function, graph_text(request.symbol), result,
            *pairs(request.options), self.name, *args.arguments, *aux.arguments,
            Pointer(address_of(callback)), NULL,
        )  # fmt: skip
        entries = codec.loads(_in_order(self.library.take_text(result.value)))
        args.copy_back()
        aux.copy_back()
        for add, name, values, place in made:
            add(name, nd.array(values, Device(*place), values.dtype))
        return Symbol(entries)
