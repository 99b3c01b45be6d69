"""Outputs that are losses too. Their gradient is that of the loss, whatever comes from above.

Gradients are worked out in at least float32. `ops.nn.labels` says which labels are padding.
"""

from __future__ import annotations

import math

from ndengine.errors import ShapeError
from ndengine.ir.op import Function, Node
from ndengine.ops.array.creation import filled, positions_along
from ndengine.ops.classic.table import classic, one_of
from ndengine.ops.elementwise import maximum, sign, where
from ndengine.ops.nn.activation import sigmoid, softmax
from ndengine.ops.nn.labels import VOID, counted_labels, excused_labels, regroups
from ndengine.ops.nn.losses import sparse_cross_entropy, wide
from ndengine.ops.reduce.reduction import sum_
from ndengine.storage.dtypes import INT64
from ndengine.storage.spec import Shape, Spec

_NORMALIZATIONS = ("null", "batch", "valid")


def _as_classes(x: Node | Spec, multi_output: bool, preserve_shape: bool) -> Shape:
    """The shape (examples, classes, places) in which softmax runs along the middle axis."""
    if not x.ndim:
        raise ShapeError("it needs a batch, not a single number.")
    if multi_output:
        return x.shape[0], math.prod(x.shape[1:2]), math.prod(x.shape[2:])
    split = x.ndim - 1 if preserve_shape else 1
    return math.prod(x.shape[:split]), math.prod(x.shape[split:]), 1


def _label_shape(data: Spec, multi_output: bool, preserve_shape: bool) -> dict[str, Shape]:
    if multi_output:
        return {"label": _as_classes(data, True, False)[::2]}
    return {"label": data.shape[:-1] if preserve_shape else data.shape[:1]}


def _fitted(name: str, label: Node, shape: Shape) -> Node:
    if not regroups(label.shape, shape):
        needed = tuple(n for n in shape if n != 1) or (1,)
        raise ShapeError(f"{name}: it needs labels of shape {needed}, not {label.shape}.")
    return label.reshape(shape)


@classic()
def softmax_cross_entropy(data: Node, label: Node) -> Node:
    """The total negative log-probability of the labels, under the softmax of each row."""
    return sum_(sparse_cross_entropy(data, label)).reshape((1,))


def _softmax_output_grad(
    g: Node,
    out: Node,
    label: Node,
    grad_scale: float,
    ignore_label: float,
    multi_output: bool,
    use_ignore: bool,
    preserve_shape: bool,
    normalization: str,
    out_grad: bool,
    smooth_alpha: float,
) -> Node:
    out = wide(out)
    if label.shape == out.shape:  # the label is a distribution
        return (out - label) * grad_scale * (g if out_grad else 1)
    examples, classes, places = shape = _as_classes(out, multi_output, preserve_shape)
    label = _fitted("SoftmaxOutput", label, (examples, 1, places))
    if use_ignore:
        heeded = wide(label) != int(ignore_label)
        counted = heeded & counted_labels(excused_labels(label, heeded, classes), classes)
    else:
        counted = counted_labels(label, classes)
    chosen = (positions_along(shape, 1) == label.astype(INT64)).astype(out.dtype)
    if smooth_alpha:
        chosen = chosen * (1 - smooth_alpha) + (1 - chosen) * (smooth_alpha / (classes - 1))
    error = where(counted, out.reshape(shape) - chosen, 0)
    if normalization == "valid":
        error = error / maximum(sum_(counted), 1)
    else:
        error = error / (places * (examples if normalization == "batch" else 1))
    return (error * grad_scale).reshape(out.shape) * (g if out_grad else 1)


