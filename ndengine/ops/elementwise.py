"""Casts, arithmetic, comparisons and selection."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np

from ndengine.codegen import scalar
from ndengine.codegen.scalar import Expr
from ndengine.engine import ExecType
from ndengine.ir.op import Attrs, Inferred, Node, is_size, literal
from ndengine.ops.families import (
    ANY,
    FLOATING,
    INTEGRAL,
    NUMERIC,
    PREDICATE,
    REAL,
    Elementwise,
    common_dtype,
    comparing,
    composite,
    dtype_rule,
    no_gradient,
)
from ndengine.ops.samples import Sample, bools, floats, integers, uniform
from ndengine.storage import dtypes
from ndengine.storage.device import cpu
from ndengine.storage.dtypes import BOOL, DType
from ndengine.storage.gpu import transfer
from ndengine.storage.spec import Spec

DIVIDING = dtype_rule("IF")


def is_literal(node: Node, value: float) -> bool:
    """Whether `node` is known to be the number `value`."""
    return node.op is literal and not is_size(node) and node.attrs[0].value == value


@dataclass(eq=False, repr=False)
class _Cast(Elementwise):
    def _infer(self, specs: tuple[Spec, ...], attrs: Attrs) -> Inferred:
        return Inferred((Spec(specs[0].shape, dtypes.as_dtype(attrs[0]), weak=attrs[1]),))

    def _cast(self, inputs: Sequence[Node]) -> Sequence[Node]:
        return inputs

    def generates(self, node: Node) -> bool:
        # NumPy checks that a Python number fits an integer dtype; generated code would not.
        checked = node.inputs[0].spec.weak and dtypes.rank(node.dtype) < 2
        return not checked and super().generates(node)

    def expression(self, node: Node, operands: Sequence[Expr]) -> Expr:
        return scalar.cast(operands[0], node.dtype)


def _cast_kernel(xp: Any, x: Any, *, dtype: DType, weak: bool = False, out: Any) -> None:
    out[...] = x if dtype.kind in "cb" else x.real


cast = _Cast(
    "cast",
    doc="Convert to another dtype.",
    kernel=_cast_kernel,
    scalar=lambda s, x: x,
    grad={"x": lambda g: g},
    exact=True,
    samples=[
        Sample(floats(3, 4), dtype=dtypes.FLOAT64, expect=lambda x: x.astype("float64")),
        Sample(uniform(-9, 9, 40), dtype=dtypes.INT32, expect=lambda x: x.astype("int32")),
        Sample(integers(0, 3, 5), dtype=BOOL, expect=lambda x: x != 0),
    ],
)

copy = Elementwise(
    "copy",
    doc="The same values in new, contiguous memory.",
    kernel=lambda xp, x, *, out: xp.copyto(out, x),
    scalar=lambda s, x: x,
    grad={"x": lambda g: g},
    exact=True,
    samples=uniform(-2, 2),
    known={-0.0: -0.0, nan: nan},
)

to_device: Elementwise = Elementwise(
    "to_device",
    doc="A copy on another device.",
    kernel=lambda xp, x, *, device, out: transfer(x, out),
    scalar=lambda s, x, *, device: x,
    grad={"x": lambda g, x: to_device(g, x.spec.device)},
    exec_type=ExecType.kCrossDeviceCopy,
    exact=True,
    samples=[Sample(floats(3, 4), device=cpu(1), expect=lambda x: x)],
)


@composite(
    aliases=True,
    grad=no_gradient("x"),
    samples=[Sample(floats(3), expect=lambda x: x, differentiable=False)],
)
def stop_gradient(x: Node) -> Node:
    """The same values, with no gradient flowing back through them."""
    return x


add = Elementwise(
    "add",
    doc="The sum x + y.",
    kernel="add",
    scalar=lambda s, x, y: x + y,
    grad={"x": lambda g: g, "y": lambda g: g},
    exact=True,
    samples=uniform(-2, 2),
    known={(1.5, 2.0): 3.5, (inf, -inf): nan, (-0.0, -0.0): -0.0},
)

subtract = Elementwise(
    "subtract",
    doc="The difference x - y.",
    dtypes=NUMERIC,
    kernel="subtract",
    scalar=lambda s, x, y: x - y,
    grad={"x": lambda g: g, "y": lambda g: -g},
    exact=True,
    samples=uniform(-2, 2),
    known={(1.5, 2.0): -0.5, (inf, inf): nan},
)


def _times_one(node: Node) -> Node | None:
    x, y = node.inputs
    kept = x if is_literal(y, 1) else y if is_literal(x, 1) else None
    return kept if kept is not None and node.dtype.kind != "c" else None


multiply = Elementwise(
    "multiply",
    doc="The product x * y.",
    kernel="multiply",
    scalar=lambda s, x, y: x * y,
    grad={"x": lambda g, y: g * y, "y": lambda g, x: g * x},
    simplify=_times_one,
    exact=True,
    samples=uniform(-2, 2),
    known={(1.5, 2.0): 3.0, (inf, 0.0): nan, (-1.0, 0.0): -0.0},
)

divide = Elementwise(
    "divide",
    doc="The quotient x / y.",
    dtypes=FLOATING,
    kernel="divide",
    scalar=lambda s, x, y: x / y,
    grad={"x": lambda g, y: g / y, "y": lambda g, y, out: -(g / y) * out},
    exact=True,
    samples=(uniform(-2, 2), uniform(0.5, 3)),
    known={(3.0, 2.0): 1.5, (1.0, -0.0): -inf, (0.0, 0.0): nan},
)


def _crosses_zero(rest: Any, y: Any) -> Any:
    """Whether rounding a quotient toward zero, which left `rest`, rounded it up."""
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def _floor_divide(s: Any, x: Any, y: Any) -> Any:
    rest = s.fmod(x, y)
    near = (x - rest) / y - s.cast(_crosses_zero(rest, y), x.dtype)  # whole, but for rounding
    whole = s.floor(near) + s.cast(near - s.floor(near) > 0.5, x.dtype)
    return s.where(y == 0, x / y, s.where(near == 0, s.copysign(0, x / y), whole))


def _remainder(s: Any, x: Any, y: Any) -> Any:
    rest = s.fmod(x, y)
    return s.where(rest == 0, s.copysign(0, y), s.where(_crosses_zero(rest, y), rest + y, rest))


floor_divide = Elementwise(
    "floor_divide",
    doc="The quotient x / y, rounded down.",
    dtypes=DIVIDING,
    kernel="floor_divide",
    scalar=_floor_divide,
    scalar_kinds="f",
    exact=True,
    grad=no_gradient("x", "y"),
    samples=(uniform(-9, 9), uniform(1, 3)),
    known={(7.0, 2.0): 3.0, (-7.0, 2.0): -4.0},
)

remainder = Elementwise(
    "remainder",
    doc="What is left of x after floor division by y. It has the sign of y.",
    dtypes=DIVIDING,
    kernel="remainder",
    scalar=_remainder,
    scalar_kinds="f",
    exact=True,
    grad={"x": lambda g: g, "y": lambda g, x, y: -g * floor_divide(x, y)},
    samples=(uniform(-9, 9), uniform(1, 3)),
    known={(7.0, 2.0): 1.0, (-7.0, 2.0): 1.0},
)

negative = Elementwise(
    "negative",
    doc="The negation -x.",
    dtypes=NUMERIC,
    kernel="negative",
    scalar=lambda s, x: -x,
    grad={"x": lambda g: -g},
    exact=True,
    samples=uniform(-2, 2),
    known={0.0: -0.0, -inf: inf},
)

square = Elementwise(
    "square",
    doc="The square x * x.",
    dtypes=NUMERIC,
    kernel="square",
    scalar=lambda s, x: x * x,
    grad={"x": lambda g, x: g * (2 * x)},
    exact=True,
    samples=uniform(-2, 2),
    known={-3.0: 9.0},
)

sign = Elementwise(
    "sign",
    doc="-1, 0 or 1, by the sign of x.",
    dtypes=NUMERIC,
    kernel="sign",
    scalar=lambda s, x: s.where(s.isnan(x), x, s.cast(x > 0, x.dtype) - s.cast(x < 0, x.dtype)),
    grad=no_gradient("x"),
    exact=True,
    samples=uniform(-2, 2),
    known={-3.0: -1.0, 0.0: 0.0, inf: 1.0, nan: nan},
)


def real_valued(specs: Sequence[Spec]) -> tuple[Sequence[DType], DType]:
    """The dtype rule of an op that makes complex numbers real, and keeps any other dtype."""
    dtype = specs[0].dtype
    return [dtype], np.finfo(dtype).dtype if dtype.kind == "c" else dtype


absolute = Elementwise(
    "absolute",
    doc="The magnitude |x|.",
    dtypes=real_valued,
    kernel="absolute",
    scalar=lambda s, x: s.abs(x),
    grad={"x": lambda g, x: g * sign(x)},
    exact=True,
    samples=uniform(-2, 2),
    known={-3.0: 3.0, -0.0: 0.0, -inf: inf},
)


def _comparison(name: str, symbol: str, compare: Any) -> Elementwise:
    pairs = ((1.0, 2.0), (2.0, 2.0), (3.0, 2.0), (nan, nan), (0.0, -0.0))
    return Elementwise(
        name,
        doc=f"Whether x {symbol} y.",
        dtypes=comparing,
        kernel=name,
        scalar=lambda s, x, y: compare(x, y),
        exact=True,
        samples=uniform(-2, 2),
        known={pair: compare(*pair) for pair in pairs},
    )


equal = _comparison("equal", "==", operator.eq)
not_equal = _comparison("not_equal", "!=", operator.ne)
less = _comparison("less", "<", operator.lt)
less_equal = _comparison("less_equal", "<=", operator.le)
greater = _comparison("greater", ">", operator.gt)
greater_equal = _comparison("greater_equal", ">=", operator.ge)

isnan = Elementwise(
    "isnan",
    doc="Whether x is NaN.",
    dtypes=PREDICATE,
    kernel="isnan",
    scalar=lambda s, x: s.isnan(x),
    exact=True,
    samples=uniform(-2, 2),
    known={nan: True, inf: False},
)


def _bitwise(word: str, combine: Any) -> Elementwise:
    return Elementwise(
        f"bitwise_{word}",
        doc=f"The bitwise {word} of integers or bools.",
        dtypes=INTEGRAL,
        kernel=f"bitwise_{word}",
        scalar=lambda s, x, y: combine(x, y),
        exact=True,
        samples=integers(0, 99),
        known={(12, 10): combine(12, 10)},
    )


bitwise_and = _bitwise("and", operator.and_)
bitwise_or = _bitwise("or", operator.or_)
bitwise_xor = _bitwise("xor", operator.xor)

invert = Elementwise(
    "invert",
    doc="The bitwise not of an integer or a bool.",
    dtypes=INTEGRAL,
    kernel="invert",
    scalar=lambda s, x: ~x,
    exact=True,
    samples=integers(0, 99),
    known={5: -6},
)


def _selecting(specs: Sequence[Spec]) -> tuple[Sequence[DType], DType]:
    dtype = common_dtype(specs[1:])
    if not specs[0].weak and specs[1].weak and specs[2].weak and dtypes.rank(dtype) == 2:
        dtype = dtypes.default_float()
    return [BOOL, dtype, dtype], dtype


where: Elementwise = Elementwise(
    "where",
    doc="x where the condition holds, and y elsewhere.",
    dtypes=_selecting,
    kernel=lambda xp, condition, x, y: xp.where(condition, x, y),
    scalar=lambda s, condition, x, y: s.where(condition, x, y),
    # Selecting, not multiplying, keeps a NaN on the unchosen side out of the gradient.
    grad={
        "condition": None,
        "x": lambda g, condition: where(condition, g, 0),
        "y": lambda g, condition: where(condition, 0, g),
    },
    exact=True,
    samples=(bools(), uniform(-2, 2), uniform(-2, 2)),
    known={(True, 1.0, nan): 1.0, (False, inf, 2.0): 2.0},
)


def _share(g: Node, mine: Node, other: Node, out: Node) -> Node:
    """The gradient of one operand of a maximum or minimum. A tie splits it evenly."""
    return where(mine == other, 0.5 * g, where((mine == out) | isnan(mine), g, 0))


def _extreme(name: str, word: str, known: float) -> Elementwise:
    return Elementwise(
        name,
        doc=f"The {word} of x and y; NaN if either is NaN.",
        dtypes=REAL,
        kernel=name,
        scalar=lambda s, x, y: getattr(s, name)(x, y),
        grad={
            "x": lambda g, x, y, out: _share(g, x, y, out),
            "y": lambda g, x, y, out: _share(g, y, x, out),
        },
        exact=True,
        samples=uniform(-2, 2),
        known={(1.0, 2.0): known, (nan, 1.0): nan, (1.0, nan): nan},
    )


maximum = _extreme("maximum", "larger", 2.0)
minimum = _extreme("minimum", "smaller", 1.0)


@composite(samples=[Sample(floats(4, 5), -1.0, uniform(0, 1, 5), expect=np.clip)])
def clip(x: Node, low: Node, high: Node) -> Node:
    """x held between two bounds. At a bound, the gradient goes to x."""
    raised = where((x < low) | isnan(low), low, x)
    return where((raised > high) | isnan(high), high, raised)


def _rounding(name: str, doc: str, known: dict[float, float], rule: Any = REAL) -> Elementwise:
    return Elementwise(
        name,
        doc=doc,
        dtypes=rule,
        kernel=lambda xp, x, *, out: (
            getattr(xp, name)(x, out=out) if dtypes.rank(x.dtype) >= 2 else xp.copyto(out, x)
        ),
        scalar=lambda s, x: getattr(s, name)(x) if x.dtype.kind == "f" else x,
        grad=no_gradient("x"),
        exact=True,
        samples=uniform(-9, 9),
        known=known | {inf: inf, nan: nan},
    )


floor = _rounding("floor", "Round down.", {-1.5: -2.0, 1.5: 1.0})
ceil = _rounding("ceil", "Round up.", {-0.5: -0.0, 1.5: 2.0})
trunc = _rounding("trunc", "Round toward zero.", {-1.5: -1.0, 1.5: 1.0})
rint = _rounding(
    "rint", "Round to the nearest whole number; ties go to even.", {2.5: 2.0, 3.5: 4.0}, ANY
)
