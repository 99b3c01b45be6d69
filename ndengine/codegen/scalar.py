"""Scalar expressions: what an op does to one element, independent of any target.

An op's `scalar=` function receives this module as `s`. The operands of an operation have one dtype;
a Python number takes the dtype of the other operand. Nothing is reassociated or contracted, so
arithmetic gives the same bits as NumPy's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ndengine.storage.dtypes import BOOL, FLOAT16, FLOAT32, DType, is_bfloat16


def _operator(name: str, *, swap: bool = False, test: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(a: Expr, b: Any) -> Expr:
        return _apply(name, *((b, a) if swap else (a, b)), dtype=BOOL if test else None)

    return method


class Expr:
    """One node of an expression. `detail` is a constant's value, an operand's number or a name."""

    __slots__ = ("args", "detail", "dtype", "kind")

    def __init__(self, kind: str, dtype: DType, args: tuple[Expr, ...] = (), detail: Any = None):
        self.kind, self.dtype, self.args, self.detail = kind, dtype, args, detail

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__ = _operator("lt", test=True), _operator("le", test=True)
    __gt__, __ge__ = _operator("lt", swap=True, test=True), _operator("le", swap=True, test=True)
    __eq__ = _operator("eq", test=True)  # type: ignore[assignment]
    __ne__ = _operator("ne", test=True)  # type: ignore[assignment]

    def __neg__(self) -> Expr:
        return _apply("neg", self)

    def __invert__(self) -> Expr:
        return _apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value; use s.where.")


def const(value: Any, dtype: DType) -> Expr:
    """A constant, rounded or wrapped to `dtype`."""
    with np.errstate(all="ignore"):
        return Expr("const", dtype, detail=np.array(value).astype(dtype).item())


def _alike(*values: Any) -> tuple[Expr, ...]:
    dtype = next(value.dtype for value in values if isinstance(value, Expr))
    exprs = tuple(v if isinstance(v, Expr) else const(v, dtype) for v in values)
    if any(e.dtype != dtype for e in exprs):
        raise TypeError(f"operands of different dtypes: {[str(e.dtype) for e in exprs]}.")
    return exprs


def _apply(kind: str, *values: Any, dtype: DType | None = None, detail: Any = None) -> Expr:
    args = _alike(*values)
    return Expr(kind, args[0].dtype if dtype is None else dtype, args, detail)


def where(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    """Select by a bool. One of the two values must be an expression, to give the dtype."""
    values = _alike(chosen, otherwise)
    return Expr("where", values[0].dtype, (condition, *values))


def rarely(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    """`where`, but `chosen` is evaluated only for a vector in which some element needs it."""
    values = _alike(chosen, otherwise)
    return Expr("rarely", values[0].dtype, (condition, *values))


def cast(x: Expr, dtype: Any) -> Expr:
    """Convert the value, as `astype` does."""
    return x if x.dtype == dtype else Expr("cast", np.dtype(dtype), (x,))


def bitcast(x: Expr, dtype: Any) -> Expr:
    """Reinterpret the bits as another dtype of the same size."""
    return Expr("bitcast", np.dtype(dtype), (x,))


def _instruction(name: str) -> Callable[..., Expr]:
    return lambda *values: _apply("instruction", *values, detail=name)


def _library(name: str) -> Callable[..., Expr]:
    return lambda *values: _apply("library", *values, detail=name)


# Floats only. These are correctly rounded, and one instruction each.
sqrt, fma, copysign = _instruction("sqrt"), _instruction("fma"), _instruction("copysign")
floor, ceil = _instruction("floor"), _instruction("ceil")
trunc, rint = _instruction("trunc"), _instruction("rint")

# Floats only. LLVM turns these into a call to the C library for each element, so they are slow.
c_sin, c_cos, c_fmod = _instruction("sin"), _instruction("cos"), _instruction("fmod")

# Floats only. `vector_math` builds these from the operations above.
exp, expm1, log, log1p = _library("exp"), _library("expm1"), _library("log"), _library("log1p")
tanh, erf, sin, cos = _library("tanh"), _library("erf"), _library("sin"), _library("cos")
tan, atan2, power = _library("tan"), _library("atan2"), _library("power")
exp2, log10, cbrt = _library("exp2"), _library("log10"), _library("cbrt")
fmod, hypot = _library("fmod"), _library("hypot")


def abs(x: Expr) -> Expr:
    """The magnitude."""
    if x.dtype.kind == "f":
        return _apply("instruction", x, detail="fabs")
    return where(x < 0, -x, x) if x.dtype.kind == "i" else x


def isnan(x: Expr) -> Expr:
    """Whether `x` is NaN."""
    return x != x


def maximum(a: Any, b: Any) -> Expr:
    """The larger value; NaN if either is NaN."""
    a, b = _alike(a, b)
    return where((a > b) | isnan(a), a, b)


def minimum(a: Any, b: Any) -> Expr:
    """The smaller value; NaN if either is NaN."""
    a, b = _alike(a, b)
    return where((a < b) | isnan(a), a, b)


# What follows is for the compiler, which joins the ops' expressions into kernels.


def operand(number: int, dtype: DType) -> Expr:
    """The element that the kernel loads from its operand `number`."""
    return Expr("operand", dtype, detail=number)


def fold(kind: str, x: Expr) -> Expr:
    """The "sum", "prod", "max" or "min" of `x` along the kernel's reduced axis."""
    return Expr("fold", x.dtype, (x,), kind)


