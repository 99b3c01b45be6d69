"""`Dim`: a size that stands for many, so that code written for numbers plans for all of them.

A `Dim` has a value, and an expression that gives that value from a few symbols. Arithmetic builds
expressions. A comparison gives a plain bool, and records a *guard*: the range in which an
expression has to stay for the answer to hold. Anything that needs the number itself, such as
`range` or a dict, *pins* it, which is a guard with one value. So code that knows nothing of this
module is still right for every size that passes the guards.

Each guard narrows the class of sizes, and there are three ways to do without one:
  * `least`, `most`, `below` and `select` put the choice into the expression.
  * `hint` gives the value. It is for choices that are right, and give the same bits, at any size.
  * `surely_at_most` and `is_same` say no unless the guards so far prove it.

Integer expressions are polynomials in a normal form, so `a * b` and `b * a` are one object.
Expressions with floats stay as they were written, and so round as the numbers would.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

#: The coefficient of each product of atoms, which are given by their sorted serial numbers.
Terms = dict[tuple[int, ...], int]


class _Thread(threading.local):
    #: The tracker whose Dims this thread is planning with.
    tracker: Tracker | None = None


thread = _Thread()


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """In this block, plan with plain numbers, whatever goes on around it."""
    outer, thread.tracker = thread.tracker, None
    try:
        yield
    finally:
        thread.tracker = outer


class Tracker:
    """The symbols of one plan or trace, what has been computed from them, and the guards."""

    def __init__(self) -> None:
        #: Every Dim, in the order of its making; and those that are symbols.
        self.dims: list[Dim] = []
        self.symbols: list[Dim] = []
        #: The Dims that have to stay between their `low` and `high`.
        self.guarded: dict[int, Dim] = {}
        #: Outside `tracking`, a Dim acts as its value.
        self.active = False
        #: Planning again would cost little, so a guard is better than a long expression.
        self.cheap = False
        #: What has been worked out from these Dims. Nothing global may keep them.
        self.memo: dict[Any, Any] = {}
        self._made: dict[Any, Dim] = {}

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """In this block, its Dims build expressions and record guards."""
        outer, thread.tracker, self.active = thread.tracker, self, True
        try:
            yield
        finally:
            thread.tracker, self.active = outer, False

    def symbol(self, value: int, number: int = 0) -> Dim:
        """The symbol for a value of 2 or more. Equal sizes with the same `number` share it."""
        if (dim := self._made.get((value, number))) is None:
            dim = self._made[value, number] = self._new("symbol", (), value, 2, math.inf)
            self.symbols.append(dim)
            self.guarded[dim.serial] = dim
        return dim

    def unshared(self, value: int) -> Dim:
        """A symbol of its own, with any value. Unless that is 0, it stands for 1 or more."""
        return self._new("symbol", (), value, min(value, 1), math.inf)

    def move_to(self, values: Iterable[int]) -> None:
        """Go on with other values for the symbols. They pass the guards, which start afresh."""
        self.guarded = {}
        self._made = {key: dim for key, dim in self._made.items() if dim.op != "symbol"}
        for dim, value in zip(self.symbols, values, strict=True):
            dim.value, self._made[value, 0] = value, dim
        for dim in self.dims:
            if dim.op != "symbol":
                dim.value = dim.computed(hint)

    def _new(self, op: str, args: tuple[Any, ...], value: Any, low: float, high: float) -> Dim:
        dim = Dim()
        dim.tracker, dim.op, dim.args, dim.value = self, op, args, value
        dim.low, dim.high, dim.serial = low, high, len(self.dims)
        dim.terms = {(dim.serial,): 1} if type(value) is int else None
        self.dims.append(dim)
        return dim

    def atom(self, op: str, a: Any, b: Any, low: float = -math.inf, high: float = math.inf) -> Dim:
        """An expression that is not taken apart again."""
        key = op, _identity(a), _identity(b)
        if (dim := self._made.get(key)) is None:
            value = OPERATIONS[op](hint(a), hint(b))
            dim = self._made[key] = self._new(op, (a, b), value, low, high)
        return dim

    def polynomial(self, terms: Terms) -> Any:
        """The sum of some terms: an int, an atom, or a Dim whose `op` is "sum"."""
        if 0 in terms.values():
            terms = {factors: count for factors, count in terms.items() if count}
        if len(terms) <= 1:
            factors, count = next(iter(terms.items()), ((), 0))
            if not factors or (count == 1 == len(factors)):
                return self.dims[factors[0]] if factors else count
        if (dim := self._made.get(key := frozenset(terms.items()))) is None:
            value, low, high = 0, 0.0, 0.0
            for factors, count in terms.items():
                product, smallest, largest = count, 1.0, 1.0
                for serial in factors:
                    atom = self.dims[serial]
                    product *= atom.value
                    if atom.low < 0 or smallest < 0:
                        smallest, largest = -math.inf, math.inf
                    else:
                        smallest *= atom.low
                        largest = largest * atom.high if largest and atom.high else 0
                value += product
                low += count * (smallest if count > 0 else largest)
                high += count * (largest if count > 0 else smallest)
            dim = self._made[key] = self._new("sum", (), value, low, high)
            dim.terms = terms
        return dim


def _identity(x: Any) -> Any:
    return x.serial if type(x) is Dim else (x, type(x))


def _operands(a: Any, b: Any) -> tuple[Tracker | None, Any, Any]:
    """The tracker of two numbers if either has one, and each as an int, a float or its Dim."""
    a, b = _number(a), _number(b)
    if type(a) is not Dim:
        return (b.tracker if type(b) is Dim else None), a, b
    return a.tracker, a, b.pinned() if type(b) is Dim and b.tracker is not a.tracker else b


def _number(x: Any) -> Any:
    if type(x) is Dim:
        return x if x.tracker.active else x.value
    return x if type(x) is int else x.item() if isinstance(x, np.generic) else x + 0


def _terms(x: Any) -> Terms | None:
    return x.terms if type(x) is Dim else {(): x} if type(x) is int else None


def _bounds(x: Any) -> tuple[float, float]:
    return (x.low, x.high) if type(x) is Dim else (x, x)


def _plus(left: Terms, right: Terms, sign: int) -> Terms:
    total = dict(left)
    for factors, count in right.items():
        total[factors] = total.get(factors, 0) + sign * count
    return total


def _times(left: Terms, right: Terms) -> Terms:
    product: Terms = {}
    for ours, count in left.items():
        for theirs, other in right.items():
            factors = tuple(sorted(ours + theirs)) if ours and theirs else ours or theirs
            product[factors] = product.get(factors, 0) + count * other
    return product


def _without(factors: tuple[int, ...], divisors: tuple[int, ...]) -> tuple[int, ...] | None:
    rest = list(factors)
    for serial in divisors:
        if serial not in rest:
            return None
        rest.remove(serial)
    return tuple(rest)


def _long_division(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """The part of a quotient that is a polynomial, and the remainder."""

    def rank(factors: tuple[int, ...]) -> Any:
        return len(factors), factors

    lead, quotient, remainder, rest = max(divisor, key=rank), {}, {}, dividend
    while rest := {factors: count for factors, count in rest.items() if count}:
        first = max(rest, key=rank)
        if (factors := _without(first, lead)) is None or rest[first] % divisor[lead]:
            remainder[first] = rest.pop(first)
        else:
            quotient[factors] = count = rest[first] // divisor[lead]
            rest = _plus(rest, _times({factors: count}, divisor), -1)
    return quotient, remainder


def _floor_divide(tracker: Tracker, a: Any, b: Any) -> Any:
    left, right = _terms(a), _terms(b)
    if b < 0:
        return -a // -b
    if not b:
        raise ZeroDivisionError("division by zero")
    if left is None or right is None:
        return tracker.atom("floordiv", a, b)
    quotient, remainder = map(tracker.polynomial, _long_division(left, right))
    if type(b) is Dim and not is_same(remainder, 0):
        quotient, remainder = 0, a
    if type(remainder) is int and (type(b) is int or not remainder):
        return quotient + remainder // hint(b)
    (low, high), (smallest, largest) = _bounds(remainder), _bounds(b)
    if high < 0:  # `-(-n // m)` rounds up, and in this form its bounds are known
        return quotient - tracker.atom("floordiv", b - 1 - remainder, b, max(1, -high // largest))
    if low < 0:
        return quotient + tracker.atom("floordiv", remainder, b)
    highest = high // smallest if high < math.inf else high
    return quotient + tracker.atom("floordiv", remainder, b, low // largest, highest)


def _arithmetic(op: str, a: Any, b: Any) -> Any:
    tracker, a, b = _operands(a, b)
    if tracker is None:
        return OPERATIONS[op](a, b)
    if op == "floordiv":
        return _floor_divide(tracker, a, b)
    left, right = _terms(a), _terms(b)
    if op == "truediv" and not b:
        raise ZeroDivisionError("division by zero")
    if left is None or right is None or op == "truediv":
        return tracker.atom(op, a, b)
    if op == "mul":
        return tracker.polynomial(_times(left, right))
    return tracker.polynomial(_plus(left, right, 1 if op == "add" else -1))


def _is_number(x: Any) -> bool:
    """Whether an expression can hold it. Others, such as NumPy's narrow types, pin a Dim."""
    return type(x) in (int, Dim, bool, np.int64) or (type(x) is float and math.isfinite(x))


