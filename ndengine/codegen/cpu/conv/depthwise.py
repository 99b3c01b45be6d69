"""Kernels for depthwise convolution, and for any other sum of shifted images.

Vectors run along the channels, and the taps are unrolled. A few vectors of channels go through a
block of positions at a time, so their weights, or their sums, stay in registers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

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
from ndengine.storage.spec import Shape

#: Registers that are not free to hold weights or sums.
_SPARE = 5


def _lanes_for(x: Operand, taps: int) -> Lanes:
    return Lanes.choose(x, (host().registers - _SPARE) // max(1, taps))


def _generate_sum(
    taps: int, weighted: bool, lanes: Lanes, finish: Finish | None, name: str, target: Target
) -> list[Function]:
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, own, weights, memory, zeros, first = (pointers[k] for k in range(6))
    table = Table(parameters + taps * builder.WORD, memory, source, own, zeros)
    direct.zero(f, zeros, cols * lanes.dtype.itemsize)
    table.fill(first, rows)

    def each_vector(v: Vector) -> None:
        def factor(tap: int) -> Reg | None:
            return v.load(weights + parameters[tap]) if weighted else None

        held = list(map(factor, range(taps))) if taps + _SPARE <= target.registers else None
        finished = finish and finish.at(pointers + 6 * builder.WORD, v.lanes, v.col, v.mask)
        with f.loop(memory, memory + rows * table.width, table.width) as row:
            total = v.constant(0)
            for tap in range(taps):
                total = v.add(total, v.load(row[tap]), held[tap] if held else factor(tap))
            v.store(finished(total) if finished else total, row[taps])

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
    positions, channels = math.prod(out.shape[:-1]), out.shape[-1]
    step = Step([1], positions, channels, min(positions, windows.BLOCK), channels, False)
    visited = positions * (channels + 24) * (len(shifts) + 2)  # each tap also has its address
    tiling.share(step, visited * NANOSECONDS_PER_TAP, cols_by=0)
    extras = list(finish.operands.values()) if finish else []
    pointers = [moving(x, 0, 0, 0) for x in (source, out, weights or out)]
    pointers += [
        scratch(windows.BLOCK * windows.row_bytes(len(shifts)), step),
        scratch(channels * out.unit, step),
        counter(0, step.tile_rows, 0),
        *(moving(x, 0, 0, 0) for x in extras),
    ]
    starts = [tap * tap_step for tap in shifts]
    parameters = [tap * channels * out.unit for tap in shifts]
    parameters += windows.describe(source, out, stride, list(shifts.values()), starts)
    lanes = _lanes_for(out, len(shifts) * (weights is not None) + len(extras))
    variant = len(shifts), weights is not None, lanes, finish
    function = jit.address(f"depthwise {variant}", functools.partial(_generate_sum, *variant))
    step.calls.append(TileCall(function, pointers, parameters))
    return step


def _generate_weights(taps: int, lanes: Lanes, name: str, target: Target) -> list[Function]:
    f = Function(name, 4)
    pointers, parameters, _, cols = f.args
    source, seeds, out, memory, zeros, first = (pointers[k] for k in range(6))
    total, part, tap_stride = (parameters[k] for k in range(3))
    table = Table(parameters + 3 * builder.WORD, memory, source, seeds, zeros)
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


def weight_gradient(x: Operand, y: Operand, out: Operand, window: Window) -> list[Step]:
    """Steps for the gradient of a depthwise convolution's weight."""
    steps: list[Step] = []
    x, y = laid_out(x, steps), laid_out(y, steps)
    positions, channels = math.prod(y.shape[:-1]), y.shape[-1]
    parts = windows.parts_for(positions, positions * channels * window.count * NANOSECONDS_PER_TAP)
    part = -(-positions // parts)
    sums, after = windows.partial_sums(out, parts)
    step = Step([parts], 1, channels, 1, channels, parts > 1)
    shifts: Sequence[Shape] = list(map(window.shift, window.taps()))
    at_once = -(-len(shifts) // -(-len(shifts) // (host().registers - _SPARE)))
    for start in range(0, len(shifts), at_once):
        some, own = shifts[start : start + at_once], sums.window((), (), start * channels)
        pointers = [moving(x, 0, 0, 0), moving(y, 0, 0, 0), moving(own, sums.strides[0], 0, 0)]
        pointers += [
            scratch(windows.BLOCK * windows.row_bytes(len(some)), step),
            scratch(channels * out.unit, step),
            counter(part, 0, 0),
        ]
        variant = len(some), _lanes_for(out, len(some))
        generate = functools.partial(_generate_weights, *variant)
        parameters = [positions, part, channels * out.unit]
        parameters += windows.describe(x, y, window.stride, some)
        function = jit.address(f"depthwise weight {variant}", generate)
        step.calls.append(TileCall(function, pointers, parameters))
    return [*steps, *windows.zeroed(sums), step, *after]
