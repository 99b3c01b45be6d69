"""Tile functions for elementwise work, fused with the reductions that consume it.

A `Loop` evaluates expressions at each element of a `rows x cols` tile, a vector of columns at a
time. Its parameters are each operand's row stride and column stride, in bytes. Folds run along the
rows (`axis=1`), in which case later expressions may use their results, as softmax does; or down the
columns (`axis=0`). The last vector of a row is masked, so no byte outside an operand is touched.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ndengine.codegen import scalar
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import Emitter, memory_type
from ndengine.codegen.scalar import Expr
from ndengine.codegen.target import Target
from ndengine.storage.dtypes import BOOL, FLOAT32, FLOAT64, DType

#: A fold of floats starts afresh after this many vectors: sums stay accurate, and blocks overlap.
_SUM_BLOCK = 16
_ROWS_AT_ONCE = 8
#: The longest row that a flat loop takes.
LONGEST_PERIOD = 100


class Access(enum.Enum):
    """How an operand moves from one column to the next."""

    UNIT = "to the next element"
    STREAMED = "to the next element, and it is only written, and too large to stay in cache"
    PERIODIC = "to the next element, and each row is the same; see `Loop.flat`"
    PER_COLUMN = "to the next element, and each row is the same; see `_Writer.by_columns`"
    STRIDED = "by a stride"
    PER_ROW = "not at all"
    FIXED = "not at all, nor between rows"
    COUNTER = "by a stride, and it has no memory: its value is its address"
    ROW_COUNTER = "not at all, and its value is its address"


_VARIES = {Access.FIXED: 0, Access.PER_ROW: 1, Access.ROW_COUNTER: 1}


class Span(enum.Enum):
    """How long the rows of a fold can be. Shorter ones need less code."""

    VECTOR = "at most one vector"
    BLOCK = "at most one block of a sum"
    ANY = "any length"


def lanes_for(target: Target) -> int:
    """How many elements a loop handles at once."""
    return max(8, target.vector_bytes // 4)


def block_for(target: Target) -> int:
    """How many elements one block of a sum has."""
    return lanes_for(target) * _SUM_BLOCK


def span_for(cols: int, target: Target) -> Span:
    """The least `Span` that covers `cols`."""
    if cols <= lanes_for(target):
        return Span.VECTOR
    return Span.BLOCK if cols <= block_for(target) else Span.ANY


@dataclass
class Loop:
    """A tile function's description. `stores` pairs an operand's number with its new value.

    If `flat`, the rows lie end to end and are walked as one. Short rows would leave lanes idle, and
    a masked store stalls the next row's load.
    """

    accesses: list[Access]
    stores: list[tuple[int, Expr]]
    axis: int | None = None
    span: Span = Span.ANY
    flat: bool = False

    def address(self) -> int:
        """Compile it, or find it already compiled."""
        head = (
            [a.name for a in self.accesses],
            [k for k, _ in self.stores],
            self.axis,
            self.span.name,
            self.flat,
        )
        return jit.address(f"loop {head}\n{scalar.describe(self.roots)}", self.generate)

    @property
    def roots(self) -> list[Expr]:
        """The stored expressions."""
        return [expr for _, expr in self.stores]

    def generate(self, name: str, target: Target) -> list[Function]:
        """Write the function."""
        writer = _Writer(self, Function(name, 4), lanes_for(target))
        if self.flat:
            writer.flat()
        elif Access.PER_COLUMN in self.accesses:
            writer.by_columns()
        else:
            (writer.down_columns if self.axis == 0 else writer.along_rows)()
        if Access.STREAMED in self.accesses:
            writer.f.fence()
        return [writer.f]


class _Writer:
    def __init__(self, loop: Loop, f: Function, lanes: int) -> None:
        self.loop, self.f, self.lanes = loop, f, lanes
        pointers, parameters, self.rows, self.cols = f.args
        count = range(len(loop.accesses))
        self.starts = [pointers[k] for k in count]
        self.row_strides = [parameters[2 * k] for k in count]
        self.col_strides = [parameters[2 * k + 1] for k in count]
        self.whole = self.cols & -lanes
        self.tail_mask = f.first_lanes(
            self.cols if loop.span is Span.VECTOR else self.cols - self.whole, lanes
        )
        self.exprs = scalar.walk(loop.roots)
        # 0: the same for the whole tile. 1: the same along a row. 2: different in each column.
        self.varies: dict[Expr, int] = {}
        for expr in self.exprs:
            if expr.kind == "operand":
                level = _VARIES.get(loop.accesses[expr.detail], 2)
            else:
                inherited = max((self.varies[arg] for arg in expr.args), default=0)
                level = 1 if expr.kind == "fold" else inherited
            self.varies[expr] = level
        self.invariant = self.emitter(self.starts, f.value(0), None, {})
        for expr in self.exprs:
            if self.varies[expr] == 0:
                self.invariant(expr)

    # Memory

    def row_starts(self, row: Reg) -> list[Reg]:
        return [
            start + row * step for start, step in zip(self.starts, self.row_strides, strict=True)
        ]

    def lane_addresses(self, k: int, start: Reg, col: Reg) -> Reg:
        f, stride = self.f, self.col_strides[k]
        steps = f.numbers(range(self.lanes), "i64") * f.splat(stride, self.lanes)
        return f.splat(start + col * stride, self.lanes) + steps

    def scattered(self, k: int, start: Reg, col: Reg, mask: Reg | None) -> tuple[Reg, Reg, Reg]:
        f, lanes = self.f, self.lanes
        pointers = f.convert(
            "inttoptr", self.lane_addresses(k, start, col), builder.vector(lanes, "ptr")
        )
        return pointers, f.value(1, "i32"), mask or f.value(1, builder.vector(lanes, "i1"))

    def load(self, k: int, dtype: DType, start: Reg, col: Reg, mask: Reg | None) -> Reg:
        f, access = self.f, self.loop.accesses[k]
        type_ = builder.vector(self.lanes, memory_type(dtype))
        if access in (Access.COUNTER, Access.ROW_COUNTER):
            return self.lane_addresses(k, start, col)
        if access in (Access.UNIT, Access.PERIODIC, Access.STREAMED, Access.PER_COLUMN):
            value = f.load(type_, start, col * dtype.itemsize, mask)
        elif access is Access.STRIDED and mask is None:  # several times quicker than a gather
            value, stride = Reg(f, type_, "poison"), self.col_strides[k]
            address = start + col * stride
            for lane in range(self.lanes):
                element = f.load(memory_type(dtype), address, stride * lane)
                value = f.op(type_, f"insertelement {value}, {element}, i32 {lane}")
        elif access is Access.STRIDED:
            name = f"llvm.masked.gather.{builder.mangle(type_)}.v{self.lanes}p0"
            zeros = Reg(f, type_, "zeroinitializer")
            value = f.call(type_, name, *self.scattered(k, start, col, mask), zeros)
        else:
            value = f.splat(f.load(memory_type(dtype), start), self.lanes)
        return value.differs(0) if dtype == BOOL else value

    def store(
        self, k: int, dtype: DType, value: Reg, start: Reg, col: Reg, mask: Reg | None
    ) -> None:
        f, access = self.f, self.loop.accesses[k]
        if dtype == BOOL:
            value = f.convert("zext", value, builder.vector(self.lanes, "i8"))
        if access is Access.STREAMED and mask is None:
            f.stream(value, start, col * dtype.itemsize)
        elif access in (Access.UNIT, Access.STREAMED):
            f.store(value, start, col * dtype.itemsize, mask)
        elif access is Access.STRIDED and mask is None:
            stride = self.col_strides[k]
            address = start + col * stride
            for lane in range(self.lanes):
                element = f.op(memory_type(dtype), f"extractelement {value}, i32 {lane}")
                f.store(element, address, stride * lane)
        elif access is Access.STRIDED:
            name = f"llvm.masked.scatter.{builder.mangle(value.type)}.v{self.lanes}p0"
            f.call("void", name, value, *self.scattered(k, start, col, mask))
        else:
            f.store(f.op(memory_type(dtype), f"extractelement {value}, i32 0"), start)

    def emitter(
        self, starts: list[Reg], col: Reg, mask: Reg | None, known: dict[Expr, Reg]
    ) -> Emitter:
        def load(expr: Expr) -> Reg:
            return self.load(expr.detail, expr.dtype, starts[expr.detail], col, mask)

        return Emitter(self.f, self.lanes, load, known)

    # Loops

    def sweep(
        self, body: Callable[[Reg, Reg | None], None], flush: Callable[[], None] | None = None
    ) -> None:
        """Call `body(column, mask)` for each vector of a row, and `flush` after each block."""
        f = self.f
        if self.loop.span is Span.VECTOR:
            body(f.value(0), self.tail_mask)
            return
        with self.blocks(flush) as (first, stop), f.loop(first, stop, self.lanes) as col:
            body(col, None)
        with f.when(self.whole < self.cols):
            body(self.whole, self.tail_mask)

    @contextmanager
    def blocks(self, flush: Callable[[], None] | None) -> Iterator[tuple[Reg, Reg]]:
        if flush is None:
            yield self.f.value(0), self.whole
            return
        length = self.lanes * _SUM_BLOCK
        with self.f.loop(0, self.whole, length) as first:
            yield first, self.f.min(first + length, self.whole)
            flush()

    def along_rows(self) -> None:
        depth = scalar.passes_needed(self.loop.roots)
        zero = self.f.value(0)
        with self.f.loop(0, self.rows) as row:
            starts = self.row_starts(row)
            per_row = self.emitter(starts, zero, self.tail_mask, self.invariant.known)
            for number in range(max(depth.values()) + 1):
                for expr in self.exprs:
                    if self.varies[expr] == 1 and depth[expr] == number:
                        per_row(expr)
                self.row_pass(number, depth, starts, per_row)
            for k, expr in self.loop.stores:
                if self.loop.accesses[k] is Access.PER_ROW:
                    self.store(k, expr.dtype, per_row(expr), starts[k], zero, None)

    def row_pass(
        self, number: int, depth: dict[Expr, int], starts: list[Reg], per_row: Emitter
    ) -> None:
        """Do the stores and the folds that need `number` earlier passes."""
        loop, short = self.loop, self.loop.span is Span.VECTOR
        wide = [(k, e) for k, e in loop.stores if loop.accesses[k] is not Access.PER_ROW]
        stores = [(k, expr) for k, expr in wide if depth[expr] == number]
        folds = [
            _Fold(expr, per_row, blocked=loop.span is Span.ANY)
            for expr in self.exprs
            if expr.kind == "fold" and depth[expr] == number + 1
        ]
        wanted = [expr for _, expr in stores] + [fold.expr.args[0] for fold in folds]
        # What an earlier pass stored is read back, not computed again.
        earlier = {
            expr: k for k, expr in wide if depth[expr] < number and expr not in per_row.known
        }
        reused = [e for e in scalar.walk(wanted, earlier.__contains__) if e in earlier]

        def body(col: Reg, mask: Reg | None) -> None:
            emit = per_row if short else self.emitter(starts, col, mask, per_row.known)
            for expr in reused:
                emit.known[expr] = self.load(
                    earlier[expr], expr.dtype, starts[earlier[expr]], col, mask
                )
            values = [emit(expr) for expr in wanted]  # every load comes before any store
            for (k, expr), value in zip(stores, values, strict=False):
                self.store(k, expr.dtype, value, starts[k], col, mask)
            for fold, value in zip(folds, values[len(stores) :], strict=True):
                fold.include(value, mask)

        def flush() -> None:
            for fold in folds:
                fold.flush()

        if wanted:
            self.sweep(body, flush if any(fold.total for fold in folds) else None)
        for fold in folds:
            per_row.known[fold.expr] = fold.result()

    def _extended(self, operand: Expr) -> Reg:
        """A copy of a periodic row that goes on for one more vector, so that any phase can load."""
        f, item, start = self.f, operand.dtype.itemsize, self.starts[operand.detail]
        copy, type_ = (
            f.stack((LONGEST_PERIOD + 2 * self.lanes) * item),
            builder.vector(self.lanes, memory_type(operand.dtype)),
        )
        with f.loop(0, self.cols, self.lanes) as col:
            mask = f.first_lanes(self.cols - col, self.lanes)
            f.store(f.load(type_, start, col * item, mask), copy, col * item)
        first = f.load(type_, start, 0, f.first_lanes(self.cols, self.lanes))
        with f.loop(self.cols, self.cols + self.lanes, self.cols) as col:
            f.store(first, copy, col * item)
        return copy

    def flat(self) -> None:
        f, loop, period = self.f, self.loop, self.cols
        operands = (e for e in self.exprs if e.kind == "operand")
        copies = {
            e: self._extended(e) for e in operands if loop.accesses[e.detail] is Access.PERIODIC
        }
        phase, advance = Cell(f.value(0)), f.value(self.lanes) % period
        self.cols = self.rows * period
        self.whole = self.cols & -self.lanes
        self.tail_mask = f.first_lanes(self.cols - self.whole, self.lanes)

        def body(col: Reg, mask: Reg | None) -> None:
            emit = self.emitter(self.starts, col, mask, self.invariant.known)
            for expr, copy in copies.items():
                emit.known[expr] = self.load(expr.detail, expr.dtype, copy, phase.get(), None)
            for (k, expr), value in zip(loop.stores, list(map(emit, loop.roots)), strict=True):
                self.store(k, expr.dtype, value, self.starts[k], col, mask)
            moved = phase.get() + advance
            phase.set(f.select(moved < period, moved, moved - period))

        self.sweep(body)

    def by_columns(self) -> None:
        """Take a vector of columns through all the rows, with its own operands in registers."""
        f, loop = self.f, self.loop
        operands = (e for e in self.exprs if e.kind == "operand")
        held = [e for e in operands if loop.accesses[e.detail] is Access.PER_COLUMN]

        def body(col: Reg, mask: Reg | None) -> None:
            column = self.emitter(self.starts, col, mask, self.invariant.known)
            for expr in held:
                column(expr)
            with f.loop(0, self.rows) as row:
                here = self.row_starts(row)
                values = list(map(self.emitter(here, col, mask, column.known), loop.roots))
                for (k, expr), value in zip(loop.stores, values, strict=True):
                    self.store(k, expr.dtype, value, here[k], col, mask)

        self.sweep(body)

    def down_columns(self) -> None:
        """Fold into the outputs themselves, a few rows at a time, so that reads stay sequential."""
        f, starts = self.f, self.starts
        folded = [(k, expr) for k, expr in self.loop.stores if expr.kind == "fold"]
        plain = [(k, expr) for k, expr in self.loop.stores if expr.kind != "fold"]

        def body(first: Reg, col: Reg, mask: Reg | None) -> None:
            folds = [_Fold(expr, self.invariant, blocked=False) for _, expr in folded]
            with f.loop(first, f.min(first + _ROWS_AT_ONCE, self.rows)) as row:
                here = self.row_starts(row)
                emit = self.emitter(here, col, mask, self.invariant.known)
                values = [emit(expr) for _, expr in plain]
                for fold in folds:
                    fold.include(emit(fold.expr.args[0]), None)
                for (k, expr), value in zip(plain, values, strict=True):
                    self.store(k, expr.dtype, value, here[k], col, mask)
            for (k, expr), fold in zip(folded, folds, strict=True):
                with f.when(first.differs(0)):
                    fold.include(self.load(k, expr.dtype, starts[k], col, mask), None)
                self.store(k, expr.dtype, fold.partial.get(), starts[k], col, mask)

        with f.loop(0, self.rows, _ROWS_AT_ONCE) as first:
            self.sweep(functools.partial(body, first))


class _Fold:
    """The running value of one fold, lane by lane."""

    def __init__(self, expr: Expr, emit: Emitter, *, blocked: bool) -> None:
        self.expr, self.emit, self.combine = expr, emit, scalar.COMBINE[expr.detail]
        self.identity = emit(scalar.identity(expr.detail, expr.dtype))
        self.partial = Cell(self.identity)
        self.wide = FLOAT64 if expr.detail == "sum" else expr.dtype
        in_blocks = blocked and expr.detail != "prod" and expr.dtype in (FLOAT32, FLOAT64)
        self.total = Cell(emit(scalar.identity(expr.detail, self.wide))) if in_blocks else None

    def include(self, value: Reg, mask: Reg | None) -> None:
        if mask is not None:
            value = self.emit.f.select(mask, value, self.identity)
        self.partial.set(self.emit.apply(self.combine, self.expr.dtype, self.partial.get(), value))

    def flush(self) -> None:
        if self.total:
            apply = self.emit.apply
            block = apply(lambda x: scalar.cast(x, self.wide), self.expr.dtype, self.partial.get())
            self.total.set(apply(self.combine, self.wide, self.total.get(), block))
            self.partial.set(self.identity)

    def result(self) -> Reg:
        """Combine the lanes pairwise, leaving the answer in each of them."""
        self.flush()
        f, lanes = self.emit.f, self.emit.lanes
        value, dtype = (
            (self.total.get(), self.wide) if self.total else (self.partial.get(), self.expr.dtype)
        )
        width = lanes
        while width > 1:
            width //= 2
            low, high = (f.shuffle(value, value, range(k, k + width)) for k in (0, width))
            value = self.emit.apply(self.combine, dtype, low, high)
        value = self.emit.apply(lambda x: scalar.cast(x, self.expr.dtype), dtype, value)
        return f.shuffle(value, value, [0] * lanes)
