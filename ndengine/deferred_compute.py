"""Run array code without computing anything, and get the graph of what it did.

>>> import ndengine as mx
>>> from ndengine import deferred_compute as dc
>>> x = mx.np.ones((2, 3))
>>> dc.set_variable(x, mx.sym.var("x"))
>>> with dc.context():
...     y = (x + 1).sum(axis=1)
>>> y.shape, dc.get_symbol(y).list_arguments()
((2,), ['x'])
>>> y
array([6., 6.])
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ndengine.autograd.backward import Arrays, as_list
from ndengine.core import modes
from ndengine.errors import ArgumentError, TraceError
from ndengine.graph.own_ops import constant_entry
from ndengine.graph.sized import SizedConverter
from ndengine.graph.vertex import Entry
from ndengine.ir.op import Node
from ndengine.ndarray import DCInfo, materialize, ready
from ndengine.symbol.symbol import Symbol
from ndengine.symbol.tracing import symbol_class
from ndengine.tracing.sizes import SizeReads
from ndengine.tracing.tracer import deferring, origin_of, tracer

__all__ = [
    "DCInfo", "clear", "context", "get_symbol", "is_deferred_compute", "set_deferred_compute",
    "set_variable",
]  # fmt: skip


def is_deferred_compute() -> bool:
    """Whether this thread's ops are traced instead of run."""
    return bool(modes.thread.modes.interceptors)


def _interceptors(state: bool) -> tuple[modes.Interceptor, ...]:
    return (modes.thread.modes.interceptors or (tracer,)) if state else ()


def _read_sizes_afresh(state: bool) -> None:
    if deferring.reads is not None:
        deferring.reads.close()
    deferring.reads = SizeReads() if state else None


def set_deferred_compute(state: bool) -> bool:
    """Set that flag, and return its old value."""
    previous = is_deferred_compute()
    modes.thread.modes.interceptors = _interceptors(state)
    if previous != bool(state):
        _read_sizes_afresh(state)
    return previous


@contextlib.contextmanager
def context(state: bool = True) -> Iterator[None]:
    """Set that flag until the `with` block ends."""
    outermost = state and deferring.reads is None
    if outermost:
        _read_sizes_afresh(True)
    try:
        with modes.changed(interceptors=_interceptors(state)):
            yield
    finally:
        if outermost:
            _read_sizes_afresh(False)


def set_variable(arrays: Arrays, variables: Symbol | Sequence[Symbol]) -> None:
    """Let each array stand for a variable in the graphs that are traced from it."""
    targets = as_list("set_variable", arrays)
    symbols = list(variables)
    if len(targets) != len(symbols):
        raise ArgumentError(f"set_variable: got {len(targets)} arrays and {len(symbols)} symbols.")
    for x, symbol in zip(targets, symbols, strict=True):
        if not isinstance(symbol, Symbol) or symbol.only_entry("set_variable").vertex.op:
            raise ArgumentError(f"set_variable: expected a variable, got {symbol!r}.")
        if x._dc is not None and (x._dc.node.op or type(origin_of(x._dc.node)) is Entry):
            raise TraceError(
                "set_variable: the array is already part of a trace. `clear` it first."
            )
    for x, symbol in zip(targets, symbols, strict=True):
        tracer.mark(x, symbol.entries[0])


def _input(node: Node) -> Entry:
    origin = origin_of(node)
    if origin is None:
        raise TraceError(
            f"get_symbol: the graph reads an array ({node.spec}) that stands for no variable."
            " Call `set_variable` on it before tracing."
        )
    return origin if type(origin) is Entry else constant_entry("constant", origin)


def get_symbol(output_arrays: Arrays, *, sym_cls: type[Symbol] | None = None) -> Symbol:
    """The graph that leads from the variables to these arrays, whether or not they are computed."""
    arrays = as_list("get_symbol", output_arrays)
    if not arrays:
        raise ArgumentError("get_symbol: it needs at least one array.")
    converter = SizedConverter(
        _input, lambda x: type(origin_of(x)) is Entry, lambda x: origin_of(x) is not None
    )
    entries = converter.convert([tracer.info_of(x).node for x in arrays])
    return (sym_cls or symbol_class(type(arrays[0])))(entries)


def clear(arrays: Arrays) -> None:
    """Cut arrays loose from their traces and variables. Those still deferred are computed first."""
    for x in as_list("clear", arrays):
        if x._data is None:
            ready(x)
        materialize(x)
        x._dc = None
