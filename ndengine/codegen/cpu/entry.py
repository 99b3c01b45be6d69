"""Make a real built-in function of a list of steps.

It takes NumPy arrays and Python numbers as they are, and may make its own results, so a small
program needs no Python frame. Any word of its table may be a `Dim`: a call then fills it in
from the sizes that it is given.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndengine.codegen.cpu import builtin, matcher, runtime, size_code, thread_pool
from ndengine.codegen.cpu.runtime import FIRST_ARGUMENT_SLOT, Locate, Repeat, Step
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.target import Target
from ndengine.engine import thread_budget
from ndengine.storage import dims, faults, pool
from ndengine.storage.spec import Spec

MAX_STACK_BYTES = 96 << 10

# The words that begin a table. These differ from process to process:
_TEAM, _FLOAT, _INT, _BOOL, _NONE, _ARRAY, _NEW_ARRAY, _SET_BASE = range(8)
_ALLOCATE, _REPORT, _SMALLEST, _LARGE, _RECENT, _MOST_STACK, _CONSTANTS = range(8, 15)
# and these do not. Then come the results, the steps, registers, size code, and the places to fill
# in.
_STEPS, _SCRATCH, _LONG_RUNNING, _INPUTS, _RESULTS, _SINGLE = range(15, 21)
_FIRST_STEP, _REGISTERS, _CODE, _PATCHES, _USERS, _HEADER = range(21, 27)
_WRITEABLE = 0x400


def _fill_in(name: str) -> Function:
    """Give a table with the words for some sizes, or 0 if there is no memory for it.

    That is the table itself, unless a call with other sizes is still running on it.
    """
    f = Function(f"{name}_fill_in", 2)
    original, sizes = f.args
    count, code = original[_PATCHES], original + original[_CODE] * builder.WORD
    changed, table = Cell(f.value(0)), Cell(original)

    def size(k: Reg) -> Reg:
        value = f.call("i64", "PyLong_AsLongLong", builtin.items(sizes)[k + 1])
        return f.convert("bitcast", f.convert("sitofp", value, "double"), "i64")

    with f.loop(0, code[0]) as k, f.when(size(k).differs(original[original[_REGISTERS] + k])):
        changed.set(1)
    with f.when(changed.get().equals(0)):
        f.give(original)
    with f.when(original[_USERS].differs(0)):
        nbytes = original[_CODE] * builder.WORD
        table.set(f.call("i64", "PyMem_Malloc", nbytes))
        with f.when(table.get().equals(0)):
            f.give(f.call("i64", "PyErr_NoMemory"))
        pointers = f.pointer(table.get()), f.pointer(original)
        f.call("void", "llvm.memcpy.p0.p0.i64", *pointers, nbytes, f.value(0, "i1"))
    filled = table.get()
    registers = filled + original[_REGISTERS] * builder.WORD
    with f.loop(0, code[0]) as k:
        registers[k] = size(k)
    f.call("i64", f"{name}_evaluate", code, registers)
    patches = code + (3 + code[1] + code[2]) * builder.WORD
    with f.loop(0, 2 * count, 2) as k:
        filled[patches[k]] = f.convert("fptosi", size_code.load(registers, patches[k + 1]), "i64")
    f.give(filled)
    return f


def _new_bytes(name: str) -> Function:
    """Give a new reference to an array of at least `count` bytes from the pool, or 0."""
    f = Function(f"{name}_bytes", 2)
    table, count = f.args
    recent, is_small = table[_RECENT], count < table[_LARGE]
    best, fewest, spare = Cell(f.value(0)), Cell(4 * count), Cell(f.value(-1))
    with f.when(is_small), f.loop(0, builtin.payload(recent)) as k:
        lease = builtin.list_items(recent)[k]
        with f.when(lease.equals(table[_NONE])):
            spare.set(k)
        with f.when(lease.differs(table[_NONE]) & builtin.has_one_reference(lease)):
            size = builtin.layout(lease)[1][0]
            with f.when((size >= count) & (size < fewest.get())):
                best.set(lease)
                fewest.set(size)
    with f.when(best.get().differs(0)):
        f.call("void", "Py_IncRef", best.get())
        f.give(best.get())
    number = f.call("i64", "PyLong_FromLongLong", count)
    with f.when(number.equals(0)):
        f.give(0)
    block = f.call("i64", "PyObject_CallOneArg", table[_ALLOCATE], number)
    f.call("void", "Py_DecRef", number)
    with f.when(is_small & block.differs(0)):
        any_place = ((block * 0x5851F42D4C957F2D) >> 40) % builtin.payload(recent)
        f.call("void", "Py_IncRef", block)
        f.call(
            "i32",
            "PyList_SetItem",
            recent,
            f.select(spare.get() < 0, any_place, spare.get()),
            block,
        )
    f.give(block)
    return f


def _new_result(name: str) -> Function:
    """Give a new array, or 0. Its description is a dtype, its bytes, its rank and its shape."""
    f = Function(f"{name}_result", 2)
    table, result = f.args

    def array(data: Reg | int, flags: int) -> Reg:
        f.call("void", "Py_IncRef", result[0])
        layout = result[0], result[2], result + 3 * builder.WORD, 0
        return f.call("i64", table[_NEW_ARRAY], table[_ARRAY], *layout, data, flags, 0)

    with f.when(result[1] < table[_SMALLEST]):
        f.give(array(0, 0))
    block = f.call("i64", f"{name}_bytes", table, result[1])
    with f.when(block.equals(0)):
        f.give(0)
    made = array(builtin.payload(block), _WRITEABLE)
    with f.when(made.equals(0)):
        f.call("void", "Py_DecRef", block)
        f.give(0)
    f.call("i64", table[_SET_BASE], made, block)
    f.give(made)
    return f


def _run(name: str) -> Function:
    """Run a filled table, and give the function's result. It lists new references in `made`."""
    f = Function(f"{name}_run", 4)
    table, objects, count, made = f.args
    inputs, results, none = f.min(table[_INPUTS], count), table[_RESULTS], table[_NONE]
    slots = f.stack((inputs + results + FIRST_ARGUMENT_SLOT + 2) * builder.WORD) + 2 * builder.WORD
    numbers = f.stack(inputs * builder.WORD)
    slots[runtime.ZERO_SLOT], slots[runtime.CONSTANT_SLOT] = 0, table[_CONSTANTS]
    with f.loop(0, inputs) as k:
        kind, slot = builtin.type_of(objects[k]), k + FIRST_ARGUMENT_SLOT
        payload = objects[k] + builtin.PAYLOAD
        slots[slot] = f.select(kind.equals(table[_FLOAT]), payload, payload[0])
        with f.when(kind.equals(table[_INT]) | kind.equals(table[_BOOL])):
            slots[slot] = place = numbers + k * builder.WORD
            f.store(f.call("double", "PyLong_AsDouble", objects[k]), place)
            with f.when(f.call("i64", "PyErr_Occurred").differs(0)):
                f.give(0)
    cursor = Cell(table + _HEADER * builder.WORD)
    with f.loop(0, results) as k:
        given, made[k] = inputs + 1 + k, none
        with f.when(given < count):
            made[k] = objects[given]
        with f.when(made[k].differs(none)):
            f.call("void", "Py_IncRef", made[k])
        with f.when(made[k].equals(none)):
            made[k] = f.call("i64", f"{name}_result", table, cursor.get())
            with f.when(made[k].equals(0)):
                f.give(0)
        slots[inputs + FIRST_ARGUMENT_SLOT + k] = builtin.payload(made[k])
        cursor.set(cursor.get() + (cursor.get()[2] + 3) * builder.WORD)
    slots[runtime.SCRATCH_SLOT] = f.stack(f.min(table[_SCRATCH], table[_MOST_STACK]))
    with f.when(table[_SCRATCH] > table[_MOST_STACK]):
        made[results] = scratch = f.call("i64", f"{name}_bytes", table, table[_SCRATCH])
        with f.when(scratch.equals(0)):
            f.give(0)
        slots[runtime.SCRATCH_SLOT] = builtin.payload(scratch)
    slots[runtime.FAULT_SLOT] = fault = f.stack(faults.FIELDS * builder.WORD)
    for field_number in range(faults.FIELDS):
        fault[field_number] = 0
    saved, long_running = Cell(f.value(0)), table[_LONG_RUNNING].differs(0)
    with f.when(long_running):
        saved.set(f.call("i64", "PyEval_SaveThread"))
    steps = table + table[_FIRST_STEP] * builder.WORD
    f.call("i64", f"{name}_steps", steps, table[_STEPS], slots, table[_TEAM], 0)
    with f.when(long_running):
        f.call("void", "PyEval_RestoreThread", saved.get())
    with f.when(fault[0].differs(0)):
        record = f.call("i64", "PyBytes_FromStringAndSize", fault, faults.FIELDS * builder.WORD)
        with f.when(record.differs(0)):
            f.call("i64", "PyObject_CallOneArg", table[_REPORT], record)  # which raises
            f.call("void", "Py_DecRef", record)
        f.give(0)
    with f.when(table[_SINGLE].differs(0)):
        first = f.select(results.equals(0), none, made[0])
        f.call("void", "Py_IncRef", first)
        f.give(first)
    sequence = f.call("i64", "PyTuple_New", results)
    with f.when(sequence.differs(0)), f.loop(0, results) as k:
        builtin.items(sequence)[k], made[k] = made[k], 0
    f.give(sequence)
    return f


