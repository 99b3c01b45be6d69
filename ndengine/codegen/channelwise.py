"""Kernels that treat each channel alone: pooling, depthwise convolution, and rows of a table.

Vectors run along the channels. Padding is a null address in the table of `windows`, and is skipped.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ndengine.codegen import ir, jit, scalar, tiling, windows
from ndengine.codegen.emit import Emitter, memory_type
from ndengine.codegen.ir import Cell, Function, Reg
from ndengine.codegen.runtime import Call, Step
from ndengine.codegen.target import Target, host
from ndengine.codegen.tiling import Body, Operand
from ndengine.codegen.windows import Table, Window, counter, laid_out, moving, scratch
from ndengine.storage.dtypes import DType

_NANOSECONDS_PER_TAP = 0.04


class Kind(enum.Enum):
    """What a kernel does with the taps. All but SUM have a second operand."""

    SUM = "it adds them up"
    WEIGHTED = "it multiplies each by its row of weights"
    CHOSEN = "it uses only the one whose number it is given"
    MAX = "it keeps the largest, and writes its number"


@dataclass(frozen=True)
class _Lanes:
    """As many channels as a kernel handles at once. They may take several registers."""

    dtype: DType
    count: int

    @staticmethod
    def choose(x: Operand) -> _Lanes:
        lanes = host().vector_bytes // x.unit
        return _Lanes(
            x.dtype, lanes * next((k for k in (4, 2) if x.shape[-1] % (k * lanes) == 0), 1)
        )

    def sweep(self, cols: Reg, body: Callable[[_Vector], None]) -> None:
        f, whole = cols.f, cols & -self.count
        with f.loop(0, whole, self.count) as col:
            body(_Vector(self, col, None))
        with f.when(whole < cols):
            body(_Vector(self, whole, f.first_lanes(cols - whole, self.count)))


class _Vector:
    """The same channels of any pixel."""

    def __init__(self, lanes: _Lanes, col: Reg, mask: Reg | None) -> None:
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
        type_ = ir.vector(self.lanes, memory_type(dtype))
        return self.f.load(type_, pixel, self.col * dtype.itemsize, self.mask)

    def store(self, value: Reg, pixel: Reg, dtype: DType | None = None) -> None:
        size = (self.dtype if dtype is None else dtype).itemsize
        self.f.store(value, pixel, self.col * size, self.mask)

    def add(self, total: Reg, value: Reg, factor: Reg | None = None) -> Reg:
        if factor is None:
            return self.emit.apply(operator.add, self.dtype, total, value)
        return self.emit.apply(scalar.fma, self.dtype, value, factor, total)

    def number(self, tap: Reg, dtype: DType) -> Reg:
        return self.f.splat(self.f.convert("trunc", tap, memory_type(dtype)), self.lanes)


@contextmanager
def _taps(table: Table, row: Reg, *, backward: bool = False) -> Iterator[tuple[Reg, Reg]]:
    """Loop over the taps of a position that are not padding. Gives each one's number and pixel."""
    f, count = table.f, table.taps >> 3
    with f.loop(0, count) as k:
        tap = count - 1 - k if backward else k
        pixel = row[tap]
        with f.when(pixel.differs(0)):
            yield tap, pixel


