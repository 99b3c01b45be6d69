"""Open a library, ask what it has, and only then register any of it."""

from __future__ import annotations

import os
from ctypes import c_void_p
from dataclasses import dataclass

from ndengine.errors import ArgumentError, MXNetError, UnsupportedError, blame
from ndengine.extension.backends import register_partitioner, register_pass
from ndengine.extension.binary.calls import Library, lock, text_at
from ndengine.extension.binary.graphs import GraphPass, Strategy
from ndengine.extension.binary.operators import Declaration
from ndengine.extension.registration import register_factory

#: What `initialize` is told: MXNet 2.0.0.
MXNET_VERSION = 20000


@dataclass
class Contents:
    """What a library has."""

    operators: list[Declaration]
    partitioners: dict[str, list[Strategy]]
    passes: list[GraphPass]


#: The libraries that have been loaded, by real path.
loaded: dict[str, Contents] = {}


def _contents(path: str) -> Contents:
    library = Library(path)
    if not library.ask("initialize", MXNET_VERSION):
        raise library.failure(f"its `initialize` refused version {MXNET_VERSION}")
    operators = [Declaration.of(library, k) for k in range(library.ask("_opRegSize"))]
    partitioners = {}
    for k in range(library.ask("_partRegSize")):
        count = library.ask("_partRegGetCount", k, name := c_void_p())
        partitioners[text_at(name.value)] = [Strategy(library, k, n) for n in range(count)]
    passes = [GraphPass.of(library, k) for k in range(library.ask("_passRegSize"))]
    return Contents(operators, partitioners, passes)


def load(path: str | os.PathLike[str], verbose: bool = True) -> None:
    """Load an extension library that was built against MXNet's lib_api.h, version 10 or 11.

    This runs the library's code. Its operators may replace built-in ones. If `verbose`, the names
    of what it adds are printed.
    """
    path = os.fspath(path)
    try:
        if os.name != "posix":
            raise UnsupportedError("libraries can be loaded only on Linux and its kin.")
        if not os.path.isfile(path):
            raise ArgumentError("there is no such file.")
        if not os.path.isabs(path) or not path.endswith((".so", ".dll")):
            raise ArgumentError("the path must be absolute, and end in .so or .dll.")
        with lock:
            if (real := os.path.realpath(path)) not in loaded:
                loaded[real] = _contents(real)
    except (MXNetError, OSError) as error:
        raise blame(f"library.load({path!r})", error) from None
    contents = loaded[real]
    for op in contents.operators:
        register_factory(op.name, op.operator, f"An operator from {path}.", replace=True)
    for name, strategies in contents.partitioners.items():
        register_partitioner(name, *strategies)
    for graph_pass in contents.passes:
        register_pass(graph_pass.name)(graph_pass)
    if verbose:
        print(
            f"{path}: operators {[op.name for op in contents.operators]}, partitioners"
            f" {list(contents.partitioners)}, passes {[x.name for x in contents.passes]}"
        )