def _entry(name: str) -> Function:
    """A METH_FASTCALL function whose `self` is a bound `Table`."""
    f = Function(name, 3)
    table_object, objects, count = f.args
    original = builtin.payload(table_object)
    filled, is_template = Cell(original), original[_PATCHES].differs(0)
    with f.when(is_template):
        sizes = objects[f.min(original[_INPUTS], count - 1)]
        filled.set(f.call("i64", f"{name}_fill_in", original, sizes))
        with f.when(filled.get().equals(0)):
            f.give(0)
    most = original[_RESULTS] + 1
    made = f.stack(most * builder.WORD)
    with f.loop(0, most) as k:
        made[k] = 0
    table = filled.get()
    table[_USERS] = table[_USERS] + 1  # the GIL is held here
    result = f.call("i64", f"{name}_run", table, objects, count, made)
    table[_USERS] = table[_USERS] - 1
    with f.loop(0, most) as k, f.when(made[k].differs(0)):
        f.call("void", "Py_DecRef", made[k])
    with f.when(table.differs(original)):
        f.call("void", "PyMem_Free", table)
    f.give(result)
    return f


def generate(name: str, target: Target) -> list[Function]:
    """The functions of the runtime."""
    own = [part(name) for part in (_entry, _fill_in, _run, _new_result, _new_bytes)]
    own += size_code.generate_evaluate(f"{name}_evaluate"), *matcher.generate(name)
    return own + runtime.generate(name, target)


