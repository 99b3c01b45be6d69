"""Apply a simple epilogue to a kernel's sums while they are still in registers.

Where each sum has few terms, as in a depthwise or a 1 x 1 convolution, a second pass over the tile
would be a large part of the time. A bias, a BatchNorm at inference and a ReLU all qualify.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ndengine.codegen import scalar
from ndengine.codegen.cpu.tiling import Body, Operand
from ndengine.codegen.llvm import builder
from ndengine.codegen.llvm.builder import Reg
from ndengine.codegen.llvm.emit import Emitter, memory_type
from ndengine.codegen.scalar import Expr

#: The code is repeated for each register, so there must be little of it.
_MOST_EXPRESSIONS = 16


@dataclass(frozen=True)
class Finish:
    """A new `value` for each sum, from that `sum` and from `operands` with one for each channel."""

    value: Expr
    sum: Expr
    operands: dict[Expr, Operand]

    @staticmethod
    def of(epilogue: Body | None, out: Operand) -> Finish | None:
        """The epilogue in this form, if it has it. Channels are the last axis of `out`."""
        if epilogue is None or [epilogue.operands[k] for k, _ in epilogue.stores] != [out]:
            return None
        ((_, value),) = epilogue.stores
        exprs = scalar.walk([value])
        read = {e: epilogue.operands[e.detail] for e in exprs if e.kind == "operand"}
        others = {e: x for e, x in read.items() if x != out}
        by_channel = (*[0] * (len(out.shape) - 1), 1)
        simple = len(exprs) <= _MOST_EXPRESSIONS and all(e.kind != "library" for e in exprs)
        fits = all(
            x.dtype == out.dtype and x.spread(out.shape) == by_channel for x in others.values()
        )
        if not (simple and fits and value.dtype == out.dtype and len(read) == len(others) + 1):
            return None
        return Finish(value, next(e for e in read if e not in others), others)

    def __repr__(self) -> str:
        return scalar.describe([self.value, self.sum, *self.operands])

    def at(
        self, pointers: Reg, lanes: int, col: Reg | int, mask: Reg | None
    ) -> Callable[[Reg], Reg]:
        """What finishes the sums of some channels. `pointers` lists the operands' addresses."""
        f, dtype = pointers.f, self.value.dtype
        type_, offset = builder.vector(lanes, memory_type(dtype)), col * dtype.itemsize
        held = {e: f.load(type_, pointers[k], offset, mask) for k, e in enumerate(self.operands)}
        return lambda total: Emitter(f, lanes, known={**held, self.sum: total})(self.value)