#: How each kind of fold takes in one more element.
COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "prod": operator.mul,
    # The total comes first. Unlike `maximum`, these make the next turn wait for no test of it.
    "max": lambda total, x: where(isnan(x), x, where(x > total, x, total)),
    "min": lambda total, x: where(isnan(x), x, where(x < total, x, total)),
}


def identity(kind: str, dtype: DType) -> Expr:
    """What a fold starts from."""
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    if dtype.kind in "iu":
        return const(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max, dtype)
    if dtype == BOOL:
        return const(kind == "min", dtype)
    return const(-np.inf if kind == "max" else np.inf, dtype)


def cast_by_steps(x: Expr, dtype: DType) -> Expr | None:
    """A cast that is not one instruction, as simpler operations."""
    if is_bfloat16(x.dtype):
        bits = cast(bitcast(x, "uint16"), "uint32") << 16
        return cast(bitcast(bits, FLOAT32), dtype)
    if is_bfloat16(dtype):
        x = cast(x, FLOAT32)
        bits = bitcast(x, "uint32")
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded = where(isnan(x), 0x7FC0, nearest_even)
        return bitcast(cast(rounded, "uint16"), dtype)
    if FLOAT16 in (x.dtype, dtype) and FLOAT32 not in (x.dtype, dtype):
        return cast(cast(x, FLOAT32), dtype)
    if dtype == BOOL:
        return x != 0
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # Through a signed integer that holds the whole range, so that negative values wrap.
        if dtype == np.uint64:
            wrapped = bitcast(cast(x, "int64"), dtype)
            upper_half = bitcast(cast(x - 2.0**63, "int64"), dtype) + (1 << 63)
            return where(x < 2.0**63, wrapped, upper_half)
        if dtype not in (np.int32, np.int64):
            return cast(cast(x, "int64" if dtype == np.uint32 else "int32"), dtype)
    return None


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda e: False) -> list[Expr]:
    """The expressions under `roots`, arguments first. It does not look below those that `stop`."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded or stop(expr):
            order[expr] = None
        elif expr not in order:
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))
    return list(order)


def passes_needed(roots: list[Expr]) -> dict[Expr, int]:
    """For each expression, how many passes over the row must finish before it can be evaluated."""
    depth: dict[Expr, int] = {}
    for expr in walk(roots):
        depth[expr] = max((depth[arg] for arg in expr.args), default=0) + (expr.kind == "fold")
    return depth


def describe(roots: list[Expr]) -> str:
    """Text that is equal for two lists of expressions exactly when they have the same structure."""
    numbers: dict[Expr, int] = {}
    lines = []
    for expr in walk(roots):
        numbers[expr] = len(numbers)
        args = [numbers[arg] for arg in expr.args]
        lines.append(f"{expr.kind} {expr.detail!r} {expr.dtype.char} {args}")
    return "\n".join([*lines, str([numbers[root] for root in roots])])
