"""Kernels for depthwise convolution, and for any other sum of shifted images.

Vectors run along the channels, and a few taps are unrolled. Some vectors of channels go through
a block of positions at a time, so their weights, or their sums, stay in registers.
"""

from __future__ import annotations

import functools
import math

from ndengine.codegen.cpu import tiling, windows
from ndengine.codegen.cpu.conv import direct
from ndengine.codegen.cpu.epilogue import Finish
from ndengine.codegen.cpu.pooling import NANOSECONDS_PER_TAP, Lanes, Vector
from ndengine.codegen.cpu.runtime import Step, TileCall
from ndengine.codegen.cpu.tiling import Operand
from ndengine.codegen.cpu.windows import Table, Window, counter, laid_out, moving, scratch
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.target import Target, host
from ndengine.storage.dims import below, least
from ndengine.storage.spec import Shape

#: Registers that are not free to hold weights or sums.
_SPARE = 5


def _lanes_for(x: Operand, taps: int) -> Lanes:
    return Lanes.choose(x, (host().registers - _SPARE) // max(1, taps))


def _generate_sum(
    taps: int | None, weighted: bool, lanes: Lanes, finish: Finish | None, name: str, target: Target
) -> list[Function]:
    """`taps` is None for more than are worth unrolling."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, own, weights, memory, zeros, first = (pointers[k] for k in range(6))
    count, offsets = parameters[0] if taps is None else taps, parameters + builder.WORD
    table = Table(offsets + count * builder.WORD, memory, source, own, zeros)
    direct.zero(f, zeros, cols * lanes.dtype.itemsize)
    table.fill(first, rows)

    def each_vector(v: Vector) -> None:
        def factor(tap: Reg | int) -> Reg | None:
            return v.load(weights + offsets[tap]) if weighted else None

        fits = taps is not None and taps + _SPARE <= target.registers
        held = list(map(factor, range(taps or 0))) if fits else None
        finished = finish and finish.at(pointers + 6 * builder.WORD, v.lanes, v.col, v.mask)
        with f.loop(memory, memory + rows * table.width, table.width) as row:
            total = Cell(v.constant(0))
            for tap in range(taps or 0):
                total.set(v.add(total.get(), v.load(row[tap]), held[tap] if held else factor(tap)))
            if taps is None:
                with f.loop(0, count) as k:
                    total.set(v.add(total.get(), v.load(row[k]), factor(k)))
            v.store(finished(total.get()) if finished else total.get(), row[count])

    lanes.sweep(cols, each_vector)
    return [f]


def summing(
    source: Operand,
    weights: Operand | None,
    out: Operand,
    stride: Shape,
    shifts: dict[int, Shape],
    tap_step: int = 0,
    finish: Finish | None = None,
) -> Step:
    """Each pixel of `out` sums the taps in `shifts`, which are keyed by their row of the weights.

    A tap reads the channels of `source` that start at its number times `tap_step`.
    """
    positions, channels = math.prod(out.shape[:-1]), int(out.shape[-1])
    step = Step([1], positions, channels, least(positions, windows.BLOCK), channels, False)
    visited = positions * (channels + 24) * (len(shifts) + 2)  # each tap also has its address
    tiling.share(step, visited * NANOSECONDS_PER_TAP, cols_by=0)
    extras = list(finish.operands.values()) if finish else []
    pointers = [moving(x, 0, 0, 0) for x in (source, out, weights or out)]
    pointers += [
        windows.block_scratch(positions, len(shifts), step),
        scratch(channels * out.unit, step),
        counter(0, step.tile_rows, 0),
        *(moving(x, 0, 0, 0) for x in extras),
    ]
    starts = [tap * tap_step for tap in shifts]
    parameters = [len(shifts), *(tap * channels * out.unit for tap in shifts)]
    parameters += windows.describe(source, out, stride, list(shifts.values()), starts)
    lanes = _lanes_for(out, len(shifts) * (weights is not None) + len(extras))
    unrolled = len(shifts) if len(shifts) <= windows.MANY_TAPS else None
    variant = unrolled, weights is not None, lanes, finish
    function = jit.address(f"depthwise {variant}", functools.partial(_generate_sum, *variant))
    step.calls.append(TileCall(function, pointers, parameters))
    return step


def _generate_weights(taps: int, lanes: Lanes, name: str, target: Target) -> list[Function]:
    """Some of the taps. `_generate_each_walk` calls it."""
    f = Function(name, 5)
    pointers, parameters, walk, out, cols = f.args
    source, seeds, _, memory, zeros, first = (pointers[k] for k in range(6))
    total, part, tap_stride = (parameters[k] for k in range(3))
    table = Table(walk, memory, source, seeds, zeros)
    direct.zero(f, zeros, cols * lanes.dtype.itemsize)
    with table.blocks(first, f.min(first + part, total)) as (_, count):

        def each_vector(v: Vector) -> None:
            sums = [Cell(v.constant(0)) for _ in range(taps)]
            with f.loop(memory, memory + count * table.width, table.width) as row:
                seed = v.load(row[taps])
                for tap, cell in enumerate(sums):
                    cell.set(v.add(cell.get(), v.load(row[tap]), seed))
            for tap, cell in enumerate(sums):
                v.store(v.add(v.load(out + tap_stride * tap), cell.get()), out + tap_stride * tap)

        lanes.sweep(cols, each_vector)
    return [f]


def _generate_each_walk(name: str, target: Target) -> list[Function]:
    """The tile function for the weight's gradient. Each run of taps has a function and a walk."""
    f = Function(name, 4)
    pointers, parameters, _, cols = f.args
    cursor, out = Cell(parameters + 4 * builder.WORD), Cell(pointers[2])
    with f.loop(0, parameters[3]):
        function, words, taps = (cursor.get()[k] for k in range(3))
        walk = cursor.get() + 3 * builder.WORD
        f.call("i64", function, pointers, parameters, walk, out.get(), cols)
        cursor.set(walk + words * builder.WORD)
        out.set(out.get() + taps * parameters[2])
    return [f]


def weight_gradient(x: Operand, y: Operand, out: Operand, window: Window) -> list[Step]:
    """Steps for the gradient of a depthwise convolution's weight."""
    steps: list[Step] = []
    x, y = laid_out(x, steps), laid_out(y, steps)
    positions, channels = math.prod(y.shape[:-1]), y.shape[-1]
    parts = windows.parts_for(positions, positions * channels * window.count * NANOSECONDS_PER_TAP)
    part = -(-positions // parts)
    sums, after = windows.partial_sums(out, parts)
    step, shifts = Step([parts], 1, channels, 1, channels, below(1, parts)), window.shifts()
    at_once = -(-len(shifts) // -(-len(shifts) // (host().registers - _SPARE)))

    @functools.cache
    def function_for(taps: int) -> int:
        variant = taps, _lanes_for(out, taps)
        generate = functools.partial(_generate_weights, *variant)
        return jit.address(f"depthwise weight {variant}", generate)

    starts = range(0, len(shifts), at_once)
    parameters = [positions, part, channels * out.unit, len(starts)]
    for some in (shifts[start : start + at_once] for start in starts):
        walk = windows.describe(x, y, window.stride, some)
        parameters += [function_for(len(some)), len(walk), len(some), *walk]
    pointers = [moving(x, 0, 0, 0), moving(y, 0, 0, 0), moving(sums, sums.strides[0], 0, 0)]
    pointers += [
        windows.block_scratch(positions, at_once, step),
        scratch(channels * out.unit, step),
        counter(part, 0, 0),
    ]
    step.calls.append(TileCall(jit.address("each walk", _generate_each_walk), pointers, parameters))
    return [*steps, *windows.zeroed(sums), step, *after]
