"""The pass of `create_graph`, which replays the tape's rules as ops on recorded arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.codegen.cpu.matcher import Guards
from ndengine.compiler.variants import Templates, Variant, Variants
from ndengine.compiler.vjp import Derivative
from ndengine.core import tape
from ndengine.core.backprop import Flows, PlainPass
from ndengine.core.backward_steps import check_saved, seed_specs
from ndengine.ir.op import Op
from ndengine.ndarray import AGInfo, NDArray, Part, materialize, wrap
from ndengine.ops.elementwise import add, copy
from ndengine.ops.families import graph_op


class _Backward(Variant):
    """Backward as an op, the residuals that it takes, and the parents that it reaches."""

    def __init__(self, op: Op, positions: list[int], reached: list[int]) -> None:
        self.op, self.positions, self.reached = op, positions, reached
        self.caches = op.caches


class RecordedPass(PlainPass):
    """Gradients are arrays with a history of their own."""

    def through(
        self, info: AGInfo, g: Any, which: Sequence[int] | None, retain: bool, leaves: Any
    ) -> Flows:
        rule, parts = info.rule, g if type(g) is list else [g]
        assert isinstance(rule, Derivative)
        parents = tuple(which or rule.parents)
        for x in (x for x in parts if x is not None):
            materialize(x)

        def planner(*_: bool) -> tuple[_Backward, Guards]:
            with rule.continued(info.fit) as (signature, split):
                seeds = seed_specs(
                    signature, split, [None if x is None else x._spec for x in parts]
                )
                graph, positions, reached = split.recorded_backward(seeds, parents)
                symbols = signature.tracker.symbols if signature.tracker else ()
                op = graph_op(f"{rule.name}_backward", graph, symbols)
                return _Backward(op, positions, reached), signature.guards()

        key = "recorded", tuple(None if x is None else x._kind for x in parts), parents
        if key not in rule.backwards:
            dense = all(type(x._data) is np.ndarray for x in parts if x is not None)
            rule.backwards[key] = Variants(None, dense)
        buffers = [info.fit, *(x._data for x in parts if x is not None)]
        backward, *sizes = rule.backwards[key].find(buffers, planner, Templates.NEVER)
        op, reached = backward.op, backward.reached
        operands = [self._restore(info, rule, k) for k in backward.positions] + [
            x for x in parts if x is not None
        ]
        results = (
            self.runtime.invoke(op, operands, (tuple(sizes),) if sizes else ()) if reached else []
        )
        gradients = dict(zip(reached, [results] if len(reached) == 1 else results, strict=True))
        return [(info.parents[k], gradients.get(k)) for k in parents]

    def _restore(self, info: AGInfo, rule: Derivative, position: int) -> Any:
        """An operand or an output of the recorded call, with its history."""
        place, plan = rule.residuals.index(position), rule.plan
        kind = [*(spec.kind for spec in plan.call.specs), *plan.kinds][position]
        if kind.weak:
            return info.saved[place]
        check_saved(rule.name, [info.guards[place]])
        array = wrap(self.cls, info.saved[place], kind)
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

    def ones(self, like: NDArray) -> Any:
        return wrap(self.cls, *super().ones(like)[:2])

    def from_array(self, array: NDArray) -> Any:
        return array