def _generate_window(
    kind: Kind, spreads: bool, lanes: _Lanes, second_dtype: DType, name: str, target: Target
) -> list[Function]:
    """Gather the taps into each position. Or spread it over them, for a tile of one whole image."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, own, second, memory, first, image = (pointers[k] for k in range(6))
    second_stride, pixel_stride, positions = (parameters[k] for k in range(3))
    table = Table(parameters + 3 * ir.WORD, memory, source, own)

    def each_position(row: Reg, numbers: Reg, v: _Vector) -> None:
        def added(total: Reg, value: Reg, tap: Reg) -> Reg:
            if kind is Kind.CHOSEN:
                is_chosen = v.load(numbers, second_dtype).equals(v.number(tap, second_dtype))
                value = f.select(is_chosen, value, v.constant(0))
            weighted = kind is Kind.WEIGHTED
            return v.add(total, value, v.load(second + tap * second_stride) if weighted else None)

        if spreads:
            value = v.load(table.own(row))
            with _taps(table, row) as (tap, pixel):
                v.store(added(v.load(pixel), value, tap), pixel)
            return
        result = Cell(v.constant(-math.inf if kind is Kind.MAX else 0))
        if kind is Kind.MAX:
            chosen = Cell(v.constant(0, second_dtype))
            with _taps(table, row, backward=True) as (tap, pixel):
                value = v.load(pixel)
                wins = v.emit.apply(lambda a, b: (a >= b) | (a != a), v.dtype, value, result.get())
                result.set(f.select(wins, value, result.get()))
                chosen.set(f.select(wins, v.number(tap, second_dtype), chosen.get()))
            v.store(chosen.get(), numbers, second_dtype)
        else:
            with _taps(table, row) as (tap, pixel):
                result.set(added(result.get(), v.load(pixel), tap))
        v.store(result.get(), table.own(row))

    if spreads:
        with f.loop(0, rows) as i:
            lanes.sweep(cols, lambda v: v.store(v.constant(0), image + i * pixel_stride))
    with table.blocks(first, first + (positions if spreads else rows)) as (top, count):
        with f.loop(0, count) as i:
            row, numbers = memory + i * table.width, second + (top + i) * second_stride
            lanes.sweep(cols, functools.partial(each_position, row, numbers))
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
    second = own if second is None else laid_out(second, steps, dense=True)
    (batch, *_, channels), lanes = own.shape, _Lanes.choose(own)
    positions, pixels = math.prod(window.target), math.prod(window.source)
    nanoseconds = math.prod(own.shape) * (window.count + 2) * _NANOSECONDS_PER_TAP
    if spreads:  # windows overlap, so one thread has to do all the pixels of an image
        step = Step([batch], pixels, channels, pixels, channels, False)
        tiling.share(step, nanoseconds, rows_by=0, cols_by=max(64, lanes.count))
        first, image = (
            counter(positions, 0, 0),
            moving(source, source.strides[0], 0, step.tile_cols),
        )
    else:
        rows = batch * positions
        step = Step([1], rows, channels, min(rows, windows.BLOCK), channels, False)
        tiling.share(step, nanoseconds, cols_by=0)
        first = image = counter(0, step.tile_rows, 0)
    pointers = [moving(x, 0, 0, step.tile_cols) for x in (source, own, second)]
    pointers += [scratch(windows.BLOCK * windows.row_bytes(window.count), step), first, image]
    parameters = [channels * second.unit, channels * own.unit, positions]
    variant = kind, spreads, lanes, second.dtype
    function = jit.address(f"window {variant}", functools.partial(_generate_window, *variant))
    step.calls.append(Call(function, pointers, parameters + windows.forward(source, own, window)))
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


def _generate_weights(lanes: _Lanes, name: str, target: Target) -> list[Function]:
    f = Function(name, 4)
    pointers, parameters, _, cols = f.args
    source, seeds, out, memory, first = (pointers[k] for k in range(5))
    total, part, tap_stride = (parameters[k] for k in range(3))
    table = Table(parameters + 3 * ir.WORD, memory, source, seeds)
    with table.blocks(first, f.min(first + part, total)) as (_, count):

        def each_tap(v: _Vector) -> None:
            with f.loop(0, table.taps >> 3) as tap:
                result, weights = Cell(v.constant(0)), out + tap * tap_stride
                with f.loop(memory, memory + count * table.width, table.width) as row:
                    with f.when(row[tap].differs(0)):
                        result.set(v.add(result.get(), v.load(row[tap]), v.load(table.own(row))))
                v.store(v.add(v.load(weights), result.get()), weights)

        lanes.sweep(cols, each_tap)
    return [f]


def weight_gradient(x: Operand, y: Operand, out: Operand, window: Window) -> list[Step]:
    """Steps for the gradient of a depthwise convolution's weight."""
    steps: list[Step] = []
    x, y, lanes = laid_out(x, steps), laid_out(y, steps), _Lanes.choose(out)
    positions, channels = math.prod(y.shape[:-1]), y.shape[-1]
    parts = windows.parts_for(positions, positions * channels * window.count * _NANOSECONDS_PER_TAP)
    part = -(-positions // parts)
    sums, after = windows.partial_sums(out, parts)
    step = Step([parts], 1, channels, 1, channels, parts > 1)
    pointers = [moving(x, 0, 0, 0), moving(y, 0, 0, 0), moving(sums, sums.strides[0], 0, 0)]
    pointers += [
        scratch(windows.BLOCK * windows.row_bytes(window.count), step),
        counter(part, 0, 0),
    ]
    function = jit.address(f"depthwise weight {lanes}", functools.partial(_generate_weights, lanes))
    parameters = [positions, part, channels * out.unit, *windows.forward(x, y, window)]
    step.calls.append(Call(function, pointers, parameters))
    return [*steps, *windows.zeroed(sums), step, *after]


def _generate_rows(adds: bool, lanes: _Lanes, name: str, target: Target) -> list[Function]:
    """Copy rows out of a table, or add them to it. A row that does not exist is skipped."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    table, values, numbers = (pointers[k] for k in range(3))
    count, table_stride, value_stride = (parameters[k] for k in range(3))
    with f.loop(0, rows) as i, f.when((numbers[i] >= 0) & (numbers[i] < count)):
        entry, value = table + numbers[i] * table_stride, values + i * value_stride
        if adds:
            lanes.sweep(cols, lambda v: v.store(v.add(v.load(entry), v.load(value)), entry))
        else:
            lanes.sweep(cols, lambda v: v.store(v.load(entry), value))
    return [f]


def move_rows(table: Operand, values: Operand, rows: Operand, *, adds: bool) -> list[Step]:
    """Steps for `values = table[rows]`, or for adding `values` to those rows of a zero table."""
    steps = windows.zeroed(table) if adds else []
    table, values, rows = (laid_out(x, steps) for x in (table, values, rows))
    (count, width), lanes = values.shape, _Lanes.choose(values)
    step = Step([], count, width, count, width, False)
    # Rows may repeat, so threads that add share the columns instead.
    tiling.share(step, 2 * count * width * _NANOSECONDS_PER_TAP, rows_by=int(not adds))
    pointers = [
        table.pointer([0, 1], step), values.pointer([values.strides[0], 1], step),
        rows.pointer([1, 0], step),
    ]  # fmt: skip
    function = jit.address(f"rows {adds} {lanes}", functools.partial(_generate_rows, adds, lanes))
    strides = [x.strides[0] * x.unit for x in (table, values)]
    step.calls.append(Call(function, pointers, [table.shape[0], *strides]))
    return [*steps, step]
