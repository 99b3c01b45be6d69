"""Tile functions for the matrix product C = A B, in float32 and float64.

The innermost function keeps a few rows of C, a panel of a few vectors wide, in registers, while it
streams a panel of B and broadcasts elements of A. The block function walks a tile with it, copying
operands into contiguous scratch first where their layout or reuse makes that pay. Every element of
C sums its terms in the same order whatever the tiling, so tiles never change the bits.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ndengine.codegen.cpu.runtime import Pointer, TileCall
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import memory_type
from ndengine.codegen.target import Target, host
from ndengine.storage import dims
from ndengine.storage.dtypes import DType

#: How many terms are summed in registers before they are added to C.
DEPTH = 512
#: How many rows of A are copied at once. Every register tile's height divides it.
A_ROWS = 48


class Packing(enum.Enum):
    """How a panel is copied to scratch."""

    NONE = "it is used where it lies"
    COPY = "its rows are contiguous"
    TRANSPOSE = "its columns are contiguous"


@dataclass(frozen=True)
class Shape:
    """The register tile for a dtype and a width of C."""

    dtype: DType
    lanes: int
    vectors: int
    rows: int

    @staticmethod
    def choose(dtype: DType, cols: int, target: Target | None = None) -> Shape:
        """The largest tile that fits the registers and is no wider than needed."""
        target = target or host()
        lanes = target.vector_bytes // dtype.itemsize
        needed = target.registers if dims.varies(cols) else -(-cols // lanes)
        vectors = min(target.registers // 8, needed)
        if vectors == 4 and needed in (5, 6, 9):  # even panels beat wide ones and a thin one
            vectors = 3
        fitting = (target.registers - vectors - 1) // vectors
        return Shape(dtype, lanes, vectors, 8 if fitting >= 8 else 6)

    @property
    def panel(self) -> int:
        """The width in elements."""
        return self.lanes * self.vectors

    @property
    def type(self) -> str:
        """The LLVM type of one vector."""
        return builder.vector(self.lanes, memory_type(self.dtype))


class Fetcher:
    """Some rows of bytes that will be needed soon. Each turn of an inner loop asks for one line.

    So memory is fetched while the multiplying goes on. The state is a few words at `address`.
    """

    def __init__(self, address: Reg) -> None:
        self.address = address

    @staticmethod
    def new(f: Function) -> Fetcher:
        """One that is idle."""
        fetcher = Fetcher(f.stack(5 * builder.WORD))
        fetcher.aim(fetcher.address, 0, 0, 1)
        return fetcher

    def aim(self, start: Reg, length: Reg | int, stride: Reg | int, rows: Reg | int) -> None:
        """Turn to other rows, which are `length` bytes long."""
        for k, word in enumerate((start, 0, length, stride, start + (rows - 1) * stride)):
            self.address[k] = word

    @contextmanager
    def fetching(self) -> Iterator[Callable[[], None]]:
        """Gives a function that writes one turn. At the last row, it stays."""
        f, state = self.address.f, self.address
        row, offset, length, stride, last = (
            Cell(state[0]),
            Cell(state[1]),
            *map(state.__getitem__, (2, 3, 4)),
        )

        def turn() -> None:
            f.prefetch(row.get(), offset.get())
            further = offset.get() + 64
            row.set(f.min(row.get() + f.select(further < length, f.value(0), stride), last))
            offset.set(f.select(further < length, further, 0))

        yield turn
        state[0], state[1] = row.get(), offset.get()


def generate_inner(shape: Shape, ragged: bool, name: str, target: Target) -> list[Function]:
    """Define `name(a, a_row, a_depth, b, b_depth, c, c_row, depth, cols, add, fetcher)`.

    Strides are in bytes.
    """
    f = Function(name, 11)
    a, a_row, a_depth, b, b_depth, c, c_row, depth, cols, add, fetcher = f.args
    size, type_ = shape.lanes * shape.dtype.itemsize, shape.type
    masks: list[Reg | None] = [None] * shape.vectors
    if ragged:
        masks[-1] = f.first_lanes(cols - (shape.panel - shape.lanes), shape.lanes)
    zero = Reg(f, type_, "zeroinitializer")
    sums = [[Cell(zero) for _ in masks] for _ in range(shape.rows)]
    a_rows = [f.pointer(a, a_row * i) for i in range(shape.rows)]
    c_rows = [f.pointer(c, c_row * i) for i in range(shape.rows)]
    with Fetcher(fetcher).fetching() as fetch, f.loop(0, depth) as k:
        if shape.rows * shape.vectors >= 16:  # a smaller tile has no time to spare
            fetch()
        b_here, a_offset = f.pointer(b, k * b_depth), k * a_depth
        b_vectors = [f.load(type_, b_here, j * size, mask) for j, mask in enumerate(masks)]
        for start, row in zip(a_rows, sums, strict=True):
            factor = f.splat(f.load(memory_type(shape.dtype), start, a_offset), shape.lanes)
            for b_vector, total in zip(b_vectors, row, strict=True):
                fma = f"llvm.fma.{builder.mangle(type_)}"
                total.set(f.call(type_, fma, factor, b_vector, total.get()))
    places = [
        (total, start, j * size, masks[j])
        for start, row in zip(c_rows, sums, strict=True)
        for j, total in enumerate(row)
    ]
    with f.when(add.differs(0)):
        for total, start, offset, mask in places:
            held = f.load(type_, start, offset, mask)
            total.set(f.op(type_, f"fadd {total.get()}, {held.name}"))
    for total, start, offset, mask in places:
        f.store(total.get(), start, offset, mask)
    return [f]


def transposed(f: Function, rows: list[Reg]) -> list[Reg]:
    """Transpose a square of vectors. Each round swaps one bit of the row with that of the lane."""
    lanes, bit = len(rows), 1
    while bit < lanes:
        low = [lanes + (j ^ bit) if j & bit else j for j in range(lanes)]
        high = [lanes + j if j & bit else j ^ bit for j in range(lanes)]
        rows = [
            f.shuffle(rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(lanes)
        ]
        bit *= 2
    return rows


def generate_pack(shape: Shape, how: Packing, name: str, target: Target) -> list[Function]:
    """Define `name(source, stride, packed, packed_stride, depth, cols)`.

    It copies a `depth x cols` panel, rounded up to whole vectors, to rows `packed_stride` apart.
    `stride` is the source's stride along the axis that is not contiguous.
    """
    f = Function(name, 6)
    source, stride, packed, packed_stride, depth, cols = f.args
    lanes, item = shape.lanes, shape.dtype.itemsize
    if how is Packing.COPY:
        whole = cols & -lanes
        mask = f.first_lanes(cols - whole, lanes)
        with f.loop(0, depth) as k:
            row, copy = source + k * stride, packed + k * packed_stride
            with f.loop(0, whole * item, lanes * item) as offset:
                f.store(f.load(shape.type, row, offset), copy, offset)
            with f.when(whole < cols):
                f.store(f.load(shape.type, row, whole * item, mask), copy, whole * item)
        return [f]
    with f.loop(0, cols, lanes) as j:
        # Past the edge, the last column is read again; those lanes never reach C.
        columns = [f.pointer(source, f.min(j + i, cols - 1) * stride) for i in range(lanes)]
        with f.loop(0, depth, lanes) as k:
            mask = f.first_lanes(depth - k, lanes)
            square = [f.load(shape.type, column, k * item, mask) for column in columns]
            corner = packed + k * packed_stride + j * item
            for i, row in enumerate(transposed(f, square)):
                f.store(row, corner, packed_stride * i)
    return [f]


def generate_pack_tile(name: str, target: Target) -> list[Function]:
    """Define a tile function that packs its whole tile. `pack_call` makes calls of it."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    f.call("i64", parameters[0], pointers[0], parameters[1], pointers[1], parameters[2], rows, cols)
    return [f]


