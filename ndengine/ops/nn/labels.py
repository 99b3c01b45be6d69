"""What the labels of a classification loss may be, and how labels and weights fit a prediction.

A label is a class, or padding, or an error. Padding is a negative label, or 255 where that is no
class. `lowest` says what a class is: None for a whole number below `classes`; and for two classes,
0 or -1, if the label may be any number from there to 1.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from ndengine.codegen import scalar
from ndengine.codegen.cpu import tiling
from ndengine.codegen.cpu.tiling import FAULT, Body, Operand
from ndengine.codegen.cuda import tiling as cuda_tiling
from ndengine.ir.op import Node, Op, constant
from ndengine.ops.elementwise import absolute, floor, where
from ndengine.ops.families import composite, no_gradient
from ndengine.ops.reduce.reduction import fold_max
from ndengine.ops.samples import Sample, floats
from ndengine.storage import dtypes, faults
from ndengine.storage.dtypes import BOOL, FLOAT64, INT64
from ndengine.storage.spec import Shape, Spec

#: What segmentation masks hold where the class is unknown.
VOID = 255
#: How far mixing or resampling may take a label of two classes beyond its range.
_SLACK = 1e-2
#: A larger number stands for missing data. The square of a smaller one is finite in float32.
_HUGE = 1e15

_BAD_LABEL = faults.declare(
    "label {} is not one of the {} classes. To leave a sample out, give it a weight of zero, or a"
    " label such as -100."
)


def regroups(one: Shape, other: Shape) -> bool:
    """Whether one shape is the other with some neighbouring axes joined, or axes of 1 added.

    Reshaping then keeps each element with its sample. (2, 3) is more likely (3, 2) transposed.
    """
    first, second = (list(itertools.accumulate(x, operator.mul, initial=1)) for x in (one, other))
    nested = all(n in second for n in first) or all(n in first for n in second)
    return first[-1] == second[-1] and (nested or not first[-1])


def _check_label(xp: Any, worst: Any, classes: Any) -> Any:
    if worst != 0:
        faults.fail(_BAD_LABEL, float(worst), float(classes))
    return xp.array(True)


def _check_body(worst: Operand, classes: Operand, out: Operand) -> Body:
    record = [Operand(FAULT, FLOAT64, (), (), k) for k in range(faults.FIELDS)]
    operands = [*record, worst, classes, out]
    *before, label, count, _ = (scalar.operand(k, x.dtype) for k, x in enumerate(operands))
    fields = _BAD_LABEL, scalar.cast(label, FLOAT64), scalar.cast(count, FLOAT64)
    after = [scalar.where(label == 0, *pair) for pair in zip(before, fields, strict=True)]
    return Body(operands, [*enumerate(after), (len(operands) - 1, scalar.const(True, BOOL))])


check_label = Op(
    "check_label",
    doc="True, unless `worst` is not zero: then it is a label that none of the classes has.",
    kernel=_check_label,
    infer=lambda: Spec((), BOOL),
    grad=no_gradient("worst", "classes"),
    native=lambda worst, classes, out: tiling.loop((), _check_body(worst, classes, out)),
    cuda=lambda worst, classes, out: cuda_tiling.loop((), _check_body(worst, classes, out)),
    exact=True,
    samples=[Sample(np.array(0), np.array(3), expect=lambda *_: np.array(True))],
)


def _signed(label: Node) -> Node:
    """Labels in a dtype that holds any number of classes, and negative numbers."""
    return label.astype(dtypes.widened(label.dtype) if dtypes.is_float(label.dtype) else INT64)


def _is_class(label: Node, classes: int, lowest: int | None = None) -> Node:
    """True where a label names a class."""
    label = _signed(label)
    if lowest is not None:
        return (label >= lowest - _SLACK) & (label <= 1 + _SLACK)
    within = (label >= 0) & (label < classes)
    return within if label.dtype == INT64 else within & (floor(label) == label)


def _checked(label: Node, classes: int, lowest: int | None = None) -> Node:
    """A true number. Working it out fails if a label is neither a class nor padding."""
    label = _signed(label)
    if not label.size:
        return constant(True, BOOL)
    # Labels of two classes are as many as the scores. Sharing `_is_class` would store it for each.
    allowed = _is_class(label, classes) | (label < 0) if lowest is None else label < 1 + _SLACK
    worst = fold_max(where(allowed | (label == VOID), 0, label), tuple(range(label.ndim)))
    return check_label(worst.reshape(()), constant(classes, FLOAT64))


@composite(
    samples=[
        Sample(np.array([2, -1, 255, 0]), classes=3, expect=lambda y: (y == 2) | (y == 0)),
        Sample(np.array([1, -1, -100]), classes=2, lowest=-1, expect=lambda y: abs(y) == 1),
    ]
)
def counted_labels(label: Node, *, classes: int, lowest: int | None = None) -> Node:
    """True where a label names a class, and false for padding. Any other label is an error."""
    return _is_class(label, classes, lowest) & _checked(label, classes, lowest)


@composite(
    samples=[
        Sample(
            np.array([2, 7, 7]), np.array([0, 0, 1]), classes=3, expect=lambda *_: [[2, -100, 7]]
        )
    ]
)
def excused_labels(label: Node, weight: Node, *, classes: int, lowest: int | None = None) -> Node:
    """The labels, with padding in place of those that name no class and have a weight of zero."""
    return where((weight != 0) | _is_class(label, classes, lowest), _signed(label), -100)


@composite(
    samples=[
        Sample(floats(2, 3), floats(3), expect=lambda x, _: x),
        Sample(
            np.array([-np.inf, np.nan, 2]),
            np.zeros(3),
            expect=lambda *_: np.array([0.0, 0, 2]),
            differentiable=False,
        ),
    ]
)
def tamed(x: Node, weight: Node) -> Node:
    """x, with zero in place of each infinite, NaN or huge element whose weight is zero.

    A product with the weight is then zero there, as is its gradient. Other elements stay, because
    the gradient of the weight needs them.
    """
    return where((weight != 0) | (absolute(x.astype(dtypes.widened(x.dtype))) < _HUGE), x, 0)
