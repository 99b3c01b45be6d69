"""The gamma function and its relatives, and the inverse of the error function."""

from __future__ import annotations

import functools
import math
from math import inf, nan, pi
from typing import Any

from ndengine.codegen.llvm import special_math
from ndengine.ir.like_numpy import scipy_module
from ndengine.ir.op import Function
from ndengine.ops.families import REAL_FLOATING, Elementwise
from ndengine.ops.math.transcendental import exp
from ndengine.ops.samples import Sample, uniform
from ndengine.storage import dtypes
from ndengine.storage.spec import Spec

_EULER = 0.5772156649015329


@functools.cache
def _from_scipy(name: str) -> Any:
    from scipy import special  # SciPy takes long to import, so it waits until it is needed

    return getattr(special, name)


def _scipy(name: str, x: Any) -> Any:
    """SciPy's ufuncs hand CuPy's arrays to their counterparts in CuPy."""
    wide = x if type(x) is float else x.astype(dtypes.widened(x.dtype), copy=False)
    return _from_scipy(name)(wide)


def _polygamma(xp: Any, x: Any, *, order: int) -> Any:
    wide = x.astype(dtypes.widened(x.dtype), copy=False)
    return scipy_module(xp, "special").polygamma(xp.asarray(order), wide)


def _is_narrow(x: Spec) -> bool:
    return x.dtype.itemsize <= 4


def _special(name: str, doc: str, grad: Function, **declaration: Any) -> Elementwise:
    return Elementwise(
        name,
        doc=doc,
        dtypes=REAL_FLOATING,
        kernel=lambda xp, x: _scipy(name, x),
        scalar=lambda s, x: getattr(special_math, name)(x),
        scalar_if=_is_narrow,
        hot=True,  # compiling is quicker than importing SciPy
        grad={"x": grad},
        cost=lambda x: 20 * x.size,
        **declaration,
    )


erfinv = _special(
    "erfinv",
    "The inverse of the error function.",
    lambda g, out: g * (math.sqrt(pi) / 2 * exp(out * out)),
    samples=uniform(-1, 0.9),
    known={-1.0: -inf, 0.0: 0.0, math.erf(0.5): 0.5, 2.0: nan},
)

gamma = _special(
    "gamma",
    "The gamma function, which is (x - 1)! at whole numbers.",
    lambda g, x, out: g * (out * digamma(x)),
    samples=uniform(1, 4),
    known={0.5: math.sqrt(pi), 5.0: 24.0, inf: inf},
)

gammaln = _special(
    "gammaln",
    "The logarithm of the magnitude of the gamma function.",
    lambda g, x: g * digamma(x),
    samples=uniform(1, 4),
    known={0.0: inf, -0.5: math.lgamma(-0.5), 100.0: math.lgamma(100)},
)

digamma: Elementwise = _special(
    "digamma",
    "The derivative of gammaln.",
    lambda g, x: g * polygamma(x, 1),
    samples=uniform(1, 4),
    known={1.0: -_EULER, 2.0: 1 - _EULER},
)

polygamma: Elementwise = Elementwise(
    "polygamma",
    doc="A derivative of digamma.",
    dtypes=REAL_FLOATING,
    kernel=_polygamma,
    scalar=lambda s, x, *, order: special_math.trigamma(x),
    scalar_if=lambda x, order: order == 1 and _is_narrow(x),
    hot=True,
    grad={"x": lambda g, x, order: g * polygamma(x, order + 1)},
    samples=[Sample(uniform(1, 1, 2), order=1, expect=lambda x: x * pi**2 / 6)],
)
