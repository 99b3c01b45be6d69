"""A model as two files: the text of its graph, and its arrays under "arg:" and "aux:" names."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from ndengine.errors import FormatError
from ndengine.formats import arrays
from ndengine.formats.atomic import FileName, replacing


def symbol_file(prefix: FileName) -> str:
    """The name of the file with the graph."""
    return f"{prefix}-symbol.json"


def params_file(prefix: FileName, epoch: int) -> str:
    """The name of the file with the arrays of an epoch."""
    return f"{prefix}-{epoch:04d}.params"


def tagged(arguments: Mapping[str, Any], states: Mapping[str, Any]) -> dict[str, Any]:
    """Both kinds of array in one dict."""
    kinds = {"arg": arguments, "aux": states}
    return {f"{kind}:{name}": x for kind, named in kinds.items() for name, x in named.items()}


def untagged(source: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays by their bare names, whether or not those have tags."""
    bare = {key[4:] if key[:4] in ("arg:", "aux:") else key: x for key, x in named.items()}
    if len(bare) < len(named):
        raise FormatError(f"{source}: two names differ only in 'arg:' or 'aux:'.")
    return bare


def save(
    caller: str,
    prefix: FileName,
    epoch: int,
    text: str | None,
    named: Mapping[str, Any],
    format: str,
    numpy_shapes: bool = False,
) -> None:
    """Write the arrays, and the graph if there is one. Neither replaces a file until both exist."""
    with contextlib.ExitStack() as stack:
        if text is not None:
            stack.enter_context(replacing(caller, symbol_file(prefix))).write_text(text, "utf-8")
        arrays.save(caller, params_file(prefix, epoch), named, format, numpy_shapes)
