"""Tile functions for 3 x 3 convolution by Winograd's minimal filtering.

The output is cut into patches of m x m pixels, each made from n x n pixels of the image, where
n = m + 2. A patch is `A' [(G w G') * (B' x B)] A`. Summed over channels, the elementwise product
becomes n * n matrix products, which for m = 4 take a quarter of the multiplications. Transformed
data is kept in *planes*: for each of the n * n points, one matrix with a row for each patch.

A NaN or an infinity would spread over its whole patch. So a tile function raises a flag if any of
its results is not finite, and the direct kernels, `guarded` by that flag, then do the work again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndengine.codegen import convolution, gemm, ir, jit, scalar
from ndengine.codegen.emit import Emitter
from ndengine.codegen.ir import Cell, Function, Reg
from ndengine.codegen.runtime import Call, Pointer
from ndengine.codegen.scalar import Expr
from ndengine.codegen.target import Target
from ndengine.codegen.windows import Table
from ndengine.storage.dtypes import FLOAT32

Matrix = tuple[tuple[float, ...], ...]

#: Where the polynomials are evaluated, besides at infinity. These round less than 1 and 2 would.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
ITEM = FLOAT32.itemsize


class Matrices(NamedTuple):
    """B', G and A' in the formula above, then the transposes that the weight's gradient needs."""

    image: Matrix
    weight: Matrix
    output: Matrix
    output_back: Matrix
    weight_back: Matrix


@functools.cache
def matrices(m: int) -> Matrices:
    """The Toom-Cook construction for patches of that size."""
    points = np.array(POINTS[m], float)
    others = [np.delete(points, k) for k in range(len(points))]
    image = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    weight, output = (np.vstack([np.vander(points, n, True), np.eye(n)[-1]]) for n in (3, m))
    weight[:-1] /= np.prod(points[:, None] - others, axis=1, keepdims=True)
    found = image, weight, output.T, output, weight.T
    return Matrices(*(tuple(map(tuple, matrix.tolist())) for matrix in found))