def _operator(op: str, *, swap: bool = False) -> Callable[[Dim, Any], Any]:
    def method(self: Dim, other: Any) -> Any:
        tracker = self.tracker
        a, b = (other, self) if swap else (self, other)
        if not _is_number(other):
            if not isinstance(other, numbers.Number):
                return NotImplemented
            return OPERATIONS[op](*mapped((a, b), Dim.pinned))
        if not tracker.active or (type(other) is Dim and other.tracker is not tracker):
            return _arithmetic(op, a, b)
        key = method, self.serial, _identity(other)
        if (result := tracker.memo.get(key)) is None:
            result = tracker.memo[key] = _arithmetic(op, a, b)
        return result

    return method


def _pinning(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    if swap:
        return lambda self, other: function(other, self.pinned())
    return lambda self, *others: function(self.pinned(), *others)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Dim, Any], Any]:
    strict, upward = not compare(0, 0), compare(0, 1)

    def method(self: Dim, other: Any) -> Any:
        if type(other) is not int or not self.tracker.active:
            if not _is_number(other):  # every size is on the same side of an infinity
                return compare(self.value if type(other) is float else self.pinned(), other)
            if type(other) is Dim or not self.tracker.active:
                gap = self - other
                return method(gap, 0) if type(gap) is Dim else compare(gap, 0)
        holds = compare(self.value, other)
        if compare(self.low, other) != compare(self.high, other):
            self.keep_to_one_side(other, holds == upward, strict == holds)
        return bool(holds)

    return method


