"""Find the results of Winograd's method that its rounding may have spoilt.

The method adds up terms from the whole of a patch, and those from outside a result's own window
cancel. So its rounding error follows the *bulk* of the patch, the sum of the magnitudes of the
terms, and not the window. A result that is *faint*, far below what that bulk usually gives, may be
mostly error: a no-data value lies beside its window, or the window is all zeros.

Any one result is faint now and then by chance, and is then as accurate as the direct sum. So the
checks look at groups of results that a cause in the data would make faint together.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ndengine.codegen import scalar
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import Emitter
from ndengine.codegen.scalar import Expr
from ndengine.codegen.target import Target
from ndengine.storage.dtypes import FLOAT32, INT32

#: The mean magnitude of a result over its bulk, for each size of patch, on random data.
_USUAL = {2: 1 / 9, 4: 1 / 80}
#: Below this part of its bulk, a result cannot be told from zero.
_NOISE = {2: 2.0**-22, 4: 2.0**-23}
#: How far below the usual size the results of a pixel, or one of a weight's gradient, are faint.
_FAINT_PIXEL, _FAINT_WEIGHT = 5, 16
#: The bits of a float grow by this much when it doubles.
_OCTAVE = 1 << 23
#: In octaves below faint: the most that one result counts, and what a group needs beyond chance.
_DEEPEST, _MARGIN = 12, 24
#: How many octaves the largest value of a channel may be above its typical one, with no suspicion.
_ORDINARY_RANGE = 6
TAPS, SURVEY_ROWS = 9, 4
#: A row of the direct sum's table: the address of each tap's pixel, then that of the result.
ROW_BYTES = (TAPS + 1) * builder.WORD


class _Row:
    """Walks along a row of floats, a vector at a time."""

    def __init__(self, f: Function, target: Target, cols: Reg, ragged: bool) -> None:
        self.f, self.cols, self.ragged = f, cols, ragged
        self.lanes = target.vector_bytes // FLOAT32.itemsize
        self.type = builder.vector(self.lanes, "float")
        self.zero = Reg(f, self.type, "zeroinitializer")

    @contextmanager
    def vectors(self) -> Iterator[None]:
        item = FLOAT32.itemsize
        with self.f.loop(0, self.cols * item, self.lanes * item) as offset:
            left = self.cols - offset // item
            self._place = offset, self.f.first_lanes(left, self.lanes) if self.ragged else None
            yield

    def load(self, address: Reg) -> Reg:
        return self.f.load(self.type, address, *self._place)

    def store(self, value: Reg, address: Reg) -> None:
        self.f.store(value, address, *self._place)

    def apply(self, function: Callable[..., Expr], *values: Reg) -> Reg:
        return Emitter(self.f, self.lanes).apply(function, FLOAT32, *values)

    def fold(self, cell: Cell, function: Callable[..., Expr], *values: Reg) -> None:
        cell.set(self.apply(function, cell.get(), *values))

    def any(self, test: Callable[..., Expr], *values: Reg) -> Reg:
        mask = self.apply(test, *values)
        return self.f.call("i1", f"llvm.vector.reduce.or.{builder.mangle(mask.type)}", mask)

    def across(self, combine: Callable[..., Expr], value: Reg) -> Reg:
        """Combine the lanes, and give the result in each of them."""
        for bit in range(self.lanes.bit_length() - 1):
            other = self.f.shuffle(value, value, [k ^ 1 << bit for k in range(self.lanes)])
            value = self.apply(combine, value, other)
        return value


def _lower(a: Expr, b: Expr | float) -> Expr:
    """`minimum` in one instruction, for when NaN is looked for elsewhere."""
    return scalar.where(a < b, a, b)


def _higher(a: Expr, b: Expr | float) -> Expr:
    return scalar.where(a > b, a, b)


def _counted(count: Expr, x: Expr) -> Expr:
    return scalar.where(x > 0, count + 1, count)


def generate_pixel_check(m: int, ragged: bool, name: str, target: Target) -> list[Function]:
    """Define the check of one patch of an image, given its rows in the two tables of addresses.

    For each doubtful pixel, it writes a row of the direct sum's table at `end`. It gives the new
    end. Pixels whose address is `spare` lie outside the image.
    """
    f = Function(name, 6)
    bulks, inputs, outputs, spare, cols, end = f.args
    row, cursor = _Row(f, target, cols, ragged), Cell(end)
    total = Cell(row.zero)
    with row.vectors():
        row.fold(total, operator.add, row.load(bulks))
    # This is NaN, which no pixel passes, if the patch has met something that is not finite.
    limit = row.apply(
        lambda most: most * (_USUAL[m] / _FAINT_PIXEL) + (most - most),
        row.across(scalar.maximum, total.get()),
    )
    with f.loop(0, m) as line:
        results = [outputs[line * m + k] for k in range(m)]
        sizes, above_noise = ([Cell(row.zero) for _ in results] for _ in range(2))
        with row.vectors():
            noise = row.apply(lambda bulk: bulk * _NOISE[m], row.load(bulks))
            for result, size, margin in zip(results, sizes, above_noise, strict=True):
                y = row.apply(scalar.abs, row.load(result))
                row.fold(size, operator.add, y)
                row.fold(margin, lambda least, y, noise: _lower(least, y - noise), y, noise)
        for k, (result, size, margin) in enumerate(zip(results, sizes, above_noise, strict=True)):
            faint = row.any(operator.ge, size.get(), limit).equals(0)
            doubtful = faint | row.any(lambda x: x < 0, margin.get())
            with f.when(doubtful & result.differs(spare)):
                corner, entry = line * (m + 2) + k, cursor.get()
                for tap in range(TAPS):
                    entry[tap] = inputs[corner + (tap // 3 * (m + 2) + tap % 3)]
                entry[TAPS] = result
                cursor.set(entry + ROW_BYTES)
    f.give(cursor.get())
    return [f]


def _octaves(x: Expr) -> Expr:
    """About the binary logarithm of the magnitude, counted from that of zero."""
    return scalar.cast(scalar.bitcast(scalar.abs(x), INT32), FLOAT32) * (1 / _OCTAVE)


def generate_survey(m: int, ragged: bool, name: str, target: Target) -> list[Function]:
    """Define `name(planes, row, plane, rows, cols, survey, first, per_image)`, for more patches.

    For each channel, the first row of a survey has the most octaves by which one patch has stood
    out from the others of its image. Whole images may differ by any amount, as their gradients do.
    The other rows are running totals. It reads one plane, which has each pixel in just one patch.
    """
    f = Function(name, 8)
    planes, stride, plane, rows, cols, survey, first, per_image = f.args
    row, inner = _Row(f, target, cols, ragged), planes + plane * (m + 3)
    places, at_first = [survey + stride * k for k in range(SURVEY_ROWS)], first % per_image
    with row.vectors():
        widest, top, total, count = cells = [Cell(row.load(place)) for place in places]
        with f.loop(0 - at_first, rows, per_image) as image:
            start, stop = f.select(image > 0, image, 0), f.min(image + per_image, rows)
            with f.when(image >= 0):
                for cell in top, total, count:
                    cell.set(row.zero)
            with f.loop(start, stop) as patch:
                x = row.apply(_octaves, row.load(inner + patch * stride))
                row.fold(top, _higher, x)
                row.fold(total, operator.add, x)
                row.fold(count, _counted, x)
            row.fold(widest, _higher, row.apply(_range, top.get(), total.get(), count.get()))
        for cell, place in zip(cells, places, strict=True):
            row.store(cell.get(), place)
    return [f]


def _range(top: Expr, total: Expr, count: Expr) -> Expr:
    return top - total / _higher(count, 1)


def _excess(octaves: Expr) -> Expr:
    return _higher(octaves - _ORDINARY_RANGE, 0)


def generate_weight_check(m: int, ragged: bool, name: str, target: Target) -> list[Function]:
    """Define the check of a tile of a weight's gradient, which gives 1 if it is doubtful.

    Results are scored by how faint they are. The groups are the taps of one pair of channels, and
    one tap's row and column. `columns` is room for the scores of those columns.

    Channels that are mostly zero, as after a ReLU, give many results that are truly zero. So a
    result counts as no smaller than the tile's typical one, unless the surveys of its two channels
    show outliers. What cannot be told from zero becomes zero: Adam would take a whole step on it.
    """
    f = Function(name, 10)
    bulks, stride, out, out_row, out_plane, rows, cols, columns, left, right = f.args
    row, doubtful = _Row(f, target, cols, ragged), Cell(f.value(0, "i1"))
    by_tap = [columns + stride * tap for tap in range(TAPS)]

    def doubt_above(score: Reg, count: Reg | int) -> None:
        """A group is doubtful if its results are an octave below faint on average."""
        most = f.splat(f.convert("sitofp", f.value(count) + _MARGIN, "float"), row.lanes)
        doubtful.set(doubtful.get() | row.any(operator.gt, score, most))

    totals, count, spoilt = [Cell(row.zero) for _ in by_tap], Cell(row.zero), Cell(row.zero)
    with f.loop(0, rows) as channel, row.vectors():
        bulk = row.load(bulks + channel * stride)
        row.fold(count, _counted, bulk)
        row.fold(spoilt, lambda total, x: total + (x - x), bulk)
        noise = row.apply(lambda bulk: bulk * _NOISE[m], bulk)
        for tap, total in enumerate(totals):
            value = row.load(out + channel * out_row + out_plane * tap)
            row.fold(total, lambda total, x, noise: total + _size(x, noise), value, noise)
    with f.when(row.any(scalar.isnan, spoilt.get())):
        f.give(1)
    pairs, *sums = (row.across(operator.add, cell.get()) for cell in (count, *totals))
    typical = row.apply(lambda n, *sums: functools.reduce(_lower, sums) / n, pairs, *sums)

    with row.vectors():
        for column in by_tap:
            row.store(row.zero, column)
    with f.loop(0, rows) as channel:
        widest = f.splat(f.load("float", left, channel * FLOAT32.itemsize), row.lanes)
        least = row.apply(lambda typical, x: typical - _excess(x), typical, widest)
        lines, worst_pair = [Cell(row.zero) for _ in by_tap], Cell(row.zero)
        with row.vectors():
            bulk, pair = row.load(bulks + channel * stride), Cell(row.zero)
            faint = row.apply(lambda x: _octaves(x * (_USUAL[m] / _FAINT_WEIGHT)), bulk)
            noise = row.apply(lambda bulk: bulk * _NOISE[m], bulk)
            most = row.apply(
                lambda faint, least, x: _lower(faint - least + _excess(x), _DEEPEST),
                *(faint, least, row.load(right)),
            )
            for tap, (line, column) in enumerate(zip(lines, by_tap, strict=True)):
                value = row.load(place := out + channel * out_row + out_plane * tap)
                score = row.apply(_score, value, faint, most)
                row.fold(line, operator.add, score)
                row.fold(pair, operator.add, score)
                row.store(row.apply(operator.add, row.load(column), score), column)
                row.store(row.apply(_without_noise, value, noise), place)
            row.fold(worst_pair, _higher, pair.get())
        doubt_above(worst_pair.get(), TAPS)
        for line in lines:
            doubt_above(row.across(operator.add, line.get()), cols)
    with row.vectors():
        for column in by_tap:
            doubt_above(row.load(column), rows)
    f.give(f.convert("zext", doubtful.get(), "i64"))
    return [f]


def _size(value: Expr, noise: Expr) -> Expr:
    return _octaves(_higher(scalar.abs(value), noise))


def _score(value: Expr, faint: Expr, most: Expr) -> Expr:
    return _higher(_lower(faint - _octaves(value), most), 0)


def _without_noise(value: Expr, noise: Expr) -> Expr:
    return scalar.where(scalar.abs(value) < noise, 0, value)


def address(generate: Callable[..., list[Function]], m: int, cols: int) -> int:
    """One of these functions, for parts of so many columns."""
    variant = m, cols % 16 > 0
    return jit.address(f"{generate.__name__} {variant}", functools.partial(generate, *variant))
