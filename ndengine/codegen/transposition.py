"""Copy between arrays that are contiguous along different axes, a square of registers at a time."""

from __future__ import annotations

import functools
import math

from ndengine.codegen import gemm, ir, jit, tiling
from ndengine.codegen.ir import Function, Reg
from ndengine.codegen.runtime import Call, Step
from ndengine.codegen.target import Target
from ndengine.codegen.tiling import COUNTER, Operand

_TILE = 64
_NANOSECONDS_PER_ELEMENT = 0.1


def generate(item: int, name: str, target: Target) -> list[Function]:
    """Define the tile function. The source is contiguous down columns, and the copy along rows."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, copy, by_col, by_row = pointers[0], pointers[1], parameters[0], parameters[1]
    lanes = target.vector_bytes // item
    type_ = ir.vector(lanes, "float" if item == 4 else "double")

    def square(i: Reg, j: Reg, *, ragged: bool) -> None:
        down, along = (f.first_lanes(n, lanes) if ragged else None for n in (rows - i, cols - j))
        start, corner = source + i * item + j * by_col, copy + j * item + i * by_row
        # Past the edge, the last column is read again; those lanes are never stored.
        columns = [f.min(cols - 1 - j, k) if ragged else k for k in range(lanes)]
        loaded = [f.load(type_, start, by_col * k, down) for k in columns]
        for k, row in enumerate(gemm.transposed(f, loaded)):
            if ragged:
                with f.when(i + k < rows):
                    f.store(row, corner, by_row * k, along)
            else:
                f.store(row, corner, by_row * k)

    with f.loop(0, rows, lanes) as i, f.loop(0, cols, lanes) as j:
        room = f.min(rows - i, cols - j)
        with f.when(room >= lanes):
            square(i, j, ragged=False)
        with f.when(room < lanes):
            square(i, j, ragged=True)
    return [f]


def steps(source: Operand, destination: Operand) -> list[Step] | None:
    """Steps for the copy, or None if it is no transposition that this module is good at."""
    shape, dtype = destination.shape, destination.dtype
    if source.dtype != dtype or dtype.itemsize not in (4, 8) or source.memory is COUNTER:
        return None
    axes: list[tuple[int, int, int]] = []
    moves = zip(shape, source.spread(shape), destination.strides, strict=True)
    for size, read, write in sorted((m for m in moves if m[0] != 1), key=lambda m: -m[2]):
        if axes and axes[-1][1:] == (size * read, size * write):
            size *= axes.pop()[0]
        axes.append((size, read, write))
    rows = next((axis for axis in axes[:-1] if axis[1] == 1), None)
    if rows is None or 0 in shape or (cols := axes[-1])[2] != 1 or min(rows[0], cols[0]) < 3:
        return None
    sizes, reads, writes = zip(
        *(axis for axis in axes[:-1] if axis is not rows), rows, cols, strict=True
    )
    # A thin tile is made longer, so that there is as much work in it.
    tile_rows, tile_cols = (_TILE * max(1, _TILE // other[0]) for other in (cols, rows))
    step = Step(sizes[:-2], rows[0], cols[0], tile_rows, tile_cols, False)
    tiling.share(step, math.prod(shape) * _NANOSECONDS_PER_ELEMENT, rows_by=0, cols_by=0)
    function = jit.address(
        f"transpose {dtype.itemsize}", functools.partial(generate, dtype.itemsize)
    )
    pointers = [source.pointer(reads, step), destination.pointer(writes, step)]
    step.calls.append(Call(function, pointers, [cols[1] * source.unit, rows[2] * source.unit]))
    return [step]


def copy(source: Operand, destination: Operand) -> list[Step]:
    """`tiling.copy`, but quicker for a transposition."""
    return steps(source, destination) or tiling.copy(source, destination)
