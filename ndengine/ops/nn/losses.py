"""Cross-entropies. For 16-bit scores they give float32, since a loss can outgrow float16.

`ops.nn.labels` says which labels are padding, and which are errors. The gradients check the
labels too, because a training loop need never read its loss.
"""

from __future__ import annotations

import math
from math import inf, nan
from typing import Any

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.creation import positions_along
from ndengine.ops.array.shape import expand_dims, squeeze
from ndengine.ops.elementwise import absolute, minimum, where
from ndengine.ops.families import REAL_FLOATING, Elementwise, composite, normal_axis
from ndengine.ops.math.transcendental import exp, log
from ndengine.ops.nn.activation import log_softmax, sigmoid, softmax
from ndengine.ops.nn.labels import counted_labels, tamed
from ndengine.ops.reduce.reduction import fold_max, fold_sum
from ndengine.ops.samples import Sample, floats, integers, uniform
from ndengine.storage import dtypes
from ndengine.storage.dtypes import INT64


def wide(x: Node) -> Node:
    """x as floats of at least 32 bits."""
    return x.astype(dtypes.widened(dtypes.to_float(x.dtype)))


def _logistic_loss(s: Any, x: Any, label: Any) -> Any:
    slope = s.where(x > 0, 1 - label, -label)
    return s.where(slope == 0, 0, slope * x) + s.log1p(s.exp(-s.abs(x)))


logistic_loss = Elementwise(
    "logistic_loss",
    doc="The cross-entropy of sigmoid(x) against a label between 0 and 1.",
    dtypes=REAL_FLOATING,
    kernel=_logistic_loss,
    scalar=_logistic_loss,
    grad={"x": lambda g, x, label: g * (sigmoid(x) - label), "label": lambda g, x: g * -x},
    hot=True,
    samples=(uniform(-4, 4), uniform(0, 1)),
    known={
        (0.0, 1.0): math.log(2),
        (1000.0, 0.0): 1000.0,
        (-inf, 0.0): 0.0,
        (inf, 1.0): 0.0,
        (-inf, 1.0): inf,
        (nan, 1.0): nan,
    },
)


def _chance(x: Node, label: Node, lowest: int) -> Node:
    """The probability of the second class that a label stands for."""
    label = label.astype(wide(x).dtype)
    return (label + 1) * 0.5 if lowest else label


@composite(
    grad={
        "x": lambda g, x, label, lowest: where(
            counted_labels(label, 2, lowest), g * (sigmoid(wide(x)) - _chance(x, label, lowest)), 0
        ),
        "label": lambda g, x, label, lowest: where(
            counted_labels(label, 2, lowest), g * wide(x) * (-0.5 if lowest else -1), 0
        ),
    },
    hot=True,
    samples=[
        Sample(floats(3, 4), uniform(0, 1, 3, 4), expect=lambda x, y: np.log1p(np.exp(x)) - x * y),
        Sample(
            floats(3),
            np.array([1, -1, 255]),
            lowest=-1,
            expect=lambda x, _: np.log1p(np.exp(x * [-1, 1, 0])) * [1, 1, 0],
        ),
    ],
)
def binary_cross_entropy(x: Node, label: Node, *, lowest: int = 0) -> Node:
    """The cross-entropy of sigmoid(x) against labels from `lowest`, which is 0 or -1, to 1."""
    counted = counted_labels(label, 2, lowest)
    return where(counted, logistic_loss(wide(x), _chance(x, label, lowest)), 0)


def _by_line(x: Node, label: Node, axis: int) -> tuple[Node, Node]:
    """The labels of the lines of x along an axis, shaped to broadcast to x; and which are counted.

    Call this first. The check of the labels then runs first, and does not split the pass over x.
    """
    axis = normal_axis(axis, x.ndim)
    kept, dropped = ((*x.shape[:axis], *one, *x.shape[axis + 1 :]) for one in ((1,), ()))
    if [n for n in label.shape if n != 1] != [n for n in dropped if n != 1]:
        raise ShapeError(
            f"scores of shape {x.shape} with classes along axis {axis} need labels of shape"
            f" {dropped}, not {label.shape}."
        )
    if label.size and not x.size:
        raise ShapeError(f"scores of shape {x.shape} have no classes along axis {axis}.")
    label = label.reshape(kept)
    return label, counted_labels(label, x.shape[axis])


