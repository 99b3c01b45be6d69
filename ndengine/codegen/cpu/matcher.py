"""Find the variant of a plan whose guards some operands pass, in native code.

Operands are first turned into a list of *measures*. An array gives its rank, sizes and strides. A
tuple gives its nesting and its numbers. Python numbers, and anything else, give none. Each
variant lists the measures that it needs exactly, and has size code for the rest.

A variant may also have a budget, which each match spends a part of. Once that is gone the match
fails, so that the caller makes something better.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndengine.codegen.cpu import builtin, size_code
from ndengine.codegen.llvm import builder
from ndengine.codegen.llvm.builder import Cell, Function, Reg

#: In `Guards.exact`, a measure that the size code checks.
FREE = -(1 << 51) - 1
#: The measures that tell nesting. A value follows `INTEGER`, and bits follow `FLOAT`. A length is
#: added to `TUPLE`.
OTHER, INTEGER, FLOAT, TUPLE = -1, -2, -3, 1 << 20
#: These are measured as -4, -5 and so on.
_SINGLETONS = None, ..., False, True
#: A larger integer counts as `OTHER`, since size code could not hold it exactly.
LARGEST = 1 << 50
#: How many shapes can be spending at once.
_ACCOUNTS = 64
# The words that begin the table, and those that begin each variant in it. A variant goes on with
# its exact measures, the last that it met, its symbols, its code, and its registers.
_COUNT, _MEASURES, _ARRAY, _TUPLE, _INT, _FLOAT, _NONE = range(7)
_START = _NONE + len(_SINGLETONS)
_ITEM, _LENGTH, _SYMBOLS, _COST, _BUDGET, _PER_SHAPE, _SPENT, _PASSED, _EXACT = range(9)


class Guards(NamedTuple):
    """When a variant applies. `symbols` and `cost` are registers of `code`.

    With no `budget` it lasts. If `per_shape`, each set of measures has that budget to itself.
    """

    exact: Sequence[int]
    code: Sequence[int]
    symbols: Sequence[int]
    cost: int
    budget: float
    per_shape: bool

    def sizes(self, measures: Sequence[int]) -> list[int] | None:
        """The values of the symbols, if these measures pass."""
        if len(measures) != len(self.exact):
            return None
        for measure, wanted in zip(measures, self.exact, strict=True):
            if measure != wanted and wanted != FREE:
                return None
        registers = size_code.evaluate(self.code, measures)
        return None if registers is None else [int(registers[k]) for k in self.symbols]


def nested_measures(thing: Any) -> list[Any]:
    """The measures of a tuple, or of something in one."""
    if type(thing) is tuple:
        return [TUPLE + len(thing), *(x for item in thing for x in nested_measures(item))]
    if isinstance(thing, int) and type(thing) is not bool:
        return [INTEGER, thing] if type(thing) is not int or abs(thing) < LARGEST else [OTHER]
    if type(thing) is float:
        return [FLOAT, *struct.unpack("q", struct.pack("d", thing))]
    return [next((-4 - k for k, x in enumerate(_SINGLETONS) if thing is x), OTHER)]


def measures_of(operands: Iterable[Any]) -> tuple[int, ...]:
    """What the native code finds. A sparse buffer has no strides."""
    found: list[int] = []
    for x in operands:
        if type(x) is tuple:
            found += nested_measures(x)
        elif (shape := getattr(x, "shape", None)) is not None:
            strides = getattr(x, "strides", ())
            if 1 in shape or 0 in shape:
                pairs = zip(shape, strides, strict=False)
                strides = [step if size > 1 and 0 not in shape else 0 for size, step in pairs]
            found += len(shape), *shape, *strides
    return tuple(found)


def _measure_nested(name: str) -> Function:
    """`f(table, thing, measures, count)` gives the new count, which stops just past the most."""
    f = Function(name, 4)
    table, thing, measures, count = f.args
    with f.when(count > table[_MEASURES]):
        f.give(count)
    kind = builtin.type_of(thing)
    with f.when(kind.equals(table[_TUPLE])):
        measures[count], total = builtin.payload(thing) + TUPLE, Cell(count + 1)
        with f.loop(0, builtin.payload(thing)) as k:
            total.set(f.call("i64", name, table, builtin.items(thing)[k], measures, total.get()))
        f.give(total.get())
    with f.when(kind.equals(table[_INT])):
        overflow = measures + count * builder.WORD
        value = f.call("i64", "PyLong_AsLongLongAndOverflow", thing, overflow)
        with f.when(f.load("i32", overflow).equals(0) & (value < LARGEST) & (value > -LARGEST)):
            measures[count], measures[count + 1] = INTEGER, value
            f.give(count + 2)
    with f.when(kind.equals(table[_FLOAT])):
        measures[count], measures[count + 1] = FLOAT, builtin.payload(thing)
        f.give(count + 2)
    measures[count] = OTHER
    for number in range(len(_SINGLETONS)):
        with f.when(thing.equals(table[_NONE + number])):
            measures[count] = -4 - number
    f.give(count + 1)
    return f


def _measure_array(array: Reg, measures: Reg, total: Cell) -> None:
    f, start = array.f, total.get()
    ndim, shape, strides = builtin.layout(array)
    measures[start], smallest = ndim, Cell(f.value(1))
    with f.loop(0, ndim) as axis:
        measures[start + 1 + axis] = shape[axis]
        smallest.set(f.min(smallest.get(), shape[axis]))
    with f.loop(0, ndim) as axis:
        moves = (shape[axis] > 1) & (smallest.get() > 0)
        measures[start + 1 + ndim + axis] = f.select(moves, strides[axis], 0)
    total.set(start + 1 + 2 * ndim)


def _spend(table: Reg, variant: Reg, measures: Reg, cost: Reg) -> Reg:
    """Charge a variant's account, and say whether that is overdrawn."""
    f, account = table.f, Cell(variant + _SPENT * builder.WORD)
    with f.when(variant[_PER_SHAPE].differs(0)):
        mixed = Cell(f.value(0))
        with f.loop(0, variant[_LENGTH]) as k:
            mixed.set((mixed.get() + measures[k]) * 0x5851F42D4C957F2D)
        place = (((mixed.get() >> 40) & (_ACCOUNTS - 1)) * 2 + _START) * builder.WORD + table
        with f.when(place[1].differs(mixed.get())):
            place[0], place[1] = 0, mixed.get()
        account.set(place)
    spent = f.op("double", f"fadd {f.load('double', account.get())}, {cost.name}")
    f.store(spent, account.get())
    budget = f.load("double", variant, _BUDGET * builder.WORD)
    return f.op("i1", f"fcmp ogt {spent}, {budget.name}")


