"""`CachedOp`: trace a function of arrays once, for any sizes, then run it as a single op.

The trace becomes a composite op, so a call is one plan, one engine task and one tape entry, and its
backward is one program. Arrays that the function finds by itself, such as parameters, become extra
inputs: each call sees their current values. Python values that it finds by itself are frozen, so it
is traced again when one that `tracing.guards` can find has changed.

The sizes of its arguments are `Dim`s while it runs. What it asks of them becomes guards, and a call
that fails those is traced again.
"""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ndengine import settings
from ndengine._utils import hooks
from ndengine.codegen.cpu.matcher import Guards
from ndengine.compiler import store
from ndengine.compiler.signature import Fit, Signature
from ndengine.compiler.variants import Templates, Variant, Variants
from ndengine.core.modes import thread
from ndengine.core.operands import draw_key
from ndengine.core.tape import between
from ndengine.core.view_history import history_of
from ndengine.errors import NotTraceable
from ndengine.graph import call_cache, states
from ndengine.imperative import invoke
from ndengine.ir.graph import Graph
from ndengine.ir.op import STATE, Attrs, Op, dismantle, placeholder
from ndengine.ndarray import NDArray, overlaps, ready
from ndengine.ops.families import graph_op
from ndengine.storage import dims
from ndengine.storage.device import current_device
from ndengine.storage.dims import Dim, Tracker
from ndengine.tracing.guards import Guard, guards_of, holds
from ndengine.tracing.trace import Trace, flatten, trace, unflatten
from ndengine.tracing.weight_cache import WeightCaches

#: How many signatures one `CachedOp` keeps. A signature has the kinds of arrays, and not sizes.
MAX_TRACES = 256
#: How often a signature comes before it gets a `CallCache`.
_CALLS_BEFORE_CACHE = 16
#: If there are any, the last runs a traced graph in place of `invoke`.
runners: list[Callable[[Any, Sequence[NDArray], Attrs], Any]] = []

_generation = 0
_read_generation = functools.partial(operator.getitem, globals(), "_generation")


def invalidate_all() -> None:
    """Make every `CachedOp` trace again, because something that a trace may have frozen changed."""
    global _generation
    _generation += 1


settings.on_change.append(invalidate_all)


def _shaped(layout: Any, result: Any) -> Any:
    return unflatten(layout, iter([result] if isinstance(result, NDArray) else result))


def _are_independent(operands: Sequence[NDArray], positions: Sequence[int]) -> bool:
    """Whether those operands have a history, and no other operand was computed from one of them.

    If one was, part of the gradient lies on the tape, where a graph cannot see it.
    """
    infos = [x._ag for x in operands if x._alias is None and x._data is not None]
    leaves = {info for info in infos if info is not None and info.rule is None}
    if len(leaves) + infos.count(None) == len(operands):  # the usual case, which needs no search
        return None not in map(infos.__getitem__, positions)
    infos = [*map(history_of, operands)]
    for k in positions:
        others = [x for n, x in enumerate(infos) if x is not None and n != k]
        if (info := infos[k]) is None or info in others:
            return False
        if any(x.rule for x in others) and not between(others, {info}).isdisjoint(others):
            return False
    return True


class _Traced(Variant):
    """A trace and its op; or neither, if the function cannot be a graph for these arguments."""

    def __init__(self, op: Op | None = None, trace: Trace | None = None) -> None:
        self.op, self.trace, self.calls = op, trace, 0
        self.caches = op.caches if op else ()
        self.call_cache: call_cache.CallCache | None = None


