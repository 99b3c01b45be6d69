"""Kernels that treat each channel alone: pooling, and rows of a table.

Vectors run along the channels. Padding is a null address in the table of `windows`, and is skipped.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ndengine.codegen import scalar
from ndengine.codegen.cpu import tiling, windows
from ndengine.codegen.cpu.runtime import Step, TileCall
from ndengine.codegen.cpu.tiling import Body, Operand
from ndengine.codegen.cpu.windows import Table, Window, counter, laid_out, moving
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import Emitter, memory_type
from ndengine.codegen.target import Target, host
from ndengine.engine import thread_budget
from ndengine.storage.dims import below, is_same, least, most
from ndengine.storage.dtypes import DType

NANOSECONDS_PER_TAP = 0.02
_MOST_UNROLLED = 9


class Kind(enum.Enum):
    """What a kernel does with the taps. A second operand holds the numbers of chosen taps."""

    SUM = "it adds them up"
    CHOSEN = "it uses only the one whose number it is given"
    MAX = "it keeps the largest, and writes its number if there is a second operand"


@dataclass(frozen=True)
class Lanes:
    """As many channels as a kernel handles at once. They may take several registers."""

    dtype: DType
    count: int

    @staticmethod
    def choose(x: Operand, most: int = 4) -> Lanes:
        """Up to `most` registers' worth, if that divides the channels of `x`."""
        lanes = host().vector_bytes // x.unit
        fitting = (k for k in (4, 2) if k <= most and x.shape[-1] % (k * lanes) == 0)
        return Lanes(x.dtype, lanes * next(fitting, 1))

    def sweep(self, cols: Reg, body: Callable[[Vector], None]) -> None:
        """Write a loop over the channels."""
        f, whole = cols.f, cols & -self.count
        with f.loop(0, whole, self.count) as col:
            body(Vector(self, col, None))
        with f.when(whole < cols):
            body(Vector(self, whole, f.first_lanes(cols - whole, self.count)))


class Vector:
    """The same channels of any pixel."""

    def __init__(self, lanes: Lanes, col: Reg, mask: Reg | None) -> None:
        self.f, self.lanes, self.dtype, self.col, self.mask = (
            col.f,
            lanes.count,
            lanes.dtype,
            col,
            mask,
        )
        self.emit = Emitter(self.f, self.lanes)

    def constant(self, value: float, dtype: DType | None = None) -> Reg:
        return self.emit(scalar.const(value, self.dtype if dtype is None else dtype))

    def load(self, pixel: Reg, dtype: DType | None = None) -> Reg:
        dtype = self.dtype if dtype is None else dtype
        type_ = builder.vector(self.lanes, memory_type(dtype))
        return self.f.load(type_, pixel, self.col * dtype.itemsize, self.mask)

    def store(self, value: Reg, pixel: Reg, dtype: DType | None = None) -> None:
        size = (self.dtype if dtype is None else dtype).itemsize
        self.f.store(value, pixel, self.col * size, self.mask)

    def add(self, total: Reg, value: Reg, factor: Reg | None = None) -> Reg:
        if factor is None:
            return self.emit.apply(operator.add, self.dtype, total, value)
        return self.emit.apply(scalar.fma, self.dtype, value, factor, total)

    def number(self, tap: Reg, dtype: Any) -> Reg:
        return self.f.splat(self.f.convert("trunc", tap, memory_type(dtype)), self.lanes)


