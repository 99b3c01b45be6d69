"""The leaky rectifier and its relatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.indexing import check_fits
from ndengine.ops.elementwise import where
from ndengine.ops.families import REAL_FLOATING, Elementwise, composite
from ndengine.ops.math.transcendental import erf, exp, expm1, tanh
from ndengine.ops.nn.layout import float_dtypes
from ndengine.ops.random import draws
from ndengine.ops.samples import Sample, floats, uniform
from ndengine.storage import dtypes
from ndengine.storage.spec import Shape, Spec

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ROOT_HALF, _PEAK_DENSITY = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def _gelu(xp: Any, x: Any) -> Any:
    assert callable(erf.kernel)
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    return 0.5 * x * (1 + erf.kernel(xp, x * _ROOT_HALF))


gelu = Elementwise(
    "gelu",
    doc="x times the probability that a standard normal variable is below x.",
    dtypes=REAL_FLOATING,
    kernel=_gelu,
    scalar=lambda s, x: 0.5 * x * (1 + s.erf(x * _ROOT_HALF)),
    grad={
        "x": lambda g, x: (
            g * (0.5 * (1 + erf(x * _ROOT_HALF)) + x * _PEAK_DENSITY * exp(-0.5 * x * x))
        )
    },
    hot=True,
    samples=uniform(-4, 4),
    known={0.0: 0.0, 1.0: 0.8413447460685429, inf: inf},
)


def _leaky(x: Node, slope: Any) -> Node:
    return where(x > 0, x, x * slope)


def _elu(x: Node, slope: float) -> Node:
    # exp must not see a large x even where it is not chosen: its gradient would be 0 * inf.
    return where(x > 0, x, slope * expm1(where(x > 0, 0, x)))


_KINDS: dict[str, Callable[[Node, float], Node]] = {
    "leaky": _leaky,
    "elu": _elu,
    "selu": lambda x, _: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "gelu": lambda x, _: gelu(x),
    "gelu_erf": lambda x, _: gelu(x),
    "gelu_tanh": lambda x, _: 0.5 * x * (1 + tanh(2 * _PEAK_DENSITY * (x + 0.044715 * x * x * x))),
}


@composite(
    samples=[
        Sample(floats(3, 4), expect=lambda x: np.maximum(x, x / 4)),
        Sample(floats(9), act_type="elu", expect=lambda x: np.where(x > 0, x, np.expm1(x) / 4)),
        Sample(floats(3), act_type="unknown", raises=ValueError),
    ]
)
def leaky_relu(x: Node, *, act_type: str = "leaky", slope: float = 0.25) -> Node:
    """An activation by name: leaky and elu, which use the slope; selu, gelu or gelu_tanh."""
    if act_type not in _KINDS:
        names = [*_KINDS, "prelu", "rrelu"]
        raise ArgumentError(f"act_type must be one of {names}, not {act_type!r}.")
    dtype, wide = float_dtypes(x)
    return _KINDS[act_type](x.astype(wide), slope).astype(dtype)


def slope_shapes(x: Spec) -> dict[str, Shape]:
    """The shape of the slopes that `prelu` learns by default."""
    return {"gamma": x.shape[1:2] or (1,)}


@composite(
    fill=slope_shapes,
    samples=[
        Sample(floats(2, 3, 4), floats(3), expect=lambda x, a: np.where(x > 0, x, x * a[:, None])),
        Sample(floats(2, 3), floats(2), raises=ValueError),
    ],
)
def prelu(x: Node, gamma: Node) -> Node:
    """A leaky rectifier whose slopes are learned. A vector of them runs along the second axis."""
    if gamma.ndim == 1 and x.ndim > 1:
        if gamma.size not in (1, x.shape[1]):
            raise ShapeError(f"shape {x.shape} needs 1 or {x.shape[1]} slopes, not {gamma.size}.")
        gamma = gamma.reshape((gamma.size, *[1] * (x.ndim - 2)))
    check_fits(gamma.shape, x.shape)
    dtype = float_dtypes(x)[0]
    return _leaky(x.astype(dtype), gamma.astype(dtype))


@composite(
    samples=[
        Sample(floats(3, 4), train=True),
        Sample(floats(9), upper_bound=0.375, train=False, expect=lambda x: np.maximum(x, x / 4)),
    ]
)
def rrelu(
    seed: Node,
    x: Node,
    *,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    train: bool | None = None,
) -> Node:
    """A leaky rectifier whose slopes are drawn between two bounds in training, and else midway."""
    x = x.astype(float_dtypes(x)[0])
    if not train:
        return _leaky(x, (lower_bound + upper_bound) / 2)
    return _leaky(x, draws.uniform(seed, lower_bound, upper_bound, x.shape, x.dtype))