def _at_label(x: Node, label: Node, axis: int) -> Node:
    return positions_along(x.shape, normal_axis(axis, x.ndim)) == label.astype(INT64)


def _picked(x: Node, label: Node, axis: int) -> Node:
    # Selecting and summing, unlike gathering, fuses with the softmax.
    return fold_sum(where(_at_label(x, label, axis), x, 0), (normal_axis(axis, x.ndim),))


def _cross_entropy_grad(g: Node, x: Node, label: Node, axis: int) -> Node:
    """Working out the softmax again is as quick as saving it, and takes no memory."""
    label, counted = _by_line(x, label, axis)
    chances = softmax(wide(x), axis)
    errors = where(_at_label(x, label, axis), chances - 1, chances)
    return where(counted, errors * expand_dims(g, normal_axis(axis, x.ndim)), 0)


def _log_chances(x: Any) -> Any:
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@composite(
    grad={"x": _cross_entropy_grad, "label": None},
    hot=True,
    samples=[
        Sample(floats(5, 3), integers(0, 3, 5), expect=lambda x, y: -_log_chances(x)[range(5), y]),
        Sample(
            floats(3, 3),
            np.array([-1, 2, 255]),
            expect=lambda x, _: -_log_chances(x)[:, 2] * [0, 1, 0],
        ),
        Sample(floats(5, 3), integers(0, 3, 5, 3), raises=ValueError),
    ],
)
def sparse_cross_entropy(x: Node, label: Node, *, axis: int = -1) -> Node:
    """The negative log-probability of each label, under the softmax of x along an axis.

    A negative label, or 255 where that is no class, is padding: its loss is zero. Any other label
    that is no class is an error.
    """
    (label, counted), line = _by_line(x, label, axis), (normal_axis(axis, x.ndim),)
    shifted = wide(x) - fold_max(wide(x), line) if x.size else wide(x)
    loss = log(fold_sum(exp(shifted), line)) - _picked(shifted, label, axis)
    return squeeze(where(counted, loss, 0), axis)


@composite(
    samples=[Sample(floats(3, 4), np.array([3, -1, 3]), expect=lambda x, _: x[:, 3] * [-1, 0, -1])]
)
def negative_log_likelihood(x: Node, label: Node, *, axis: int = -1) -> Node:
    """`sparse_cross_entropy` for an x that already holds log-probabilities."""
    label, counted = _by_line(x, label, axis)
    return squeeze(where(counted, -_picked(wide(x), label, axis), 0), axis)


@composite(samples=[Sample(floats(3, 4), uniform(0, 1, 3, 4), expect=lambda x, _: _log_chances(x))])
def log_softmax_for(x: Node, label: Node, *, axis: int = -1) -> Node:
    """`log_softmax(x)`, safe to multiply by a distribution even where x is -inf for whole lines."""
    x = wide(x)
    if x.size:
        x = tamed(x, fold_max(absolute(wide(label)), (normal_axis(axis, x.ndim),)))
    return tamed(log_softmax(x, axis), label)


def _guarded(p: Node, epsilon: float, complement: bool) -> Node:
    return (1 - wide(p) if complement else wide(p)) + epsilon


def _scaled_log_grad(g: Node, p: Node, scale: Node, epsilon: float, complement: bool) -> Node:
    # Bounding the slope, and not its product with g, lets a loss scale that is too large show.
    steepest = float(dtypes.finfo(dtypes.to_float(p.dtype)).max)
    slope = minimum(scale / _guarded(p, epsilon, complement), steepest)
    return where(scale == 0, 0, -g * slope if complement else g * slope)


@composite(
    grad={
        "p": _scaled_log_grad,
        "scale": lambda g, p, epsilon, complement: g * log(_guarded(p, epsilon, complement)),
    },
    samples=[
        Sample(uniform(0.2, 1, 5), floats(5), expect=lambda p, s: s * np.log(p)),
        Sample(
            uniform(0, 0.8, 5), floats(5), complement=True, expect=lambda p, s: s * np.log(1 - p)
        ),
    ],
)
def scaled_log(p: Node, scale: Node, *, epsilon: float = 0.0, complement: bool = False) -> Node:
    """`scale * log(p + epsilon)`, or the same of `1 - p`; and zero where the scale is.

    Its slope stays within the range of p's dtype, which `1 / epsilon` does not in float16.
    """
    return scale * tamed(log(_guarded(p, epsilon, complement)), scale)
