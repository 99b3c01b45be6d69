"""Decide when a convolution takes Winograd's route, and turn it into steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ndengine.codegen.cpu import gemm, tiling, windows
from ndengine.codegen.cpu.conv import winograd, winograd_checks
from ndengine.codegen.cpu.conv.winograd import ITEM
from ndengine.codegen.cpu.runtime import Step, TileCall, only_if
from ndengine.codegen.cpu.tiling import Body, Operand
from ndengine.codegen.cpu.windows import Window, counter, moving, scratch
from ndengine.codegen.llvm import jit
from ndengine.codegen.llvm.builder import WORD
from ndengine.engine import thread_budget
from ndengine.storage.dims import below, is_same, least, most, select, varies
from ndengine.storage.dtypes import FLOAT32, INT64
from ndengine.storage.spec import Shape

#: How many patches are transformed at once, for an image and for a weight's gradient.
_IMAGE_BLOCK, _WEIGHT_BLOCK = 36, 64
_WEIGHT_TILE = 128
#: In multiply-adds: what it costs to transform one element of a plane, and one of a weight's plane.
_PER_ELEMENT, _PER_WEIGHT = 8, 45
#: Weights that are transformed once have only to be read.
_PER_INVARIANT_WEIGHT = 20
_PRODUCTS_PER_NANOSECOND = 100
#: Small patches are a candidate only if, on a large image, they take less than this of the time.
_SMALL_PATCHES_GAIN = 0.8


def _grid(sizes: Shape, m: int) -> Shape:
    return tuple(-(-size // m) for size in sizes)


def routes(
    out: Operand, inputs: int, window: Window, groups: int, invariants: bool = False
) -> dict[int, int]:
    """The sizes of patch that may be quickest for making or reading `out`; 0 is the direct sum.

    Each has a flag that is 1 where it is. The choice changes the bits, and a guard for it in each
    layer would cut a network's sizes into many classes.
    """
    (batch, *sizes, outputs), ones = out.shape, (1, 1)
    plain = (window.kernel, window.stride, window.dilate, groups) == ((3, 3), ones, ones, 1)
    if not plain or out.dtype != FLOAT32 or min(inputs, outputs) < 16:
        return {0: 1}
    lanes, outputs = (winograd.row_bytes(n) // ITEM for n in (inputs, outputs))
    products = inputs * outputs
    each, direct = products + _PER_ELEMENT * (lanes + outputs), 0.8 * 9 * products
    per_weight = _PER_INVARIANT_WEIGHT if invariants else _PER_WEIGHT
    flags, lowest = {0: 1}, batch * math.prod(sizes) * direct
    for m in (2, 4) if 4 * each < _SMALL_PATCHES_GAIN * direct else (4,):
        patches = batch * math.prod(_grid(tuple(sizes), m))
        cost = (m + 2) ** 2 * (patches * each + per_weight * products)
        wins, lowest = below(cost, lowest), least(cost, lowest)
        flags = {other: flag * (1 - wins) for other, flag in flags.items()} | {m: wins}
    return {m: flag for m, flag in flags.items() if not is_same(flag, 0)}


def _plane(rows: int, cols: int) -> int:
    """The bytes from one plane to the next: an odd number of cache lines, so that none collide."""
    return rows * winograd.row_bytes(cols) // 128 * 128 + 64


def _walks(image: Operand, out: Operand, pad: Shape, m: int) -> list[int]:
    """Where the second walk starts; the walk over the image's patches; and that over `out`'s."""
    patches = out.window((out.shape[0], *_grid(out.shape[1:3], m), 1), (0, 0, 0, 0))
    first, second = (
        windows.describe(
            x, patches, (m, m), [(i - top, j - left) for i in range(n) for j in range(n)]
        )
        for x, n, (top, left) in ((image, m + 2, pad), (out, m, (0, 0)))
    )
    return [len(first) * WORD, *first, *second]


def _products(shape: gemm.Shape, m: int, counts: Sequence[int], cols: int) -> list[int]:
    """Parameters for multiplying planes that have any of those numbers of rows."""
    possible = range(1, shape.rows + 1) if varies(*counts) else counts
    heights = {height for n in possible for height in (min(n, shape.rows), n % shape.rows)}
    return [(m + 2) ** 2, shape.rows, shape.panel, *winograd.inner_functions(shape, heights, cols)]


def _transformed(packed: Operand, cols: int, m: int, flip: bool) -> tuple[Operand, Step]:
    """From weights `(1, panels, depth, 9, panel)`, planes of `(panels, depth, panel)`."""
    _, panels, depth, _, panel = packed.shape
    plane = _plane(panels * depth, panel)
    planes = Operand.scratch(((m + 2) ** 2, plane // ITEM), FLOAT32)
    step = Step([], depth, cols, depth, panel, False)
    tiling.share(step, math.prod(planes.shape) * 0.1, cols_by=0)
    taps = packed.window(packed.shape, packed.strides, 8 * panel * flip)
    pointers = [
        moving(taps, step.tile_rows * 9 * panel, depth * 9 * panel),
        moving(planes, step.tile_rows * panel, depth * panel),
    ]
    row, function = panel * ITEM, winograd.transform(winograd.matrices(m).weight, cols)
    parameters = [function, 9 * row, -row if flip else row, row, plane]
    address = jit.address("winograd weights", winograd.generate_weights)
    step.calls.append(TileCall(address, pointers, parameters))
    return planes, step


def _even(total: int, length: int, multiple: int = 1) -> int:
    """The length of equal parts of `total` that are about so long."""
    return -(-total // (-(-total // length) * multiple)) * multiple


def image(
    source: Operand,
    packed: Operand,
    out: Operand,
    epilogue: Body | None,
    pad: Shape,
    m: int,
    *,
    direct: list[int],
    flip: bool,
) -> list[Step]:
    """Steps for a convolution, the first of which transforms the weights.

    With `flip`, its taps are reversed. `direct` is the parameters of the direct sum, which has the
    taps in the order of the pixels under them.
    """
    (batch, height, width, cols), depth = out.shape, source.shape[-1]
    shape, (lines, per_line) = gemm.Shape.choose(FLOAT32, cols), _grid((height, width), m)
    weights, prepare = _transformed(packed, cols, m, flip)
    # A tile is some units, whose pixels are consecutive, so that an epilogue can follow it.
    by_line = 1 if batch == 1 else below(height % m, 1)
    unit_pixels, unit = select(by_line, m, height) * width, select(by_line, 1, lines) * per_line
    units, points = batch * select(by_line, lines, 1), (m + 2) ** 2
    nanoseconds = batch * lines * per_line * points * depth * cols / _PRODUCTS_PER_NANOSECOND
    threads = select(below(nanoseconds, tiling.PARALLEL_FROM), 1, thread_budget())
    in_tile = _even(-(-units // threads), most(1, (2 * _IMAGE_BLOCK + unit - 1) // (2 * unit)))
    step = Step([1], batch * height * width, cols, in_tile * unit_pixels, cols, below(1, threads))
    block = _even(in_tile * unit, _IMAGE_BLOCK * 3 // 2, shape.rows)
    tiles = in_tile * unit, units % in_tile * unit
    before, after = _plane(block, depth), _plane(block, cols)
    pointers = [
        *(moving(x, 0, 0, 0) for x in (source, out, weights)),
        scratch(block * windows.row_bytes(points), step),
        *(scratch(size, step) for size in ((depth + cols) * ITEM, points * before, points * after)),
        counter(0, in_tile * unit, 0),
        moving(packed, 0, 0, 0),
        scratch(block * windows.row_bytes(points), step),
        scratch((block * m * m + shape.rows) * winograd_checks.ROW_BYTES, step),
    ]
    matrices = winograd.matrices(m)
    counts = [n for count in tiles for n in (least(count, block), count % block)]
    parameters = [
        *_products(shape, m, counts, cols), *direct,
        unit_pixels, unit, block, depth, before, after, weights.strides[0] * ITEM,
        winograd.transform(matrices.image, depth, from_table=True),
        winograd.transform(matrices.output, cols, to_table=True),
        winograd_checks.address(winograd_checks.generate_pixel_check, m, cols),
        *_walks(source, out, pad, m),
    ]  # fmt: skip
    address = jit.address("winograd image", winograd.generate_image_tile)
    step.calls.append(TileCall(address, pointers, parameters))
    return [prepare, *windows.finish(step, out, epilogue)]


def weight_gradient(
    x: Operand, y: Operand, out: Operand, pad: Shape, taken: dict[int, int], direct: list[Step]
) -> list[Step]:
    """Steps for the gradient of the weight. Those in `direct` do the same by the direct sum."""
    if not any(taken):
        return direct
    flag = Operand.scratch((1,), INT64)
    steps = windows.zeroed(flag)
    for m, chosen in taken.items():
        route = _weight_steps(x, y, out, pad, m, flag) if m else windows.zeroed(flag, 1)
        steps += only_if(chosen, route)
    for later in direct:
        calls = [winograd.guarded(call, moving(flag)) for call in later.calls]
        steps.append(replace(later, calls=calls, by_rows=False))
    return steps


def _weight_steps(
    x: Operand, y: Operand, out: Operand, pad: Shape, m: int, flag: Operand
) -> list[Step]:
    """They raise the flag if the result is doubtful."""
    (*_, depth, cols), points = out.shape, (m + 2) ** 2
    shape, total = gemm.Shape.choose(FLOAT32, cols), y.shape[0] * math.prod(_grid(y.shape[1:3], m))
    tile_rows, tile_cols = _even(depth, _WEIGHT_TILE, 16), _even(cols, _WEIGHT_TILE, shape.panel)
    threads = thread_budget()
    tiles = -(-depth // tile_rows) * -(-cols // tile_cols)
    part = -(-total // (threads // math.gcd(threads, tiles) if tiles < 4 * threads else 1))
    part = most(part, least(total, _WEIGHT_BLOCK))
    parts, block = -(-total // part), _even(part, _WEIGHT_BLOCK)
    narrower = _even(cols, -(-cols // threads), shape.panel)
    tile_cols = select(below(parts * tiles, threads), narrower, tile_cols)
    sums, fold = windows.partial_sums(out, parts)
    step = Step([parts], depth, cols, tile_rows, tile_cols, threads > 1)
    planes = _plane(block, tile_rows), _plane(block, tile_cols), _plane(tile_rows, tile_cols)
    pointers = [
        moving(x, 0, tile_rows, 0),
        moving(y, 0, 0, tile_cols),
        moving(sums, sums.strides[0], tile_rows * cols, tile_cols),
        scratch(block * windows.row_bytes(points), step),
        scratch((tile_rows + tile_cols) * ITEM, step),
        *(scratch(points * plane, step) for plane in planes),
        *(scratch(_plane(winograd_checks.SURVEY_ROWS, n), step) for n in (tile_rows, tile_cols)),
        counter(part, 0, 0),
        moving(flag),
    ]
    matrices = winograd.matrices(m)
    parameters = [
        *_products(shape, m, (tile_rows, depth % tile_rows), cols),
        total, total // y.shape[0], part, block, *planes, cols * ITEM, depth * cols * ITEM,
        winograd.transform(matrices.image, depth, from_table=True),
        winograd.transform(matrices.output_back, cols, from_table=True),
        *(winograd_checks.address(winograd_checks.generate_survey, m, n) for n in (depth, cols)),
        winograd.transform(matrices.weight_back, cols),
        winograd_checks.address(winograd_checks.generate_weight_check, m, cols),
        *_walks(x, y, pad, m),
    ]  # fmt: skip
    address = jit.address("winograd weight", winograd.generate_weight_tile)
    step.calls.append(TileCall(address, pointers, parameters))
    return [step, *fold]