class CachedOp:
    """A function of arrays that runs as one compiled op, and returns what the function would.

    It traces again for new ranks, dtypes, devices, modes or plain Python arguments. A function
    that cannot be a graph, because it uses boolean masks or an `autograd.Function`, runs as it is.
    `rewrite`, if given, maps each traced `Graph` to the one that is compiled. With `static`, the
    stateful ops in it keep their states from call to call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str = "CachedOp",
        rewrite: Callable[[Graph], Graph] | None = None,
        static: bool = False,
    ) -> None:
        self.function, self.name, self.rewrite = function, name, rewrite
        self.states = states.States() if static else None
        self._traces: dict[Any, Variants] = {}
        self.caches = (self._traces,)
        self._weight_caches = WeightCaches()
        self._generation = _generation
        self._guards: list[Guard] = []
        #: One for each process, since a fork may come while another thread is tracing.
        self._locks: dict[int, threading.RLock] = {}
        #: `cached_call(self, args)` is a call with no keywords. It is quickest for the last
        #: signature.
        self.cached_call: call_cache.CallCache = call_cache.in_general

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedOp, (self.function, self.name, self.rewrite, self.states is not None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs) if kwargs else self.cached_call(self, args)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The general path of a call."""
        state = thread.modes
        if state.interceptors:  # this call is part of a larger graph
            return self.function(*args, **kwargs)
        if self.states is not None and states.in_use() is not self.states:
            with states.using(self.states):
                return self.call(args, kwargs)
        arrays: Sequence[Any] = args
        signature: list[Any] = [state.training, state.recording, state.constraint, current_device()]
        for x in args:
            if not isinstance(x, NDArray) or kwargs:
                arrays = []
                break
            signature.append(x._kind)
            signature.append(type(x))
        if not arrays:
            arrays = []
            try:
                signature[4:] = flatten((args, kwargs), arrays), *(x._kind for x in arrays)
            except NotTraceable:
                return self.function(*args, **kwargs)
        key, buffers = tuple(signature), [ready(x) if x._data is None else x._data for x in arrays]
        if self._guards and not all(map(holds, self._guards)):
            self._generation = -1
        traces = self._traces.get(key) if self._generation == _generation else None
        if traces is None or not (fit := traces.match(*buffers)):
            traces, fit = self._find(key, buffers, args, kwargs)
        found: _Traced = fit[0]
        if found.call_cache:
            self.cached_call = found.call_cache
        if (op := found.op) is None or (traced := found.trace) is None:
            return self.function(*args, **kwargs)
        if traced.changed and any(overlaps(x, y) for x in arrays for y in traced.changed):
            return self.function(*args, **kwargs)
        operands = (*arrays, *traced.captured)
        if traced.differentiated and not _are_independent(operands, traced.differentiated):
            return self.function(*args, **kwargs)
        extras = [functools.partial(draw_key, device) for device in traced.key_devices]
        if op.invariants:
            extras.append(
                functools.partial(
                    self._weight_caches.get, (*map(id, traced.invariants),), traced.invariants
                )
            )
        if extras:
            operands += tuple(make() for make in extras)
        kind, cls = traced.layout
        stateful = self.states and self.states.nodes  # a call cache keeps no states
        if arrays is args and not (traced.changed or traced.differentiated or stateful or runners):
            found.calls += 1
            if found.calls == _CALLS_BEFORE_CACHE:
                guards: list[Guard] = [(_read_generation, self._generation), *self._guards]
                usual = kind is NDArray and cls is type(args[0]) and args[0].stype == "default"
                finish = None if usual else functools.partial(_shaped, traced.layout)
                found.call_cache = call_cache.build(
                    traces, op, operands, len(args), extras, guards, finish
                )
        result = (runners[-1] if runners else invoke)(op, operands, (fit[1:],) if op.sized else ())
        return result if kind is NDArray and type(result) is cls else _shaped(traced.layout, result)

    def _find_guards(self) -> list[Guard]:
        """The Python values that a trace may freeze."""
        return guards_of([self.function])

    def _find(
        self, key: Any, buffers: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Variants, Fit]:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            self.cached_call = call_cache.in_general
            if self._generation != _generation:
                dismantle(self)
                self._guards, self._weight_caches = [], WeightCaches()
            if (traces := self._traces.get(key)) is None:
                if len(self._traces) >= MAX_TRACES:
                    dismantle(self._traces.pop(next(iter(self._traces))))
                traces = Variants(None, all(type(x) is np.ndarray for x in buffers))
            planner = functools.partial(self._trace, args, kwargs)
            fit = traces.find(buffers, planner, Templates.ALWAYS)
            if fit[0].op is not None and traces.count > 1:
                fit[0].op.sizes_vary = True
            # Tracing may itself have initialised parameters, which is no reason to trace again.
            self._traces[key], self._generation = traces, _generation
            return traces, fit

    def _trace(
        self, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool, _: bool
    ) -> tuple[_Traced, Guards]:
        before, arrays = self._find_guards(), list[NDArray]()
        signature = Signature(Tracker() if symbolic else None)
        flatten((tuple(args), kwargs), arrays)
        with signature.tracking():
            specs = [signature.argument(x._spec) for x in arrays]
            try:
                with hooks.timed("planning", "tracing a block"):
                    traced = trace(self.function, args, kwargs, specs=specs)
            except NotTraceable as reason:
                settings.report(1, f"{self.name} runs eagerly: {reason}".__str__)
                return _Traced(), signature.guards()
            # What the function itself changes, such as a count of calls, is left out.
            self._guards = list(filter(holds, before))
            if len(self._guards) < len(before):  # a size that it has stored stays as it is
                dims.mapped([value for _, value in self._find_guards()], Dim.pinned)
            op = self._op_of(traced, signature.tracker.symbols if signature.tracker else ())
            return _Traced(op, traced), signature.guards()

    def _op_of(self, traced: Trace, symbols: Sequence[Dim]) -> Op:
        graph, invariants = self.rewrite(traced.graph) if self.rewrite else traced.graph, []
        if traced.invariants and not thread.modes.recording:
            first = len(graph.inputs) - len(traced.key_devices) - len(traced.captured)
            unchanged = set(map(id, traced.invariants))
            invariants = [k for k, x in enumerate(traced.captured, first) if id(x) in unchanged]
            graph = Graph([*graph.inputs, placeholder(STATE)], graph.outputs, graph.stores)
        symbols = symbols if dims.varies(*symbols) else ()
        op = graph_op(self.name, graph, symbols, hot=True, invariants=invariants)
        if settings.current.store_plans:
            varying = [sorted(cast(Any, axes)) for axes in op.varying or ()]
            op.identity = store.identity_of(self.name, graph, len(symbols), varying, invariants)
        return op
