"""Turn work on strided arrays into steps: choose loop order, tile sizes and threads.

An op's `native=` function receives its inputs and its result `out` as `Operand`s, and returns
steps, usually built by `loop` and `copy` here. It asks for scratch by making a new `Memory`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from ndengine.codegen import scalar
from ndengine.codegen.cpu import gemm, loops
from ndengine.codegen.cpu.loops import Access, Loop, Span
from ndengine.codegen.cpu.runtime import Pointer, Step, TileCall, only_if
from ndengine.codegen.scalar import Expr
from ndengine.codegen.target import cache_bytes, host
from ndengine.engine import thread_budget
from ndengine.storage.dims import (
    below,
    hint,
    is_known_below,
    is_same,
    least,
    most,
    rounded_up,
    select,
    surely_at_most,
    varies,
)
from ndengine.storage.dtypes import FLOAT32, FLOAT64, DType
from ndengine.storage.spec import Shape, dense_strides, moves

#: What one core does, for estimates of cost.
FLOPS_PER_NANOSECOND, BYTES_PER_NANOSECOND = 150, 25
#: Less work than this, in nanoseconds, is not worth sharing among threads.
PARALLEL_FROM = 10_000
#: A longer step is left out of chains, so that threads can balance its load.
CHAINED_UP_TO = 200_000
#: A longer fold is cut into pieces, which are then folded in turn: this is pairwise summation.
FOLD_COLS, FOLD_ROWS = 1 << 14, 256
#: A result that has this many bytes, and as many as the last cache, is written past the caches.
STREAMED_FROM = 32 << 20
_TRANSPOSED_TILE = 64
_SHORT_AXIS = 6
_NANOSECONDS = {"library": 0.15, "div": 0.05, "operand": 0.02}


class Memory:
    """Some bytes. The compiler decides where they live.

    `on_host` marks an input that belongs to no device: a Python number, or a random key.
    """

    __slots__ = ("nbytes", "on_host")

    def __init__(self, nbytes: int, on_host: bool = False) -> None:
        self.nbytes, self.on_host = nbytes, on_host


#: Not memory at all: each element of an operand here is its own offset.
COUNTER = Memory(0)
#: Where a check records its failure; see `ndengine.storage.faults`.
FAULT = Memory(0)


@dataclass(frozen=True, slots=True)
class Operand:
    """An array within some memory. The offset and strides count elements."""

    memory: Memory
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    def __hash__(self) -> int:
        return hash(self.memory)  # that of a Dim would pin it

    @staticmethod
    def scratch(shape: Shape, dtype: DType) -> Operand:
        """A contiguous array in new memory."""
        return Operand(
            Memory(math.prod(shape) * dtype.itemsize), dtype, shape, dense_strides(shape)
        )

    @property
    def unit(self) -> int:
        """The bytes from one element to the next."""
        return 1 if self.memory is COUNTER else self.dtype.itemsize

    def window(self, shape: Shape, strides: Shape, offset: int = 0) -> Operand:
        """Another array in the same memory, starting `offset` elements after this one."""
        return Operand(self.memory, self.dtype, tuple(shape), tuple(strides), self.offset + offset)

    def spread(self, shape: Sequence[int]) -> Shape:
        """The strides after broadcasting to `shape`."""
        own = (
            step if moves(size) else 0 for size, step in zip(self.shape, self.strides, strict=True)
        )
        return (*[0] * (len(shape) - len(self.shape)), *own)

    def pointer(self, strides: Sequence[int], step: Step, writes: bool = False) -> Pointer:
        """Where this array is in each tile, given its strides along the step's axes."""
        *outer, row, col = (stride * self.unit for stride in strides)
        grid = [*outer, row * step.tile_rows, col * step.tile_cols]
        row_bytes = col * (step.cols - 1) + self.unit
        return Pointer(self.memory, self.offset * self.unit, grid, 0, row, row_bytes, writes)


