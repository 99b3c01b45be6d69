"""Run a list of steps in one native call.

A step covers a `rows x cols` rectangle, repeated over some outer axes, with tiles. For each tile
it calls one or more tile functions, `f(pointers, parameters, rows, cols)`, whose pointers have been
moved to that tile. A matrix product followed by its fused epilogue is one step with two calls.

`bind` encodes steps as a table of integers, and returns a real built-in function that walks it.
That function takes NumPy arrays and Python floats as they are, so a call costs about 50 ns. Since a
program is data, a new shape or graph compiles nothing unless it needs a new tile function.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ndengine.codegen.cpu import thread_pool
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.target import Target, llvm
from ndengine.engine import thread_budget
from ndengine.storage import faults

#: Slot 0 is the address 0, so an operand there counts elements. Slot 1 is scratch on the stack.
#: Slot 2 is a record of `faults`: once a step has filled it in, no other step runs.
ZERO_SLOT, STACK_SLOT, FAULT_SLOT, FIRST_ARGUMENT_SLOT = 0, 1, 2, 3
MAX_STACK_BYTES = 96 << 10
MAX_POINTERS = 64

# The offsets of `ob_type`, and of a float's value or an array's data pointer, which both follow the
# object header. NumPy's C API reads that field inline, so its place is part of NumPy's ABI.
_PAYLOAD = object.__basicsize__
_TYPE = _PAYLOAD - builder.WORD
_METH_FASTCALL = 0x80


@dataclass(slots=True)
class Pointer:
    """How to find an operand of a tile. Strides are in bytes.

    `strides` has one entry for each outer axis, then one for a step to the next tile of rows and
    one for the next tile of columns. Scratch memory has none, and `per_thread` instead.
    The remaining fields say what one row touches, for `chains`.
    """

    memory: Any
    offset: int = 0
    strides: Sequence[int] = ()
    per_thread: int = 0
    row_stride: int = 0
    row_bytes: int = 0
    writes: bool = False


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
    parallel: bool
    calls: list[TileCall] = field(default_factory=list)
    by_rows: bool = False
    nanoseconds: float = 0.0
    invariant: bool = False

    def moved(self, places: Mapping[Any, tuple[Any, int]]) -> Step:
        """The same work, with some memories replaced by others and a byte offset in each."""

        def move(p: Pointer) -> Pointer:
            if p.memory not in places:
                return p
            memory, start = places[p.memory]
            rest = p.strides, p.per_thread, p.row_stride, p.row_bytes, p.writes
            return Pointer(memory, start + p.offset, *rest)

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
        return [*self.outer, -(-self.rows // self.tile_rows), -(-self.cols // self.tile_cols)]


def hoist(steps: list[Step], invariant: bool = True) -> list[Step]:
    """Mark some steps `invariant`, or not, and give them back."""
    for step in steps:
        step.invariant = invariant
    return steps


def encode(step: Step, locate: Callable[[Any], tuple[int, int]]) -> list[int]:
    """A step as the words that the runtime reads."""
    grid = step.grid
    tiles = math.prod(grid)
    shared = step.parallel and tiles > 1 and thread_budget() > 1
    grain = max(1, tiles // (16 * thread_budget())) if shared else 0
    words = [0, tiles, grain, len(grid), len(step.calls)]
    words += [step.rows, step.tile_rows, step.cols, step.tile_cols, *grid]
    for call in step.calls:
        assert len(call.pointers) <= MAX_POINTERS
        words += [call.function, len(call.pointers), len(call.parameters), call.cols]
        for pointer in call.pointers:
            slot, start = locate(pointer.memory)
            words += [slot, start + pointer.offset, pointer.per_thread]
            words += pointer.strides or [0] * len(grid)
        words += call.parameters
    words[0] = len(words)
    return words


def _run_tiles(name: str) -> Function:
    """Read what `encode` wrote."""
    f = Function(f"{name}_tiles", 5)
    step, slots, first, stop, thread = f.args
    axes, grid = step[3], step + 9 * builder.WORD
    index, pointers = f.stack(axes * builder.WORD), f.stack(MAX_POINTERS * builder.WORD)
    with f.loop(first, stop) as tile:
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


def _entry(name: str) -> Function:
    """A METH_FASTCALL function whose `self` is the table that `bind` wrote."""
    f = Function(name, 3)
    table_object, objects, count = f.args
    table = f.load("i64", table_object, _PAYLOAD)
    steps, the_team, stack_bytes, long_running, float_type, none = (table[k] for k in range(6))
    slots = f.stack((count + FIRST_ARGUMENT_SLOT) * builder.WORD)
    slots[ZERO_SLOT], slots[STACK_SLOT] = 0, f.stack(stack_bytes)
    slots[FAULT_SLOT] = fault = f.stack(faults.FIELDS * builder.WORD)
    for field_number in range(faults.FIELDS):
        fault[field_number] = 0
    with f.loop(0, count) as k:
        payload = objects[k] + _PAYLOAD
        is_float = f.load("i64", objects[k], _TYPE).equals(float_type)
        slots[k + FIRST_ARGUMENT_SLOT] = f.select(is_float, payload, payload[0])
    saved = Cell(f.value(0))
    with f.when(long_running.differs(0)):
        saved.set(f.call("i64", "PyEval_SaveThread"))
    run_tiles = f.convert("ptrtoint", Reg(f, "ptr", f"@{name}_tiles"), "i64")
    cursor = Cell(table + 6 * builder.WORD)
    with f.loop(0, steps), f.when(fault[0].equals(0)):
        step = cursor.get()
        tiles, grain = step[1], step[2]
        with f.when(grain.equals(0)):
            f.call("i64", f"{name}_tiles", step, slots, 0, tiles, 0)
        with f.when(grain.differs(0)):
            f.call("i64", f"{name}_fork_join", the_team, run_tiles, step, slots, tiles, grain)
        cursor.set(step + step[0] * builder.WORD)
    with f.when(long_running.differs(0)):
        f.call("void", "PyEval_RestoreThread", saved.get())
    result = Cell(none)
    with f.when(fault[0].equals(0)):
        f.call("void", "Py_IncRef", none)
    with f.when(fault[0].differs(0)):
        result.set(f.call("i64", "PyBytes_FromStringAndSize", fault, faults.FIELDS * builder.WORD))
    f.give(result.get())
    return f


def generate(name: str, target: Target) -> list[Function]:
    """The functions of the runtime."""
    return [_entry(name), _run_tiles(name), *thread_pool.generate(name, target)]


@functools.cache
def _team() -> int:
    return thread_pool.start(thread_budget(), jit.address("runtime", generate, "_helper"))


@functools.cache
def _function_maker() -> Callable[[Any], Callable[..., None]]:
    for name in (
        "Py_IncRef", "PyEval_SaveThread", "PyEval_RestoreThread", "PyBytes_FromStringAndSize",
        "PyThread_acquire_lock", "PyThread_release_lock",
    ):  # fmt: skip
        address = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
        llvm().add_symbol(name, address)
    label = ctypes.create_string_buffer(b"program")
    fields = ctypes.addressof(label), jit.address("runtime", generate), _METH_FASTCALL, 0
    method_def = (ctypes.c_int64 * 4)(*fields)
    # Functions point at both of these until the interpreter is gone.
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object((label, method_def)))
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda table: new(method_def, table, None)


def bind(
    steps: Sequence[Step],
    locate: Callable[[Any], tuple[int, int]],
    stack_bytes: int,
    *,
    long_running: bool,
) -> Callable[..., None]:
    """A function that runs `steps`. It checks nothing: its arguments must match their layouts.

    `locate` gives the slot and the byte offset of each `Pointer.memory`. A `long_running` function
    lets other Python threads run meanwhile. It returns None, or the record of a failed check.
    """
    make = _function_maker()
    encoded = [encode(step, locate) for step in steps]
    the_team = _team() if any(words[2] for words in encoded) else 0
    table = [len(steps), the_team, stack_bytes, long_running, id(float), id(None)]
    for words in encoded:
        table += words
    return make(np.array(table, np.int64))
