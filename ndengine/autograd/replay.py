"""Walk the tape from some heads back to the leaves.

The walk takes entries latest first from a heap, so it needs no recursion and no counting pass, and an
entry is done only after everything that used it. A gradient of None is a zero that was never made.
What a gradient is depends on the pass: raw buffers for a plain one, recorded arrays for `create_graph`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any

from ndengine import engine, imperative, tape
from ndengine.compiler.derivative import Derivative
from ndengine.compiler.plan import Call, make_plan
from ndengine.errors import AutogradError, blame
from ndengine.ndarray import NDArray, wrap
from ndengine.ops.elementwise import add, copy
from ndengine.storage.spec import Spec
from ndengine.tape import FREED, AGInfo, Part

#: A gradient in a plain pass: a buffer, its spec, and whether nothing else holds that buffer.
Raw = tuple[Any, Spec, bool]
Flows = Iterable[tuple[AGInfo, Any]]


def check_saved(name: str, guards: Iterable[tuple[Any, int]]) -> None:
    """Make sure that saved arrays are unchanged, and wait until they are computed."""
    for var, version in guards:
        if var.version != version:
            raise AutogradError(
                f"backward: {name} saved an array for the gradient, but that array was later changed"
                f" in place (version {version} when saved, now {var.version}). Write `y = y + b`"
                " instead of `y += b`, or change a copy."
            )
        if not var.readable:
            engine.wait_for_var(var)


class PlainPass:
    """Gradients are `Raw`. Nothing is wrapped, recorded or queued."""

    def __init__(self, cls: type[NDArray], training: bool) -> None:
        self.cls, self.training = cls, training

    def through(self, info: AGInfo, rule: Derivative, g: Any, which: Sequence[int]) -> Flows:
        """The gradients of the parents numbered `which`."""
        if type(g) is tuple:
            key, seeds = g[1], g[:1]
        else:
            key = tuple(None if part is None else part[1] for part in g)
            seeds = tuple(part[0] for part in g if part is not None)
        if which is not rule.parents:
            key = key, which
        backward = rule.backwards.get(key)
        if backward is None:
            specs = [part and part[1] for part in ([g] if type(g) is tuple else g)]
            backward = rule.backwards[key] = rule.backward(specs, which)
        program, reached, specs, unreached = backward
        saved, parents = info.saved, info.parents
        if saved:
            saved = saved[: rule.needed]
            check_saved(rule.name, info.guards[: rule.needed])
        try:
            buffers = program.run(*saved, *seeds)
        except Exception as error:
            raise blame(f"the gradient of {rule.name}", error) from error
        if not unreached and which is rule.parents:
            return zip(parents, zip(buffers, specs, program.owned))  # noqa: B905
        gradients = zip(buffers, specs, program.owned, strict=True)
        return [
            *zip((parents[k] for k in reached), gradients, strict=True),
            *((parents[k], None) for k in unreached),
        ]

    def add(self, a: Raw, b: Raw) -> Raw:
        """The sum of two gradients."""
        key = (), a[1], b[1]
        plan = add.plans.get(key) or make_plan(Call(add, (), key[1:], 2), key)
        return plan.run(a[0], b[0]), plan.output, True

    def to_array(self, g: Raw) -> NDArray:
        """An array that the receiver may keep or change."""
        return imperative.invoke(copy, (wrap(self.cls, g[0], g[1]),))

    def from_array(self, array: NDArray) -> Raw:
        """The gradient that an array holds."""
        array.wait_to_read()
        return array._data, array._spec, False


class RecordedPass(PlainPass):
    """Gradients are arrays with a history of their own."""

    def through(self, info: AGInfo, rule: Derivative, g: Any, which: Sequence[int]) -> Flows:
        parts = g if type(g) is list else [g]
        key = "recorded", tuple(None if x is None else x._spec for x in parts), tuple(which)
        if key not in rule.backwards:
            rule.backwards[key] = rule.backward_op(key[1], which)
        op, positions, reached = rule.backwards[key]
        operands = [self._restore(info, rule, k) for k in positions] + [
            x for x in parts if x is not None
        ]
        results = imperative.invoke(op, operands) if reached else []
        gradients = dict(zip(reached, [results] if len(reached) == 1 else results, strict=True))
        return [(info.parents[k], gradients.get(k)) for k in which]

    def _restore(self, info: AGInfo, rule: Derivative, position: int) -> Any:
        """An operand or an output of the recorded call, with its history."""
        place, plan = rule.keeps.index(position), rule.plan
        spec = [*plan.call.specs, *rule.forward.outputs][position]
        if spec.weak:
            return info.saved[place]
        check_saved(rule.name, [info.guards[place]])
        array = wrap(self.cls, info.saved[place], spec)
        array._var = info.guards[place][0]
        number = position - len(plan.call.specs)
        if 0 <= number < plan.visible:
            array._ag = info if plan.single else tape.entry(Part(number, plan.visible), (info,))
        elif position in rule.wanted:
            array._ag = info.parents[rule.wanted.index(position)]
        return array

    def add(self, a: Any, b: Any) -> Any:
        return imperative.invoke(add, (a, b))

    def to_array(self, g: Any) -> NDArray:
        return imperative.invoke(copy, (g,))

    def from_array(self, array: NDArray) -> Any:
        return array


def walk(
    heads: Flows,
    mode: PlainPass,
    *,
    retain: bool,
    targets: Container[AGInfo] | None = None,
    needed: Container[AGInfo] | None = None,
) -> dict[AGInfo, Any]:
    """The gradients of the `targets` that the heads reach; by default, of every marked entry.

    If `needed` is given, only those entries are visited.
    """
    pending: dict[AGInfo, Any] = {}
    heap: list[tuple[int, AGInfo]] = []
    found: dict[AGInfo, Any] = {}
    flows = heads
    while True:
        for parent, g in flows:
            if parent not in pending:
                pending[parent] = g
                heappush(heap, (parent.order, parent))
            elif g is not None:
                pending[parent] = _sum(pending[parent], g, mode.add)
        if not heap:
            return found
        info = heappop(heap)[1]
        g, rule, parents, flows = pending.pop(info), info.rule, info.parents, ()
        if info.mark is not None if targets is None else info in targets:
            found[info] = g
        if rule is None:
            continue
        if rule is FREED:
            raise AutogradError(
                "backward: part of this graph was freed by an earlier backward pass. Pass"
                " `retain_graph=True` to that one, or compute the values again under `record`."
            )
        which: Sequence[int] = rule.parents if type(rule) is Derivative else range(len(parents))
        if needed is not None:
            which = tuple(k for k in which if parents[k] in needed)
            if not which:
                continue
        if g is None:
            flows = [(parents[k], None) for k in which]
        elif type(rule) is Derivative:
            flows = mode.through(info, rule, g, which)
        elif type(rule) is Part:
            flows = [(parents[0], [g if k == rule.number else None for k in range(rule.count)])]
        else:
            flows = rule.through(info, g, which, mode)
        if not retain:
            info.rule = FREED
            info.saved = info.guards = info.parents = ()


def _sum(a: Any, b: Any, add_two: Callable[[Any, Any], Any]) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if type(a) is list:
        return [_sum(x, y, add_two) for x, y in zip(a, b, strict=True)]
    return add_two(a, b)


def between(heads: Iterable[AGInfo], targets: set[AGInfo]) -> set[AGInfo]:
    """The targets, and the entries on a path from a head to one of them."""
    oldest = max(info.order for info in targets)
    seen = set(heads)
    stack = list(seen)
    while stack:
        fresh = {p for p in stack.pop().parents if p.order <= oldest and p not in seen}
        seen |= fresh
        stack += fresh
    needed = set(targets)
    for info in sorted(seen, key=lambda info: -info.order):
        if info.rule is FREED or any(parent in needed for parent in info.parents):
            needed.add(info)
    return needed
