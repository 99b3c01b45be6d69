"""The pass of `create_graph`, which replays the tape's rules as ops on recorded arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ndengine.compiler.vjp import Derivative
from ndengine.core import tape
from ndengine.core.backprop import Flows, PlainPass, Step, check_saved
from ndengine.ndarray import AGInfo, NDArray, Part, wrap
from ndengine.ops.elementwise import add, copy
from ndengine.storage.spec import Spec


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
        results = self.runtime.invoke(op, operands) if reached else []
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
        return self.runtime.invoke(add, (a, b))

    def to_array(self, g: Any) -> NDArray:
        return self.runtime.invoke(copy, (g,))

    def ones(self, spec: Spec) -> Any:
        return wrap(self.cls, *super().ones(spec)[:2])

    def from_array(self, array: NDArray) -> Any:
        return array
