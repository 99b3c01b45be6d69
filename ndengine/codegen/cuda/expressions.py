"""Write scalar expressions as CUDA C. The text needs no header, so NVRTC compiles it as it is."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ndengine.codegen import scalar
from ndengine.codegen.scalar import Expr
from ndengine.storage.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType

#: NVRTC would otherwise contract `a * b + c`, and so change the bits.
OPTIONS = ("--fmad=false",)

PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64;
template <class To, class From> __device__ inline To as(From x) {
  union { From from; To to; u64 all; } both; both.all = 0; both.from = x; return both.to;
}
__device__ inline float widen(u16 h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f;
}
__device__ inline u16 narrow(float f) {
  u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
"""

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_ON_BOOLS = {"add": "|", "sub": "^", "mul": "&"}
_OTHER_OPERATORS = {
    "div": "/", "and": "&", "or": "|", "xor": "^", "shr": ">>",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip


def type_of(dtype: DType) -> str:
    """The C type of a value. A 16-bit float is handled as its bits."""
    named = {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}
    return named.get(dtype) or f"{'i' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}"


def bits_of(dtype: DType) -> str:
    """The unsigned type of the same size. Memory is used through it, so that dtypes may alias."""
    return f"u{8 * dtype.itemsize}"


def from_bits(dtype: DType, text: str) -> str:
    """The value whose bits are the lowest of an integer."""
    return f"((u8)({text}) != 0)" if dtype == BOOL else f"as<{type_of(dtype)}>({text})"


class Emitter:
    """Appends a line for each expression to `lines`. `known` names those already evaluated."""

    def __init__(
        self, lines: list[str], load: Callable[..., str], known: dict[Expr, str] | None = None
    ) -> None:
        self.lines, self._load, self.known = lines, load, dict(known or {})

    def __call__(self, root: Expr) -> str:
        """The name of the value of `root`."""
        for expr in scalar.walk([root], stop=lambda e: e in self.known):
            if expr not in self.known:
                text = self._text(expr, [self.known[arg] for arg in expr.args])
                self.known[expr] = f"v{len(self.lines)}"
                self.lines.append(f"const {type_of(expr.dtype)} {self.known[expr]} = {text};")
        return self.known[root]

    def _text(self, expr: Expr, args: list[str]) -> str:
        kind, dtype = expr.kind, expr.dtype
        # Signed overflow is undefined in C, and so is that of the narrow types, which become int.
        wrapping = f"(u{max(32, 8 * dtype.itemsize)})" if dtype.kind in "iu" else ""
        if kind in _ARITHMETIC:
            symbol = (_ON_BOOLS if dtype == BOOL else _ARITHMETIC)[kind]
            return f"{wrapping}{args[0]} {symbol} {wrapping}{args[1]}"
        if kind in _OTHER_OPERATORS:
            return f"{args[0]} {_OTHER_OPERATORS[kind]} {args[1]}"
        match kind:
            case "const":
                bits = np.array(expr.detail, dtype).view(f"u{dtype.itemsize}").item()
                return from_bits(dtype, f"{bits:#x}ull")
            case "operand":
                return self._load(expr)
            case "fetch":
                return f"{args[0]} ? {self._load(expr, args[1])} : 0"
            case "where" | "rarely":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "neg":
                return f"-{wrapping}{args[0]}"
            case "not":
                return f"{'!' if dtype == BOOL else '~'}{args[0]}"
            case "bitcast":
                return from_bits(dtype, args[0])
            case "cast":
                return self._cast(expr.args[0], args[0], dtype)
            case "instruction" | "library":
                name = "pow" if expr.detail == "power" else expr.detail
                return f"{name}{('f' if dtype == FLOAT32 else '')}({', '.join(args)})"
        raise AssertionError(f"{kind} cannot be evaluated here")

    def _cast(self, x: Expr, name: str, dtype: DType) -> str:
        if (steps := scalar.cast_by_steps(x, dtype)) is not None:
            return self(steps)
        if FLOAT16 in (x.dtype, dtype):
            return f"{'narrow' if dtype == FLOAT16 else 'widen'}({name})"
        return f"({type_of(dtype)}){name}"