@classic(
    "SoftmaxOutput",
    "Softmax",
    fill=_label_shape,
    grad={"data": _softmax_output_grad, "label": None},
)
def softmax_output(
    data: Node,
    label: Node,
    *,
    grad_scale: float = 1.0,
    ignore_label: float = -1.0,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Node:
    """Softmax, with the gradient of its cross entropy against the label.

    The classes are axis 1 with multi_output, the last axis with preserve_shape, and otherwise all
    the axes after the first.
    """
    one_of("normalization", normalization, _NORMALIZATIONS)
    shape = _as_classes(data, multi_output, preserve_shape)
    return softmax(data.reshape(shape[:2] if shape[2] == 1 else shape), 1).reshape(data.shape)


def _regression(
    name: str, doc: str, forward: Function, slope: Function, *, binary: bool = False
) -> None:
    def body(data: Node, label: Node, *, grad_scale: float = 1.0) -> Node:
        return forward(data)

    def grad(out: Node, label: Node, grad_scale: float) -> Node:
        label = _fitted(name, label, out.shape)
        error = slope(wide(out) - label)
        if binary:  # it regresses on any other label, as MXNet's programs may expect
            error = where((label <= -1) | (label == VOID), 0, error)
        return error * (grad_scale / max(1, math.prod(out.shape[1:])))

    def fill(data: Spec) -> dict[str, Shape]:
        return {"label": data.shape[:1] if data.shape[1:] == (1,) else data.shape}

    classic(name, doc=doc, fill=fill, grad={"data": grad, "label": None})(body)


def _same(x: Node) -> Node:
    return x


_regression(
    "LinearRegressionOutput", "The data, with the gradient of half its squared error.", _same, _same
)
_regression(
    "MAERegressionOutput", "The data, with the gradient of its absolute error.", _same, sign
)
_regression(
    "LogisticRegressionOutput",
    "The sigmoid, with the gradient of its cross entropy.",
    sigmoid,
    _same,
    binary=True,
)


def _hinge_grad(
    out: Node, label: Node, margin: float, regularization_coefficient: float, use_linear: bool
) -> Node:
    rows = wide(out).reshape(_as_classes(out, False, False)[:2])
    label = _fitted("SVMOutput", label, (rows.shape[0], 1))
    side = where(positions_along(rows.shape, 1) == label.astype(INT64), 1, -1).astype(rows.dtype)
    shortfall = maximum(margin - side * rows, 0)
    slope = sign(shortfall) if use_linear else 2 * shortfall
    error = where(counted_labels(label, rows.shape[1]), side * slope, 0)
    return (-regularization_coefficient * error).reshape(out.shape)


@classic(
    "SVMOutput",
    fill=lambda data: {"label": data.shape[:1]},
    grad={"data": _hinge_grad, "label": None},
)
def svm_output(
    data: Node,
    label: Node,
    *,
    margin: float = 1.0,
    regularization_coefficient: float = 1.0,
    use_linear: bool = False,
) -> Node:
    """The data, with the gradient of a one-against-all hinge loss: squared, or linear."""
    return data


def _loss_grad(data: Node, grad_scale: float, valid_thresh: float, normalization: str) -> Node:
    scale = filled(grad_scale, data.shape, wide(data).dtype)
    if normalization == "valid":
        return scale / maximum(sum_(data > valid_thresh), 1)
    return scale / data.shape[0] if normalization == "batch" else scale


@classic("MakeLoss", "make_loss", grad={"data": _loss_grad})
def make_loss(
    data: Node, *, grad_scale: float = 1.0, valid_thresh: float = 0.0, normalization: str = "null"
) -> Node:
    """The data as a loss: its gradient is grad_scale, over the "batch" or the "valid" elements."""
    one_of("normalization", normalization, _NORMALIZATIONS)
    return data


@classic("BlockGrad", "stop_gradient", "_npx_stop_gradient", grad={"data": None})
def block_grad(data: Node) -> Node:
    """The same values, with no gradient flowing back through them."""
    return data


@classic(
    "_contrib_gradientmultiplier", grad={"data": lambda g, scalar: g * scalar}, ignores=("is_int",)
)
def gradient_multiplier(data: Node, *, scalar: float = 1.0) -> Node:
    """The same values, with the gradient multiplied by a number."""
    return data
