"""Attributes as the strings that a symbol file holds.

MXNet's operators keep MXNet's spelling. Those of any other op are JSON; see docs/graphs.md.
"""

from __future__ import annotations

import base64
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, UnsupportedError
from ndengine.graph.own_ops import OWN_OPS
from ndengine.graph.vertex import Vertex
from ndengine.ir.op import Op, registry
from ndengine.ops.classic import Bound, Classic
from ndengine.ops.classic.table import BODY
from ndengine.storage import dtypes
from ndengine.storage.device import Device

#: How deeply the brackets of a file, or of an attribute in it, may nest.
MAX_DEPTH = 32
_NOT_A_BRACKET = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"\[\]{}]++', re.DOTALL)


def parse_json(text: str) -> Any:
    """`json.loads`, for text that is first shown to be shallow, because that recurses."""
    steps = (1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", text))
    if max(itertools.accumulate(steps), default=0) > MAX_DEPTH:
        raise ArgumentError(f"its brackets nest more than {MAX_DEPTH} deep.")
    return json.loads(text)


def find_op(name: str) -> Op | None:
    """The op that has this name in ndengine."""
    return OWN_OPS.get(name) or registry.get(name)


def _tagged(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):
        return {"dtype": dtypes.as_dtype(value).name}
    if isinstance(value, Device):
        return {"device": [value.device_type, value.device_id]}
    if isinstance(value, Op) and find_op(value.name) is value:
        return {"op": value.name}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise UnsupportedError(f"{value!r:.80} cannot be written to a file.")


_UNTAG: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda name: dtypes.as_dtype(str(name)),
    "device": lambda place: Device(*place),
    "op": lambda name: OWN_OPS.get(name) or registry[name],
    "bytes": base64.b64decode,
    "complex": lambda parts: complex(*parts),
    "ellipsis": lambda _: Ellipsis,
}


def encode(value: Any) -> str:
    """The text of an attribute of one of ndengine's own ops."""
    return json.dumps(value, default=_tagged)


def decode(text: str) -> Any:
    """Undo `encode`."""

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            ((tag, content),) = value.items()
            return _UNTAG[tag](content)
        return tuple(map(restored, value)) if isinstance(value, list) else value

    return restored(parse_json(text))


def shown_attrs(vertex: Vertex) -> dict[str, str]:
    """The attributes that differ from their defaults, as MXNet would spell them."""
    op = vertex.op
    if op is None:
        return {}
    if isinstance(op, Bound):
        return {key: text for key, text in op.texts.items() if key != BODY}
    hidden = ("train", "device") if isinstance(op, Classic) else ()
    return {
        key: f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)
        for key, value in vertex.named_attrs.items()
        if key not in hidden and repr(value) != repr(op.attrs[key])
    }