@dataclass(frozen=True)
class _Form:
    """What decides a kernel's code. `taps` is 0 for more than are worth unrolling.

    `disjoint` is the property of the `Window`. If it is `whole`, a window is an image, whose pixels
    lie evenly apart. The table then has only the first of them, so the image may have any size.
    """

    kind: Kind
    spreads: bool
    lanes: Lanes
    second_dtype: DType | None
    taps: int
    disjoint: bool
    whole: bool

    def each_tap(self, table: Table, row: Reg, body: Callable[[Reg, Reg], None]) -> None:
        """Call `body(number, pixel)` for a position's taps that are not padding, last first."""
        f, (count, apart) = table.f, (table.f.args[1][k] for k in (4, 5))

        def visit(tap: Reg) -> None:
            pixel = row[0] + tap * apart if self.whole else row[tap]
            with nullcontext() if self.disjoint else f.when(pixel.differs(0)):
                body(tap, pixel)

        for tap in reversed(range(self.taps)):
            visit(f.value(tap))
        if not self.taps:
            with f.loop(0, count) as k:
                visit(count - 1 - k)

    def position(self, table: Table, row: Reg, numbers: Reg, v: Vector) -> None:
        """Gather the taps into a position, or spread it over them."""
        f, dtype, largest = table.f, self.second_dtype, self.kind is Kind.MAX
        own = v.load(table.own(row)) if self.spreads else v.constant(-math.inf if largest else 0)
        result = Cell(own)
        chosen = None
        if dtype is not None:
            chosen = Cell(v.constant(0, dtype) if largest else v.load(numbers, dtype))

        def take(tap: Reg, pixel: Reg) -> None:
            value = own if self.spreads else v.load(pixel)
            if largest:
                wins = v.emit.apply(lambda a, b: (a >= b) | (a != a), v.dtype, value, result.get())
                result.set(f.select(wins, value, result.get()))
                if chosen:
                    chosen.set(f.select(wins, v.number(tap, dtype), chosen.get()))
                return
            if chosen:
                value = f.select(chosen.get().equals(v.number(tap, dtype)), value, v.constant(0))
            if self.spreads:
                v.store(value if self.disjoint else v.add(v.load(pixel), value), pixel)
            else:
                result.set(v.add(result.get(), value))

        self.each_tap(table, row, take)
        if not self.spreads:
            v.store(result.get(), table.own(row))
        if largest and chosen:
            v.store(chosen.get(), numbers, dtype)

    def generate(self, name: str, target: Target) -> list[Function]:
        """Define the tile function. If it spreads, a tile is one whole image."""
        f = Function(name, 4)
        pointers, parameters, rows, cols = f.args
        source, own, second, memory, first, image = (pointers[k] for k in range(6))
        second_stride, pixel_stride, positions, has_gaps = (parameters[k] for k in range(4))
        table = Table(parameters + 6 * builder.WORD, memory, source, own)
        if self.spreads:
            one_run = (cols * self.lanes.dtype.itemsize).equals(pixel_stride)
            with f.loop(0, f.select(one_run, f.value(1), rows) * has_gaps) as i:
                length = f.select(one_run, rows * cols, cols)
                self.lanes.sweep(length, lambda v: v.store(v.constant(0), image + i * pixel_stride))
        with table.blocks(first, first + (positions if self.spreads else rows)) as (top, count):
            with f.loop(0, count) as i:
                row, numbers = memory + i * table.width, second + (top + i) * second_stride
                self.lanes.sweep(cols, functools.partial(self.position, table, row, numbers))
        return [f]


def _window_steps(
    kind: Kind,
    source: Operand,
    own: Operand,
    second: Operand | None,
    epilogue: Body | None,
    window: Window,
    steps: list[Step],
    *,
    spreads: bool,
) -> list[Step]:
    second_dtype = None if second is None else second.dtype
    second = own if second is None else laid_out(second, steps, dense=True)
    (batch, *_, channels), lanes = own.shape, Lanes.choose(own)
    positions, pixels = math.prod(window.target), math.prod(window.source)
    visited = batch * positions * most(channels, 32) * (window.count + 2)
    nanoseconds = visited * NANOSECONDS_PER_TAP * (2 if spreads else 1)
    if spreads:  # windows overlap, so one thread has to do all the pixels of an image
        step = Step([batch], pixels, channels, pixels, channels, False)
        tiling.share(step, nanoseconds, rows_by=0, cols_by=max(64, lanes.count))
        first, image = (
            counter(positions, 0, 0),
            moving(source, source.strides[0], 0, step.tile_cols),
        )
    else:
        rows = batch * positions
        step = Step([1], rows, channels, least(rows, windows.BLOCK), channels, False)
        tiling.share(step, nanoseconds, cols_by=0)
        first = image = counter(0, step.tile_rows, 0)
    pointers = [moving(x, 0, 0, step.tile_cols) for x in (source, own, second)]
    disjoint, apart = window.is_disjoint, None
    if disjoint and all(map(is_same, window.kernel, window.source)):
        apart = windows.single_stride(source.shape[1:-1], source.strides[1:-1])
    shifts = window.shifts() if apart is None else [(0,) * len(window.kernel)]
    pointers += [windows.block_scratch(batch * positions, len(shifts), step), first, image]
    has_gaps = below(positions * window.count, pixels) if disjoint else 1
    parameters = [channels * second.unit, channels * own.unit, positions, has_gaps, window.count]
    parameters += [(apart or 0) * own.unit, *windows.describe(source, own, window.stride, shifts)]
    taps = len(shifts) if apart is None and len(shifts) <= _MOST_UNROLLED else 0
    form = _Form(kind, spreads, lanes, second_dtype, taps, disjoint, apart is not None)
    step.calls.append(TileCall(jit.address(f"window {form}", form.generate), pointers, parameters))
    return steps + windows.finish(step, source if spreads else own, epilogue, by_image=spreads)


