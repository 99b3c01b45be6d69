"""Write scalar expressions as LLVM instructions on vectors."""

from __future__ import annotations

import struct
from collections.abc import Callable

from ndengine.codegen import scalar
from ndengine.codegen.llvm import builder, vector_math
from ndengine.codegen.llvm.builder import Function, Reg
from ndengine.codegen.scalar import Expr
from ndengine.storage.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType, widened

# The instruction for floats, signed integers, unsigned integers and bools.
_BINARY = {
    "add": ("fadd", "add", "add", "or"),
    "sub": ("fsub", "sub", "sub", "xor"),
    "mul": ("fmul", "mul", "mul", "and"),
    "div": ("fdiv", "", "", ""),
    "and": ("", "and", "and", "and"),
    "or": ("", "or", "or", "or"),
    "xor": ("", "xor", "xor", "xor"),
    "shl": ("", "shl", "shl", ""),
    "shr": ("", "ashr", "lshr", ""),
    "lt": ("fcmp olt", "icmp slt", "icmp ult", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),
}
_FLOAT_TYPES = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}


def memory_type(dtype: DType) -> str:
    """The LLVM type of an element in memory. A bfloat16 is handled as its bits."""
    return _FLOAT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


def _register_type(dtype: DType) -> str:
    return "i1" if dtype == BOOL else memory_type(dtype)


class Emitter:
    """Evaluates expressions on `lanes` elements at once. `known` holds those already evaluated."""

    def __init__(
        self,
        f: Function,
        lanes: int,
        load: Callable[[Expr], Reg] | None = None,
        known: dict[Expr, Reg] | None = None,
    ) -> None:
        self.f, self.lanes, self._load = f, lanes, load
        self.known = dict(known or {})

    def __call__(self, root: Expr) -> Reg:
        """The value of `root`."""
        for expr in scalar.walk([root], stop=lambda e: e in self.known or e.kind == "rarely"):
            if expr in self.known:
                continue
            if expr.kind == "rarely":
                self.known[expr] = self._rarely(*expr.args)
            else:
                self.known[expr] = self._emit(expr, [self.known[arg] for arg in expr.args])
        return self.known[root]

    def apply(self, function: Callable[..., Expr], dtype: DType, *values: Reg) -> Reg:
        """Apply a function of expressions to values of `dtype` that are already in registers."""
        leaves = {scalar.operand(-1, dtype): value for value in values}
        lanes = builder.split_type(values[0].type)[0]
        return Emitter(self.f, lanes, known=leaves)(function(*leaves))

    def _emit(self, expr: Expr, args: list[Reg]) -> Reg:
        f, kind = self.f, expr.kind
        type_ = builder.vector(self.lanes, _register_type(expr.dtype))
        if kind in _BINARY:
            instruction = _BINARY[kind]["fiub".index(expr.args[0].dtype.kind)]
            if not instruction:
                raise TypeError(f"there is no scalar {kind!r} for {expr.args[0].dtype}.")
            return f.op(type_, f"{instruction} {args[0]}, {args[1].name}")
        match kind:
            case "const":
                return self._constant(expr, type_)
            case "operand" if self._load:
                return self._load(expr)
            case "where":
                return f.select(*args)
            case "neg":
                return f.op(type_, f"fneg {args[0]}") if expr.dtype.kind == "f" else 0 - args[0]
            case "not":
                return f.op(type_, f"xor {args[0]}, {f.value(-1, type_).name}")
            case "bitcast":
                return f.convert("bitcast", args[0], type_)
            case "cast":
                return self._cast(expr.args[0], args[0], expr.dtype, type_)
            case "instruction" if expr.detail == "fmod":
                return f.op(type_, f"frem {args[0]}, {args[1].name}")
            case "instruction":
                return f.call(type_, f"llvm.{expr.detail}.{builder.mangle(type_)}", *args)
            case "library":
                return self(getattr(vector_math, expr.detail)(*expr.args))
        raise AssertionError(f"{kind} cannot be evaluated here")

    def _rarely(self, condition: Expr, chosen: Expr, otherwise: Expr) -> Reg:
        f, mask = self.f, self(condition)
        result = builder.Cell(self(otherwise))
        with f.when(f.call("i1", f"llvm.vector.reduce.or.{builder.mangle(mask.type)}", mask)):
            # Values made in this block do not exist after it, so `self` must not learn of them.
            inside = Emitter(f, self.lanes, self._load, self.known)
            result.set(f.select(mask, inside(chosen), result.get()))
        return result.get()

    def _constant(self, expr: Expr, type_: str) -> Reg:
        if widened(expr.dtype) != expr.dtype:
            return self(scalar.cast(scalar.const(expr.detail, FLOAT32), expr.dtype))
        if expr.dtype.kind != "f":
            return self.f.value(int(expr.detail), type_)
        bits = struct.pack(">d", expr.detail).hex()  # LLVM spells every float as a double
        return Reg(self.f, type_, f"splat ({memory_type(expr.dtype)} 0x{bits})")

    def _cast(self, x: Expr, value: Reg, dtype: DType, type_: str) -> Reg:
        if (steps := scalar.cast_by_steps(x, dtype)) is not None:
            return self(steps)
        f, signed = self.f, x.dtype.kind == "i"
        grows = dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
        if x.dtype.kind == "f" and dtype.kind == "f":
            return f.convert("fpext" if grows else "fptrunc", value, type_)
        if x.dtype.kind == "f":  # out of range, the result is arbitrary; `freeze` makes it harmless
            return f.op(type_, f"freeze {f.convert('fptosi', value, type_)}")
        if dtype.kind == "f":
            return f.convert("sitofp" if signed else "uitofp", value, type_)
        if value.type == type_:
            return value
        return f.convert(("sext" if signed else "zext") if grows else "trunc", value, type_)
