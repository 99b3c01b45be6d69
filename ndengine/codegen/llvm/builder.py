"""A small writer of LLVM IR text, with structured control flow.

Addresses, sizes and table entries are all 64-bit integers, and `Reg` does their arithmetic with
Python's operators. Text is written directly because it is several times quicker than building
`llvmlite.ir` objects, and code is generated while the user waits.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

WORD = 8
_SHORT_NAMES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def vector(lanes: int, element: str) -> str:
    """The type of a vector."""
    return f"<{lanes} x {element}>"


def split_type(type_: str) -> tuple[int, str]:
    """The lanes and the element type of a vector type; 0 lanes for a scalar type."""
    match = re.fullmatch(r"<(\d+) x (\w+)>", type_)
    return (int(match[1]), match[2]) if match else (0, type_)


def mangle(type_: str) -> str:
    """A type as it appears in the name of an intrinsic."""
    lanes, element = split_type(type_)
    return (f"v{lanes}" if lanes else "") + _SHORT_NAMES.get(element, element)


def _arithmetic(name: str, *, swap: bool = False) -> Callable[[Reg, Reg | int], Reg]:
    def method(a: Reg, b: Reg | int) -> Reg:
        left, right = (a.f.value(b, a.type), a) if swap else (a, a.f.value(b, a.type))
        lanes = split_type(a.type)[0]
        test = vector(lanes, "i1") if lanes else "i1"
        return a.f.op(test if name.startswith("icmp") else a.type, f"{name} {left}, {right.name}")

    return method


class Reg:
    """A typed value. It prints as an operand: its type, then its name."""

    __slots__ = ("f", "name", "type")

    def __init__(self, f: Function, type_: str, name: str) -> None:
        self.f, self.type, self.name = f, type_, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __rshift__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("lshr")
    __lt__, __le__ = _arithmetic("icmp slt"), _arithmetic("icmp sle")
    __gt__, __ge__ = _arithmetic("icmp sgt"), _arithmetic("icmp sge")
    equals, differs = _arithmetic("icmp eq"), _arithmetic("icmp ne")

    def __getitem__(self, word: Reg | int) -> Reg:
        """Treat this as the address of an array of 64-bit integers, and load one."""
        return self.f.load("i64", self, word * WORD)

    def __setitem__(self, word: Reg | int, value: Reg | int) -> None:
        self.f.store(self.f.value(value), self, word * WORD)


class Cell:
    """A mutable local variable, which LLVM keeps in a register."""

    def __init__(self, initial: Reg) -> None:
        self._f, self._type = initial.f, initial.type
        self._slot = self._f.op("ptr", f"alloca {initial.type}", at_entry=True)
        self.set(initial)

    def get(self) -> Reg:
        """The current value."""
        return self._f.op(self._type, f"load {self._type}, {self._slot}")

    def set(self, value: Reg | int) -> None:
        """Replace the value."""
        self._f.do(f"store {self._f.value(value, self._type)}, {self._slot}")


class Function:
    """A function that takes 64-bit integers and returns one, written an instruction at a time."""

    def __init__(self, name: str, arity: int) -> None:
        self.name = name
        self.args = [Reg(self, "i64", f"%a{k}") for k in range(arity)]
        self.declarations: set[str] = set()
        self._numbers = itertools.count()
        self._entry: list[str] = []
        self._lines: list[str] = []

    def value(self, value: Reg | int, type_: str = "i64") -> Reg:
        """`value` itself, or an integer constant."""
        if isinstance(value, Reg):
            return value
        lanes, element = split_type(type_)
        return Reg(self, type_, f"splat ({element} {value})" if lanes else str(int(value)))

    def do(self, text: str) -> None:
        """Write an instruction that has no result."""
        self._lines.append(f"  {text}")

    def op(self, type_: str, text: str, *, at_entry: bool = False) -> Reg:
        """Write an instruction, and return its result."""
        name = f"%v{next(self._numbers)}"
        (self._entry if at_entry else self._lines).append(f"  {name} = {text}")
        return Reg(self, type_, name)

    def convert(self, how: str, value: Reg, type_: str) -> Reg:
        """Write a conversion such as "zext" or "bitcast"."""
        return self.op(type_, f"{how} {value} to {type_}")

    def select(self, condition: Reg, chosen: Reg, otherwise: Reg | int) -> Reg:
        """`chosen if condition else otherwise`."""
        other = self.value(otherwise, chosen.type)
        return self.op(chosen.type, f"select {condition}, {chosen}, {other}")

    def min(self, a: Reg, b: Reg | int) -> Reg:
        """The smaller of two signed integers."""
        return self.select(a < b, a, b)

    def call(self, type_: str, target: str | Reg, *args: Reg | int) -> Reg:
        """Call a function by its name or its address."""
        values = [self.value(arg) for arg in args]
        if isinstance(target, str):
            self.declarations.add(f"declare {type_} @{target}({', '.join(v.type for v in values)})")
        callee = f"@{target}" if isinstance(target, str) else self.pointer(target).name
        text = f"call {type_} {callee}({', '.join(map(str, values))})"
        if type_ != "void":
            return self.op(type_, text)
        self.do(text)
        return self.value(0)

    def pointer(self, address: Reg, offset: Reg | int = 0) -> Reg:
        """The pointer `offset` bytes past an address."""
        base = address if address.type == "ptr" else self.convert("inttoptr", address, "ptr")
        if isinstance(offset, int) and not offset:
            return base
        return self.op("ptr", f"getelementptr i8, {base}, {self.value(offset)}")

    def stack(self, nbytes: Reg | int) -> Reg:
        """The address of some aligned stack memory. Do not call it in a loop."""
        memory = self.op("ptr", f"alloca i8, {self.value(nbytes)}, align 64")
        return self.convert("ptrtoint", memory, "i64")

    def load(self, type_: str, address: Reg, offset: Reg | int = 0, mask: Reg | None = None) -> Reg:
        """Load a value. Lanes outside `mask` are zero, and their memory is not touched."""
        pointer = self.pointer(address, offset)
        if mask is None:
            return self.op(type_, f"load {type_}, {pointer}, align 1")
        name, zeros = f"llvm.masked.load.{mangle(type_)}.p0", Reg(self, type_, "zeroinitializer")
        return self.call(type_, name, pointer, self.value(1, "i32"), mask, zeros)

    def store(
        self, value: Reg, address: Reg, offset: Reg | int = 0, mask: Reg | None = None
    ) -> None:
        """Store a value, or the lanes of it that are inside `mask`."""
        pointer = self.pointer(address, offset)
        if mask is None:
            self.do(f"store {value}, {pointer}, align 1")
        else:
            name = f"llvm.masked.store.{mangle(value.type)}.p0"
            self.call("void", name, value, pointer, self.value(1, "i32"), mask)

    def stream(self, value: Reg, address: Reg, offset: Reg) -> None:
        """Store whole lines past the caches, so that they are not read first. `fence` must follow.

        Where they are not aligned, it is a plain store.
        """
        ragged = (address + offset) & 63
        with self.when(ragged.equals(0)):
            pointer = self.pointer(address, offset)
            self.do(f"store {value}, {pointer}, align 64, !nontemporal !{{i32 1}}")
        with self.when(ragged.differs(0)):
            self.store(value, address, offset)

    def fence(self) -> None:
        """Finish every earlier store."""
        self.do("fence seq_cst")

    def prefetch(self, address: Reg, offset: Reg | int) -> None:
        """Ask for a line of memory in the second cache. Any address is harmless."""
        read, locality, data = (self.value(n, "i32") for n in (0, 2, 1))
        self.call("void", "llvm.prefetch.p0", self.pointer(address, offset), read, locality, data)

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        """Choose lanes from two vectors; those of `b` are numbered after those of `a`."""
        result = vector(len(picks), split_type(a.type)[1])
        return self.op(result, f"shufflevector {a}, {b}, {self.numbers(picks, 'i32')}")

    def numbers(self, values: Sequence[int], element: str) -> Reg:
        """A constant vector of integers."""
        text = ", ".join(f"{element} {value}" for value in values)
        return Reg(self, vector(len(values), element), f"<{text}>")

    def splat(self, value: Reg, lanes: int) -> Reg:
        """A vector with `value` in every lane."""
        type_ = vector(lanes, value.type)
        first = self.op(type_, f"insertelement {type_} poison, {value}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def first_lanes(self, count: Reg, lanes: int) -> Reg:
        """The mask of the first `count` lanes; `count` may be negative or too large."""
        limit = self.splat(self.convert("trunc", self.min(count, lanes), "i32"), lanes)
        return self.numbers(range(lanes), "i32") < limit

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter(self, label: str, *, fall_through: bool = True) -> None:
        if fall_through:
            self.do(f"br label %{label}")
        self._lines.append(f"{label}:")

    def _leave_unless(self, condition: Reg, end: str) -> None:
        onward = self._label()
        self.do(f"br {condition}, label %{onward}, label %{end}")
        self._enter(onward, fall_through=False)

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        """Run the block only if `condition` holds."""
        end = self._label()
        self._leave_unless(condition, end)
        yield
        self._enter(end)

    def switch(self, value: Reg, cases: Sequence[str]) -> Iterator[tuple[int, str]]:
        """The body of a `for` over this writes the code for each number that `value` can be."""
        end, labels = self._label(), [self._label() for _ in cases]
        targets = " ".join(f"i64 {k}, label %{label}" for k, label in enumerate(labels))
        self.do(f"switch {value}, label %{end} [{targets}]")
        for number, label in enumerate(labels):
            self._enter(label, fall_through=False)
            yield number, cases[number]
            self.do(f"br label %{end}")
        self._enter(end, fall_through=False)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        """Loop. The block receives a function that leaves the loop unless its argument holds."""
        top, end = self._label(), self._label()
        self._enter(top)
        yield lambda condition: self._leave_unless(condition, end)
        self.do(f"br label %{top}")
        self._enter(end, fall_through=False)

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg | int, step: Reg | int = 1) -> Iterator[Reg]:
        """`for index in range(start, stop, step)`, for a positive step."""
        counter = Cell(self.value(start))
        with self.when(self.value(start) < stop), self.repeat() as only_while:
            index = counter.get()
            yield index
            following = index + step
            counter.set(following)
            only_while(following < stop)

    def give(self, result: Reg | int = 0) -> None:
        """Return from the function."""
        self.do(f"ret {self.value(result)}")
        self._enter(self._label(), fall_through=False)

    def text(self) -> str:
        """The definition. A function that reaches its end returns 0."""
        head = f"define i64 @{self.name}({', '.join(map(str, self.args))}) #0 {{"
        return "\n".join([head, *self._entry, *self._lines, "  ret i64 0", "}"])


def module_text(functions: Sequence[Function]) -> str:
    """The text of a module that defines `functions`."""
    defined = tuple(f"@{f.name}(" for f in functions)
    wanted = {line for f in functions for line in f.declarations}
    declarations = sorted(line for line in wanted if not any(name in line for name in defined))
    # Without this, LLVM splits 512-bit vectors in two on Intel processors.
    attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" }'
    return "\n".join([*declarations, *(f.text() for f in functions), attributes])
