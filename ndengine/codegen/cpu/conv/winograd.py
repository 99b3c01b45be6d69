"""Tile functions for 3 x 3 convolution by Winograd's minimal filtering.

The output is cut into patches of m x m pixels, each made from n x n pixels of the image, where
n = m + 2. A patch is `A' [(G w G') * (B' x B)] A`. Summed over channels, the elementwise product
becomes n * n matrix products, which for m = 4 take a quarter of the multiplications. Transformed
data is kept in *planes*: for each of the n * n points, one matrix with a row for each patch.

Rounding error spreads over a whole patch, and so does a NaN. `winograd_checks` finds the results
that may be spoilt, and the direct sum replaces them: pixel by pixel in an image, and all of a
weight's gradient, whose direct kernels are `guarded` by a flag.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndengine.codegen import scalar
from ndengine.codegen.cpu import gemm
from ndengine.codegen.cpu.conv import direct as convolution
from ndengine.codegen.cpu.conv.winograd_checks import ROW_BYTES, SURVEY_ROWS, TAPS
from ndengine.codegen.cpu.runtime import Pointer, TileCall
from ndengine.codegen.cpu.windows import Table
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import Emitter
from ndengine.codegen.scalar import Expr
from ndengine.codegen.target import Target
from ndengine.storage.dims import rounded_up
from ndengine.storage.dtypes import FLOAT32

Matrix = tuple[tuple[float, ...], ...]

#: Where the polynomials are evaluated, besides at infinity. These round less than 1 and 2 would.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
ITEM = FLOAT32.itemsize
_DIRECT_WORDS = convolution.TapSums.WORDS + TAPS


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


def _halves(a: Sequence[float], b: Sequence[float]) -> list[list[float]]:
    return (np.array([np.add(a, b), np.subtract(a, b)]) / 2).tolist()


def _times(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """`matrix @ values`. Opposite points share their even and their odd terms."""
    if len(matrix) < len(values):
        columns, values = list[Sequence[float]](zip(*matrix, strict=True)), list(values)
        for k in range(1, len(values) - 1, 2):
            columns[k : k + 2] = _halves(*columns[k : k + 2])
            values[k : k + 2] = values[k] + values[k + 1], values[k] - values[k + 1]
        return [_combination(factors, values) for factors in zip(*columns, strict=True)]
    results = []
    for k in range(1, len(matrix) - 1, 2):
        even, odd = _halves(*matrix[k : k + 2])
        scale = [factor for factor in odd if factor][-1]
        parts = _combination(even, values), _combination([x / scale for x in odd], values)
        results += [_combination((1, sign * scale), parts) for sign in (1, -1)]
    return [_combination(matrix[0], values), *results, _combination(matrix[-1], values)]


def generate_transform(
    matrix: Matrix, listed: tuple[bool, bool], ragged: bool, name: str, target: Target
) -> list[Function]:
    """Define `name(source, row, plane, result, row, plane, rows, cols)`: `matrix @ x @ matrix.T`.

    Each side is planes with those strides; or, if it is `listed`, a table of `windows`. A transform
    that shrinks its patches leaves their bulk in the first plane of the source. Unless it is
    `ragged`, `cols` is a whole number of vectors.
    """
    f = Function(name, 8)
    *_, rows, cols = f.args
    lanes, size = target.vector_bytes // ITEM, len(matrix[0])
    largest = np.abs(matrix).max(axis=0).tolist()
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

            emit, halfway, bulks = Emitter(f, lanes), [], []
            for i in range(size):
                line = [scalar.operand(0, FLOAT32) for _ in range(size)]
                for j, x in enumerate(line):
                    emit.known[x] = f.load(
                        builder.vector(lanes, "float"), following(0, i * size + j), 0, mask
                    )
                halfway.append(_times(matrix, line))
                for value in halfway[-1]:
                    emit(value)
                if len(matrix) < size:
                    bulks.append(_combination(largest, [*map(scalar.abs, line)]))
                    emit(bulks[-1])
            if bulks:
                f.store(emit(_combination(largest, bulks)), starts[0], offset, mask)
            columns = [_times(matrix, column) for column in zip(*halfway, strict=True)]
            for k, value in enumerate(itertools.chain(*zip(*columns, strict=True))):
                f.store(emit(value), following(1, k), 0, mask)
    return [f]


def transform(
    matrix: Matrix, cols: int, *, from_table: bool = False, to_table: bool = False
) -> int:
    """The function that `generate_transform` defines, for parts of so many columns."""
    variant = matrix, (from_table, to_table), cols % 16 > 0
    return jit.address(f"winograd {variant}", functools.partial(generate_transform, *variant))


def row_bytes(cols: Any) -> Any:
    """The length of a row of a plane, which is whole cache lines."""
    return cols * ITEM + 63 & -64 if isinstance(cols, Reg) else rounded_up(cols * ITEM, 64)


def generate_weights(name: str, target: Target) -> list[Function]:
    """Define a tile function that only transforms planes. Its parameters say how."""
    f = Function(name, 4)
    pointers, p, rows, cols = f.args
    f.call("i64", p[0], pointers[0], p[1], p[2], pointers[1], p[3], p[4], rows, cols)
    return [f]


def inner_functions(shape: gemm.Shape, heights: Container[int], cols: int) -> list[int]:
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
        self.functions = parameters + 3 * builder.WORD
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
    source, out, weights, memory, zeros, before, after, first, packed, seen, doubts = (
        pointers[k] for k in range(11)
    )
    products, parameters = _Products(parameters), parameters + _Products.WORDS * builder.WORD
    direct, parameters = convolution.TapSums(parameters), parameters + _DIRECT_WORDS * builder.WORD
    (
        unit_pixels, unit_patches, block, depth, before_plane, after_plane, weight_plane,
        to_planes, from_planes, check, second_walk,
    ) = (parameters[k] for k in range(11))  # fmt: skip
    walk = parameters + 11 * builder.WORD
    # Pixels past the edge of the output are written to a spare row, after the zeros.
    spare = zeros + depth * ITEM
    inputs = Table(walk, seen, source, out, zeros)
    outputs = Table(walk + second_walk, memory, out, out, spare)
    convolution.zero(f, zeros, depth * ITEM)
    patches = (rows + unit_pixels - 1) // unit_pixels * unit_patches
    image = before, row_bytes(depth), before_plane
    with f.loop(0, patches, block) as top:
        count = f.min(patches - top, block)
        inputs.fill(first + top, count)
        f.call("i64", to_planes, seen, inputs.width, 0, *image, count, depth)
        products.multiply(
            (before, before_plane, row_bytes(depth), ITEM),
            (weights, weight_plane, products.panel * ITEM, depth * ITEM),
            (after, after_plane, row_bytes(cols)), (count, cols, depth), 0,
        )  # fmt: skip
        outputs.fill(first + top, count)
        result = after, row_bytes(cols), after_plane
        f.call("i64", from_planes, *result, memory, outputs.width, 0, count, cols)
        end = Cell(doubts)
        with f.loop(0, count) as k:
            patch = after + k * row_bytes(cols), seen + k * inputs.width, memory + k * outputs.width
            end.set(f.call("i64", check, *patch, spare, cols, end.get()))
        with f.when(end.get().differs(doubts)):
            _sum_directly(direct, doubts, end.get(), packed, cols)
    return [f]


def _sum_directly(
    direct: convolution.TapSums, table: Reg, end: Reg, weights: Reg, cols: Reg
) -> None:
    """Compute the pixels in a table. The last is repeated to fill a register tile."""
    f, height = table.f, direct.height
    count = ((end - table) // ROW_BYTES + height - 1) // height * height
    with f.loop(end, table + count * ROW_BYTES, builder.WORD) as word:
        word[0] = (word - ROW_BYTES)[0]
    with f.loop(0, cols, direct.panel) as j:
        panel, width = weights + j * direct.depth * TAPS, f.min(cols - j, direct.panel)
        direct.run(table, f.value(ROW_BYTES), panel, count, width, f.value(0))
        with f.loop(table, table + count * ROW_BYTES, ROW_BYTES) as row:
            row[TAPS] += direct.panel * ITEM


def generate_weight_tile(name: str, target: Target) -> list[Function]:
    """Define the tile function for the weight's gradient. Its rows are the image's channels."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    source, seeds, out, memory, zeros, left, right, sums, left_survey, right_survey, first, flag = (
        pointers[k] for k in range(12)
    )
    products, parameters = _Products(parameters), parameters + _Products.WORDS * builder.WORD
    (
        total, per_image, part, block, left_plane, right_plane, sum_plane, out_row, out_plane,
        to_left, to_right, survey_left, survey_right, from_sums, check, second_walk,
    ) = (parameters[k] for k in range(16))  # fmt: skip
    walk, stop = parameters + 16 * builder.WORD, f.min(first + part, total)
    left_row, right_row = row_bytes(rows), row_bytes(cols)
    sides = (
        (walk, source, to_left, survey_left, (left, left_row, left_plane), rows, left_survey),
        (
            walk + second_walk, seeds, to_right, survey_right, (right, right_row, right_plane),
            cols, right_survey,
        ),
    )  # fmt: skip
    convolution.zero(f, zeros, (rows + cols) * ITEM)
    convolution.zero(f, left_survey, SURVEY_ROWS * left_row)
    convolution.zero(f, right_survey, SURVEY_ROWS * right_row)
    with f.loop(first, stop, block) as top:
        count = f.min(stop - top, block)
        for its_walk, pixels, to_planes, take_in, planes, width, survey in sides:
            table = Table(its_walk, memory, pixels, pixels, zeros)
            table.fill(top, count)
            f.call("i64", to_planes, memory, table.width, 0, *planes, count, width)
            f.call("i64", take_in, *planes, count, width, survey, top, per_image)
        products.multiply(
            (left, left_plane, ITEM, left_row),
            (right, right_plane, right_row, f.value(ITEM)),
            (sums, sum_plane, right_row), (rows, cols, count), top - first,
        )  # fmt: skip
    results, surveys = (out, out_row, out_plane, rows, cols), (left_survey, right_survey)
    f.call("i64", from_sums, sums, right_row, sum_plane, *results)
    with f.when(f.call("i64", check, sums, right_row, *results, right, *surveys).differs(0)):
        flag[0] = 1
    return [f]


def generate_guard(name: str, target: Target) -> list[Function]:
    """Define the tile function of `guarded`."""
    f = Function(name, 4)
    pointers, parameters, rows, cols = f.args
    with f.when(pointers[0][0].differs(0)):
        f.call("i64", parameters[0], pointers + builder.WORD, parameters + builder.WORD, rows, cols)
    return [f]


def guarded(call: TileCall, flag: Pointer) -> TileCall:
    """A call that is made only if the flag is up."""
    function = jit.address("guard", generate_guard)
    return TileCall(function, [flag, *call.pointers], [call.function, *call.parameters], call.cols)
