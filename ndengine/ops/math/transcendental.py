"""Powers, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math
from math import e, inf, nan, pi
from typing import Any

import numpy as np

from ndengine.ir.op import Node, constant
from ndengine.ops.elementwise import absolute, copy, square, where
from ndengine.ops.families import (
    FLOATING,
    NUMERIC,
    REAL_FLOATING,
    Elementwise,
    common_dtype,
    composite,
)
from ndengine.ops.samples import Sample, floats, uniform
from ndengine.storage import dtypes

sqrt = Elementwise(
    "sqrt",
    doc="The square root.",
    dtypes=FLOATING,
    kernel="sqrt",
    scalar=lambda s, x: s.sqrt(x),
    grad={"x": lambda g, out: g / (2 * out)},
    exact=True,
    samples=uniform(0.1, 4),
    known={9.0: 3.0, -0.0: -0.0, -1.0: nan, inf: inf},
)

exp = Elementwise(
    "exp",
    doc="The exponential, e to the power x.",
    dtypes=FLOATING,
    kernel="exp",
    scalar=lambda s, x: s.exp(x),
    grad={"x": lambda g, out: g * out},
    samples=uniform(-3, 3),
    known={-inf: 0.0, 0.0: 1.0, 1.0: e, inf: inf},
)

expm1 = Elementwise(
    "expm1",
    doc="exp(x) - 1, accurate near zero.",
    dtypes=FLOATING,
    kernel="expm1",
    scalar=lambda s, x: s.expm1(x),
    grad={"x": lambda g, x: g * exp(x)},  # out + 1 would cancel for very negative x
    samples=uniform(-3, 3),
    known={-inf: -1.0, 1e-20: 1e-20, 1.0: e - 1, inf: inf},
)

log = Elementwise(
    "log",
    doc="The natural logarithm.",
    dtypes=FLOATING,
    kernel="log",
    scalar=lambda s, x: s.log(x),
    grad={"x": lambda g, x: g / x},
    samples=uniform(0.1, 9),
    known={-1.0: nan, 0.0: -inf, 1.0: 0.0, e: 1.0, inf: inf},
)

log1p = Elementwise(
    "log1p",
    doc="log(1 + x), accurate near zero.",
    dtypes=FLOATING,
    kernel="log1p",
    scalar=lambda s, x: s.log1p(x),
    grad={"x": lambda g, x: g / (1 + x)},
    samples=uniform(-0.8, 9),
    known={-1.0: -inf, 1e-20: 1e-20, e - 1: 1.0, inf: inf},
)


def _log2(s: Any, x: Any) -> Any:
    close = s.log(x) * (1 / math.log(2))
    fraction = s.bitcast(x, f"i{x.dtype.itemsize}") & ((1 << np.finfo(x.dtype).nmant) - 1)
    return s.where(fraction == 0, s.rint(close), close)  # a power of two gives a whole number


log2 = Elementwise(
    "log2",
    doc="The logarithm to base 2.",
    dtypes=FLOATING,
    kernel="log2",
    scalar=_log2,
    grad={"x": lambda g, x: g / (x * math.log(2))},
    samples=uniform(0.1, 9),
    known={-1.0: nan, 0.0: -inf, 1.0: 0.0, 8.0: 3.0, inf: inf},
)

log10 = Elementwise(
    "log10",
    doc="The logarithm to base 10.",
    dtypes=FLOATING,
    kernel="log10",
    scalar=lambda s, x: s.log10(x),
    grad={"x": lambda g, x: g / (x * math.log(10))},
    samples=uniform(0.1, 9),
    known={-1.0: nan, 0.0: -inf, 1000.0: 3.0, inf: inf},
)

exp2 = Elementwise(
    "exp2",
    doc="2 to the power x.",
    dtypes=FLOATING,
    kernel="exp2",
    scalar=lambda s, x: s.exp2(x),
    grad={"x": lambda g, out: g * (out * math.log(2))},
    samples=uniform(-3, 3),
    known={-inf: 0.0, 3.0: 8.0, inf: inf},
)

cbrt = Elementwise(
    "cbrt",
    doc="The real cube root.",
    dtypes=REAL_FLOATING,
    kernel="cbrt",
    scalar=lambda s, x: s.cbrt(x),
    grad={"x": lambda g, out: g / (3 * out * out)},
    samples=uniform(0.3, 9),
    known={-27.0: -3.0, -0.0: -0.0, inf: inf},
)


def _logaddexp(s: Any, x: Any, y: Any) -> Any:
    gap = s.where(x == y, 0, -s.abs(x - y))  # equal infinities would give NaN
    return s.maximum(x, y) + s.log1p(s.exp(gap))


def _weight(mine: Node, other: Node) -> Node:
    """exp(mine) / (exp(mine) + exp(other)), without overflow."""
    gap = where((mine == other) & (mine - mine != 0), 0, mine - other)
    small = exp(where(gap > 0, -gap, gap))
    return where(gap > 0, 1, small) / (1 + small)


logaddexp = Elementwise(
    "logaddexp",
    doc="log(exp(x) + exp(y)), without overflow.",
    dtypes=REAL_FLOATING,
    kernel="logaddexp",
    scalar=_logaddexp,
    grad={"x": lambda g, x, y: g * _weight(x, y), "y": lambda g, x, y: g * _weight(y, x)},
    samples=uniform(-3, 3),
    known={(0.0, 0.0): math.log(2), (-inf, -inf): -inf, (1000.0, 0.0): 1000.0, (1.0, nan): nan},
)

power = Elementwise(
    "power",
    doc="x to the power y.",
    dtypes=NUMERIC,
    kernel="power",
    scalar=lambda s, x, y: s.power(x, y),
    scalar_kinds="f",
    # The inner `where`s keep 0 * inf out of the derivatives of x**0 and of 0**y.
    grad={
        "x": lambda g, x, y: g * (y * where((y == 0) & (x == 0), 1, x) ** (y - 1)),
        "y": lambda g, x, out: g * (out * log(where(x == 0, 1, x))),
    },
    samples=(uniform(1, 3), uniform(0, 3)),
    known={(2.0, 3.0): 8.0, (0.0, 0.0): 1.0, (-2.0, 3.0): -8.0, (-1.0, 0.5): nan},
)


def _inverse_root_cubed(x: Node) -> Node:
    # Inverting last would overflow for large x, and make the gradient NaN at 0 and at infinity.
    r = 1 / sqrt(where(x == -inf, inf, x))
    return r * r * (r if r.dtype.kind == "c" else absolute(r))  # the root of -0 is -0


_SHORTCUTS = {
    1: copy,
    2: square,
    3: lambda x: x * x * x,
    4: lambda x: square(square(x)),
    0.5: sqrt,
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / sqrt(x),
    -1.5: _inverse_root_cubed,
    -2: lambda x: square(1 / x),
}
#: The exponents that `small_power` accepts.
SMALL_POWERS = frozenset(_SHORTCUTS)


@composite(
    samples=[
        Sample(floats(3, 4), exponent=2, expect=lambda x: x**2),
        Sample(floats(3, 4), exponent=3, expect=lambda x: x**3),
        Sample(uniform(1, 2, 5), exponent=-0.5, floating=True, expect=lambda x: x**-0.5),
        Sample(uniform(1, 2, 5), exponent=-1.5, floating=True, expect=lambda x: x**-1.5),
        Sample(uniform(1, 2, 5), exponent=-2, expect=lambda x: x**-2.0),
        Sample(floats(3, 4), exponent=4, expect=lambda x: x**4),
    ]
)
def small_power(x: Node, *, exponent: float, floating: bool = False) -> Node:
    """x to a power that has a cheaper formula. `floating` says that the exponent was a float."""
    number = constant(float(exponent) if floating else int(exponent))
    x = x.astype(common_dtype([x, number]))
    if dtypes.rank(x.dtype) < 2 and exponent < 0:
        return x**number
    return _SHORTCUTS[exponent](x)  # type: ignore[operator]


sin = Elementwise(
    "sin",
    doc="The sine.",
    dtypes=FLOATING,
    kernel="sin",
    scalar=lambda s, x: s.sin(x),
    grad={"x": lambda g, x: g * cos(x)},
    samples=uniform(-7, 7),
    known={-0.0: -0.0, pi / 6: 0.5, inf: nan},
)

cos: Elementwise = Elementwise(
    "cos",
    doc="The cosine.",
    dtypes=FLOATING,
    kernel="cos",
    scalar=lambda s, x: s.cos(x),
    grad={"x": lambda g, x: g * -sin(x)},
    samples=uniform(-7, 7),
    known={0.0: 1.0, pi / 3: 0.5, inf: nan},
)

tanh = Elementwise(
    "tanh",
    doc="The hyperbolic tangent.",
    dtypes=FLOATING,
    kernel="tanh",
    scalar=lambda s, x: s.tanh(x),
    grad={"x": lambda g, out: g * (1 - out * out)},
    samples=uniform(-3, 3),
    known={-inf: -1.0, -0.0: -0.0, math.log(2): 0.6, inf: 1.0},
)


def _erf(xp: Any, x: Any) -> Any:
    from scipy import special  # SciPy takes long to import, so it waits until it is needed

    return special.erf(x.astype(dtypes.widened(x.dtype), copy=False))


erf = Elementwise(
    "erf",
    doc="The error function.",
    dtypes=REAL_FLOATING,
    kernel=_erf,
    scalar=lambda s, x: s.erf(x),
    hot=True,  # SciPy takes longer to import than the kernel does to compile
    grad={"x": lambda g, x: g * (2 / math.sqrt(pi) * exp(-(x * x)))},
    samples=uniform(-3, 3),
    known={-inf: -1.0, 0.0: 0.0, 0.5: math.erf(0.5), inf: 1.0},
)
