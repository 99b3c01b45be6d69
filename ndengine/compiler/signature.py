"""`Signature`: the operands of one call as the planner sees them, and the guards that follow."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Sequence
from typing import Any

from ndengine.codegen.cpu import matcher
from ndengine.codegen.cpu.matcher import FREE, INTEGER, OTHER, TUPLE, Guards
from ndengine.codegen.cpu.size_code import SizeCode
from ndengine.storage import dims
from ndengine.storage.dims import Dim, Tracker
from ndengine.storage.spec import Shape, Spec

#: What a match gives: a variant, then the values of its symbols. Programs take it as `sizes`.
Fit = tuple[Any, ...]


class Signature:
    """Give it the operands in the order in which they are matched, and plan with what it returns.

    With a `tracker`, their sizes become symbols, except for 0 and 1. Without, all stay as they are.
    """

    def __init__(self, tracker: Tracker | None) -> None:
        self.tracker = tracker
        #: For each measure: what it has to be, and the factor from that to the measure.
        self._measures: list[tuple[Any, int]] = []

    def tracking(self) -> contextlib.AbstractContextManager[None]:
        """The block to plan in."""
        return self.tracker.tracking() if self.tracker else dims.untracked()

    def _symbol(self, value: int, number: int = 0) -> Any:
        if self.tracker is None or abs(value) < 2:
            return value
        return self.tracker.symbol(value, number) if value > 0 else -self.tracker.symbol(-value)

    def array(self, spec: Spec, axes: Container[int] | None = None) -> Spec:
        """An array or a number, whose sizes may vary along some `axes`; by default, along all."""
        varying = (axes is None or k in axes for k in range(spec.ndim))
        shape = tuple(self._symbol(n) if v else n for n, v in zip(spec.shape, varying, strict=True))
        return self.shaped(spec, shape, checked=True)

    def argument(self, spec: Spec) -> Spec:
        """An array to trace with. Two of its axes are more likely equal by chance than by need."""
        shape = tuple(self._symbol(n, spec.shape[:k].count(n)) for k, n in enumerate(spec.shape))
        return self.shaped(spec, shape, checked=True)

    def shaped(self, spec: Spec, shape: Shape, *, checked: bool = False) -> Spec:
        """An array that is known to have a symbolic shape."""
        if spec.weak:
            return spec
        if dims.varies(*shape):
            strides = None if spec.contiguous else self._strides(spec, shape)
            spec = Spec(shape, spec.dtype, spec.device, strides, spec.stype)
        self._measures += [(spec.ndim, 1), *((n if checked else FREE, 1) for n in shape)]
        if spec.stype == "default":
            self._measures += [(step, spec.dtype.itemsize) for step in spec.strides]
        return spec

    def _strides(self, spec: Spec, shape: Shape) -> Shape:
        """Where axes lie end to end, in whatever order, a stride is a product of sizes."""
        strides, reach = list(spec.strides), 1
        for k in sorted(range(spec.ndim), key=lambda k: abs(spec.strides[k])):
            if step := abs(strides[k]):
                size = reach if step == dims.hint(reach) else self._symbol(step)
                strides[k], reach = size if strides[k] > 0 else -size, size * shape[k]
        return tuple(strides)

    def nested(self, thing: tuple[Any, ...], fixed: Container[int] = ()) -> Any:
        """Sized attributes: numbers and None, in tuples. Some places in those may be `fixed`."""
        self._measures.append((TUPLE + len(thing), 1))
        return tuple(
            self.nested(x, fixed) if type(x) is tuple else self._leaf(x, k in fixed)
            for k, x in enumerate(thing)
        )

    def _leaf(self, thing: Any, fixed: bool) -> Any:
        if (measures := matcher.nested_measures(thing))[0] == INTEGER and not fixed:
            measures[1] = thing = self._symbol(thing)
        self._measures += [(measure, 1) for measure in measures]
        return thing

    def fit(self, fit: Fit) -> None:
        """The fit of an earlier match, whose tracker this signature goes on with."""
        if self.tracker:
            self.tracker.move_to(fit[1:])
        self._measures += (TUPLE + len(fit), 1), (OTHER, 1)
        for symbol in self.tracker.symbols if self.tracker else ():
            self._measures += (INTEGER, 1), (symbol, 1)

    def guards(self, cost: Any = 0, budget: float = 0, per_shape: bool = False) -> Guards:
        """What operands have to be like, for all that has been planned to hold for them too."""
        code, exact = SizeCode(len(self._measures)), []
        symbols: Sequence[Dim] = self.tracker.symbols if self.tracker else ()
        defining = set()
        for position, (value, factor) in enumerate(self._measures):
            exact.append(FREE if dims.varies(value) else dims.hint(value) * factor)
            symbol = value if dims.hint(value) > 0 else -value
            if type(symbol) is Dim and symbol.op == "symbol" and not code.knows(symbol):
                code.define(symbol, position, (1 if symbol is value else -1) / factor)
                defining.add(position)
        for position, (value, factor) in enumerate(self._measures):
            if dims.varies(value) and position not in defining:
                code.require_input(position, value * factor)
        for _, dim in sorted(self.tracker.guarded.items()) if self.tracker else ():
            code.require_bounds(dim)
        registers = [*map(code.register, (cost, *symbols))]
        spent, *sizes = map(code.number, registers)
        return Guards(exact, code.words(), sizes, spent, budget, per_shape)
