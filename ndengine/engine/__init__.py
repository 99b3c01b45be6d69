"""The dependency engine, usable on plain Python callables.

>>> from ndengine import engine
>>> log, var = [], engine.new_variable()
>>> engine.push(lambda: log.append("first"), writes=[var])
>>> engine.push(lambda: log.append("second"), reads=[var], writes=[var])
>>> engine.wait_for_var(var)
>>> log, var.version
(['first', 'second'], 2)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ndengine.engine.dependencies import ExecType, Var
from ndengine.engine.scheduler import Engine
from ndengine.engine.threads import limit_blas, thread_budget

__all__ = [
    "Engine", "ExecType", "Var", "bulk", "default", "delete_variable", "limit_blas",
    "new_variable", "push", "push_async", "set_bulk_size", "thread_budget", "wait_for_all",
    "wait_for_var",
]  # fmt: skip

default = Engine()
push = default.push
wait_for_var = default.wait_for_var
wait_for_all = default.wait_for_all
delete_variable = default.delete_variable
set_bulk_size = default.set_bulk_size


def new_variable() -> Var:
    """Make a variable to list under `reads` and `writes`."""
    return Var()


def push_async(
    function: Callable[[Callable[..., None]], object],
    reads: Iterable[Var] = (),
    writes: Iterable[Var] = (),
    **options: Any,
) -> None:
    """Push `function(on_complete)`. It holds its variables until `on_complete()` is called."""
    push(function, reads, writes, exec_type=ExecType.kAsync, **options)


@contextmanager
def bulk(size: int) -> Iterator[None]:
    """Hand this thread's tasks to the workers `size` at a time, until the block ends."""
    previous = set_bulk_size(size)
    try:
        yield
    finally:
        set_bulk_size(previous)
