"""Arithmetic beyond the operators, and the parts of complex numbers."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, nan, pi
from typing import Any

import numpy as np

from ndengine.ir.op import Node
from ndengine.ops.array.creation import zeros_like
from ndengine.ops.elementwise import (
    DIVIDING,
    absolute,
    floor_divide,
    isnan,
    real_valued,
    remainder,
    rint,
    sign,
    trunc,
    where,
)
from ndengine.ops.families import (
    FLOATING,
    NUMERIC,
    REAL,
    REAL_FLOATING,
    Elementwise,
    common_dtype,
    composite,
    no_gradient,
)
from ndengine.ops.math.logic import isinf, signbit
from ndengine.ops.math.transcendental import exp2
from ndengine.ops.math.trigonometry import arctan2
from ndengine.ops.samples import Sample, floats, integers, uniform
from ndengine.storage import dtypes
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import Spec

reciprocal = Elementwise(
    "reciprocal",
    doc="1 / x. Integers become floats.",
    dtypes=FLOATING,
    kernel="reciprocal",
    scalar=lambda s, x: 1 / x,
    grad={"x": lambda g, out: -g * out * out},
    exact=True,
    samples=uniform(1, 3),
    known={4.0: 0.25, -0.0: -inf},
)

fmod = Elementwise(
    "fmod",
    doc="What is left of x after dividing by y and rounding toward zero. It has the sign of x.",
    dtypes=DIVIDING,
    kernel="fmod",
    scalar=lambda s, x, y: s.fmod(x, y),
    scalar_kinds="f",
    exact=True,
    grad={"x": lambda g: g, "y": lambda g, x, y, out: -g * rint((x - out) / y)},
    samples=(uniform(-9, 9), uniform(1, 3)),
    known={(7.0, 2.0): 1.0, (-7.0, 2.0): -1.0},
)

copysign = Elementwise(
    "copysign",
    doc="The magnitude of x with the sign of y.",
    dtypes=REAL_FLOATING,
    kernel="copysign",
    scalar=lambda s, x, y: s.copysign(x, y),
    grad={"x": lambda g, x, y: where(signbit(y), -g, g) * sign(x), "y": None},
    exact=True,
    samples=uniform(-2, 2),
    known={(3.0, -0.0): -3.0, (-inf, 1.0): inf},
)


def _nextafter(s: Any, x: Any, y: Any) -> Any:
    bits = s.bitcast(x, f"i{x.dtype.itemsize}")
    moved = s.bitcast(s.where((x < y) == (x > 0), bits + 1, bits - 1), x.dtype)
    least = s.copysign(float(np.finfo(x.dtype).smallest_subnormal), y)
    return s.where(
        s.isnan(x) | s.isnan(y), x + y, s.where(x == y, y, s.where(x == 0, least, moved))
    )


nextafter = Elementwise(
    "nextafter",
    doc="The next float after x in the direction of y.",
    dtypes=REAL_FLOATING,
    kernel="nextafter",
    scalar=_nextafter,
    scalar_if=lambda x: x.dtype.itemsize >= 4,  # the next float16 is not the next float32
    exact=True,
    grad={"x": lambda g: g, "y": None},
    samples=uniform(-2, 2),
    known={(1.0, 1.0): 1.0, (1.0, nan): nan},
)

heaviside = Elementwise(
    "heaviside",
    doc="0 where x is negative, y where it is zero, and 1 where it is positive.",
    dtypes=REAL_FLOATING,
    kernel="heaviside",
    scalar=lambda s, x, y: s.where(x == 0, y, s.where(s.isnan(x), x, s.cast(x > 0, x.dtype))),
    grad={"x": None, "y": lambda g, x: where(x == 0, g, 0)},
    exact=True,
    samples=uniform(-2, 2),
    known={(-1.0, 0.5): 0.0, (0.0, 0.5): 0.5, (2.0, 0.5): 1.0, (nan, 0.5): nan},
)


def _chosen_share(g: Node, mine: Node, other: Node, out: Node) -> Node:
    return where(mine == other, 0.5 * g, where(mine == out, g, 0))


def _extreme_number(name: str, word: str, beats: Any, known: float) -> Elementwise:
    return Elementwise(
        name,
        doc=f"The {word} of x and y; if one is NaN, the other.",
        dtypes=REAL,
        kernel=name,
        scalar=lambda s, x, y: s.where(beats(x, y) | s.isnan(y), x, y),
        grad={
            "x": lambda g, x, y, out: _chosen_share(g, x, y, out),
            "y": lambda g, x, y, out: _chosen_share(g, y, x, out),
        },
        samples=uniform(-2, 2),
        known={(1.0, 2.0): known, (nan, 1.0): 1.0, (1.0, nan): 1.0, (nan, nan): nan},
    )


fmax = _extreme_number("fmax", "larger", lambda x, y: x > y, 2.0)
fmin = _extreme_number("fmin", "smaller", lambda x, y: x < y, 1.0)


def _round(s: Any, x: Any, *, decimals: int) -> Any:
    scale = 10.0 ** abs(decimals)
    return s.rint(x * scale) / scale if decimals >= 0 else s.rint(x / scale) * scale


round_ = Elementwise(
    "round",
    doc="Round to some decimal places; ties go to even.",
    kernel=lambda xp, x, *, decimals=0: (
        x.copy() if x.dtype == bool else xp.round(x.astype(dtypes.widened(x.dtype)), decimals)
    ).astype(x.dtype, copy=False),
    scalar=_round,
    scalar_if=lambda x, decimals: dtypes.rank(x.dtype) == 2 and abs(decimals) <= 22,
    grad=no_gradient("x"),
    exact=True,
    samples=[
        Sample(
            np.array([0.125, -2.5, 7.0]),
            decimals=2,
            differentiable=False,
            expect=lambda _: [[0.12, -2.5, 7.0]],
        ),
        Sample(np.array([15, 25, 149]), decimals=-1, expect=lambda _: [[20, 20, 150]]),
    ],
)


def _scaling(specs: Sequence[Spec]) -> tuple[Sequence[DType], DType]:
    dtype = REAL_FLOATING(specs[:1])[1]
    return [dtype, dtypes.INT64], dtype


scale_exactly: Elementwise = Elementwise(
    "scale_exactly",
    doc="The primitive under `ldexp`: x times 2 to the power of an integer.",
    dtypes=_scaling,
    kernel="ldexp",
    grad={"x": lambda g, y: scale_exactly(g, y), "y": None},
    samples=(uniform(-2, 2), integers(-3, 3)),
    known={(1.5, 3): 12.0, (0.0, 5000): 0.0},
)


@composite(
    samples=[
        Sample(floats(3), integers(-3, 3, 3), expect=np.ldexp),
        Sample(floats(3), floats(3), expect=lambda x, y: x * 2**y),
    ]
)
def ldexp(x: Node, y: Node) -> Node:
    """x * 2**y. The exponent may be a float."""
    if dtypes.rank(y.dtype) >= 2:
        return x * exp2(y)
    x = x.astype(dtypes.default_float()) if x.spec.weak else x
    return scale_exactly(x.astype(dtypes.widened(x.dtype)), y).astype(dtypes.to_float(x.dtype))


@composite(samples=[Sample(floats(9), 0.5, upper=True, expect=np.minimum)])
def bound(x: Node, limit: Node, *, upper: bool = False) -> Node:
    """`clip` with only a lower or an upper bound. At the bound, the gradient goes to x."""
    return where((x > limit if upper else x < limit) | isnan(limit), limit, x)


@composite(samples=[Sample(floats(3), expect=np.fabs)])
def fabs(x: Node) -> Node:
    """The magnitude of a real number, as a float."""
    return absolute(x.astype(REAL_FLOATING([x.spec])[1]))


@composite(samples=[Sample(floats(3), expect=np.positive)])
def positive(x: Node) -> Node:
    """A copy of the numbers: +x."""
    return x.astype(NUMERIC([x.spec])[1])


@composite(samples=[Sample(uniform(1, 2, 3), floats(3), expect=np.float_power)])
def float_power(x: Node, y: Node) -> Node:
    """x to the power y, in double precision."""
    dtype = dtypes.promote(common_dtype([x, y]), dtypes.FLOAT64)
    return x.astype(dtype) ** y.astype(dtype)


@composite(samples=[Sample(uniform(-9, 9, 4), 2.0, expect=np.divmod)])
def divmod_(x: Node, y: Node) -> tuple[Node, Node]:
    """The quotient, rounded down, and the remainder."""
    return floor_divide(x, y), remainder(x, y)


@composite(samples=[Sample(uniform(-9, 9, 4), expect=np.modf)])
def modf(x: Node) -> tuple[Node, Node]:
    """The fractional and the whole part, both with the sign of x."""
    x = x.astype(REAL_FLOATING([x.spec])[1])
    rest = where(isinf(x), 0, x - trunc(x))
    # Unlike copysign, this leaves the slope at whole numbers as it is.
    return where(signbit(x), -(0 - rest), rest), trunc(x)


conjugate = Elementwise(
    "conjugate",
    doc="The complex conjugate.",
    dtypes=NUMERIC,
    kernel="conjugate",
    scalar=lambda s, x: x,
    grad={"x": lambda g: g},
    exact=True,
    samples=uniform(-2, 2),
    known={1 + 2j: 1 - 2j},
)

real = Elementwise(
    "real",
    doc="The real part.",
    dtypes=real_valued,
    kernel=lambda xp, x, *, out: xp.copyto(out, x.real),
    scalar=lambda s, x: x,
    grad={"x": lambda g: g},
    exact=True,
    samples=uniform(-2, 2),
    known={1 + 2j: 1.0},
)

imag = Elementwise(
    "imag",
    doc="The imaginary part.",
    dtypes=real_valued,
    kernel=lambda xp, x, *, out: xp.copyto(out, x.imag),
    scalar=lambda s, x: s.const(0, x.dtype),
    exact=True,
    grad={"x": lambda x: zeros_like(x)},
    samples=uniform(-2, 2),
    known={1 + 2j: 2.0},
)


@composite(samples=[Sample(np.array([1j, -2]), deg=True, expect=lambda _: [[90.0, 180.0]])])
def angle(x: Node, *, deg: bool = False) -> Node:
    """The argument of a complex number, in radians or degrees."""
    turn = arctan2(imag(x), real(x))
    return turn * (180 / pi) if deg else turn


@composite(
    samples=[
        Sample(np.array([nan, inf, 2.0]), posinf=9, expect=lambda _: [[0.0, 9.0, 2.0]]),
        Sample(np.array([complex(nan, 2)]), nan=1, expect=lambda _: [[1 + 2j]]),
    ]
)
def nan_to_num(
    x: Node, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Node:
    """x with NaN replaced by a number, and infinities by the largest finite ones."""
    if x.dtype.kind == "c":
        a, b = (nan_to_num.body(f(x), nan=nan, posinf=posinf, neginf=neginf) for f in (real, imag))
        return a + b * 1j
    if dtypes.rank(x.dtype) < 2:
        return x
    largest = float(dtypes.finfo(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return where(isnan(x), nan, where(x == inf, high, where(x == -inf, low, x)))
