"""Copy a few planes into pixels, as in front of the first layer of a network on colour images.

The general transposing copy works on squares of whole vectors. With three channels it has to move
one pixel at a time, which takes as long as the convolution that follows.
"""

from __future__ import annotations

import functools
import math

from ndengine.codegen.cpu import tiling
from ndengine.codegen.cpu.runtime import Step, TileCall
from ndengine.codegen.cpu.tiling import Operand
from ndengine.codegen.cpu.windows import moving, single_stride
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Function, Reg
from ndengine.codegen.llvm.emit import memory_type
from ndengine.codegen.target import Target
from ndengine.storage.dims import hint
from ndengine.storage.dtypes import FLOAT32

_MOST_PLANES = 4


def generate(planes: int, name: str, target: Target) -> list[Function]:
    """Define the tile function. Its rows are pixels; its parameter is the bytes between planes."""
    f = Function(name, 4)
    pointers, parameters, pixels, _ = f.args
    source, out, distance, item = pointers[0], pointers[1], parameters[0], FLOAT32.itemsize
    lanes = target.vector_bytes // item
    type_ = builder.vector(lanes, memory_type(FLOAT32))

    def move(first: Reg, count: Reg | None) -> None:
        mask = None if count is None else f.first_lanes(count, lanes)
        vectors = [f.load(type_, source + distance * k, first * item, mask) for k in range(planes)]
        for start in range(0, planes * lanes, lanes):
            places = [divmod(start + lane, planes) for lane in range(lanes)]
            mixed = f.shuffle(vectors[0], vectors[0], [pixel for pixel, _ in places])
            for k in range(1, planes):
                chosen = [lanes + at if of == k else lane for lane, (at, of) in enumerate(places)]
                mixed = f.shuffle(mixed, vectors[k], chosen)
            mask = None if count is None else f.first_lanes(count * planes - start, lanes)
            f.store(mixed, out + first * (planes * item), start * item, mask)

    whole = pixels & -lanes
    with f.loop(0, whole, lanes) as first:
        move(first, None)
    with f.when(whole < pixels):
        move(whole, pixels - whole)
    return [f]


def copy(source: Operand, out: Operand) -> list[Step]:
    """`tiling.copy`, for a batch of images into contiguous memory with the channels last."""
    batch, sizes, planes = out.shape[0], out.shape[1:-1], out.shape[-1]
    if not (
        out.dtype == FLOAT32
        and 0 not in out.shape
        and 1 < hint(planes) <= _MOST_PLANES
        and single_stride(sizes, source.strides[1:-1]) == 1
        and out.strides == Operand.scratch(out.shape, out.dtype).strides
    ):
        return tiling.copy(source, out)
    pixels, planes = math.prod(sizes), int(planes)
    step = Step([batch], pixels, 1, pixels, 1, False)
    nanoseconds = 2 * math.prod(out.shape) * out.unit / tiling.BYTES_PER_NANOSECOND
    tiling.share(step, nanoseconds, rows_by=64, cols_by=0)
    pointers = [
        moving(source, source.strides[0], step.tile_rows, 0),
        moving(out, out.strides[0], step.tile_rows * planes, 0),
    ]
    function = jit.address(f"interleave {planes}", functools.partial(generate, planes))
    step.calls.append(TileCall(function, pointers, [source.strides[-1] * out.unit]))
    return [step]
