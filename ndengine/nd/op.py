"""Every operator of the table as a function of arrays. Each is made when it is first asked for."""

from __future__ import annotations

from typing import Any

from ndengine.errors import DTypeError
from ndengine.imperative import invoke, invoke_into
from ndengine.nd.ndarray import NDArray
from ndengine.ops.classic import TABLE, Classic, input_names, make_function, mxnet_name
from ndengine.ops.registry import Attrs
from ndengine.storage.device import current_device


def _apply(op: Classic, inputs: list[Any], attrs: Attrs, keywords: dict[str, Any]) -> Any:
    for x in inputs:
        if x is None:
            pairs = zip(input_names(op, attrs), inputs, strict=False)
            missing = [name for name, given in pairs if given is None] or ["an array, not None"]
            raise DTypeError(f"{mxnet_name(op)}: it needs {' and '.join(missing)}.")
    if not inputs and (named := op.unpack(attrs)).get("device", True) is None:
        attrs = tuple((named | {"device": current_device()}).values())
    out = keywords.get("out")
    return (
        invoke(op, inputs, attrs, NDArray) if out is None else invoke_into(op, inputs, attrs, out)
    )


def __getattr__(name: str) -> Any:
    if name not in TABLE:
        raise AttributeError(f"ndengine has no operator called {name!r}.")
    function = globals()[name] = make_function(TABLE[name], _apply, name)
    return function


def __dir__() -> list[str]:
    return sorted(TABLE)