@dataclass
class Body:
    """Expressions over `operands`. `stores` pairs an operand's number with its new value."""

    operands: list[Operand]
    stores: list[tuple[int, Expr]]
    #: How long its folded rows are, if their length varies and the caller has seen to that.
    span: Span | None = None

    def nanoseconds(self) -> float:
        """A rough cost for each element."""
        varying: dict[Expr, float] = {}
        for expr in scalar.walk(expr for _, expr in self.stores):
            loads = expr.kind == "operand" and any(self.operands[expr.detail].strides)
            if loads or any(arg in varying for arg in expr.args):
                varying[expr] = _NANOSECONDS.get(expr.kind, 0.01)
        return sum(varying.values()) + 0.03 * len(self.stores)

    def _streams(self, step: Step) -> bool:
        """Whether its results are whole cache lines that would be evicted before they are used."""
        results = [self.operands[k] for k, _ in self.stores]
        memories = [x.memory for x in self.operands]
        size, lanes = math.prod(step.outer) * step.rows * step.cols, loops.lanes_for(host())
        fewest = max(STREAMED_FROM, cache_bytes(3))
        return not step.calls and all(
            hint(size) * x.unit >= fewest and lanes * x.unit >= 64 and memories.count(x.memory) == 1
            for x in results
        )

    def _walk(
        self, step: Step, strides: Sequence[Shape], accesses: list[Access]
    ) -> tuple[list[Access], bool]:
        """The quickest accesses for a loop with no fold, and whether that loop is flat."""
        units = {k for k, access in enumerate(accesses) if access is Access.UNIT}
        same_rows = {k for k in units if not strides[k][-2]}

        def changed(which: set[int], new: Access) -> list[Access]:
            return [new if k in which else access for k, access in enumerate(accesses)]

        # An epilogue's small tile is in cache, so it may be walked in any order.
        hot = (
            step.calls
            and hint(step.rows) >= 16
            and hint(step.tile_cols * step.tile_rows) <= 1 << 14
        )
        whole_vectors = hint(least(step.cols, step.tile_cols)) % loops.lanes_for(host()) == 0
        if hot and len(same_rows) >= 2 and whole_vectors:
            return changed(same_rows, Access.PER_COLUMN), False
        if _lie_end_to_end(step, accesses, [row for *_, row, _ in strides]):
            return changed(same_rows, Access.PERIODIC), True
        if self._streams(step):
            return changed(units & {k for k, _ in self.stores}, Access.STREAMED), False
        return accesses, False

    def _span(self, cols: int) -> Span:
        """How long the folded rows can be. If that varies, only rounding is worth a guard."""
        if not varies(cols):
            return loops.span_for(cols, host())
        if self.span is not None:
            return self.span
        return Span.BLOCK if self.rounds_by_span and cols <= loops.block_for(host()) else Span.ANY

    @property
    def rounds_by_span(self) -> bool:
        """Several blocks of float32 are added up in float64, and a lone one is not."""
        exprs = scalar.walk(expr for _, expr in self.stores)
        return any(e.kind == "fold" and e.detail == "sum" and e.dtype == FLOAT32 for e in exprs)

    def call(self, step: Step, strides: Sequence[Shape], axis: int | None = None) -> TileCall:
        """The call that does this on each tile. `strides` are the operands', by the step's axes."""
        written = {k for k, _ in self.stores}
        accesses, parameters = [], []
        for k, (operand, (*_, row, col)) in enumerate(zip(self.operands, strides, strict=True)):
            if operand.memory is COUNTER:
                access = Access.COUNTER if col or is_same(step.cols, 1) else Access.ROW_COUNTER
            elif col == 1 or (is_same(step.cols, 1) and k in written):
                access = Access.UNIT
            elif col:
                access = Access.STRIDED
            else:
                access = Access.PER_ROW if row or k in written else Access.FIXED
            accesses.append(access)
            parameters += [row * operand.unit, col * operand.unit]
        accesses, flat = self._walk(step, strides, accesses) if axis is None else (accesses, False)
        span = self._span(step.tile_cols) if axis == 1 else Span.ANY
        function = Loop(accesses, self.stores, axis, span, flat).address()
        pointers = [x.pointer(strides[k], step, k in written) for k, x in enumerate(self.operands)]
        return TileCall(function, pointers, parameters)


