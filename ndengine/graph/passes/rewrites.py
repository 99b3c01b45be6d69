"""Passes that turn a graph into another with the same values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ndengine.core import modes
from ndengine.errors import DeviceError
from ndengine.graph.infer.shapes import has_open_shape
from ndengine.graph.interpreter import Replay
from ndengine.graph.own_ops import constant_entry
from ndengine.graph.vertex import (
    SAME_SEED,
    Entry,
    Vertex,
    identity,
    mutated_variables,
    rewritten,
    walk,
)
from ndengine.ndarray import NDArray
from ndengine.ops.elementwise import to_device
from ndengine.storage.device import Device

#: A folded value with more elements than this stays a computation, so that files stay small.
LARGEST_CONSTANT = 1 << 16


def order_mutation(outputs: Sequence[Entry]) -> list[Entry]:
    """Add control dependencies, so that each read of a mutated variable sees the same write."""
    changing = mutated_variables(walk(outputs))
    writer: dict[str, Vertex] = {}
    readers: dict[str, list[Vertex]] = defaultdict(list)

    def change(vertex: Vertex, _: Vertex) -> None:
        written = {identity(vertex.inputs[k]) for k in vertex.mutated}
        earlier = list(vertex.after)
        for name in dict.fromkeys(identity(x) for x in vertex.entries):
            if name in changing:
                earlier += [writer[name]] if name in writer else []
                if name in written:
                    earlier += readers.pop(name, [])
                    writer[name] = vertex
                else:
                    readers[name].append(vertex)
        vertex.after = tuple(dict.fromkeys(earlier))

    return rewritten(outputs, change)


def remove_dead_code(outputs: Sequence[Entry]) -> list[Entry]:
    """Drop the vertices that only control dependencies reach, unless they have an effect."""
    order = walk(outputs)
    live = {x.vertex for x in outputs}
    for vertex in reversed(order):
        if vertex in live or vertex.mutated:
            live.add(vertex)
            live.update(x.vertex for x in vertex.entries)
            live.update(vertex.after[: SAME_SEED in vertex.notes])
    kept: dict[Vertex, list[Vertex]] = {}

    def change(vertex: Vertex, original: Vertex) -> None:
        # A dead vertex hands on the live ones that it would have waited for.
        earlier = original.after if original in live else (*original.after, *_sources(original))
        waits = list(dict.fromkeys(x for before in earlier for x in kept[before]))
        if original in live and vertex.op is not None:
            vertex.after, waits = tuple(waits), [vertex]
        kept[original] = waits

    return rewritten(outputs, change)


def _sources(vertex: Vertex) -> list[Vertex]:
    return [x.vertex for x in vertex.entries]


def merge_common(outputs: Sequence[Entry]) -> list[Entry]:
    """Let vertices that compute the same thing become one."""
    changing = mutated_variables(walk(outputs))
    seen: dict[Any, Vertex] = {}

    def change(vertex: Vertex, _: Vertex) -> Vertex | None:
        if not vertex.is_pure or has_open_shape(vertex):
            return None
        if any(identity(x) in changing for x in vertex.entries):
            return None
        # The texts tell 1 from 1.0, and 0.0 from -0.0.
        inputs = tuple(identity(x) if type(x) is Entry else (repr(x),) for x in vertex.inputs)
        notes = frozenset(vertex.notes.items())
        key = vertex.op, repr(vertex.attrs), inputs, vertex.after, notes
        return seen.setdefault(key, vertex)

    return rewritten(outputs, change)


def fold_constants(outputs: Sequence[Entry], known: Mapping[str, NDArray]) -> list[Entry]:
    """Compute now what depends on no variable but the `known` ones."""
    order = walk(outputs)
    fixed_names = known.keys() - mutated_variables(order)
    fixed: set[Vertex] = set()
    for vertex in order:
        named = vertex.named_attrs
        settled = named.get("train", False) is not None and named.get("device") is None
        foldable = vertex.is_pure and settled and not vertex.after and not has_open_shape(vertex)
        if vertex.name in fixed_names if vertex.op is None else foldable:
            if fixed.issuperset(_sources(vertex)):
                fixed.add(vertex)
    used = [*(x for vertex in order if vertex not in fixed for x in vertex.entries), *outputs]
    # A vertex with no array among its inputs is as small as it can be already.
    edge = [x for x in dict.fromkeys(used) if x.vertex in fixed and x.vertex.entries]
    with modes.changed(recording=False, interceptors=(), constraint=modes.OptConstraint.DisableAMP):
        values = dict(zip(edge, Replay(edge)(known), strict=True))

    def change(vertex: Vertex, original: Vertex) -> list[Entry]:
        return [
            constant_entry(vertex.name, values[old].asnumpy())
            if old in values and values[old].size <= LARGEST_CONSTANT
            else new
            for old, new in zip(original.outputs, vertex.outputs, strict=True)
        ]

    return rewritten(outputs, change)


def _devices(
    order: Sequence[Vertex], groups: Mapping[str, Device], placed: Mapping[str, Device]
) -> dict[Any, Device]:
    """The device of each op and each variable's name: its group's, else a neighbour's."""
    devices: dict[Any, Device] = dict(placed)
    for vertex in order:
        group = groups.get(vertex.notes.get("__ctx_group__", ""))
        inherited = (devices.get(_owner(x)) for x in _sources(vertex))
        if (
            device := vertex.named_attrs.get("device")
            or group
            or next(filter(None, inherited), None)
        ):
            devices.setdefault(_owner(vertex), device)
    for vertex in reversed(order):
        if device := devices.get(_owner(vertex)):
            for x in _sources(vertex):
                devices.setdefault(_owner(x), device)
    return devices


def _owner(vertex: Vertex) -> Any:
    return vertex.name if vertex.op is None else vertex


def place_devices(
    outputs: Sequence[Entry],
    groups: Mapping[str, Device],
    default: Device,
    placed: Mapping[str, Device],
) -> tuple[list[Entry], dict[Vertex, Device]]:
    """Give each vertex a device, and copy the values that cross from one device to another.

    `placed` has the variables whose devices are already decided.
    """
    chosen = _devices(walk(outputs), groups, placed)
    devices: dict[Vertex, Device] = {}
    copies: dict[Any, Entry] = {}

    def brought(x: Any, device: Device) -> Any:
        if type(x) is not Entry or devices[x.vertex] is device:
            return x
        if (key := (identity(x), device)) not in copies:
            name = f"{x.name}_to_{device.device_type}{device.device_id}"
            copies[key] = Entry(Vertex(to_device, name, (x,), (device,)))
            devices[copies[key].vertex] = device
        return copies[key]

    def change(vertex: Vertex, original: Vertex) -> Vertex:
        device = chosen.get(_owner(original), default)
        if vertex.op is not None and not vertex.entries and "device" in vertex.op.attrs:
            vertex = vertex.with_attrs(device=device)
        elif vertex.op not in (None, to_device):
            for x in (vertex.inputs[k] for k in vertex.mutated):
                if (there := devices[x.vertex]) is not device:
                    problem = f"it runs on {device}, so it cannot update {x.name} on {there}."
                    raise vertex.blame(DeviceError(problem))
            vertex = replace(vertex, inputs=tuple(brought(x, device) for x in vertex.inputs))
        devices[vertex] = device
        return vertex

    return rewritten(outputs, change), devices