def _combination(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = [(factor, x) for factor, x in zip(factors, values, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        if abs(factor) == 1:
            total = (operator.add if factor > 0 else operator.sub)(total, x)
        else:
            total = scalar.fma(x, factor, total)
    return total


def generate_transform(
    matrix: Matrix, listed: tuple[bool, bool], ragged: bool, floor: float, name: str, target: Target
) -> list[Function]:
    """Define `name(source, row, plane, result, row, plane, rows, cols)`: `matrix @ x @ matrix.T`.

    Each side is planes with those strides; or, if it is `listed`, a table of `windows`. A transform
    that shrinks its patches returns 1 if some result is not finite. Unless it is `ragged`, `cols`
    is a whole number of vectors. A result below `floor` times the sum of all |x| becomes zero.
    """
    f = Function(name, 8)
    *_, rows, cols = f.args
    lanes, size = target.vector_bytes // ITEM, len(matrix[0])
    check = Cell(Reg(f, ir.vector(lanes, "float"), "zeroinitializer"))
    with f.loop(0, rows) as row:
        starts = [f.args[3 * side] + row * f.args[3 * side + 1] for side in (0, 1)]
        with f.loop(0, cols * ITEM, lanes * ITEM) as offset:
            cursors = [start + offset for start in starts]
            mask = f.first_lanes(cols - (offset >> 2), lanes) if ragged else None

            def following(side: int, k: int) -> Reg:
                if listed[side]:
                    return f.pointer(starts[side][k], offset)
                here = cursors[side]
                cursors[side] = here + f.args[3 * side + 2]
                return here

            emit, halfway, bulk = Emitter(f, lanes), [], scalar.const(0, FLOAT32)
            for i in range(size):
                line = [scalar.operand(0, FLOAT32) for _ in range(size)]
                for j, x in enumerate(line):
                    emit.known[x] = f.load(
                        ir.vector(lanes, "float"), following(0, i * size + j), 0, mask
                    )
                halfway.append([_combination(factors, line) for factors in matrix])
                for value in halfway[-1]:
                    emit(value)
                if floor:
                    emit(bulk := functools.reduce(operator.add, map(scalar.abs, line), bulk))
            least = bulk * floor
            for i, factors in enumerate(matrix):
                line = [_combination(factors, column) for column in zip(*halfway, strict=True)]
                for j, value in enumerate(line):
                    kept = scalar.where(scalar.abs(value) < least, 0, value) if floor else value
                    f.store(emit(kept), following(1, i * len(matrix) + j), 0, mask)
                if len(matrix) < size:
                    total = emit(functools.reduce(operator.add, line))
                    check.set(emit.apply(operator.add, FLOAT32, check.get(), total))
    bad = Emitter(f, lanes).apply(lambda x: scalar.isnan(x - x), FLOAT32, check.get())
    some = f.call("i1", f"llvm.vector.reduce.or.{ir.mangle(bad.type)}", bad)
    f.give(f.convert("zext", some, "i64"))
    return [f]


def transform(
    matrix: Matrix,
    cols: int,
    *,
    from_table: bool = False,
    to_table: bool = False,
    floor: float = 0.0,
) -> int:
    """The function that `generate_transform` defines, for parts of so many columns."""
    variant = matrix, (from_table, to_table), cols % 16 > 0, floor
    return jit.address(f"winograd {variant}", functools.partial(generate_transform, *variant))


def row_bytes(cols: Any) -> Any:
    """The length of a row of a plane, which is whole cache lines."""
    return cols * ITEM + 63 & -64


def generate_weights(name: str, target: Target) -> list[Function]:
    """Define a tile function that only transforms planes. Its parameters say how."""
    f = Function(name, 4)
    pointers, p, rows, cols = f.args
    f.call("i64", p[0], pointers[0], p[1], p[2], pointers[1], p[3], p[4], rows, cols)
    return [f]


def inner_functions(shape: gemm.Shape, heights: set[int], cols: int) -> list[int]:
    """The register tiles of the matrix product, for each height up to 8: whole, then narrow."""
    return [
        gemm.inner_address(shape, height * (height in heights), width)
        for height in range(1, 9)
        for width in (shape.panel * (cols >= shape.panel), cols % shape.panel)
    ]


class _Products:
    """Multiplies planes. Its parameters come first among a tile function's."""

    WORDS = 19

    def __init__(self, parameters: Reg) -> None:
        self.points, self.height, self.panel = (parameters[k] for k in range(3))
        self.functions = parameters + 3 * ir.WORD
        self.fetcher = gemm.Fetcher.new(parameters.f)

    def multiply(
        self,
        a: Sequence[Reg | int],
        b: Sequence[Reg],
        c: Sequence[Reg],
        sizes: Sequence[Reg],
        add: Reg | int,
    ) -> None:
        """Each operand is its address, then its strides by plane and by row; then A's by term, and
        B's by column. `sizes` are the rows, columns and terms."""
        f, (rows, cols, terms) = self.points.f, sizes
        with f.loop(0, self.points) as point, f.loop(0, cols, self.panel) as j:
            width = f.min(cols - j, self.panel)
            narrow = f.convert("zext", width < self.panel, "i64")
            with f.loop(0, rows, self.height) as i:
                f.call(
                    "i64", self.functions[2 * (f.min(rows - i, self.height) - 1) + narrow],
                    a[0] + point * a[1] + i * a[2], a[2], a[3],
                    b[0] + point * b[1] + j * b[3], b[2],
                    c[0] + point * c[1] + i * c[2] + j * ITEM, c[2], terms, width, add,
                    self.fetcher.address,
                )  # fmt: skip


def generate_image_tile(name: str, target: Target) -> list[Function]:
    """Define the tile function for the output. Its rows are pixels, and cover whole patches."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, out, weights, memory, zeros, before, after, first, flag = (
        pointers[k] for k in range(9)
    )
    products, parameters = _Products(parameters), parameters + _Products.WORDS * ir.WORD
    (
        unit_pixels, unit_patches, block, depth, before_plane, after_plane, weight_plane,
        to_planes, from_planes, second_walk,
    ) = (parameters[k] for k in range(10))  # fmt: skip
    walk = parameters + 10 * ir.WORD
    # Pixels past the edge of the output are written to a spare row, after the zeros.
    inputs = Table(walk, memory, source, out, zeros)
    outputs = Table(walk + second_walk, memory, out, out, zeros + depth * ITEM)
    convolution.zero(f, zeros, depth * ITEM)
    patches = (rows + unit_pixels - 1) // unit_pixels * unit_patches
    image, result = (before, row_bytes(depth), before_plane), (after, row_bytes(cols), after_plane)
    flag[0] = 0
    with f.loop(0, patches, block) as top:
        count = f.min(patches - top, block)
        inputs.fill(first + top, count)
        f.call("i64", to_planes, memory, inputs.width, 0, *image, count, depth)
        products.multiply(
            (before, before_plane, row_bytes(depth), ITEM),
            (weights, weight_plane, products.panel * ITEM, depth * ITEM),
            (after, after_plane, row_bytes(cols)), (count, cols, depth), 0,
        )  # fmt: skip
        outputs.fill(first + top, count)
        flag[0] |= f.call("i64", from_planes, *result, memory, outputs.width, 0, count, cols)
    return [f]


def generate_weight_tile(name: str, target: Target) -> list[Function]:
    """Define the tile function for the weight's gradient. Its rows are the image's channels."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, seeds, out, memory, zeros, left, right, sums, first, flag = (
        pointers[k] for k in range(10)
    )
    products, parameters = _Products(parameters), parameters + _Products.WORDS * ir.WORD
    (
        total, part, block, left_plane, right_plane, sum_plane, out_row, out_plane,
        to_left, to_right, from_sums, second_walk,
    ) = (parameters[k] for k in range(12))  # fmt: skip
    walk, stop = parameters + 12 * ir.WORD, f.min(first + part, total)
    sides = (
        (Table(walk, memory, source, source, zeros), to_left, left, left_plane, rows),
        (
            Table(walk + second_walk, memory, seeds, seeds, zeros),
            to_right,
            right,
            right_plane,
            cols,
        ),
    )
    convolution.zero(f, zeros, (rows + cols) * ITEM)
    with f.loop(first, stop, block) as top:
        count = f.min(stop - top, block)
        for table, function, planes, plane, width in sides:
            table.fill(top, count)
            f.call(
                "i64",
                function,
                memory,
                table.width,
                0,
                planes,
                row_bytes(width),
                plane,
                count,
                width,
            )
        products.multiply(
            (left, left_plane, ITEM, row_bytes(rows)),
            (right, right_plane, row_bytes(cols), f.value(ITEM)),
            (sums, sum_plane, row_bytes(cols)), (rows, cols, count), top - first,
        )  # fmt: skip
    bad = f.call(
        "i64", from_sums, sums, row_bytes(cols), sum_plane, out, out_row, out_plane, rows, cols
    )
    with f.when(bad.differs(0)):
        flag[0] = 1
    return [f]


def generate_guard(name: str, target: Target) -> list[Function]:
    """Define the tile function of `guarded`."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    with f.when(pointers[0][0].differs(0)):
        f.call("i64", parameters[0], pointers + ir.WORD, parameters + ir.WORD, rows, cols)
    return [f]


def guarded(call: Call, flag: Pointer) -> Call:
    """A call that is made only if the flag is up."""
    function = jit.address("guard", generate_guard)
    return Call(function, [flag, *call.pointers], [call.function, *call.parameters], call.cols)
