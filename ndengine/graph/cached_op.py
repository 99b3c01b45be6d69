"""`CachedOp`: trace a function of arrays once for each signature, then run it as a single op.

The trace becomes a composite op, so a call is one plan, one engine task and one tape entry, and its
backward is one program. Arrays that the function finds by itself, such as parameters, become extra
inputs: each call sees their current values. Python values that it finds by itself are frozen, so it
is traced again when one that `tracing.guards` can find has changed.
"""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ndengine import settings
from ndengine._utils import hooks
from ndengine.core.modes import thread
from ndengine.core.operands import draw_key
from ndengine.core.tape import between
from ndengine.core.view_history import history_of
from ndengine.errors import NotTraceable
from ndengine.graph import call_cache, states
from ndengine.imperative import invoke
from ndengine.ir.graph import Graph
from ndengine.ir.op import STATE, Op, dismantle, placeholder
from ndengine.ndarray import NDArray, overlaps
from ndengine.ops.families import graph_op
from ndengine.storage.device import current_device
from ndengine.tracing.guards import Guard, guards_of, holds
from ndengine.tracing.trace import Trace, flatten, trace, unflatten
from ndengine.tracing.weight_cache import WeightCaches

#: How many signatures one `CachedOp` keeps.
MAX_TRACES = 256
#: How often a signature comes before it gets a `CallCache`.
_CALLS_BEFORE_CACHE = 16
#: If there are any, the last runs a traced graph in place of `invoke`.
runners: list[Callable[[Any, Sequence[NDArray]], Any]] = []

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


class CachedOp:
    """A function of arrays that runs as one compiled op, and returns what the function would.

    It traces again for new shapes, dtypes, devices, modes or plain Python arguments. A function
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
        self._traces: dict[Any, tuple[Op, Trace, Any] | None] = {}
        self.caches = (self._traces,)
        self._weight_caches = WeightCaches()
        self._generation = _generation
        self._guards: list[Guard] = []
        #: One for each process, since a fork may come while another thread is tracing.
        self._locks: dict[int, threading.RLock] = {}
        #: `cached_call(self, args)` is a call with no keywords. It is quickest for the last
        #: signature.
        self.cached_call: call_cache.CallCache = call_cache.in_general
        self._call_caches: dict[Any, call_cache.CallCache] = {}
        #: How often each signature has come without having a call cache.
        self._calls: Counter[Any] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedOp, (self.function, self.name, self.rewrite, self.states is not None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs) if kwargs else self.cached_call(self, args)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any], tried: Any = None) -> Any:
        """The general path of a call. The call cache for the signature `tried` has declined it."""
        state = thread.modes
        if state.interceptors:  # this call is part of a larger graph
            return self.function(*args, **kwargs)
        if self.states is not None and states.in_use() is not self.states:
            with states.using(self.states):
                return self.call(args, kwargs, tried)
        arrays: Sequence[Any] = args
        signature: list[Any] = [state.training, state.recording, state.constraint, current_device()]
        for x in args:
            if not isinstance(x, NDArray) or kwargs:
                arrays = []
                break
            signature.append(x._spec)
            signature.append(type(x))
        if not arrays:
            arrays = []
            try:
                signature[4:] = flatten((args, kwargs), arrays), *(x._spec for x in arrays)
            except NotTraceable:
                return self.function(*args, **kwargs)
        key = tuple(signature)
        if (found := self._call_caches.get(key)) and key != tried:
            self.cached_call = found
            return found(self, args)
        if self._guards and not all(map(holds, self._guards)):
            self._generation = -1
        entry = self._traces.get(key) if self._generation == _generation else None
        if entry is None and (entry := self._trace(key, args, kwargs)) is None:
            return self.function(*args, **kwargs)
        op, traced, cls = entry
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
        # If it has a call cache, that declined: a frozen value is equal, but not the same object.
        if arrays is args and not (
            traced.changed or traced.differentiated or key in self._call_caches
        ):
            self._calls[key] += not (
                self.states and self.states.nodes
            )  # a call cache keeps no states
            if self._calls[key] > _CALLS_BEFORE_CACHE and not runners:
                guards: list[Guard] = [(_read_generation, self._generation), *self._guards]
                usual = cls is type(args[0]) and args[0].stype == "default"
                finish = None if usual else functools.partial(_shaped, traced.layout)
                self._call_caches[key] = call_cache.build(
                    key, op, operands, len(args), extras, guards, finish
                )
        result = (runners[-1] if runners else invoke)(op, operands)
        return result if type(result) is cls else _shaped(traced.layout, result)

    def _find_guards(self) -> list[Guard]:
        """The Python values that a trace may freeze."""
        return guards_of([self.function])

    def _trace(
        self, key: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Op, Trace, Any] | None:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            self.cached_call, self._call_caches, self._calls = call_cache.in_general, {}, Counter()
            if self._generation != _generation:
                dismantle(self)
                self._guards, self._weight_caches = [], WeightCaches()
            if key not in self._traces:
                before = self._find_guards()
                try:
                    with hooks.timed("planning", "tracing a block"):
                        traced = trace(self.function, args, kwargs)
                except NotTraceable as reason:
                    settings.report(1, f"{self.name} runs eagerly: {reason}".__str__)
                    entry = None
                else:
                    # What the function itself changes, such as a count of calls, is left out.
                    self._guards = list(filter(holds, before))
                    kind, content = traced.layout
                    entry = self._op_of(traced), traced, content if kind is NDArray else None
                if len(self._traces) >= MAX_TRACES:
                    dismantle((self._traces.pop(next(iter(self._traces))) or [None])[0])
                self._traces[key] = entry
            # Tracing may itself have initialised parameters, which is no reason to trace again.
            self._generation = _generation
            return self._traces[key]

    def _op_of(self, traced: Trace) -> Op:
        graph = self.rewrite(traced.graph) if self.rewrite else traced.graph
        if thread.modes.recording or not traced.invariants:
            return graph_op(self.name, graph, hot=True)
        first = len(graph.inputs) - len(traced.key_devices) - len(traced.captured)
        unchanged = set(map(id, traced.invariants))
        invariants = [k for k, x in enumerate(traced.captured, first) if id(x) in unchanged]
        graph = Graph([*graph.inputs, placeholder(STATE)], graph.outputs, graph.stores)
        return graph_op(self.name, graph, hot=True, invariants=invariants)
