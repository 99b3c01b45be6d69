"""The functions that stand around programs, tasks and the compiler while the profiler runs."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Mapping
from time import perf_counter_ns as now
from typing import Any

from ndengine import engine
from ndengine._utils import hooks
from ndengine.compiler import plan, program
from ndengine.engine.dependencies import Task
from ndengine.profiler.log import Table, log
from ndengine.storage import pool

Function = Callable[..., Any]

_OPERANDS_SHOWN = 6


class _PerThread(threading.local):
    #: The name of the user's innermost scope.
    scope = ""
    #: Nanoseconds that `_Work` within the current one has taken.
    nested = 0


thread = _PerThread()
_last_usage: dict[str, int] = {}


class _Work:
    """Times a `with` block. Its row leaves out the work within it, so that the rows add up."""

    def __init__(self, category: str, name: str, details: Mapping[str, Any] = {}) -> None:
        self.category, self.name = category, name
        self.details = {**details, "scope": thread.scope} if thread.scope else details

    def __enter__(self) -> None:
        self.outer, thread.nested = thread.nested, 0
        self.start = now()

    def __exit__(self, *_: object) -> None:
        end = now()
        log.count(Table.WORK, self.category, self.name, end - self.start - thread.nested)
        log.note("X", self.category, self.name, self.start, end, self.details)
        thread.nested = self.outer + end - self.start


def span(phase: str, category: str, name: str, start: int, **details: Any) -> None:
    """Log something that began at `start` and ends now, with all that happened meanwhile."""
    end = now()
    log.count(Table.SPANS, category, name, end - start)
    log.note(phase, category, name, start, end, details)


def _details(compiled: program.Program) -> dict[str, Any]:
    kernels = collections.Counter(
        " + ".join(ops) + ("" if generated else " (reference)")
        for generated, ops in compiled.kernels
    )
    details: dict[str, Any] = {"kernels": dict(kernels)}
    if isinstance(compiled, plan.Plan):
        specs = compiled.call.specs
        more = ["..."] if len(specs) > _OPERANDS_SHOWN else []
        details["operands"] = [*map(str, specs[:_OPERANDS_SHOWN]), *more]
    return details


def _timed_program(compiled: program.Program, run: Function) -> Function:
    if compiled.name == program.UNNAMED:  # its time counts for the op whose kernel runs it
        return run
    name, details = compiled.name, _details(compiled)

    def timed(*buffers: Any) -> Any:
        with _Work("operator", name, details):
            return run(*buffers)

    return timed


def _sampled_program(_: program.Program, run: Function) -> Function:
    def sampled(*buffers: Any) -> Any:
        result = run(*buffers)
        usage = pool.usage()
        usage = {"in use": usage["live"], "idle": usage["idle"]}
        if usage != _last_usage:
            _last_usage.update(usage)
            log.note("C", "Device Storage", "Memory", time := now(), time, usage)
        for name, nbytes in usage.items():
            log.count(Table.MEMORY, "Device Storage", f"Memory: {name}", nbytes)
        return result

    return sampled


def _time_task(task: Task) -> None:
    function, name, scope, pushed = task.function, task.name, thread.scope, now()
    assert function is not None

    def run(*callback: Function) -> None:
        outer, thread.scope, start = thread.scope, scope, now()
        finish = functools.partial(
            span, category="engine task", name=name, start=start, queued_ms=(start - pushed) / 1e6
        )

        def on_complete(error: object = None) -> None:
            finish("b")
            callback[0](error)

        try:
            function(*[on_complete] * len(callback))
        finally:
            thread.scope = outer
            if not callback:
                finish("X")

    task.function = run


def switch(active: bool, *, ops: bool = True, memory: bool = True) -> None:
    """Put the probes in place, or take them all away."""
    log.active, ops, memory = active, active and ops, active and memory
    _last_usage.clear()
    program.set_observer(_timed_program, active=ops)
    program.set_observer(_sampled_program, active=memory)
    hooks.set_member(engine.default.observers, _time_task, ops)
    hooks.set_member(hooks.timers, _Work, ops)
