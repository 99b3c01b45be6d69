"""Tests of single numbers, logic, and the arithmetic that only integers have."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import inf, nan
from typing import Any

import numpy as np

from ndengine.ir.op import Node, constant
from ndengine.ops.elementwise import absolute, isnan
from ndengine.ops.families import (
    PREDICATE,
    Elementwise,
    common_dtype,
    composite,
    dtype_rule,
    no_gradient,
)
from ndengine.ops.reduce.reduction import all_
from ndengine.ops.samples import Sample, floats, integers, uniform
from ndengine.storage import dtypes
from ndengine.storage.dtypes import BOOL, DType
from ndengine.storage.spec import Spec

_REAL_PREDICATE, _INTEGER = dtype_rule("BIF", result=BOOL), dtype_rule("I")


def _test(name: str, doc: str, rule: Any, scalar: Any, *answers: bool) -> Elementwise:
    return Elementwise(
        name,
        doc=doc,
        dtypes=rule,
        kernel=lambda xp, x, *, out: getattr(xp, name)(x, out=out),
        scalar=scalar,
        scalar_kinds="f",
        exact=True,
        samples=uniform(-2, 2),
        known=dict(zip((-inf, -0.0, 1.0, inf, nan), answers, strict=True)),
    )


isinf = _test(
    "isinf", "Whether x is infinite.", PREDICATE,
    lambda s, x: s.abs(x) == inf, True, False, False, True, False,
)  # fmt: skip
isfinite = _test(
    "isfinite", "Whether x is neither infinite nor NaN.", PREDICATE,
    lambda s, x: s.abs(x) < inf, False, True, True, False, False,
)  # fmt: skip
isposinf = _test(
    "isposinf", "Whether x is positive infinity.", _REAL_PREDICATE,
    lambda s, x: x == inf, False, False, False, True, False,
)  # fmt: skip
isneginf = _test(
    "isneginf", "Whether x is negative infinity.", _REAL_PREDICATE,
    lambda s, x: x == -inf, True, False, False, False, False,
)  # fmt: skip
signbit = _test(
    "signbit", "Whether the sign of x is minus, as that of -0.0 is.", _REAL_PREDICATE,
    lambda s, x: s.copysign(1, x) < 0, True, True, False, False, False,
)  # fmt: skip


def _truths(specs: Sequence[Spec]) -> tuple[Sequence[DType], DType]:
    return [BOOL] * len(specs), BOOL


def _logical(word: str, doc: str, combine: Any) -> Elementwise:
    pairs = ((0.0, 0.0), (0.0, nan), (-2.0, 0.0), (0.5, 3.0))
    return Elementwise(
        f"logical_{word}",
        doc=doc,
        dtypes=_truths,
        kernel=f"logical_{word}",
        scalar=lambda s, x, y: combine(x, y),
        exact=True,
        samples=integers(0, 2),
        known={(x, y): combine(bool(x), bool(y)) for x, y in pairs},
    )


logical_and = _logical("and", "Whether neither x nor y is zero.", operator.and_)
logical_or = _logical("or", "Whether x or y is not zero.", operator.or_)
logical_xor = _logical("xor", "Whether just one of x and y is zero.", operator.xor)

logical_not = Elementwise(
    "logical_not",
    doc="Whether x is zero.",
    dtypes=_truths,
    kernel="logical_not",
    scalar=lambda s, x: ~x,
    exact=True,
    samples=integers(0, 2),
    known={0.0: True, nan: False, 2.0: False},
)


def _on_integers(name: str, doc: str, known: dict[Any, int], scalar: Any = None) -> Elementwise:
    return Elementwise(
        name,
        doc=doc,
        dtypes=_INTEGER,
        kernel=name,
        scalar=scalar,
        exact=True,
        samples=integers(0, 9),
        known=known,
    )


def _shift(move: Any, beyond: Any) -> Any:
    """A shift by a negative count, or by the width or more, moves every bit out, as in NumPy."""

    def scalar(s: Any, x: Any, y: Any) -> Any:
        last = 8 * x.dtype.itemsize - 1
        return s.where((y & last) == y, move(x, y & last), beyond(x, last))

    return scalar


left_shift = _on_integers(
    "left_shift",
    "x with its bits moved y places up.",
    {(5, 2): 20, (5, 64): 0, (5, -1): 0},
    _shift(operator.lshift, lambda x, last: 0),
)
right_shift = _on_integers(
    "right_shift",
    "x with its bits moved y places down.",
    {(-9, 1): -5, (-9, 64): -1, (9, -1): 0},
    _shift(operator.rshift, lambda x, last: x >> last >> 1),
)
gcd = _on_integers("gcd", "The greatest common divisor.", {(12, -18): 6, (0, 0): 0})
lcm = _on_integers("lcm", "The least common multiple.", {(12, -18): 36, (0, 3): 0})


@composite(
    grad=no_gradient("x", "y", "rtol", "atol"),
    samples=[
        Sample(
            np.array([1.0, 1.0, inf, inf, nan]),
            np.array([1.001, 1.1, inf, -inf, nan]),
            1e-2,
            0.0,
            expect=np.isclose,
        )
    ],
)
def isclose(x: Node, y: Node, rtol: Node, atol: Node, *, equal_nan: bool = False) -> Node:
    """Whether |x - y| <= atol + rtol * |y|. An infinity is close only to itself."""
    dtype = common_dtype([x, y])
    dtype = dtypes.FLOAT64 if dtypes.rank(dtype) < 2 else dtypes.widened(dtype)
    x, y = x.astype(dtype), y.astype(dtype)
    close = ((absolute(x - y) <= atol + rtol * absolute(y)) & isfinite(y)) | (x == y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@composite(
    samples=[
        Sample(np.ones(3), np.ones(3), expect=np.array_equal),
        Sample(floats(3), floats(3), expect=np.array_equal),
        Sample(np.ones(3), np.ones((1, 3)), expect=np.array_equal),
    ]
)
def array_equal(x: Node, y: Node, *, equal_nan: bool = False) -> Node:
    """Whether two arrays have the same shape and the same elements."""
    if x.shape != y.shape:
        return constant(False, BOOL)
    return all_((x == y) | (isnan(x) & isnan(y)) if equal_nan else x == y)
