"""The rest of trigonometry: inverse and hyperbolic functions, and angles."""

from __future__ import annotations

import math
from math import inf, nan, pi
from typing import Any

import numpy as np

from ndengine.ir.op import Node
from ndengine.ops.elementwise import where
from ndengine.ops.families import FLOATING, REAL_FLOATING, Elementwise, composite, widening
from ndengine.ops.math.transcendental import sin, sqrt
from ndengine.ops.samples import Sample, uniform

_LOG_2 = math.log(2)
#: Beyond this, x * x + 1 is x * x in float64. Below it, x * x does not overflow in float32.
_HUGE = 1e9

tan = Elementwise(
    "tan",
    doc="The tangent.",
    dtypes=FLOATING,
    kernel="tan",
    scalar=lambda s, x: s.tan(x),
    grad={"x": lambda g, out: g * (1 + out * out)},
    samples=uniform(-1.2, 1.2),
    known={-0.0: -0.0, pi / 4: 1.0, inf: nan},
)

arcsin = Elementwise(
    "arcsin",
    doc="The inverse sine, between -pi/2 and pi/2.",
    dtypes=FLOATING,
    kernel="arcsin",
    scalar=lambda s, x: s.atan2(x, s.sqrt(s.fma(-x, x, 1))),
    grad={"x": lambda g, x: g / sqrt((1 - x) * (1 + x))},
    samples=uniform(-0.9, 0.9),
    known={-0.0: -0.0, 0.5: pi / 6, 2.0: nan},
)

arccos = Elementwise(
    "arccos",
    doc="The inverse cosine, between 0 and pi.",
    dtypes=FLOATING,
    kernel="arccos",
    scalar=lambda s, x: s.atan2(s.sqrt(s.fma(-x, x, 1)), x),
    grad={"x": lambda g, x: -g / sqrt((1 - x) * (1 + x))},
    samples=uniform(-0.9, 0.9),
    known={1.0: 0.0, 0.5: pi / 3, 2.0: nan},
)

arctan = Elementwise(
    "arctan",
    doc="The inverse tangent, between -pi/2 and pi/2.",
    dtypes=FLOATING,
    kernel="arctan",
    scalar=lambda s, x: s.atan2(x, 1),
    grad={"x": lambda g, x: g / (1 + x * x)},
    samples=uniform(-3, 3),
    known={-0.0: -0.0, 1.0: pi / 4, inf: pi / 2},
)


def _over(x: Node, length: Node) -> Node:
    """x / length, which counts as 0 at the origin."""
    return where(length == 0, 0, x / where(length == 0, 1, length))


hypot = Elementwise(
    "hypot",
    doc="sqrt(x**2 + y**2), without overflow. Its gradient at the origin is zero.",
    dtypes=REAL_FLOATING,
    kernel="hypot",
    scalar=lambda s, x, y: s.hypot(x, y),
    grad={"x": lambda g, x, out: g * _over(x, out), "y": lambda g, y, out: g * _over(y, out)},
    samples=uniform(-3, 3),
    known={(3.0, -4.0): 5.0, (inf, nan): inf, (0.0, -0.0): 0.0},
)

arctan2 = Elementwise(
    "arctan2",
    doc="The angle of the point whose ordinate is the first operand and abscissa the second.",
    dtypes=REAL_FLOATING,
    kernel="arctan2",
    scalar=lambda s, x, y: s.atan2(x, y),
    grad={
        "x": lambda g, x, y: g * _over(_over(y, length := hypot(x, y)), length),
        "y": lambda g, x, y: g * -_over(_over(x, length := hypot(x, y)), length),
    },
    samples=(uniform(0.5, 3), uniform(-3, 3)),
    known={(1.0, -1.0): 3 * pi / 4, (-0.0, 1.0): -0.0, (-0.0, -1.0): -pi},
)


def _half_exp(s: Any, size: Any) -> Any:
    """exp(size) / 2, which is finite a little longer than exp(size) is."""
    root = s.exp(0.5 * size)
    return 0.5 * root * root


def _sinh(s: Any, x: Any) -> Any:
    size = s.abs(x)
    t = s.expm1(size)
    return s.copysign(s.rarely(size > 80, _half_exp(s, size), 0.5 * (t + t / (t + 1))), x)


