"""Size code: the expressions and guards of a plan, as a table that native code evaluates.

Like a list of steps it is data, so a new one compiles nothing. Its registers are the inputs, then
the constants, then one for each instruction. They hold doubles, which are exact for any size, and
which round a cost estimate as Python does.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ndengine.codegen.llvm import builder
from ndengine.codegen.llvm.builder import Function, Reg
from ndengine.storage.dims import Dim

#: The first two are guards, which end the run if they do not hold.
_INSTRUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "at most": lambda a, b: a <= b,
    "same": lambda a, b: a == b,
    "mul": lambda a, b: a * b,
    "add": lambda a, b: a + b,
    "floordiv": lambda a, b: a // b,
    "least": min,
    "most": max,
    "truediv": lambda a, b: a / b,
    "below": lambda a, b: a < b,
    "sub": lambda a, b: a - b,
    "eq": lambda a, b: a == b,
}
_OPCODES = {name: number for number, name in enumerate(_INSTRUCTIONS)}
_FUNCTIONS = list(_INSTRUCTIONS.values())
_GUARDS, _HEADER, _FIELD = 2, 3, (1 << 28) - 1
#: While code is being written, a register is one of these and a number among its kind.
_INPUT, _CONSTANT, _RESULT = range(3)
Register = tuple[int, int]


def needed_for(numbers: Iterable[Any]) -> list[Dim]:
    """The Dims that some numbers are computed from, each after its parts."""
    found = {x.serial: x for x in numbers if type(x) is Dim}
    stack = list(found.values())
    while stack:
        dim = stack.pop()
        atoms = (dim.tracker.dims[k] for factors in dim.terms or () for k in factors)
        for x in atoms if dim.op == "sum" else dim.args:
            if type(x) is Dim and x.serial not in found:
                stack.append(found.setdefault(x.serial, x))
    return [found[serial] for serial in sorted(found)]


class SizeCode:
    """Size code that is being written, for some number of inputs."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._constants: dict[float, Register] = {}
        self._instructions: dict[tuple[str, Register, Register], Register] = {}
        self._registers: dict[int, Register] = {}

    def _write(self, name: str, a: Register, b: Register) -> Register:
        return self._instructions.setdefault((name, a, b), (_RESULT, len(self._instructions)))

    def knows(self, symbol: Dim) -> bool:
        """Whether a symbol has been defined."""
        return symbol.serial in self._registers

    def define(self, symbol: Dim, position: int, factor: float = 1) -> None:
        """Have a symbol be a multiple of an input."""
        source = _INPUT, position
        scaled = source if factor == 1 else self._write("mul", source, self.register(factor))
        self._registers[symbol.serial] = scaled

    def register(self, x: Any) -> Register:
        """Where a number will be."""
        if type(x) is not Dim:
            return self._constants.setdefault(float(x), (_CONSTANT, len(self._constants)))
        if x.serial not in self._registers:
            self.compute([x])
        return self._registers[x.serial]

    def compute(self, numbers: Iterable[Any]) -> None:
        """Write the instructions for some numbers."""
        for dim in needed_for(numbers):
            if dim.serial in self._registers:
                continue
            if dim.op == "sum":
                self._registers[dim.serial] = self._sum(dim)
            else:
                name = "floordiv" if dim.op == "floor" else dim.op
                self._registers[dim.serial] = self._write(name, *map(self.register, dim.args))

    def _sum(self, dim: Dim) -> Register:
        total = None
        # In this order, running totals share their beginnings.
        for factors, count in sorted((dim.terms or {}).items(), key=lambda t: t[0] or (math.inf,)):
            term, *others = *(self._registers[k] for k in factors), self.register(count)
            for other in others[: -1 if count == 1 else None]:
                term = self._write("mul", term, other)
            total = term if total is None else self._write("add", total, term)
        assert total is not None
        return total

    def require_input(self, position: int, value: Any) -> None:
        """Guard that an input has a value."""
        self._write("same", (_INPUT, position), self.register(value))

    def require_bounds(self, dim: Dim) -> None:
        """Guard that a Dim lies within its bounds."""
        value = self.register(dim)
        if dim.low == dim.high:
            self._write("same", value, self.register(dim.low))
            return
        if dim.low > -math.inf:
            self._write("at most", self.register(dim.low), value)
        if dim.high < math.inf:
            self._write("at most", value, self.register(dim.high))

    def number(self, register: Register) -> int:
        """The place of a register, once nothing more will be written."""
        kind, number = register
        return number + (0, self._inputs, self._inputs + len(self._constants))[kind]

    def words(self) -> list[int]:
        """The counts of inputs, constants and instructions; then the last two."""
        count, number = len(self._constants), self.number
        bits = struct.unpack(f"{count}q", struct.pack(f"{count}d", *self._constants))
        code = [_OPCODES[op] | number(a) << 8 | number(b) << 36 for op, a, b in self._instructions]
        return [self._inputs, count, len(code), *bits, *code]


def evaluate(words: Sequence[int], inputs: Iterable[float]) -> list[float] | None:
    """The registers, or None if a guard fails."""
    count = words[1]
    bits = struct.pack(f"{count}q", *words[_HEADER : _HEADER + count])
    values = [*inputs, *struct.unpack(f"{count}d", bits)]
    try:
        for word in words[_HEADER + count :]:
            values.append(_FUNCTIONS[word & 255](values[word >> 8 & _FIELD], values[word >> 36]))
            if word & 255 < _GUARDS and not values[-1]:
                return None
    except ZeroDivisionError:  # a later guard keeps that divisor from zero
        return None
    return values


def load(registers: Reg, number: Reg) -> Reg:
    """In generated code, the value of a register."""
    return registers.f.load("double", registers, number * builder.WORD)


def store_integer(registers: Reg, number: Reg, value: Reg) -> None:
    """In generated code, set an input."""
    f = registers.f
    f.store(f.convert("sitofp", value, "double"), registers, number * builder.WORD)


def generate_evaluate(name: str) -> Function:
    """Define `name(words, registers)`, which gives 0 if a guard fails."""
    f = Function(name, 2)
    words, registers = f.args
    constants, count = words + _HEADER * builder.WORD, words[1]
    results = registers + (words[0] + count) * builder.WORD
    with f.loop(0, count) as k:
        registers[words[0] + k] = constants[k]
    code = constants + count * builder.WORD
    with f.loop(0, words[2]) as k:
        word = code[k]
        a, b = load(registers, (word >> 8) & _FIELD), load(registers, word >> 36)

        def test(how: str, a: Reg = a, b: Reg = b) -> Reg:
            return f.op("i1", f"fcmp {how} {a}, {b.name}")

        for opcode, instruction in f.switch(word & 255, list(_INSTRUCTIONS)):
            if opcode < _GUARDS:
                with f.when(test("ugt" if instruction == "at most" else "une")):
                    f.give(0)
                continue
            if instruction in ("least", "most"):
                value = f.select(test("olt" if instruction == "least" else "ogt"), a, b)
            elif instruction in ("below", "eq"):
                holds = test("olt" if instruction == "below" else "oeq")
                value = f.convert("uitofp", holds, "double")
            else:
                value = f.op("double", f"f{instruction[-3:]} {a}, {b.name}")
                if instruction == "floordiv":
                    value = f.call("double", "llvm.floor.f64", value)
            f.store(value, results, k * builder.WORD)
    f.give(1)
    return f
