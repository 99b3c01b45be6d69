"""Sliding windows over channel-last arrays, and the table of addresses that kernels walk them by.

For each position in a tile, the table has the address of the pixel under each tap, then that of the
position's own pixel. So one kernel serves any rank, size, stride, dilation and padding, and no
image is ever padded or unfolded.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ndengine.codegen import scalar
from ndengine.codegen.cpu import tiling
from ndengine.codegen.cpu.runtime import Pointer, Step, only_if
from ndengine.codegen.cpu.tiling import COUNTER, Body, Operand
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.target import Target, host
from ndengine.engine import thread_budget
from ndengine.storage.dims import below, hint, least, most, select, varies
from ndengine.storage.spec import Shape

#: How many positions a kernel that sums over them puts in its table at once.
BLOCK = 128
#: No code is unrolled over more taps than this.
MANY_TAPS = 49
_AXES = 3


@dataclass(frozen=True)
class Window:
    """Where a window lies, along each spatial axis.

    At position `p` of `target`, tap `t` of `kernel` covers element `p * stride + t * dilate - pad`
    of `source`. A tap that falls outside the source is padding.
    """

    source: Shape
    target: Shape
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    @property
    def count(self) -> int:
        """How many taps there are."""
        return math.prod(self.kernel)

    @property
    def is_disjoint(self) -> bool:
        """Whether no tap is padding, and no two cover the same element."""
        axes = zip(self.source, self.target, self.kernel, self.stride, self.dilate, strict=True)
        return not any(self.pad) and all(d == 1 and k == s and n >= m * k for n, m, k, s, d in axes)

    @property
    def transposed(self) -> Window:
        """The window that covers the same elements, with taps for positions and the reverse."""
        return Window(self.source, self.kernel, self.target, self.dilate, self.stride, self.pad)

    @property
    def is_large(self) -> bool:
        """Whether a loop in Python had better go through the positions than through the taps."""
        return self.count > max(MANY_TAPS, math.prod(self.target))

    def taps(self) -> list[Shape]:
        """Every tap, in C order."""
        return list(itertools.product(*map(range, self.kernel)))

    def shifts(self) -> list[Shape]:
        """For every tap, the element that it covers at position 0."""
        axes = zip(self.kernel, self.dilate, self.pad, strict=True)
        return list(itertools.product(*(range(-p, k * d - p, d) for k, d, p in axes)))

    def overlap(self, tap: Shape) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Index the elements that a tap covers, and the positions at which it does, in a batch."""
        covered, positions = [slice(None)], [slice(None)]
        shifts = (t * d - p for t, d, p in zip(tap, self.dilate, self.pad, strict=True))
        axes = zip(shifts, self.stride, self.source, self.target, strict=True)
        for shift, stride, size, count in axes:
            first = max(0, -(shift // stride))
            stop = most(first, least(count, -((shift - size) // stride)))
            covered.append(slice(first * stride + shift, stop * stride + shift, stride))
            positions.append(slice(first, stop))
        return tuple(covered), tuple(positions)


def _lanes(target: Target) -> int:
    return max(4, target.vector_bytes // builder.WORD)


def generate_fill(name: str, target: Target) -> list[Function]:
    """Define `name(walk, source, own, padding, table, first, count)`; `describe` gives `walk`."""
    f = Function(name, 7)
    walk, source, own, padding, table, first, count = f.args
    width, taps, source_batch, own_batch, unshifted = (walk[k] for k in range(1, 6))
    axes = [[walk[6 + 5 * axis + k] for k in range(5)] for axis in range(_AXES)]
    lanes = _lanes(target)
    lists, type_ = walk + (6 + 5 * _AXES) * builder.WORD, builder.vector(lanes, "i64")
    line_length, line_stride, line_size, pixel_step, own_step = axes[-1]
    line_step = line_stride * pixel_step

    def inside(place: Reg, size: Reg) -> Reg:
        return f.op(builder.vector(lanes, "i1"), f"icmp ult {place}, {f.splat(size, lanes).name}")

    done, rest = Cell(f.value(0)), first
    indices: list[Cell] = []
    for length, *_ in reversed(axes):
        indices.insert(0, Cell(rest % length))
        rest = rest // length
    image = Cell(rest)
    with f.repeat() as only_while:  # once for each line of the last axis
        places: list[Reg] = []
        corner, mine = source + image.get() * source_batch, own + image.get() * own_batch
        for index, (_, stride, _, source_step, step) in zip(indices, axes, strict=True):
            places.append(index.get() * stride)
            corner, mine = corner + places[-1] * source_step, mine + index.get() * step
        run = f.min(line_length - indices[-1].get(), count - done.get())
        rows = table + done.get() * width
        # The entry after the taps is the position's own pixel, with its own corner and step.
        with f.loop(0, width, lanes * builder.WORD) as column:
            *shifts, given = (f.load(type_, lists + width * k, column) for k in range(_AXES + 1))
            offsets = Cell(given)
            with f.when(unshifted.differs(0)):
                for shift, (*_, source_step, _) in zip(shifts, axes, strict=True):
                    offsets.set(offsets.get() + shift * f.splat(source_step, lanes))
            covered = [f.splat(place, lanes) + s for place, s in zip(places, shifts, strict=True)]
            is_own = (
                f.splat(column, lanes)
                + f.numbers(range(0, lanes * builder.WORD, builder.WORD), "i64")
            ).equals(f.splat(taps, lanes))
            on_line = inside(covered[0], axes[0][2]) & inside(covered[1], axes[1][2]) | is_own

            def by_lane(for_own: Reg | int, for_taps: Reg, is_own: Reg = is_own) -> Reg:
                return f.select(is_own, f.splat(f.value(for_own), lanes), for_taps)

            place = Cell(by_lane(0, covered[2]))
            address = Cell(by_lane(mine, f.splat(corner, lanes) + offsets.get()))
            stride = by_lane(0, f.splat(line_stride, lanes))
            step, nowhere = by_lane(own_step, f.splat(line_step, lanes)), f.splat(padding, lanes)
            with f.loop(rows + column, rows + run * width, width) as entry:
                valid = on_line & inside(place.get(), line_size)
                f.store(f.select(valid, address.get(), nowhere), entry)
                place.set(place.get() + stride)
                address.set(address.get() + step)
        done.set(done.get() + run)
        indices[-1].set(0)
        carry = f.value(1)
        for index, (length, *_) in zip(indices[-2::-1], axes[-2::-1], strict=True):
            following = index.get() + carry
            carry = f.convert("zext", following.equals(length), "i64")
            index.set(following - carry * length)
        image.set(image.get() + carry)
        only_while(done.get() < count)
    return [f]


def row_bytes(taps: int) -> int:
    """The length of a row of the table."""
    lanes = _lanes(host())
    return (taps // lanes + 1) * lanes * builder.WORD


def describe(
    source: Operand,
    own: Operand,
    stride: Shape,
    shifts: Sequence[Shape],
    starts: Sequence[int] = (),
) -> list[int]:
    """Parameters for a walk over the pixels of `own`, with taps at `position * stride + shift`.

    `starts` may give the channel at which each tap begins.
    """
    missing, width = _AXES - len(stride), row_bytes(len(shifts))
    batch, *steps, _ = (step * source.unit for step in source.strides)
    own_batch, *own_steps, _ = (step * own.unit for step in own.strides)
    words = [jit.address("window table", generate_fill), width, len(shifts) * builder.WORD]
    # If the image's size varies, `generate_fill` finds each tap's offset, which saves size code.
    words += [batch, own_batch, int(unshifted := varies(*steps)), *[1, 0, 1, 0, 0] * missing]
    for k, step in enumerate(steps):
        words += [own.shape[k + 1], stride[k], source.shape[k + 1], step, own_steps[k]]
    lists = [[shift[k] for shift in shifts] for k in range(len(stride))]
    offsets = [start * source.unit for start in starts] or [0] * len(shifts)
    for along, step in () if unshifted else zip(lists, map(hint, steps), strict=True):
        offsets = [offset + shift * step for offset, shift in zip(offsets, along, strict=True)]
    for entries in (*[()] * missing, *lists, offsets):
        words += [*entries, *[0] * (width // builder.WORD - len(entries))]
    return words


def forward(source: Operand, own: Operand, window: Window) -> list[int]:
    """`describe`, for the window itself."""
    return describe(source, own, window.stride, window.shifts())


class Table:
    """A kernel's view of the table. `width` is the bytes in a row, and `taps` those of its taps."""

    def __init__(self, walk: Reg, memory: Reg, source: Reg, own: Reg, padding: Reg | int = 0):
        self.f, self.start, self.width, self.taps = walk.f, memory, walk[1], walk[2]
        self._walk, self._arrays = walk, (source, own, padding)

    def fill(self, first: Reg, count: Reg) -> None:
        """Write the rows for some positions, of which there is at least one."""
        self.f.call("i64", self._walk[0], self._walk, *self._arrays, self.start, first, count)

    def pad(self, count: Reg, multiple: Reg) -> None:
        """Repeat the last of `count` rows, until their number is a multiple."""
        padded, end = (count + multiple - 1) // multiple * multiple, self.start + count * self.width
        with self.f.loop(end, self.start + padded * self.width, builder.WORD) as word:
            word[0] = (word - self.width)[0]

    def own(self, row: Reg) -> Reg:
        """The address of the own pixel of the position that has this row."""
        return self.f.load("i64", row, self.taps)

    @contextmanager
    def blocks(self, first: Reg, stop: Reg) -> Iterator[tuple[Reg, Reg]]:
        """Loop over positions, filling the table. Gives each block's first position and length."""
        with self.f.loop(first, stop, BLOCK) as top:
            count = self.f.min(stop - top, BLOCK)
            self.fill(top, count)
            yield top, count


def scratch(nbytes: int, step: Step) -> Pointer:
    """Memory that each thread of a step has for itself."""
    return tiling.per_thread(-(-nbytes // 64) * 64, step)


def block_scratch(positions: int, taps: int, step: Step) -> Pointer:
    """Room for the table of a kernel that goes through some positions, a block at a time."""
    return scratch(
        (BLOCK if taps <= MANY_TAPS else least(BLOCK, positions)) * row_bytes(taps), step
    )


def moving(x: Operand, *strides: int) -> Pointer:
    """The start of `x`, which moves by so many elements along each axis of the grid of tiles."""
    return Pointer(x.memory, x.offset * x.unit, [stride * x.unit for stride in strides])


def counter(*strides: int) -> Pointer:
    """A number that a kernel gets in place of an address."""
    return Pointer(COUNTER, 0, strides)


def laid_out(x: Operand, steps: list[Step], *, dense: bool = False) -> Operand:
    """`x` with contiguous channels, or with everything so. A copy, if needed, goes in `steps`."""
    result = Operand.scratch(x.shape, x.dtype)
    first = 0 if dense else -1
    if x.strides[first:] == result.strides[first:]:
        return x
    steps += tiling.copy(x, result)
    return result


def single_stride(shape: Shape, strides: Shape) -> int | None:
    """The one stride that walks all of some axes, if there is such."""
    moves = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    pairs = itertools.pairwise(moves)
    if any(outer != size * inner for (_, outer), (size, inner) in pairs):
        return None
    return moves[-1][1] if moves else 0


def finish(
    step: Step, out: Operand, epilogue: Body | None, *, by_image: bool = False
) -> list[Step]:
    """`step`, with the epilogue on each tile if its operands allow that, and else afterwards.

    The rows of the step are pixels of `out`. Its outer axis is groups of channels, or else images.
    """
    if epilogue is None:
        return [step]
    strides = []
    for operand in epilogue.operands:
        *pixels, channel = operand.spread(out.shape)
        row = single_stride(out.shape[by_image:-1], tuple(pixels[by_image:]))
        if row is None:
            return [step, *tiling.loop(out.shape, epilogue)]
        strides.append((pixels[0] if by_image else channel * step.cols, row, channel))
    step.calls.append(epilogue.call(step, strides))
    return [step]


def partial_sums(out: Operand, parts: int) -> tuple[Operand, list[Step]]:
    """Room for `parts` sums like `out`, and the steps that add them up."""
    whole = out.window((1, *out.shape), (0, *out.strides))
    if not varies(parts) and hint(parts) == 1:
        return whole, []
    sums = Operand.scratch((most(parts, 2), *out.shape), out.dtype)
    total = Body([sums, whole], [(1, scalar.fold("sum", scalar.operand(0, out.dtype)))])
    steps = only_if(several := below(1, parts), tiling.loop(sums.shape, total, [0]))
    if varies(several):
        steps += only_if(1 - several, tiling.copy(sums.window(out.shape, sums.strides[1:]), out))
    return sums, steps


def zeroed(x: Operand, value: int = 0) -> list[Step]:
    """Steps that fill `x` with zeros, or with another value."""
    return tiling.loop(x.shape, Body([x], [(0, scalar.const(value, x.dtype))]))


def parts_for(positions: int, nanoseconds: float) -> int:
    """Into how many parts to cut a sum over positions, so that threads can share it."""
    if (threads := thread_budget()) == 1:
        return 1
    each = most(1, least(4, positions // (8 * BLOCK * threads)))
    return select(below(nanoseconds, tiling.PARALLEL_FROM), 1, threads * each)