def _lie_end_to_end(step: Step, accesses: list[Access], row_strides: list[int]) -> bool:
    """Whether a step has many short rows that a flat loop could take."""
    lanes = loops.lanes_for(host())
    longest = loops.LONGEST_PERIOD if not varies(step.cols) and step.cols % lanes else lanes * 2
    if varies(cols := cast(Any, step.cols)) and not cols.tracker.cheap:
        longest = 8  # so that few lengths fail the guard
    return (
        hint(step.rows) >= (2 if varies(step.rows) else 16)
        and all(
            access is Access.FIXED
            or (access is Access.UNIT and (not row or is_same(row, step.cols)))
            for access, row in zip(accesses, row_strides, strict=True)
        )
        and step.cols <= longest
        and (is_same(step.cols, step.tile_cols) or step.cols <= step.tile_cols)
    )


class Axis(NamedTuple):
    """An axis of a loop, with each operand's stride along it."""

    size: int
    folded: bool
    strides: tuple[int, ...]


def merged(axes: list[Axis]) -> list[Axis]:
    """Join neighbouring axes that every operand walks as one."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1][1:] == (axis.folded, tuple(axis.size * s for s in axis.strides)):
            result[-1] = axis._replace(size=result[-1].size * axis.size)
        else:
            result.append(axis)
    return result


def in_memory_order(shape: Shape, folded: Sequence[int], body: Body) -> list[Axis]:
    """The axes that move, as the first full-size operand lays them out; results before inputs."""
    spread = [operand.spread(shape) for operand in body.operands]
    axes = [
        Axis(n, k in folded, tuple(s[k] for s in spread)) for k, n in enumerate(shape) if moves(n)
    ]
    candidates = [*(k for k, _ in body.stores), *range(len(spread))]
    leader = next((k for k in candidates if all(axis.strides[k] for axis in axes)), None)
    if leader is not None:
        # With no fold, any order gives the same bits.
        axes.sort(key=lambda a: -abs(a.strides[leader] if folded else hint(a.strides[leader])))
    return axes


def _arrange(shape: Shape, folded: Sequence[int], body: Body, *, whole_rows: bool) -> list[Axis]:
    """Order the axes so that the last two are the rows and the columns of a tile."""
    axes = in_memory_order(shape, folded, body)
    if whole_rows:
        axes.sort(key=lambda axis: axis.folded)
    idle = Axis(1, False, (0,) * len(body.operands))
    joined = merged(axes) or [idle]
    chainable = len(joined) == 1 < len(axes) and hint(joined[0].size) < STREAMED_FROM // 8
    if chainable and not folded and surely_at_most(64, joined[0].size // axes[0].size):
        joined = [axes[0], *merged(axes[1:])]  # long rows cost nothing, and `chains` needs them
    *outer, cols = joined
    if folded and not whole_rows and cols.size <= _SHORT_AXIS and outer and outer[-1].size >= 64:
        outer[-1], cols = cols, outer[-1]  # filling the lanes one by one beats leaving most idle
    crossing = [k for k, stride in enumerate(cols.strides) if abs(stride) > 1]
    ordering = len(outer) > 1 and sum(axis.folded for axis in joined) > 1

    def suits_rows(axis: Axis) -> tuple[bool, bool, int]:
        transposes = any(abs(axis.strides[k]) == 1 for k in crossing)
        # Which of several folded axes is taken decides the order of the terms.
        size, width = (axis.size, cols.size) if ordering else (hint(axis.size), hint(cols.size))
        return axis.folded and not cols.folded, transposes, min(size, 512 // width)

    rows = max(reversed(outer), key=suits_rows, default=idle)
    return [*(axis for axis in outer if axis is not rows), rows, cols]


def per_thread(nbytes: int, step: Step) -> Pointer:
    """Scratch of which each thread that takes part in a step has its own."""
    return Pointer(Memory(nbytes * select(step.parallel, thread_budget(), 1)), per_thread=nbytes)


def share(step: Step, nanoseconds: float, *, rows_by: int = 1, cols_by: int = 64) -> None:
    """Shrink the tiles of a step until threads can share them. A `_by` of 0 forbids that cut."""
    threads = thread_budget()
    if threads == 1 or is_known_below(nanoseconds, PARALLEL_FROM):
        step.parallel = False
        return
    step.parallel = 1 - below(nanoseconds, PARALLEL_FROM)
    shares = threads * least(8, 1 + math.floor(nanoseconds / (8 * PARALLEL_FROM)))
    wanted = most(1, step.parallel * shares)
    for name, multiple in (("tile_rows", rows_by), ("tile_cols", cols_by)):
        if multiple and not surely_at_most(size := getattr(step, name), multiple):
            pieces = most(1, -(-wanted // math.prod(step.grid)))
            setattr(step, name, least(size, -(-size // (pieces * multiple)) * multiple))


def loop(shape: Shape, body: Body, folded: Sequence[int] = (), *, first: bool = True) -> list[Step]:
    """Steps that evaluate `body` over `shape`. Its folds run along the axes `folded`.

    Unless this is their `first` stage, they fold partial results.
    """
    if 0 in shape:
        return []
    roots = [expr for _, expr in body.stores]
    exprs = scalar.walk(roots)
    uses_folds = any(arg.kind == "fold" for expr in exprs for arg in expr.args)
    if not any(expr.kind == "fold" for expr in exprs):
        folded = ()
    *outer, rows, cols = axes = _arrange(shape, folded, body, whole_rows=uses_folds)
    axis = 1 if cols.folded else 0 if rows.folded else None
    undecided = axis == 1 and varies(cols.size) and body.span is None and body.rounds_by_span
    if undecided and first and not cast(Any, cols.size).tracker.cheap:
        long = below(loops.block_for(host()), cols.size)
        ways = (Span.ANY, long), (Span.BLOCK, 1 - long)
        return [
            x for s, flag in ways for x in only_if(flag, loop(shape, replace(body, span=s), folded))
        ]
    step = Step([a.size for a in outer], rows.size, cols.size, rows.size, cols.size, False)
    pairs = zip(rows.strides, cols.strides, strict=True)
    transposing = axis is None and any(abs(c) > 1 == abs(r) for r, c in pairs)
    if axis == 0:
        step.tile_rows, step.tile_cols = least(rows.size, FOLD_ROWS), least(cols.size, 4096)
    elif axis == 1 and not uses_folds:
        # Each lane adds up as many terms with narrow vectors as with sixteen lanes.
        step.tile_cols = least(cols.size, FOLD_COLS * loops.lanes_for(host()) // 16)
    elif transposing:
        step.tile_rows, step.tile_cols = (least(a.size, _TRANSPOSED_TILE) for a in (rows, cols))
    # A short row takes as long as a whole vector, and a transposed one several times as long.
    effort = 3 if any(abs(stride) > 1 for stride in cols.strides) else 1
    cost = math.prod(shape) // cols.size * most(cols.size, 16) * (body.nanoseconds() * effort)
    whole = is_same(step.tile_rows, rows.size) and is_same(step.tile_cols, cols.size)
    step.by_rows = not outer and axis != 0 and whole and hint(cost) < CHAINED_UP_TO
    step.nanoseconds = cost
    share(step, cost, rows_by=int(axis != 0), cols_by=0 if axis == 1 else 64)
    strides = list(zip(*(a.strides for a in axes), strict=True))
    if uses_folds and (varies(cols.size) or cols.size > loops.lanes_for(host())):
        step.calls.append(_with_row_scratch(step, body, strides))
        return [step]
    if transposing and all(varies(a.size) or a.size >= 8 for a in (rows, cols)):
        return [_with_transposing(step, body, strides)]
    alone, pieces = sum(a.folded for a in axes) == 1, step.grid[(axis or 0) - 2]
    # A second stage with one piece changes no bit, so a template has it and needs no guard.
    if axis is None or (
        alone and (uses_folds or (is_known_below(pieces, 2) if first else pieces == 1))
    ):
        step.calls.append(body.call(step, strides, axis))
        return [step]
    step.by_rows = False
    return _fold_in_stages(step, body, axes, strides, axis - 2)


def _with_transposing(step: Step, body: Body, strides: list[Shape]) -> Step:
    """Turn each tile of a transposed input in scratch first: shuffles beat gathers severalfold."""
    written, side = {k for k, _ in body.stores}, _TRANSPOSED_TILE
    operands, turned = list(body.operands), {}
    (target, value), *others = body.stores
    # A plain copy in whole vectors needs no scratch: its tiles are turned straight into place.
    plain = value.kind == "operand" and not others and strides[target][-1] == 1
    whole = all(is_same(size % 16, 0) for size in (step.rows, step.cols, step.tile_rows))
    in_place = plain and len(operands) == 2 and whole
    for k, x in enumerate(body.operands):
        *_, row, col = strides[k]
        if row == 1 < abs(col) and k not in written and x.unit in (4, 8):
            operands[k] = Operand.scratch((thread_budget(), side, side), x.dtype)
            scratch = turned[k] = Pointer(operands[k].memory, per_thread=side * side * x.unit)
            shape = gemm.Shape.choose(FLOAT32 if x.unit == 4 else FLOAT64, side)
            source, stride = x.pointer(strides[k], step), side * x.unit
            if in_place:
                scratch = operands[target].pointer(strides[target], step)
                stride = strides[target][-2] * x.unit
            step.calls.append(
                gemm.pack_call(shape, gemm.Packing.TRANSPOSE, source, col * x.unit, scratch, stride)
            )
            if in_place:
                step.by_rows = False
                return step
            strides[k] = (*[0] * len(step.outer), side, 1)
    call = Body(operands, body.stores).call(step, strides)
    call.pointers = [turned.get(k, pointer) for k, pointer in enumerate(call.pointers)]
    step.calls.append(call)
    step.by_rows &= not turned
    return step


def _with_row_scratch(step: Step, body: Body, strides: list[Shape]) -> TileCall:
    """The call for several passes over each row. Costly values that two passes need are kept."""
    roots = [expr for _, expr in body.stores]
    depth = scalar.passes_needed(roots)
    needed_by: dict[Expr, set[int]] = {}
    wanted = [*roots, *(expr.args[0] for expr in depth if expr.kind == "fold")]
    for root in wanted:
        for expr in scalar.walk([root], stop=lambda e: e.kind == "fold"):
            needed_by.setdefault(expr, set()).add(depth[root])
    costly = [e for e, passes in needed_by.items() if e.kind == "library" and len(passes) > 1]
    kept = [e for e in costly if e not in set(roots)][:4]
    rows = [Operand.scratch((thread_budget(), rounded_up(step.cols, 16)), e.dtype) for e in kept]
    first = len(body.operands)
    longer = Body(body.operands + rows, body.stores + list(enumerate(kept, first)), body.span)
    call = longer.call(step, strides + [(*[0] * len(step.outer), 0, 1)] * len(rows), 1)
    for pointer, row in zip(call.pointers[first:], rows, strict=True):
        pointer.per_thread = row.shape[1] * row.unit
    return call


def _fold_in_stages(
    step: Step, body: Body, axes: list[Axis], strides: list[Shape], inner: int
) -> list[Step]:
    """Let each tile write a partial result, then fold those. `inner` is the axis a tile folds."""
    sizes = [axis.size for axis in axes]
    folded = [n for n, axis in enumerate(axes) if axis.folded]
    # Among several folded axes, one of size 1 would change the order of the terms.
    sizes[inner] = 1 if len(folded) > 1 and step.grid[inner] == 1 else step.grid[inner]
    operands, later, partials = list(body.operands), [], {}
    for k, expr in body.stores:
        if expr.kind == "fold":
            partial = partials[k] = Operand.scratch(tuple(sizes), expr.dtype)
            kept = tuple(1 if axis.folded else axis.size for axis in axes)
            value = scalar.operand(0, expr.dtype)
            if any(moves(sizes[n]) for n in folded):  # a guard may just have left one piece
                value = scalar.fold(expr.detail, value)
            again = Body([partial, operands[k].window(kept, strides[k])], [(1, value)])
            later += loop(partial.shape, again, folded, first=False)
            within_tile = list(partial.strides)
            within_tile[inner] = 0
            operands[k], strides[k] = partial, tuple(within_tile)
    call = replace(body, operands=operands).call(step, strides, inner + 2)
    for k, partial in partials.items():
        grid_strides = list(call.pointers[k].strides)
        grid_strides[inner] = partial.strides[inner] * partial.unit
        call.pointers[k].strides = grid_strides
    step.calls.append(call)
    return [step, *later]


def copy_with(
    loop: Callable[[Shape, Body], list[Any]], source: Operand, destination: Operand
) -> list[Any]:
    """Steps that copy, broadcast and cast, as one backend's `loop` makes them."""
    if replace(source, strides=()) == replace(destination, strides=()):
        if source.spread(source.shape) == destination.spread(source.shape):
            return []  # the compiler had it computed there
    value = scalar.cast(scalar.operand(0, source.dtype), destination.dtype)
    return loop(destination.shape, Body([source, destination], [(1, value)]))


copy = functools.partial(copy_with, loop)