def pack_call(
    shape: Shape, how: Packing, source: Pointer, stride: int, packed: Pointer, packed_stride: int
) -> TileCall:
    """A call that packs each tile, rounded up to whole vectors both ways; see `generate_pack`."""
    function = jit.address("pack tile", generate_pack_tile)
    return TileCall(function, [source, packed], [pack_address(shape, how), stride, packed_stride])


def generate_block(name: str, target: Target) -> list[Function]:
    """Define the tile function. `block_parameters` lists its parameters."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    a, b, c, a_scratch, b_scratch = (pointers[k] for k in range(5))
    (
        terms, depth_step, item, height, panel, a_row, a_depth, b_depth, b_col, c_row,
        pack_a, a_width, pack_b, b_stride, packed_b_depth, lanes, vectors, packs_a, packs_b,
    ) = (parameters[k] for k in range(19))  # fmt: skip
    inner_functions = parameters + 19 * builder.WORD
    a_packed, b_packed = packs_a.differs(0), packs_b.differs(0)
    fetcher, by_terms = Fetcher.new(f), b_stride.equals(b_depth)

    def fetch_a(k: Reg, top: Reg) -> None:
        count, depth = f.min(rows - top, A_ROWS), f.min(terms - k, depth_step)
        along_rows = a_depth.equals(item)
        fetcher.aim(
            a + top * a_row + k * a_depth, f.select(along_rows, depth, count) * item,
            f.select(along_rows, a_row, a_depth), f.select(along_rows, count, depth),
        )  # fmt: skip

    def fetch_b(k: Reg, j: Reg) -> None:
        width, depth = f.min(cols - j, panel), f.min(terms - k, depth_step)
        fetcher.aim(
            b + k * b_depth + j * b_col, f.select(by_terms, width, depth) * item,
            b_stride, f.select(by_terms, depth, width),
        )  # fmt: skip

    with f.loop(0, terms, depth_step) as k:
        depth = f.min(terms - k, depth_step)
        b_start = f.select(b_packed, b_scratch, b + k * b_depth)
        b_per_col = f.select(b_packed, item * depth_step, b_col)
        with f.loop(0, rows, A_ROWS) as top:
            count = f.min(rows - top, A_ROWS)
            a_source = a + top * a_row + k * a_depth
            with f.when(a_packed):
                f.call("i64", pack_a, a_source, a_depth, a_scratch, a_width, depth, count)
            a_start = f.select(a_packed, a_scratch, a_source)
            with f.loop(0, cols, panel) as j:
                width, b_panel = f.min(cols - j, panel), b_start + j * b_per_col
                with f.when(b_packed & top.equals(0)):
                    source = b + k * b_depth + j * b_col
                    f.call("i64", pack_b, source, b_stride, b_panel, packed_b_depth, depth, width)
                more_panels, more_rows = j + panel < cols, top + A_ROWS < rows
                with f.when(top.equals(0) & more_panels):
                    fetch_b(k, j + panel)
                with f.when(f.select(top.equals(0), j + panel >= cols, j.equals(0)) & more_rows):
                    fetch_a(k, top + A_ROWS)
                with f.when((j + panel >= cols) & (top + A_ROWS >= rows) & (k + depth < terms)):
                    fetch_b(k + depth, f.value(0))
                by_width = Cell(2 * vectors - 1)
                with f.when(width < panel):
                    whole = f.select((width & (lanes - 1)).equals(0), f.value(1), 0)
                    by_width.set((width - 1) // lanes * 2 + whole)
                with f.loop(0, count, height) as i:
                    edges = 2 * vectors * (f.min(count - i, height) - 1) + by_width.get()
                    f.call(
                        "i64", inner_functions[edges],
                        a_start + i * a_row, a_row, f.select(a_packed, a_width, a_depth),
                        b_panel, f.select(b_packed, packed_b_depth, b_depth),
                        c + (top + i) * c_row + j * item, c_row, depth, width, k,
                        fetcher.address,
                    )  # fmt: skip
    return [f]


def inner_address(shape: Shape, rows: int, cols: int) -> int:
    """The function that `generate_inner` defines, for a tile of this size; 0 for an empty one."""
    if not rows or not cols:
        return 0
    shape = Shape(shape.dtype, shape.lanes, int(-(-cols // shape.lanes)), int(rows))
    ragged = cols % shape.lanes > 0
    return jit.address(f"inner {shape} {ragged}", functools.partial(generate_inner, shape, ragged))


@functools.lru_cache(maxsize=256)
def _inner_functions(
    shape: Shape, heights: Container[int], widths: Container[int], rests: Iterable[int]
) -> list[int]:
    """For each height and count of vectors, the function for a ragged last one and for a whole."""
    lanes, vectors = shape.lanes, range(shape.vectors)
    wanted = {(k, n < lanes) for k in vectors for n in rests if k * lanes + n in widths}
    return [
        inner_address(shape, height, (k + 1) * lanes - ragged)
        if height in heights and (k, ragged) in wanted
        else 0
        for height in range(1, shape.rows + 1)
        for k in vectors
        for ragged in (True, False)
    ]


def _edges(size: int, tile: int, most: int) -> range | frozenset[int]:
    """The sizes that register tiles have along an axis, which is cut into tiles first."""
    if dims.varies(size):
        return range(1, most + 1)
    if dims.varies(tile):
        return range(1, min(size, most) + 1)
    parts = min(size, tile), size % tile
    return frozenset(int(n) for part in parts for n in (min(part, most), part % most))


def pack_address(shape: Shape, how: Packing) -> int:
    """The function that `generate_pack` defines, or 0 for no packing."""
    if how is Packing.NONE:
        return 0
    return jit.address(
        f"pack {shape.type} {how.name}", functools.partial(generate_pack, shape, how)
    )


def block_address() -> int:
    """The tile function. Its pointers are A, B, C, scratch for A and scratch for B."""
    return jit.address("gemm block", generate_block)


def _depth_step(shape: Shape, terms: int) -> int:
    """The terms in a block: blocks of even depth, each a whole number of vectors."""
    blocks = -(-terms // DEPTH)
    return -(-terms // (blocks * shape.lanes)) * shape.lanes


def scratch_bytes(shape: Shape, tile_cols: int, terms: int) -> tuple[int, int]:
    """How much scratch one thread needs to pack A and to pack B."""
    column = _depth_step(shape, terms) * shape.dtype.itemsize
    return column * A_ROWS, column * dims.rounded_up(tile_cols, shape.panel)


def block_parameters(
    shape: Shape,
    sizes: tuple[int, int, int],
    strides: tuple[int, int, int, int, int],
    packs: tuple[int, int],
    pack_b: Packing,
    tile_rows: int,
    tile_cols: int | None = None,
) -> list[int]:
    """The tile function's parameters. Without `tile_cols`, a tile has all the columns.

    `sizes` are the rows, columns and terms of the whole product. `strides`, in bytes, are A's by
    row and by term, B's by term and by column, and C's by row. `packs` has a 0 or 1 for each of A
    and B. A is packed only if its columns are contiguous.
    """
    (rows, cols, terms), item, lanes = sizes, shape.dtype.itemsize, shape.lanes
    widths = _edges(cols, cols if tile_cols is None else tile_cols, shape.panel)
    rests = range(1, lanes + 1) if dims.varies(cols) else (int((cols - 1) % lanes + 1), lanes)
    inner = _inner_functions(shape, _edges(rows, tile_rows, shape.rows), widths, rests)
    pack_a, pack_b = (
        Packing.NONE if dims.is_same(flag, 0) else how
        for flag, how in zip(packs, (Packing.COPY, pack_b), strict=True)
    )
    return [
        terms, _depth_step(shape, terms), item, shape.rows, shape.panel, *strides,
        pack_address(shape, pack_a), A_ROWS * item,
        pack_address(shape, pack_b), strides[3 if pack_b is Packing.TRANSPOSE else 2],
        shape.panel * item, lanes, shape.vectors, *packs, *inner,
    ]  # fmt: skip