def gather(
    kind: Kind,
    x: Operand,
    second: Operand | None,
    out: Operand,
    epilogue: Body | None,
    window: Window,
) -> list[Step]:
    """Steps that combine the taps of each window of `x`."""
    steps: list[Step] = []
    return _window_steps(
        kind, laid_out(x, steps), out, second, epilogue, window, steps, spreads=False
    )


def spread(
    kind: Kind,
    y: Operand,
    second: Operand | None,
    out: Operand,
    epilogue: Body | None,
    window: Window,
) -> list[Step]:
    """Steps for the transpose of `gather`."""
    steps: list[Step] = []
    return _window_steps(
        kind, out, laid_out(y, steps), second, epilogue, window, steps, spreads=True
    )


def _generate_rows(adds: bool, lanes: Lanes, name: str, target: Target) -> list[Function]:
    """Copy rows out of a table, or add them up in it. A row that does not exist is skipped.

    A tile is some of the values; or, if it `adds`, some rows of the table.
    """
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    table, values, numbers, first = (pointers[k] for k in range(4))
    count, table_stride, value_stride = (parameters[k] for k in range(3))
    with f.loop(0, count if adds else rows) as i:
        number = numbers[i] - first
        with f.when((number >= 0) & (number < (rows if adds else count))):
            entry, value = table + number * table_stride, values + i * value_stride
            if adds:
                lanes.sweep(cols, lambda v: v.store(v.add(v.load(entry), v.load(value)), entry))
            else:
                lanes.sweep(cols, lambda v: v.store(v.load(entry), value))
    return [f]


def move_rows(
    table: Operand, values: Operand, rows: Operand, *, adds: bool, clears: bool = True
) -> list[Step]:
    """Steps for `values = table[rows]`, or for adding them there, to a table that it `clears`."""
    steps = windows.zeroed(table) if adds and clears else []
    table, values, rows = (laid_out(x, steps) for x in (table, values, rows))
    (count, width), lanes = values.shape, Lanes.choose(values)
    tiled = table.shape[0] if adds else count
    step = Step([], tiled, width, most(1, tiled), width, False)
    nanoseconds = 4 * count * width * NANOSECONDS_PER_TAP
    if not adds:
        tiling.share(step, nanoseconds, cols_by=0)
    elif width >= 32:
        # Rows may repeat, so each thread looks through all of them for its own part of the table.
        step.parallel = 1 - below(nanoseconds, 2 * tiling.PARALLEL_FROM)
        step.tile_rows = most(1, -(-tiled // most(1, step.parallel * thread_budget())))
    by_table, by_value = (step.tile_rows, 0) if adds else (0, step.tile_rows)
    pointers = [
        moving(table, by_table * table.strides[0], 0),
        moving(values, by_value * values.strides[0], 0),
        moving(rows, by_value, 0),
        counter(by_table, 0),
    ]
    function = jit.address(f"rows {adds} {lanes}", functools.partial(_generate_rows, adds, lanes))
    strides = [x.strides[0] * x.unit for x in (table, values)]
    step.calls.append(TileCall(function, pointers, [count if adds else table.shape[0], *strides]))
    return [*steps, step]
