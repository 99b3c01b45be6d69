"""Plans in the disk cache. An entry's name covers all that planning depends on."""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
import os
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.codegen.llvm import jit
from ndengine.codegen.target import cache_bytes
from ndengine.engine import thread_budget
from ndengine.ir.graph import Graph, ordered
from ndengine.ir.op import Literal, Op, registry
from ndengine.storage import disk_cache, dtypes
from ndengine.storage.device import Device
from ndengine.storage.dims import Dim, varies
from ndengine.storage.spec import Kind, Spec

_LITERAL = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_SEQUENCES = tuple, list
_text_of_kind = functools.cache(repr)


class _Unnamed(Exception):
    """Something may be another thing in another process."""


def _expression(dim: Dim) -> str:
    if not varies(dim):
        return repr(dim.value)
    if dim.op == "symbol":
        return f"size {[x.serial for x in dim.tracker.symbols].index(dim.serial)}"
    if dim.op != "sum":
        return dim.op + _text(dim.args)
    terms = (([dim.tracker.dims[k] for k in ks], n) for ks, n in (dim.terms or {}).items())
    return " + ".join(sorted(map(_text, terms)))


def _text(thing: Any) -> str:
    if (kind := type(thing)) in _LITERAL:
        return repr(thing)
    if kind is Dim:
        return _expression(thing)
    if isinstance(thing, _SEQUENCES):
        return f"({', '.join(map(_text, thing))})"
    if kind is Kind:
        return _text_of_kind(thing)
    if isinstance(thing, np.dtype | np.generic | Device | enum.Enum):
        return repr(thing)
    if isinstance(thing, Op) and thing.identity is not None:
        return f"op {_text(thing.identity)}"
    if isinstance(thing, Spec):
        return _text((thing.kind, thing.shape, thing.strides))
    if isinstance(thing, Literal):
        return _text(thing.value)
    if isinstance(thing, Graph):
        nodes = [*thing.inputs, *(x for x in ordered(thing.results) if x.op is not None)]
        number = {node: k for k, node in enumerate(nodes)}.__getitem__
        calls = [(x.op, x.attrs, *map(number, x.inputs)) for x in nodes if x.op is not None]
        ends = [*map(number, thing.results)], [number(target) for target, _ in thing.stores]
        return _text((len(thing.inputs), calls, ends))
    ours = getattr(thing, "__module__", "").startswith("ndengine.")
    if ours and type(thing) is FunctionType and "<" not in thing.__qualname__:
        return f"{thing.__module__}.{thing.__qualname__}"
    if ours and dataclasses.is_dataclass(thing) and not isinstance(thing, Op | type):
        return _text([type(thing).__name__, *vars(thing).values()])
    raise _Unnamed


@functools.cache
def _installation() -> str:
    """A digest of the package's files, the libraries under it, and the machine."""
    files, folders = [], [os.fspath(Path(__file__).parents[1])]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.name.endswith(".py"):
                files.append((entry.path, (status := entry.stat()).st_mtime_ns, status.st_size))
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    machine = jit.machine(), cache_bytes(2), cache_bytes(3)
    return disk_cache.name_for("", sorted(files), sys.version, np.__version__, machine)


def identity_of(*parts: Any) -> str | None:
    """A digest of some values and ops, or None if one of them has no lasting description."""
    try:
        return disk_cache.name_for("", _text(parts))
    except _Unnamed:
        return None


def name_for(*parts: Any) -> str | None:
    """The name of the entry for what some parts describe, if that may be stored."""
    now = settings.current
    if not now.store_plans or now.debug or now.check != "off" or now.kernels != "auto":
        return None
    identity = identity_of(*parts, now.engine, thread_budget(), dtypes.default_float().num)
    return identity and disk_cache.name_for("p", _installation(), identity)


def load(name: str) -> list[Any]:
    """What `save` was last given, or an empty list."""
    return pickle.loads(entry) if (entry := disk_cache.load(name)) else []


def save(name: str, rows: list[Any]) -> None:
    """Store the rows that have a pickle last."""
    disk_cache.save(name, pickle.dumps([row for row in rows if row[-1]], 5))


def pickled(variant: Any, owner: Op | None) -> bytes | None:
    """The state of a variant, unless it holds something that only this process has."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if isinstance(thing, np.dtype) and thing.isbuiltin == 1:
                return (thing.char,)  # NumPy is slow with a copy of one of these
            if not isinstance(thing, Op):
                return None
            if thing is not owner and (
                thing.identity is None or registry.get(thing.name) is not thing
            ):
                raise _Unnamed
            return "" if thing is owner else thing.name

    try:
        Pickler(file := io.BytesIO(), 5).dump(variant.__getstate__())
    except (_Unnamed, pickle.PicklingError, AttributeError, TypeError):
        return None
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    owner: Op | None

    def persistent_load(self, name: Any) -> Any:
        if type(name) is tuple:
            return np.dtype(*name)
        return registry[name] if name else self.owner


def unpickled(state: bytes, owner: Op | None) -> Any:
    """Undo `pickled`. It raises `LookupError` if a kernel has left the cache."""
    unpickler = _Unpickler(io.BytesIO(state))
    unpickler.owner = owner
    return unpickler.load()
