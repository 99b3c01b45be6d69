"""Outputs that are losses too. Their gradient is that of the loss, whatever comes from above."""

from __future__ import annotations

import math

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ops.activation import softmax
from ndengine.ops.classic.table import classic, one_of
from ndengine.ops.creation import positions_along
from ndengine.ops.elementwise import maximum, where
from ndengine.ops.node import Node
from ndengine.ops.reduction import sum_
from ndengine.ops.samples import Sample, floats, integers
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
        return {"label": data.shape[:1] + data.shape[2:]}
    return {"label": data.shape[:-1] if preserve_shape else data.shape[:1]}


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
    if label.shape == out.shape:  # the label is a distribution
        return (out - label) * grad_scale * (g if out_grad else 1)
    examples, classes, places = shape = _as_classes(out, multi_output, preserve_shape)
    if label.size != examples * places:
        raise ShapeError(
            f"SoftmaxOutput: data of shape {out.shape} needs {examples * places} labels,"
            f" not shape {label.shape}."
        )
    label = label.reshape((examples, 1, places)).astype(INT64)
    chosen = (positions_along(shape, 1) == label).astype(out.dtype)
    if smooth_alpha:
        chosen = chosen * (1 - smooth_alpha) + (1 - chosen) * (smooth_alpha / (classes - 1))
    error, counted = out.reshape(shape) - chosen, label != int(ignore_label)
    if use_ignore:
        error = where(counted, error, 0)
    if normalization == "valid":
        error = error / (maximum(sum_(counted), 1) if use_ignore else label.size)
    else:
        error = error / (places * (examples if normalization == "batch" else 1))
    return (error * grad_scale).reshape(out.shape) * (g if out_grad else 1)


@classic(
    "SoftmaxOutput",
    "Softmax",
    fill=_label_shape,
    grad={"data": _softmax_output_grad, "label": None},
    samples=[
        Sample(
            floats(2, 3),
            integers(0, 3, 2),
            expect=lambda x, _: np.exp(x) / np.exp(x).sum(1, keepdims=True),
            differentiable=False,
        )
    ],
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
