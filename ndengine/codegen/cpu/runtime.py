"""Run a list of steps in one native call.

A step covers a `rows x cols` rectangle, repeated over some outer axes, with tiles. For each tile
it calls one or more tile functions, `f(pointers, parameters, rows, cols)`, whose pointers have been
moved to that tile. A matrix product followed by its fused epilogue is one step with two calls.

`bind` encodes steps as a table of integers, and returns a real built-in function that walks it.
That function takes NumPy arrays and Python floats as they are, so a call costs about 50 ns. Since a
program is data, a new shape or graph compiles nothing unless it needs a new tile function.

Any word of the table may be a `Dim`. Each call then fills in a copy, from the sizes that it is
given.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ndengine.codegen.cpu import builtin, size_code, thread_pool
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.target import Target
from ndengine.engine import thread_budget
from ndengine.storage import dims, faults, pool
from ndengine.storage.dtypes import UINT8

#: Slot 0 is the address 0, so an operand there counts elements. Slot 1 is scratch, on the stack if
#: it fits. Slot 2 is a record of `faults`: once a step has filled it in, no other step runs.
ZERO_SLOT, SCRATCH_SLOT, FAULT_SLOT, FIRST_ARGUMENT_SLOT = 0, 1, 2, 3
MAX_STACK_BYTES = 96 << 10
MAX_POINTERS = 64

Locate = Callable[[Any], tuple[int, int]]

# The words that begin a table. Those up to `_STEPS` differ from process to process.
_TEAM, _FLOAT, _NONE, _ALLOCATE, _MOST_STACK, _STEPS, _SCRATCH, _LONG_RUNNING = range(8)
_LENGTH, _PATCHES, _HEADER = 8, 9, 10
#: In place of a step's grain, these mark a `Repeat`, whose threads meet in each turn or only once.
_BY_TURNS, _BY_TILES = -1, -2


@dataclass(slots=True)
class Pointer:
    """How to find an operand of a tile. Strides are in bytes.

    `strides` has one entry for each outer axis, then one for a step to the next tile of rows and
    one for the next tile of columns. Scratch memory has none, and `per_thread` instead.
    The next three fields say what one row touches, for `step_fusion`. In a `Repeat`, it moves by
    `per_turn` in each turn, and by `if_odd` in every other one.
    """

    memory: Any
    offset: int = 0
    strides: Sequence[int] = ()
    per_thread: int = 0
    row_stride: int = 0
    row_bytes: int = 0
    writes: bool = False
    per_turn: int = 0
    if_odd: int = 0


@dataclass(slots=True)
class TileCall:
    """A tile function, with its operands and its integer parameters.

    `cols`, if not 0, replaces the tile's own. If the parameters depend on how many rows a tile has,
    `parameters_for` gives them for another number.
    """

    function: int
    pointers: list[Pointer]
    parameters: list[int]
    cols: int = 0
    parameters_for: Callable[[int], list[int]] | None = None


@dataclass(slots=True)
class Step:
    """Tiles that are independent of each other, and so may run in parallel.

    `by_rows` allows any other cut into tiles of whole rows. `nanoseconds` is the cost on one core.
    `invariant` marks a step whose result is the same in each turn of a loop, or each run of a
    program.
    """

    outer: Sequence[int]
    rows: int
    cols: int
    tile_rows: int
    tile_cols: int
    parallel: bool | int
    calls: list[TileCall] = field(default_factory=list)
    by_rows: bool = False
    nanoseconds: float = 0.0
    invariant: bool = False

    def moved(self, places: Mapping[Any, tuple[Any, int, int, int]]) -> Step:
        """The same work in other memories, each with its offset, `per_turn` and `if_odd`."""

        def move(p: Pointer) -> Pointer:
            if p.memory not in places:
                return p
            memory, start, *turning = places[p.memory]
            rest = p.strides, p.per_thread, p.row_stride, p.row_bytes, p.writes
            return Pointer(memory, start + p.offset, *rest, *turning)

        calls = [
            TileCall(c.function, [*map(move, c.pointers)], c.parameters, c.cols, c.parameters_for)
            for c in self.calls
        ]
        return replace(self, calls=calls)

    @property
    def memories(self) -> list[Any]:
        """What it reads and writes."""
        return [pointer.memory for call in self.calls for pointer in call.pointers]

    @property
    def grid(self) -> list[int]:
        """How many tiles there are along each axis."""
        return [*self.outer, _tiles(self.rows, self.tile_rows), _tiles(self.cols, self.tile_cols)]


def _tiles(size: Any, tile: Any) -> int:
    if type(tile) is dims.Dim and tile.op == "least":  # a tile that is cut to fit counts the same
        tile = next((b for a, b in (tile.args, tile.args[::-1]) if a is size), tile)
    return -(-size // tile)


@dataclass(slots=True)
class Repeat:
    """Steps that run `turns` times, with their pointers moved.

    If `chained`, there is one step, and no tile needs what another wrote in an earlier turn.
    """

    turns: int
    steps: list[Step]
    chained: bool = False
    invariant: bool = False

    @property
    def memories(self) -> list[Any]:
        """What it reads and writes."""
        return [memory for step in self.steps for memory in step.memories]

    @property
    def nanoseconds(self) -> float:
        """Its cost on one core."""
        return self.turns * sum(step.nanoseconds for step in self.steps)


def may_be_parallel(step: Step | Repeat) -> bool:
    """Whether threads share a step, at any size."""
    if isinstance(step, Repeat):
        return any(map(may_be_parallel, step.steps))
    return dims.varies(step.parallel) or bool(step.parallel)


def hoist(steps: list[Step], invariant: bool = True) -> list[Step]:
    """Mark some steps `invariant`, or not, and give them back."""
    for step in steps:
        step.invariant = invariant
    return steps


def encode(step: Step | Repeat, locate: Locate, turns: int | None = None) -> list[int]:
    """A step as the words that the runtime reads. In a `Repeat`, the turns are two more axes."""
    if isinstance(step, Repeat):
        inner = [word for x in step.steps for word in encode(x, locate, step.turns)]
        how = _BY_TILES if step.chained else _BY_TURNS
        return [4 + len(inner), step.turns, how, len(step.steps), *inner]
    grid, threads = step.grid, thread_budget()
    tiles = math.prod(grid)
    shared = step.parallel * dims.below(1, tiles) if threads > 1 else 0
    grain = dims.select(shared, dims.most(1, tiles // (16 * threads)), 0)
    grid = grid if turns is None else [turns, 2, *grid]
    words = [0, tiles, grain, len(grid), len(step.calls)]
    words += [step.rows, step.tile_rows, step.cols, step.tile_cols, *grid]
    for call in step.calls:
        assert len(call.pointers) <= MAX_POINTERS
        words += [call.function, len(call.pointers), len(call.parameters), call.cols]
        for pointer in call.pointers:
            slot, start = locate(pointer.memory)
            words += [slot, start + pointer.offset, pointer.per_thread]
            if turns is not None:
                words += [2 * pointer.per_turn, pointer.per_turn + pointer.if_odd]
            words += pointer.strides or [0] * (len(step.outer) + 2)
        words += call.parameters
    words[0] = len(words)
    return words


def _run_tiles(name: str) -> Function:
    """Read what `encode` wrote."""
    f = Function(f"{name}_tiles", 5)
    step, slots, first, stop, thread = f.args
    axes, grid = step[3], step + 9 * builder.WORD
    index, pointers = f.stack(axes * builder.WORD), f.stack(MAX_POINTERS * builder.WORD)
    skipped = slots[-1]  # the tiles of earlier turns
    with f.loop(first + skipped, stop + skipped) as tile:
        rest = Cell(tile)
        with f.loop(0, axes) as back:
            axis = axes - 1 - back
            index[axis] = 0
            with f.when(rest.get().differs(0)):
                index[axis] = rest.get() % grid[axis]
                rest.set(rest.get() // grid[axis])
        rows = f.min(step[5] - index[axes - 2] * step[6], step[6])
        cols = f.min(step[7] - index[axes - 1] * step[8], step[8])
        cursor = Cell(grid + axes * builder.WORD)
        with f.loop(0, step[4]):
            call = cursor.get()
            cursor.set(call + 4 * builder.WORD)
            with f.loop(0, call[1]) as k:
                entry = cursor.get()
                address = Cell(slots[entry[0]] + entry[1] + entry[2] * thread)
                with f.when(tile.differs(0)), f.loop(0, axes) as axis:
                    address.set(address.get() + index[axis] * entry[axis + 3])
                pointers[k] = address.get()
                cursor.set(entry + (axes + 3) * builder.WORD)
            own_cols = f.select(call[3].differs(0), call[3], cols)
            f.call("i64", call[0], pointers, cursor.get(), rows, own_cols)
            cursor.set(cursor.get() + call[2] * builder.WORD)
    return f


def _run_turns(name: str) -> Function:
    """Take each of some tiles through every turn of a chained `Repeat`."""
    f = Function(f"{name}_turns", 5)
    repeat, slots, first, stop, thread = f.args
    step = repeat + 4 * builder.WORD
    with f.loop(first, stop) as tile, f.loop(tile, repeat[1] * step[1], step[1]) as later:
        f.call("i64", f"{name}_tiles", step, slots, later, later + 1, thread)
    return f


def _run_steps(name: str) -> Function:
    """Run `count` steps, in turn number `turn` of the `Repeat` that they are in."""
    f = Function(f"{name}_steps", 5)
    start, count, slots, team, turn = f.args
    cursor, fault = Cell(start), slots[FAULT_SLOT]

    def run(function: str, work: Reg, step: Reg) -> None:
        tiles, grain = step[1], step[2]
        with f.when(grain.equals(0)):
            f.call("i64", function, work, slots, 0, tiles, 0)
        with f.when(grain.differs(0)):
            address = f.convert("ptrtoint", Reg(f, "ptr", f"@{function}"), "i64")
            f.call("i64", f"{name}_fork_join", team, address, work, slots, tiles, grain)

    with f.loop(0, count), f.when(fault[0].equals(0)):
        step = cursor.get()
        inner, slots[-1] = step + 4 * builder.WORD, turn * step[1]
        with f.when(step[2] >= 0):
            run(f"{name}_tiles", step, step)
        with f.when(step[2].equals(_BY_TILES)):
            run(f"{name}_turns", step, inner)
        with f.when(step[2].equals(_BY_TURNS)), f.loop(0, step[1]) as number:
            f.call("i64", f.name, inner, step[3], slots, team, number)
        cursor.set(step + step[0] * builder.WORD)
    return f


def _fill_in(name: str) -> Function:
    """Give a copy of a table with the words for some sizes, or 0 if there is no memory for it."""
    f = Function(f"{name}_fill_in", 2)
    table, sizes = f.args
    length, count = table[_LENGTH], table[_PATCHES]
    patches = table + length * builder.WORD
    code = patches + 2 * count * builder.WORD
    copy = f.call("i64", "PyMem_Malloc", (length + code[0] + code[1] + code[2]) * builder.WORD)
    with f.when(copy.equals(0)):
        f.give(f.call("i64", "PyErr_NoMemory"))
    registers = copy + length * builder.WORD
    nbytes, pointers = length * builder.WORD, (f.pointer(copy), f.pointer(table))
    f.call("void", "llvm.memcpy.p0.p0.i64", *pointers, nbytes, f.value(0, "i1"))
    with f.loop(0, code[0]) as k:
        size = f.call("i64", "PyLong_AsLongLong", builtin.items(sizes)[k + 1])
        size_code.store_integer(registers, k, size)
    f.call("i64", f"{name}_evaluate", code, registers)
    with f.loop(0, 2 * count, 2) as k:
        copy[patches[k]] = f.convert("fptosi", size_code.load(registers, patches[k + 1]), "i64")
    f.give(copy)
    return f


def _entry(name: str) -> Function:
    """A METH_FASTCALL function whose `self` is the table that `bind` wrote."""
    f = Function(name, 3)
    table_object, objects, count = f.args
    original = builtin.payload(table_object)
    filled, is_template = Cell(original), original[_PATCHES].differs(0)
    with f.when(is_template):
        filled.set(f.call("i64", f"{name}_fill_in", original, objects[count - 1]))
        with f.when(filled.get().equals(0)):
            f.give(0)
    table, scratch = filled.get(), Cell(f.value(0))

    def leave(result: Reg | int) -> None:
        with f.when(scratch.get().differs(0)):
            f.call("void", "Py_DecRef", scratch.get())
        with f.when(is_template):
            f.call("void", "PyMem_Free", table)
        f.give(result)

    slots = f.stack((count + FIRST_ARGUMENT_SLOT + 1) * builder.WORD) + builder.WORD
    on_heap = table[_SCRATCH] > table[_MOST_STACK]
    slots[ZERO_SLOT], slots[SCRATCH_SLOT] = 0, f.stack(f.min(table[_SCRATCH], table[_MOST_STACK]))
    with f.when(on_heap):
        nbytes = f.call("i64", "PyLong_FromLongLong", table[_SCRATCH])
        with f.when(nbytes.differs(0)):
            scratch.set(f.call("i64", "PyObject_CallOneArg", table[_ALLOCATE], nbytes))
            f.call("void", "Py_DecRef", nbytes)
        with f.when(scratch.get().equals(0)):
            leave(0)
        slots[SCRATCH_SLOT] = builtin.payload(scratch.get())
    slots[FAULT_SLOT] = fault = f.stack(faults.FIELDS * builder.WORD)
    for field_number in range(faults.FIELDS):
        fault[field_number] = 0
    with f.loop(0, count) as k:
        payload = objects[k] + builtin.PAYLOAD
        is_float = builtin.type_of(objects[k]).equals(table[_FLOAT])
        slots[k + FIRST_ARGUMENT_SLOT] = f.select(is_float, payload, payload[0])
    saved, long_running = Cell(f.value(0)), table[_LONG_RUNNING].differs(0)
    with f.when(long_running):
        saved.set(f.call("i64", "PyEval_SaveThread"))
    steps = table + _HEADER * builder.WORD
    f.call("i64", f"{name}_steps", steps, table[_STEPS], slots, table[_TEAM], 0)
    with f.when(long_running):
        f.call("void", "PyEval_RestoreThread", saved.get())
    with f.when(fault[0].differs(0)):
        leave(f.call("i64", "PyBytes_FromStringAndSize", fault, faults.FIELDS * builder.WORD))
    f.call("void", "Py_IncRef", table[_NONE])
    leave(original[_NONE])
    return f


def generate(name: str, target: Target) -> list[Function]:
    """The functions of the runtime."""
    own = [part(name) for part in (_entry, _fill_in, _run_steps, _run_turns, _run_tiles)]
    evaluate = size_code.generate_evaluate(f"{name}_evaluate")
    return [*own, evaluate, *thread_pool.generate(name, target)]


@functools.cache
def _team() -> int:
    return thread_pool.start(thread_budget(), jit.address("runtime", generate, "_helper"))


def _scratch(nbytes: int) -> Any:
    return pool.empty((nbytes,), UINT8)


class Table(NamedTuple):
    """Encoded steps. `functions` lists the places that hold a `jit.Address`, under each."""

    words: Any
    functions: dict[int, list[int]]
    parallel: bool

    def bound(self) -> Callable[..., None]:
        """A function that runs it. It checks nothing: its arguments must match their layouts.

        After them come the sizes, if any word is a `Dim`. It returns None, or the record of a
        failed check.
        """
        words, team = self.words.copy(), _team() if self.parallel else 0
        words[:_STEPS] = team, id(float), id(None), id(_scratch), MAX_STACK_BYTES
        for address, places in self.functions.items():
            words[places] = address
        return builtin.function(jit.address("runtime", generate), words)


def table_of(
    steps: Sequence[Step | Repeat], locate: Locate, scratch_bytes: int, long_running: int
) -> Table:
    """Encode steps. `locate` gives the slot and the byte offset of each `Pointer.memory`.

    A `long_running` function lets other Python threads run meanwhile.
    """
    words: list[Any] = [*[0] * _STEPS, len(steps), scratch_bytes, long_running, 0, 0]
    for step in steps:
        words += encode(step, locate)
    functions: dict[int, list[int]] = {}
    varying = {}
    for place, word in enumerate(words):
        if type(word) is jit.Address:
            functions.setdefault(word, []).append(place)
        elif type(word) is dims.Dim:
            varying[place], words[place] = word, 0
    words[_LENGTH], words[_PATCHES] = len(words), len(varying)
    if tracker := dims.thread.tracker:
        code = size_code.SizeCode(len(tracker.symbols))
        for position, symbol in enumerate(tracker.symbols):
            code.define(symbol, position)
        code.compute(varying.values())
        for place, word in varying.items():
            words += place, code.number(code.register(word))
        words += code.words()
    return Table(np.array(words, np.int64), functions, any(map(may_be_parallel, steps)))


def bind(
    steps: Sequence[Step], locate: Locate, scratch_bytes: int, *, long_running: bool
) -> Callable[..., None]:
    """A function that runs `steps`."""
    return table_of(steps, locate, scratch_bytes, long_running).bound()