def _match(name: str) -> Function:
    f = Function(f"{name}_match", 3)
    table_object, operands, count = f.args
    table = builtin.payload(table_object)
    room = table[_MEASURES] + 2 * 64 + 4  # for one array too many
    measures = f.stack(room * builder.WORD)
    total, variants = Cell(f.value(0)), table + (_START + 2 * _ACCOUNTS) * builder.WORD

    def fail() -> None:
        f.call("void", "Py_IncRef", table[_NONE])
        f.give(table[_NONE])

    with f.loop(0, count) as k:
        kind = builtin.type_of(operands[k])
        with f.when(kind.equals(table[_ARRAY])):
            _measure_array(operands[k], measures, total)
        with f.when(kind.equals(table[_TUPLE])):
            total.set(f.call("i64", f"{name}_nested", table, operands[k], measures, total.get()))
        with f.when(total.get() > table[_MEASURES]):
            fail()
    length = total.get()
    with f.loop(0, table[_COUNT]) as number:
        variant = table + variants[number] * builder.WORD
        with f.when(variant[_LENGTH].equals(length)):
            exact, agreed = variant + _EXACT * builder.WORD, Cell(f.value(0))
            last = exact + length * builder.WORD
            symbols, repeats = last + length * builder.WORD, Cell(variant[_PASSED])
            code = symbols + variant[_SYMBOLS] * builder.WORD
            registers = code + (3 + code[1] + code[2]) * builder.WORD
            with f.repeat() as only_while:
                k = agreed.get()
                only_while(k < length)
                only_while(exact[k].equals(measures[k]) | exact[k].equals(FREE))
                repeats.set(f.select(last[k].equals(measures[k]), repeats.get(), 0))
                agreed.set(k + 1)
            with f.when(agreed.get().equals(length)):
                with f.when(repeats.get().equals(0)):  # or else its registers are still right
                    with f.loop(0, length) as k:
                        last[k] = measures[k]
                        size_code.store_integer(registers, k, measures[k])
                    variant[_PASSED] = f.call("i64", f"{name}_evaluate", code, registers)
                with f.when(variant[_PASSED].differs(0)):
                    with f.when(variant[_BUDGET].differs(0)):
                        cost = size_code.load(registers, variant[_COST])
                        with f.when(_spend(table, variant, measures, cost)):
                            fail()
                    _give_fit(variant, symbols, registers)
    fail()
    return f


def _give_fit(variant: Reg, symbols: Reg, registers: Reg) -> None:
    # Making a tuple may start a collection, and so another match, which changes the registers.
    f, sizes = variant.f, variant.f.stack(variant[_SYMBOLS] * builder.WORD)
    with f.loop(0, variant[_SYMBOLS]) as k:
        sizes[k] = f.convert("fptosi", size_code.load(registers, symbols[k]), "i64")
    fit = f.call("i64", "PyTuple_New", variant[_SYMBOLS] + 1)
    with f.when(fit.differs(0)):
        f.call("void", "Py_IncRef", variant[_ITEM])
        builtin.items(fit)[0] = variant[_ITEM]
        with f.loop(0, variant[_SYMBOLS]) as k:
            builtin.items(fit)[k + 1] = size = f.call("i64", "PyLong_FromLongLong", sizes[k])
            with f.when(size.equals(0)):
                f.call("void", "Py_DecRef", fit)
                f.give(0)
    f.give(fit)


def generate(name: str) -> list[Function]:
    """Define `name + "_match"`, which needs `name + "_evaluate"`."""
    return [_match(name), _measure_nested(f"{name}_nested")]


def native(address: int, variants: Sequence[tuple[Guards, Any]]) -> Callable[..., Any]:
    """A function of operands. It gives None, or the first item that fits and then its sizes."""
    longest = max((len(guards.exact) for guards, _ in variants), default=0)
    words = [len(variants), longest, *map(id, (np.ndarray, tuple, int, float, *_SINGLETONS))]
    words += [0] * (2 * _ACCOUNTS + len(variants))
    for place, (guards, item) in enumerate(variants, len(words) - len(variants)):
        words[place] = len(words)
        (budget,) = struct.unpack("q", struct.pack("d", guards.budget))
        words += id(item), len(guards.exact), len(guards.symbols), guards.cost, budget
        words += guards.per_shape, 0, 0, *guards.exact, *guards.exact, *guards.symbols, *guards.code
        words += [0] * sum(guards.code[:3])
    items = [item for _, item in variants]
    return builtin.function(address, words, items)