def native_matcher(variants: Sequence[tuple[matcher.Guards, Any]]) -> Callable[..., Any]:
    """`matcher.native`. Its code comes with the runtime's, so whoever has run a kernel has it."""
    return matcher.native(jit.address("runtime", generate, "_match"), variants)


@functools.cache
def _team() -> int:
    return thread_pool.start(thread_budget(), jit.address("runtime", generate, "_helper"))


class Whole(NamedTuple):
    """Says that steps are a whole program, whose function is `run(*inputs, sizes, *results)`.

    The slots of its results follow those of its inputs. It makes those that it is not given.
    """

    inputs: int
    results: Sequence[Spec]
    single: bool


class Table(NamedTuple):
    """Encoded steps. `objects` has the places of each kernel's address, and of each dtype's."""

    words: Any
    objects: dict[Any, list[int]]
    constants: bytes
    parallel: bool

    def bound(self) -> Callable[..., Any]:
        """A function that runs it. It checks nothing: its arguments must match their layouts.

        After them come the sizes, if any word is a `Dim`. Unless it is `Whole`, it returns None.
        A failed check raises its error.
        """
        words, constants = self.words.copy(), np.frombuffer(self.constants, np.int64).copy()
        allocate, team = pool.new_bytes, _team() if self.parallel else 0
        words[:_STEPS] = (
            team, *map(id, (float, int, bool, None, np.ndarray)), *builtin.array_makers(),
            id(allocate), id(faults.report), pool.SMALLEST, pool.LARGE, id(pool.recent),
            MAX_STACK_BYTES, constants.__array_interface__["data"][0],
        )  # fmt: skip
        for thing, places in self.objects.items():
            words[places] = thing if isinstance(thing, int) else id(thing)
        address = jit.address("runtime", generate)
        return builtin.function(address, words, allocate, constants, self.objects)


def table_of(
    steps: Sequence[Step | Repeat],
    locate: Locate,
    scratch_bytes: int,
    long_running: int,
    constants: bytes = b"",
    whole: Whole | None = None,
) -> Table:
    """Encode steps. `locate` gives the slot and the byte offset of each `Pointer.memory`.

    A `long_running` function lets other Python threads run meanwhile.
    """
    inputs, results, single = whole or (1 << 32, (), True)
    words: list[Any] = [0] * _STEPS
    words += len(steps), scratch_bytes, long_running, inputs, len(results), single, *[0] * 5
    for spec in results:
        words += spec.dtype, spec.nbytes, spec.ndim, *spec.shape
    words[_FIRST_STEP] = len(words)
    for step in steps:
        words += runtime.encode(step, locate)
    objects: dict[Any, list[int]] = {}
    varying = {}
    for place, word in enumerate(words):
        if type(word) is dims.Dim:
            varying[place], words[place] = word, 0
        elif type(word) is not int and isinstance(word, jit.Address | np.dtype):
            objects.setdefault(word, []).append(place)
            words[place] = 0
    if varying and (tracker := dims.thread.tracker):
        code = size_code.SizeCode(len(tracker.symbols))
        for position, symbol in enumerate(tracker.symbols):
            code.define(symbol, position)
        code.compute(varying.values())
        instructions = code.words()
        words[_REGISTERS], words[_PATCHES] = len(words), len(varying)
        words += [0] * sum(instructions[:3])  # no size is 0, so the first call fills it in
        words[_CODE] = len(words)
        words += instructions
        for place, word in varying.items():
            words += place, code.number(code.register(word))
    assert bool(words[_PATCHES]) == bool(varying)
    parallel = any(map(runtime.may_be_parallel, steps))
    return Table(np.array(words, np.int64), objects, constants, parallel)


def bind(
    steps: Sequence[Step], locate: Locate, scratch_bytes: int, *, long_running: bool
) -> Callable[..., None]:
    """A function that runs `steps`."""
    return table_of(steps, locate, scratch_bytes, long_running).bound()
