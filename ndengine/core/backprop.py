"""Walk the tape from some heads back to the leaves.

The walk takes entries latest first from a heap, so it needs no recursion and no counting pass, and
an entry is done only after everything that used it. A gradient of None is a zero that was never
made. What a gradient is depends on the pass: raw buffers for a plain one, recorded arrays for
`create_graph`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any, cast

import numpy as np

from ndengine import engine
from ndengine._utils import hooks
from ndengine._utils.hooks import name_recorded_line
from ndengine.compiler.plan import plan_for, plans_of
from ndengine.compiler.pycode import PyCode, listed
from ndengine.compiler.vjp import Derivative
from ndengine.core import lazy
from ndengine.core.dispatch import Runtime
from ndengine.core.modes import thread
from ndengine.core.tape import LocatedInfo
from ndengine.core.view_history import history_of
from ndengine.errors import AutogradError, MXNetError, NotTraceable, blame
from ndengine.ir.op import OpReq, remember
from ndengine.ndarray import FREE, FREED, AGInfo, CustomRule, NDArray, Part, ready, wrap
from ndengine.ops.array import creation
from ndengine.ops.elementwise import add, copy
from ndengine.storage.device import cpu
from ndengine.storage.spec import Spec

#: A gradient in a plain pass: a buffer, its spec, and whether nothing else holds that buffer.
Raw = tuple[Any, Spec, bool]
#: That of a hub is a list, with one for each output.
Gradient = Raw | NDArray | list[Any] | None
Flows = Iterable[tuple[AGInfo, Gradient]]
#: Takes an entry, its gradient and the leaves' gradients so far, and gives its parents' gradients.
Step = Callable[[AGInfo, Any, dict[AGInfo, Any]], Flows]

#: For a smaller gradient of a single op, it does not pay to look whether it goes to a leaf.
_DIRECT_FROM = 1024
_sums = plans_of(add)
_ones: dict[Spec, Raw] = {}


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
if (mark := p{k}.mark) and p{k} not in leaves and p{k}.rule is None and mark.req is WRITE:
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
    with hooks.timed("planning", f"the gradient of {rule.name}"):
        program, reached, specs, unreached = rule.backward(seeds, which, spend=not retain)
    code = PyCode(
        program=program, name=rule.name, blame=blame, check=check_saved, FREE=FREE, FREED=FREED,
        WRITE=OpReq.kWriteTo,
    )  # fmt: skip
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

    def __init__(self, runtime: Runtime, cls: type[NDArray], training: bool) -> None:
        self.runtime, self.cls, self.training = runtime, cls, training

    def step(self, rule: Derivative, g: Any, which: Sequence[int] | None, retain: bool) -> Step:
        """The step to the parents numbered `which`. None means all of them, for delivery."""
        seeds = tuple([part and part[1] for part in g]) if type(g) is list else (g[1],)
        key = g[1] if which is None and type(g) is tuple and not retain else (seeds, which, retain)
        if key not in rule.backwards:
            rule.backwards[key] = _plain_step(
                rule, seeds, which or rule.parents, which is None, retain
            )
        return rule.backwards[key]

    def add(self, a: Any, b: Any) -> Raw:
        """The sum of two gradients."""
        key = (), a[1], b[1]
        plan = _sums.get(key) or plan_for(add, (), key[1:])
        return plan.run(a[0], b[0]), plan.outputs[0], True

    def is_zero(self, g: Gradient) -> bool:
        """Whether nothing is lost if a gradient, or a list of them, goes no further."""
        if type(g) is list:
            return all(map(self.is_zero, g))
        return g is None or (type(g) is tuple and g[1].stype == "default" and not g[0].any())

    def to_array(self, g: Raw) -> NDArray:
        """An array that the receiver may keep or change."""
        return self.runtime.invoke(copy, (wrap(self.cls, g[0], g[1]),))

    def ones(self, spec: Spec) -> Any:
        """The default head gradient. It is one number, broadcast."""
        if spec not in _ones:
            device = spec.device or cpu()
            one = device.put(np.ones((), spec.dtype))
            data = creation.broadcast_to.reference((), (spec.shape,), device)(one)
            remember(_ones, spec, (data, Spec.of(data, spec.device), False))
        return _ones[spec]

    def start(self, name: str, head: NDArray, seed: NDArray | None) -> tuple[AGInfo, Gradient]:
        """The tape entry of a head, and its gradient, which is `seed` or else ones."""
        if thread.modes.interceptors:
            raise NotTraceable(f"{name}: gradients cannot be taken while a graph is being traced.")
        if lazy.waiting:
            lazy.flush()  # a lazy op may use history that this pass frees, or a gradient it writes
        info = head._ag
        if head._alias is not None and (info is None or info.rule is not FREED):
            info = history_of(head)
        if info is None:
            raise AutogradError(
                f"{name}: this array has no history. Compute it inside `with autograd.record():`,"
                " from arrays on which `attach_grad()` was called."
            )
        if info.rule is FREED:
            raise freed_error()
        return info, self.ones(head._spec) if seed is None else self.from_array(seed)

    def from_array(self, array: NDArray) -> Raw:
        """The gradient that an array holds."""
        return ready(array), array._spec, False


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
                old = table[parent]
                table[parent] = mode.add(old, g) if type(old) is tuple else _sum(old, g, mode.add)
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
                    (info.parents[0], [g if k == rule.number else None for k in range(rule.of)])
                ]
            else:
                flows = cast(CustomRule, rule).through(
                    info, g, which or range(len(info.parents)), mode
                )
        except MXNetError as error:
            if isinstance(info, LocatedInfo) and info.line and (name := getattr(rule, "name", "")):
                name_recorded_line(error, name, info.line)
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
