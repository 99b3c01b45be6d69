"""Tile functions for convolution, on the register tile of the matrix product.

Where `gemm` steps along rows of A, these look the addresses up in the table of `windows`. A tile is
at most one panel wide. For the output or the image's gradient, its rows are positions, and it sums
over taps and channels. For the weight's gradient, its rows are taps and channels, and it sums over
positions. Addresses and strides are in bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ndengine.codegen.cpu import gemm
from ndengine.codegen.cpu.epilogue import Finish
from ndengine.codegen.cpu.windows import Table
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import memory_type
from ndengine.codegen.target import Target
from ndengine.storage.dims import varies


class _Sums:
    """A register tile of sums of products."""

    def __init__(self, f: Function, shape: gemm.Shape, ragged: bool, cols: Reg) -> None:
        self.f, self.shape = f, shape
        last = f.first_lanes(cols - (shape.panel - shape.lanes), shape.lanes) if ragged else None
        size = shape.lanes * shape.dtype.itemsize
        self.columns = [
            (j * size, last if j == shape.vectors - 1 else None) for j in range(shape.vectors)
        ]
        zero = Reg(f, shape.type, "zeroinitializer")
        self.cells = [[Cell(zero) for _ in self.columns] for _ in range(shape.rows)]

    def include(self, factors: Sequence[tuple[Reg, Reg | int]], line: Reg) -> None:
        """Add the outer product of some scalars, each at an address and offset, with a line."""
        f, shape = self.f, self.shape
        vectors = [f.load(shape.type, line, *column) for column in self.columns]
        for place, cells in zip(factors, self.cells, strict=True):
            factor = f.splat(f.load(memory_type(shape.dtype), *place), shape.lanes)
            for vector, cell in zip(vectors, cells, strict=True):
                cell.set(
                    f.call(
                        shape.type,
                        f"llvm.fma.{builder.mangle(shape.type)}",
                        factor,
                        vector,
                        cell.get(),
                    )
                )

    def add_memory(self, rows: Sequence[Reg]) -> None:
        for row, cells in zip(rows, self.cells, strict=True):
            for column, cell in zip(self.columns, cells, strict=True):
                old = self.f.load(self.shape.type, row, *column)
                cell.set(self.f.op(old.type, f"fadd {old}, {cell.get().name}"))

    def finish(self, finish: Finish, pointers: Reg) -> None:
        for j, (_, mask) in enumerate(self.columns):
            finished = finish.at(pointers, self.shape.lanes, j * self.shape.lanes, mask)
            for cells in self.cells:
                cells[j].set(finished(cells[j].get()))

    def store(self, rows: Sequence[Reg]) -> None:
        for row, cells in zip(rows, self.cells, strict=True):
            for column, cell in zip(self.columns, cells, strict=True):
                self.f.store(cell.get(), row, *column)


def generate_pixels(
    shape: gemm.Shape, ragged: bool, finish: Finish | None, name: str, target: Target
) -> list[Function]:
    """Define the sum for a few positions, over the channels from byte `start` to byte `stop`."""
    f = Function(name, 10)
    table, width, taps, weights, tap_offsets, channel_stride, start, stop, cols, extras = f.args
    sums = _Sums(f, shape, ragged, cols)
    rows = [table + width * i for i in range(shape.rows)]
    with f.loop(0, taps, builder.WORD) as tap:
        pixels = [f.pointer(f.load("i64", row, tap)) for row in rows]
        line = Cell(f.pointer(weights, f.load("i64", tap_offsets, tap)))
        with f.loop(start, stop, shape.dtype.itemsize) as channel:
            sums.include([(pixel, channel) for pixel in pixels], line.get())
            line.set(f.pointer(line.get(), channel_stride))
    results = [f.load("i64", row, taps) for row in rows]
    with f.when(start.differs(0)):
        sums.add_memory(results)
    if finish:
        sums.finish(finish, extras)
    sums.store(results)
    return [f]


def zero(f: Function, address: Reg, nbytes: Reg) -> None:
    """Clear some scratch, rounded up to 32 bytes."""
    with f.loop(0, nbytes, 32) as offset:
        f.store(f.value(0, builder.vector(4, "i64")), address, offset)


def _choose(f: Function, functions: Reg, *edges: Reg) -> Reg:
    """The entry of a list of functions that `_variants` made, by which edges the tile is at."""
    index = f.value(0)
    for edge in edges:
        index = index * 2 + f.convert("zext", edge, "i64")
    return functions[index]


class TapSums:
    """Sums over taps and channels. Its parameters are `WORDS` words, then each tap's offset."""

    WORDS = 11

    def __init__(self, parameters: Reg) -> None:
        self._parameters = parameters
        self.depth, self.height, self.panel, self.taps = (parameters[k] for k in (0, 4, 5, 6))

    def run(self, table: Reg, width: Reg, weights: Reg, rows: Reg, cols: Reg, extras: Reg) -> None:
        """Compute one panel of the pixels in a table, whose rows are `width` bytes apart."""
        f, p = table.f, self._parameters
        chunk, chunk_stride, channel_stride = (p[k] for k in (1, 2, 3))
        functions, tap_offsets = p + 7 * builder.WORD, p + self.WORDS * builder.WORD
        block = Cell(weights)
        with f.loop(0, self.depth, chunk) as start:
            stop = f.min(start + chunk, self.depth)
            with f.loop(0, rows, self.height) as i:
                f.call(
                    "i64", _choose(f, functions, rows - i < self.height, cols < self.panel),
                    table + i * width, width, self.taps * builder.WORD,
                    block.get(), tap_offsets, channel_stride, start, stop, cols, extras,
                )  # fmt: skip
            block.set(block.get() + chunk_stride)


