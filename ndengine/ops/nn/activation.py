"""Activation functions and softmax."""

from __future__ import annotations

import math
from math import inf, nan
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.ir.op import Node
from ndengine.ops.elementwise import absolute, where
from ndengine.ops.families import REAL, REAL_FLOATING, Elementwise, composite, normal_axis, widening
from ndengine.ops.linalg.products import fully_connected
from ndengine.ops.math.transcendental import exp, expm1, log, tanh
from ndengine.ops.reduce.reduction import fold_max, fold_sum
from ndengine.ops.samples import Sample, floats, uniform
from ndengine.storage import dtypes

relu = Elementwise(
    "relu",
    doc="The rectifier, max(x, 0).",
    dtypes=REAL,
    kernel=lambda xp, x, *, out: xp.maximum(x, out.dtype.type(0), out=out),
    scalar=lambda s, x: s.where(x <= 0, 0, x),
    grad={"x": lambda g, out: where(out <= 0, 0, g)},
    exact=True,
    samples=uniform(-2, 2),
    known={-inf: 0.0, 2.0: 2.0, nan: nan},
)

sigmoid = Elementwise(
    "sigmoid",
    doc="The logistic function, 1 / (1 + exp(-x)).",
    dtypes=REAL_FLOATING,
    kernel=lambda xp, x: 1 / (1 + xp.exp(-x.astype(dtypes.widened(x.dtype), copy=False))),
    scalar=lambda s, x: 1 / (1 + s.exp(-x)),
    grad={"x": lambda g, out: g * (out * (1 - out))},
    hot=True,
    samples=uniform(-4, 4),
    known={-inf: 0.0, 0.0: 0.5, math.log(3): 0.75, inf: 1.0},
)

softplus = Elementwise(
    "softplus",
    doc="The smooth rectifier, log(1 + exp(x)).",
    dtypes=REAL_FLOATING,
    kernel=lambda xp, x: xp.logaddexp(x, x.dtype.type(0)),
    # Split this way so that exp never sees a positive argument and cannot overflow.
    scalar=lambda s, x: s.maximum(x, 0) + s.log1p(s.exp(-s.abs(x))),
    # Equals g * sigmoid(x). It names only `out`, so the tape saves the output and lets x go.
    grad={"x": lambda g, out: g * -expm1(-out)},
    hot=True,
    samples=uniform(-4, 4),
    known={-inf: 0.0, 0.0: math.log(2), 1000.0: 1000.0, inf: inf},
)


_ACTIVATIONS: dict[str, Any] = {
    "relu": relu,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "softrelu": softplus,
    "softsign": widening(lambda x: x / (1 + absolute(x))),
    "log_sigmoid": lambda x: -softplus(-x),
    "mish": lambda x: x * tanh(softplus(x)),
}


@composite(
    samples=[
        Sample(floats(3, 4), act_type="softsign", expect=lambda x: x / (1 + abs(x))),
        Sample(floats(5), act_type="log_sigmoid", expect=lambda x: -np.log1p(np.exp(-x))),
        Sample(floats(5), act_type="mish", expect=lambda x: x * np.tanh(np.log1p(np.exp(x)))),
        Sample(floats(5), act_type="unknown", raises=ValueError),
    ]
)
def activation(x: Node, *, act_type: str = "relu") -> Node:
    """An activation by name: relu, sigmoid, tanh, softrelu, softsign, log_sigmoid or mish."""
    if act_type not in _ACTIVATIONS:
        raise ArgumentError(f"act_type must be one of {list(_ACTIVATIONS)}, not {act_type!r}.")
    return _ACTIVATIONS[act_type](x)


def _wide(x: Node) -> Node:
    return x.astype(dtypes.widened(dtypes.to_float(x.dtype)))


def _line(x: Node, axis: int) -> tuple[int]:
    return (normal_axis(axis, x.ndim),)


def _shifted(x: Node, axis: int) -> Node:
    """x less its largest element, so that exp cannot overflow."""
    return _wide(x) - fold_max(_wide(x), _line(x, axis)) if x.size else _wide(x)


def _softmax_grad(g: Node, out: Node, axis: int) -> Node:
    g, out = _wide(g), _wide(out)
    return out * (g - fold_sum(g * out, _line(g, axis)))


def _normalised(x: Any, axis: int = -1) -> Any:
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@composite(
    grad={"x": _softmax_grad},
    hot=True,
    samples=[
        Sample(floats(3, 20), expect=_normalised),
        Sample(floats(2, 3, 4), axis=1, expect=lambda x: _normalised(x, 1)),
        Sample(floats(3, 0), expect=lambda x: x),
    ],
)
def softmax(x: Node, *, axis: int = -1) -> Node:
    """exp(x), scaled so that each line along an axis adds up to one."""
    weights = exp(_shifted(x, axis))
    return (weights * (1 / fold_sum(weights, _line(x, axis)))).astype(dtypes.to_float(x.dtype))


@composite(
    grad={"x": lambda g, out, axis: g - exp(_wide(out)) * fold_sum(_wide(g), _line(g, axis))},
    hot=True,
    samples=[
        Sample(floats(3, 20), expect=lambda x: np.log(_normalised(x))),
        Sample(floats(3, 4), axis=0, expect=lambda x: np.log(_normalised(x, 0))),
    ],
)
def log_softmax(x: Node, *, axis: int = -1) -> Node:
    """The logarithm of softmax, computed without overflow or underflow."""
    shifted = _shifted(x, axis)
    return (shifted - log(fold_sum(exp(shifted), _line(x, axis)))).astype(dtypes.to_float(x.dtype))


@composite(
    samples=[
        Sample(
            floats(3, 4),
            floats(5, 4),
            floats(5),
            act_type="tanh",
            expect=lambda x, w, b: np.tanh(x @ w.T + b),
        )
    ]
)
def dense(
    x: Node, weight: Node, bias: Node | None = None, *, flatten: bool = True, act_type: str = "relu"
) -> Node:
    """`fully_connected`, then `activation`. As one op, it takes one kernel and one tape entry."""
    result = fully_connected.body(x, weight, bias, flatten=flatten)
    return activation(result.source()[0], act_type).reshape(result.shape)