def _cosh(s: Any, x: Any) -> Any:
    size = s.abs(x)
    t = s.exp(size)
    return s.rarely(size > 80, _half_exp(s, size), 0.5 * t + 0.5 / t)


sinh = Elementwise(
    "sinh",
    doc="The hyperbolic sine.",
    dtypes=FLOATING,
    kernel="sinh",
    scalar=_sinh,
    grad={"x": lambda g, x: g * cosh(x)},
    samples=uniform(-3, 3),
    known={-inf: -inf, -0.0: -0.0, _LOG_2: 0.75, 89.0: math.sinh(89), nan: nan},
)

cosh: Elementwise = Elementwise(
    "cosh",
    doc="The hyperbolic cosine.",
    dtypes=FLOATING,
    kernel="cosh",
    scalar=_cosh,
    grad={"x": lambda g, x: g * sinh(x)},
    samples=uniform(-3, 3),
    known={-inf: inf, 0.0: 1.0, _LOG_2: 1.25, -89.0: math.cosh(89), nan: nan},
)


def _arcsinh(s: Any, x: Any) -> Any:
    size, square = s.abs(x), x * x
    usual = s.log1p(size + square / (1 + s.sqrt(1 + square)))
    return s.copysign(s.rarely(size > _HUGE, s.log(size) + _LOG_2, usual), x)


def _arccosh(s: Any, x: Any) -> Any:
    t = s.where(x < 1, nan, x - 1)
    return s.rarely(x > _HUGE, s.log(x) + _LOG_2, s.log1p(t + s.sqrt(t * (t + 2))))


arcsinh = Elementwise(
    "arcsinh",
    doc="The inverse hyperbolic sine.",
    dtypes=FLOATING,
    kernel="arcsinh",
    scalar=_arcsinh,
    grad={"x": lambda g, x: g / hypot(x, 1)},
    samples=uniform(-3, 3),
    known={-inf: -inf, -0.0: -0.0, 0.75: _LOG_2, 1e30: math.asinh(1e30)},
)

arccosh = Elementwise(
    "arccosh",
    doc="The inverse hyperbolic cosine.",
    dtypes=FLOATING,
    kernel="arccosh",
    scalar=_arccosh,
    grad={"x": lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1))},
    samples=uniform(1.2, 9),
    known={-1e20: nan, 1.0: 0.0, 1.25: _LOG_2, 1e30: math.acosh(1e30), inf: inf},
)

arctanh = Elementwise(
    "arctanh",
    doc="The inverse hyperbolic tangent.",
    dtypes=FLOATING,
    kernel="arctanh",
    scalar=lambda s, x: s.copysign(0.5 * s.log1p(2 * s.abs(x) / (1 - s.abs(x))), x),
    grad={"x": lambda g, x: g / ((1 - x) * (1 + x))},
    samples=uniform(-0.9, 0.9),
    known={-1.0: -inf, -0.0: -0.0, 0.6: _LOG_2, 2.0: nan},
)


def _rescaling(name: str, doc: str, half_turn: float, result: float) -> Elementwise:
    factor = result / half_turn
    return Elementwise(
        name,
        doc=doc,
        dtypes=REAL_FLOATING,
        kernel=name,
        scalar=lambda s, x: x * factor,
        grad={"x": lambda g: g * factor},
        samples=uniform(-3, 3),
        known={half_turn: result, -0.0: -0.0},
    )


degrees = _rescaling("degrees", "An angle in radians, converted to degrees.", pi, 180.0)
radians = _rescaling("radians", "An angle in degrees, converted to radians.", 180.0, pi)


@composite(hot=True, samples=[Sample(np.array([0.0, 1e-3, 0.5, -2.5]), expect=np.sinc)])
@widening
def sinc(x: Node) -> Node:
    """sin(pi x) / (pi x), which is 1 at 0."""
    t = pi * x
    near = (t > -1e-2) & (t < 1e-2)  # the quotient's derivatives cancel here; the series' do not
    square, safe = where(near, t * t, 0), where(near, 1, t)
    return where(near, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), sin(safe) / safe)