def generate_image_tile(name: str, target: Target) -> list[Function]:
    """Define the tile function for the output, or for the image's gradient."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, out, weights, memory, zeros, first = (pointers[k] for k in range(6))
    sums = TapSums(parameters)
    table = Table(parameters + (sums.taps + sums.WORDS) * builder.WORD, memory, source, out, zeros)
    zero(f, zeros, sums.depth)
    table.fill(first, rows)
    table.pad(rows, sums.height)
    sums.run(memory, table.width, weights, rows, cols, pointers + 6 * builder.WORD)
    return [f]


def generate_taps(
    channels: int, shape: gemm.Shape, ragged: bool, name: str, target: Target
) -> list[Function]:
    """Define the sum for some channels from byte `start`. Several taps imply all their channels."""
    f = Function(name, 9)
    entries, width, end, start, lines, line_stride, out, out_stride, cols = f.args
    sums, line = _Sums(f, shape, ragged, cols), Cell(f.pointer(lines))
    with f.loop(entries, end, width) as entry:
        pixels = [f.pointer(entry[tap], start) for tap in range(shape.rows // channels)]
        offsets = [k * shape.dtype.itemsize for k in range(channels)]
        sums.include([(pixel, offset) for pixel in pixels for offset in offsets], line.get())
        line.set(f.pointer(line.get(), line_stride))
    results = [out + out_stride * i for i in range(shape.rows)]
    sums.add_memory(results)
    sums.store(results)
    return [f]


def generate_weight_tile(name: str, target: Target) -> list[Function]:
    """Define the tile function for the weight's gradient. It adds to its output."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, seeds, out, memory, zeros, packed, first = (pointers[k] for k in range(7))
    (
        total, part, item, height, tap_group, panel, pack, seed_stride, tap_stride, row_stride,
    ) = (parameters[k] for k in range(10))  # fmt: skip
    functions = parameters + 10 * builder.WORD
    table = Table(parameters + 14 * builder.WORD, memory, source, seeds, zeros)
    taps = table.taps >> 3
    zero(f, zeros, rows * item)
    with table.blocks(first, f.min(first + part, total)) as (top, count):
        f.call(
            "i64", pack, seeds + top * seed_stride, seed_stride, packed, panel * item, count, cols
        )
        with f.loop(0, rows, height) as i, f.loop(0, taps, tap_group) as tap:
            short = (rows - i < height) | (taps - tap < tap_group)
            f.call(
                "i64", _choose(f, functions, short, cols < panel),
                memory + tap * builder.WORD, table.width, memory + count * table.width, i * item,
                packed, panel * item, out + tap * tap_stride + i * row_stride, row_stride, cols,
            )  # fmt: skip
    return [f]


def _variants(
    shape: gemm.Shape, rows: int, cols: int, address: Callable[[gemm.Shape, bool], int]
) -> list[int]:
    """The functions for whole tiles and for those at the edges; 0 for any that is not needed."""
    heights = shape.rows * (rows >= shape.rows), rows % shape.rows
    widths = shape.panel * (cols >= shape.panel), cols % shape.panel
    return [
        address(
            replace(shape, rows=height, vectors=-(-width // shape.lanes)), width % shape.lanes > 0
        )
        if height and width
        else 0
        for height in heights
        for width in widths
    ]


def pixel_functions(
    shape: gemm.Shape, positions: int, cols: int, finish: Finish | None
) -> list[int]:
    """What the image's tile function calls.

    If the positions vary, a whole register tile serves at the edge too: the table is padded for it.
    """

    def address(tile: gemm.Shape, ragged: bool) -> int:
        variant = tile, ragged, finish
        return jit.address(f"pixels {variant}", functools.partial(generate_pixels, *variant))

    if varies(positions):
        return _variants(shape, shape.rows, cols, address)[:2] * 2
    return _variants(shape, int(positions), cols, address)


def tap_functions(shape: gemm.Shape, taps: int, channels: int, cols: int) -> list[int]:
    """What the weight's tile function calls. A tile has several taps if all their channels fit."""
    group = max(1, shape.rows // channels)

    def address(tile: gemm.Shape, ragged: bool) -> int:
        run = channels if group > 1 else tile.rows
        generate = functools.partial(generate_taps, run, tile, ragged)
        return jit.address(f"taps {run} {tile} {ragged}", generate)

    if group > 1:
        return _variants(replace(shape, rows=group * channels), taps * channels, cols, address)
    return _variants(shape, channels, cols, address)