class Dim:
    """A number with an expression: `op` of `args`, or for a "sum", `terms`.

    It is no subclass of `int`, or `range` and NumPy would take its value with no guard.
    """

    __slots__ = ("args", "high", "low", "op", "serial", "terms", "tracker", "value")
    tracker: Tracker
    op: str
    args: tuple[Any, ...]
    #: None if it is a float.
    terms: Terms | None
    value: Any
    #: What is known of it, from the guards and from how it was made.
    low: float
    high: float
    serial: int

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds."""
        return type(self.value)

    def computed(self, value_of: Callable[[Any], Any]) -> Any:
        """Its expression, given a function that gives each of its parts."""
        if self.op != "sum":
            return OPERATIONS[self.op](*map(value_of, self.args))
        atoms, terms = self.tracker.dims, self.terms or {}
        return sum(math.prod([value_of(atoms[k]) for k in fs], start=n) for fs, n in terms.items())

    def products(self) -> list[list[Any]]:
        """The factors of each term of an integer expression, without coefficients of 1."""
        return [
            [self.tracker.dims[k] for k in factors] + [count] * (count != 1 or not factors)
            for factors, count in (self.terms or {}).items()
        ]

    def pinned(self) -> Any:
        """The value, which it now has to keep."""
        if self.tracker.active and self.low != self.high:
            self.low = self.high = self.value
            self.tracker.guarded[self.serial] = self
        return self.value

    def keep_to_one_side(self, limit: float, under: bool, strictly: bool) -> None:
        """Record that it stays under a limit, or over it."""
        if self.terms is None:
            limit = math.nextafter(limit, -math.inf if under else math.inf) if strictly else limit
        elif under:
            limit = math.ceil(limit) - 1 if strictly else math.floor(limit)
        else:
            limit = math.floor(limit) + 1 if strictly else math.ceil(limit)
        self.low, self.high = (self.low, limit) if under else (limit, self.high)
        self.tracker.guarded[self.serial] = self

    def __eq__(self, other: object) -> Any:
        if type(other) is not int or not self.tracker.active:
            if other is self or not _is_number(other):
                unknown = other is not self and (
                    hasattr(other, "__array__") or isinstance(other, numbers.Number)
                )
                return self.pinned() == other if unknown else other is self
            if type(other) is Dim or not self.tracker.active:
                return self - other == 0
        number: Any = other
        if not self.low <= number <= self.high:
            return False
        if self.value == number:
            self.pinned()
        elif number in (self.low, self.high):
            self.keep_to_one_side(number, number == self.high, True)
        else:
            self.tracker.atom("eq", self, number, 0, 1).pinned()
        return bool(self.value == number)

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if type(equal) is bool else ~equal

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __bool__(self) -> bool:
        return self != 0

    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)

    def __mod__(self, other: Any) -> Any:
        if not (isinstance(other, int) and isinstance(self, int)):
            return self.pinned() % other
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        whole = isinstance(other, int) and isinstance(self, int)
        return other - other // self * self if whole else other % self.pinned()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        small = type(exponent) is int and 0 <= exponent <= 4 and self.terms is not None
        if small and modulus is None:
            return math.prod([self] * exponent)
        return pow(self.pinned(), exponent, mapped(modulus, Dim.pinned))

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        if self.terms is not None:
            return self
        return (
            self.tracker.atom("floor", self, 1) if self.tracker.active else math.floor(self.value)
        )

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    __round__, __trunc__, __invert__ = _pinning(round), _pinning(int), _pinning(operator.invert)
    __repr__, __format__ = _pinning(repr), _pinning(format)
    __and__ = __rand__ = _pinning(operator.and_)
    __or__ = __ror__ = _pinning(operator.or_)
    __xor__ = __rxor__ = _pinning(operator.xor)
    __lshift__, __rlshift__ = _pinning(operator.lshift), _pinning(operator.lshift, swap=True)
    __rshift__, __rrshift__ = _pinning(operator.rshift), _pinning(operator.rshift, swap=True)
    __rpow__ = _pinning(operator.pow, swap=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """A Python number adapts to the other operand's dtype, which `__array__` would not."""
        return getattr(ufunc, method)(*mapped(inputs, Dim.pinned), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Dim.__slots__ or not hasattr(self.value, name):
            raise AttributeError(f"a size has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.pinned(),)


def hint(x: Any) -> Any:
    """The value of a number, with no guard."""
    return x.value if type(x) is Dim else x


def is_known_below(a: Any, b: Any) -> bool:
    """`a < b`, if that needs no guard or guards are cheap; and otherwise False."""
    return (not varies(a) or a.tracker.cheap) and a < b


def as_float(x: Any) -> Any:
    """`float(x)`, with no guard."""
    return x * 1.0 if type(x) is Dim else float(x)


def as_int(x: Any) -> Any:
    """`int(x)`, with no guard if it is an integer already."""
    return x if type(x) is Dim and x.terms is not None else int(x)


def varies(*numbers: Any) -> bool:
    """Whether any of these may have another value when the plan runs."""
    return any(type(x) is Dim and x.low != x.high for x in numbers)


def surely_at_most(a: Any, b: Any) -> bool:
    """Whether `a <= b` needs no new guard."""
    return _bounds(a)[1] <= _bounds(b)[0] or _bounds(b - a)[0] >= 0


def is_same(a: Any, b: Any) -> bool:
    """Whether `a == b` needs no new guard."""
    return a is b or (hint(a) == hint(b) and (not varies(a, b) or _bounds(a - b) == (0, 0)))


def are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal, with no new guard."""
    return len(a) == len(b) and all(map(is_same, a, b))


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """`a == b` for two shapes, with no guard where a rank or a fixed size tells them apart."""
    if len(a) != len(b) or thread.tracker is None:
        return len(a) == len(b) and tuple(a) == tuple(b)
    return all(x == y for x, y in sorted(zip(a, b, strict=True), key=_is_in_doubt))


def _is_in_doubt(pair: tuple[Any, Any]) -> bool:
    (low, high), (lowest, highest) = map(_bounds, pair)
    return low <= highest and lowest <= high


def _extreme(op: str, pick: Callable[..., Any], a: Any, b: Any) -> Any:
    tracker, a, b = _operands(a, b) if Dim in (type(a), type(b)) else (None, a, b)
    if tracker is None:
        return pick(a, b)
    if type(hint(a)) is not type(hint(b)):
        a, b = a * 1.0, b * 1.0
    for smaller, larger in ((a, b), (b, a)):
        if surely_at_most(smaller, larger):
            return smaller if pick is min else larger
    return tracker.atom(op, a, b, *map(pick, _bounds(a), _bounds(b)))


def least(a: Any, b: Any) -> Any:
    """`min(a, b)`, with no guard."""
    return _extreme("least", min, a, b)


def most(a: Any, b: Any) -> Any:
    """`max(a, b)`, with no guard."""
    return _extreme("most", max, a, b)


def below(a: Any, b: Any) -> Any:
    """1 if `a < b`, and otherwise 0, with no guard. The product of two such is their `and`."""
    tracker, a, b = _operands(a, b) if Dim in (type(a), type(b)) else (None, a, b)
    if tracker is None or _bounds(a)[1] < _bounds(b)[0] or _bounds(a)[0] >= _bounds(b)[1]:
        return int(hint(a) < hint(b))
    return tracker.atom("below", a, b, 0, 1)


def select(flag: Any, a: Any, b: Any) -> Any:
    """`a if flag else b`, for a flag that is 0 or 1, with no guard."""
    if not varies(flag) or is_same(a, b):
        return a if hint(flag) else b
    tracker, (lows, highs) = flag.tracker, zip(_bounds(a), _bounds(b), strict=True)
    return tracker.atom("add", b, tracker.atom("mul", flag, a - b), min(lows), max(highs))


def rounded_up(size: Any, multiple: Any) -> Any:
    """The least multiple that is no smaller than `size`."""
    return -(-size // multiple) * multiple


OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "floor": lambda a, _: math.floor(a),
    "least": least,
    "most": most,
    "below": below,
    "eq": lambda a, b: 1 - below(a, b) - below(b, a),
}


def mapped(thing: Any, function: Callable[[Dim], Any]) -> Any:
    """Nested tuples, lists and dataclasses with each Dim replaced. The rest is kept as it is."""
    kind = type(thing)
    if kind is Dim:
        return function(thing)
    if kind is int or thing is None:
        return thing
    if isinstance(thing, tuple | list):
        old, new = thing, [mapped(x, function) for x in thing]
    elif dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        old = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
        new = [mapped(x, function) for x in old]
    else:
        return thing
    if all(map(operator.is_, old, new)):
        return thing
    return kind(new) if kind in (tuple, list) else kind(*new)


def as_key(thing: Any) -> Any:
    """Something to stand for `thing` in a dict. A Dim itself would have to be pinned for that."""
    if thread.tracker is None:
        return thing
    return mapped(thing, lambda dim: (Dim, dim.serial) if varies(dim) else dim.value)


def substitution(values: Mapping[int, Any]) -> Callable[[Any], Any]:
    """A function that computes a Dim again, from a number for each symbol's `serial`."""
    known = dict(values)

    def value_of(x: Any) -> Any:
        if type(x) is not Dim:
            return x
        if x.serial not in known:
            known[x.serial] = x.computed(value_of)
        return known[x.serial]

    return value_of
