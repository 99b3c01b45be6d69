"""Walk the tape from some heads back to the leaves.

The walk takes entries latest first from a heap, so it needs no recursion and no counting pass, and
an entry is done only after everything that used it. A gradient of None is a zero that was never
made. What a gradient is depends on the pass: raw buffers for a plain one, recorded arrays for
`create_graph`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any

from ndengine import engine, imperative
from ndengine._utils.hooks import name_recorded_line
from ndengine.compiler.plan import plan_for
from ndengine.compiler.pycode import PyCode, listed
from ndengine.compiler.vjp import Derivative
from ndengine.core import tape
from ndengine.core.tape import FREED, AGInfo, LocatedInfo, Part
from ndengine.errors import AutogradError, MXNetError, blame
from ndengine.ndarray import FREE, NDArray, ready, wrap
from ndengine.ops.elementwise import add, copy
from ndengine.storage.spec import Spec

#: A gradient in a plain pass: a buffer, its spec, and whether nothing else holds that buffer.
Raw = tuple[Any, Spec, bool]
Flows = Iterable[tuple[AGInfo, Any]]
#: Takes an entry, its gradient and the leaves' gradients so far, and gives its parents' gradients.
Step = Callable[[AGInfo, Any, dict[AGInfo, Any]], Flows]

#: For a smaller gradient of a single op, it does not pay to look whether it goes to a leaf.
_DIRECT_FROM = 1024


def freed_error() -> AutogradError:
    """The error for a gradient that can go no further back."""
    return AutogradError(
        "backward: part of this graph was freed by an earlier backward pass. To use an earlier"
        " result as a constant, write `x = x.detach()`. To differentiate through it, pass"
        " `retain_graph=True` to that pass, or compute it again under `record`."
    )


def check_saved(name: str, guards: Iterable[tuple[Any, int]]) -> None:
    """Make sure that saved arrays are unchanged, and wait until they are computed."""
    for var, version in guards:
        if var.version != version:
            raise AutogradError(
                f"backward: {name} saved an array for the gradient, but that array was later"
                " changed"
                f" in place (version {version} when saved, now {var.version}). Write `y = y + b`"
                " instead of `y += b`, or change a copy."
            )
        if not var.readable:
            engine.wait_for_var(var)


# If a parent is a leaf and this is its first gradient, that is computed straight into its `grad`.
_FIND_DESTINATION = """\
o{n} = None
if (mark := p{k}.mark) is not None and p{k} not in leaves and p{k}.rule is None and not mark.adding:
    if (grad := mark.grad)._var is FREE and grad._spec is {spec}:
        o{n} = grad._data
        leaves[p{k}] = o{n}, {spec}, True"""


def _plain_step(
    rule: Derivative,
    seeds: Sequence[Spec | None],
    which: Sequence[int],
    delivering: bool,
    retain: bool,
) -> Step:
    """Write the function that takes a gradient through an entry with this rule."""
    program, reached, specs, unreached = rule.backward(seeds, which, spend=not retain)
    code = PyCode(
        program=program, name=rule.name, blame=blame, check=check_saved, FREE=FREE, FREED=FREED
    )
    code.add(f"{listed(f'p{k}' for k in rule.parents)} = info.parents", "saved = info.saved")
    call = rule.plan.call
    for place, k in enumerate(rule.residuals[: rule.needed]):
        if k >= len(call.specs) or not call.specs[k].weak:
            code.add(f"var, version = info.guards[{place}]")
            code.add("if var.version != version or not var.readable: check(name, [(var, version)])")
    if not retain and rule.forward is not rule.plan:
        code.add("info.rule = FREED")  # now, because even an interrupted run spends what was saved
    args = [f"saved[{place}]" for place in range(rule.needed)]
    args += ["g[0]"] if rule.plan.single else [f"g[{k}][0]" for k, spec in enumerate(seeds) if spec]
    flows, unless_delivered = [f"(p{k}, None)" for k in unreached], []
    for n, (k, spec, owned) in enumerate(zip(reached, specs, program.owned, strict=True)):
        flow = f"(p{k}, (r{n}, {(name := code.refer(spec))}, {owned}))"
        if delivering and owned and (call.op.hot or spec.nbytes >= _DIRECT_FROM):
            code.add(*_FIND_DESTINATION.format(n=n, k=k, spec=name).splitlines())
            args.append(f"o{n}")
            unless_delivered.append(f"if o{n} is None: flows.append({flow})")
        else:
            args.append("None")
            flows.append(flow)
    code.add(
        f"try: {listed(f'r{n}' for n in range(len(reached)))} = program.run({', '.join(args)})",
        "except Exception as error: raise blame('the gradient of ' + name, error) from error",
        f"flows = [{', '.join(flows)}]",
        *unless_delivered,
        "return flows",
    )
    return code.function("info", "g", "leaves")


class PlainPass:
    """Gradients are `Raw`. Nothing is wrapped, recorded or queued."""

    def __init__(self, cls: type[NDArray], training: bool) -> None:
        self.cls, self.training = cls, training

    def step(self, rule: Derivative, g: Any, which: Sequence[int] | None, retain: bool) -> Step:
        """The step to the parents numbered `which`. None means all of them, for delivery."""
        seeds = tuple([part and part[1] for part in g]) if type(g) is list else (g[1],)
        key = g[1] if which is None and type(g) is tuple and not retain else (seeds, which, retain)
        if key not in rule.backwards:
            rule.backwards[key] = _plain_step(
                rule, seeds, which or rule.parents, which is None, retain
            )
        return rule.backwards[key]

    def add(self, a: Raw, b: Raw) -> Raw:
        """The sum of two gradients."""
        key = (), a[1], b[1]
        plan = add.plans.get(key) or plan_for(add, (), key[1:])
        return plan.run(a[0], b[0]), plan.outputs[0], True

    def is_zero(self, g: Any) -> bool:
        """Whether nothing is lost if a gradient, or a list of them, goes no further."""
        if type(g) is list:
            return all(map(self.is_zero, g))
        return g is None or (type(g) is tuple and g[1].stype == "default" and not g[0].any())

    def to_array(self, g: Raw) -> NDArray:
        """An array that the receiver may keep or change."""
        return imperative.invoke(copy, (wrap(self.cls, g[0], g[1]),))

    def from_array(self, array: NDArray) -> Raw:
        """The gradient that an array holds."""
        return ready(array), array._spec, False


class RecordedPass(PlainPass):
    """Gradients are arrays with a history of their own."""

    def step(self, rule: Derivative, g: Any, which: Sequence[int] | None, retain: bool) -> Step:
        return lambda info, g, _: self._through(info, rule, g, which or rule.parents)

    def _through(self, info: AGInfo, rule: Derivative, g: Any, which: Sequence[int]) -> Flows:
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
        place, plan = rule.residuals.index(position), rule.plan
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
    flows: Flows,
    mode: PlainPass,
    retain: bool,
    targets: Container[AGInfo] | None = None,
    needed: Container[AGInfo] | None = None,
    found: dict[AGInfo, Any] | None = None,
) -> dict[AGInfo, Any]:
    """Start from some gradients, and find those of the leaves and the `targets` that they reach.

    By default the targets are the marked entries, and a gradient may be left in its mark's buffer.
    If `needed` is given, only those entries are visited. The results gather in `found`.
    """
    pending: dict[AGInfo, Any] = {}
    if found is None:
        found = {}
    heap: list[tuple[int, AGInfo]] = []
    which, usual = None, needed is None and not retain
    while True:
        for parent, g in flows:
            table = found if parent.rule is None else pending
            if parent not in table:
                table[parent] = g
                if table is pending:
                    heappush(heap, (parent.order, parent))
            elif g is not None:
                held = table[parent]
                table[parent] = (
                    mode.add(held, g) if type(held) is tuple else _sum(held, g, mode.add)
                )
        if not heap:
            return found
        info = heappop(heap)[1]
        g, rule = pending.pop(info), info.rule
        if info.mark is not None if targets is None else info in targets:
            found[info] = g
        if rule is FREED:
            if not mode.is_zero(g):  # as it is for a buffer that has since been overwritten
                raise freed_error()
            flows = ()
            continue
        if needed is not None:
            which = tuple([k for k, parent in enumerate(info.parents) if parent in needed])
            if not which:
                flows = ()
                continue
        try:
            if g is None:
                flows = [(info.parents[k], None) for k in which or range(len(info.parents))]
            elif type(rule) is Derivative:
                step = rule.backwards.get(g[1]) if usual and type(g) is tuple else None
                flows = (step or mode.step(rule, g, which, retain))(info, g, found)
            elif type(rule) is Part:
                flows = [
                    (info.parents[0], [g if k == rule.number else None for k in range(rule.count)])
                ]
            else:
                flows = rule.through(info, g, which or range(len(info.parents)), mode)
        except MXNetError as error:
            if isinstance(info, LocatedInfo) and info.line and hasattr(rule, "name"):
                name_recorded_line(error, rule.name, info.line)
            raise
        if not retain:
            info.rule = FREED
            info.saved = info.guards = info.parents = ()


def _sum(a: Any, b: Any, add_two: Callable[[Any, Any], Any]) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if type(a) is list:
        return [_sum(x, y, add_two) for x, y in zip(a, b, strict=True)]
    return add_two(a, b)
