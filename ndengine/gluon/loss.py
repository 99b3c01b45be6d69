"""Losses. Each gives one value for each sample: the mean over all axes but `batch_axis`.

Before that mean, a loss is multiplied by the number `weight` and by `sample_weight`, an array that
broadcasts to it: for a prediction of shape `(64, 10)`, one of shape `(64, 1)` weights the samples.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from ndengine import npx
from ndengine import numpy as np
from ndengine.errors import ArgumentError, ShapeError
from ndengine.gluon.block import HybridBlock
from ndengine.imperative import invoke
from ndengine.ops.activation import logistic_loss, sparse_cross_entropy

__all__ = [
    "CTCLoss", "CosineEmbeddingLoss", "HingeLoss", "HuberLoss", "KLDivLoss", "L1Loss", "L2Loss",
    "LogisticLoss", "Loss", "PoissonNLLLoss", "SDMLLoss", "SigmoidBCELoss",
    "SigmoidBinaryCrossEntropyLoss", "SoftmaxCELoss", "SoftmaxCrossEntropyLoss",
    "SquaredHingeLoss", "TripletLoss",
]  # fmt: skip

#: Keeps a logarithm or a quotient finite.
_TINY = 1e-12


def _softplus(x: Any) -> Any:
    return npx.activation(x, act_type="softrelu")


def _apply_weighting(*args: Any, **kwargs: Any) -> Any:
    """`(loss, weight=None, sample_weight=None)`. Losses written for MXNet 1 pass `F` first."""

    def weighted(loss: Any, weight: float | None = None, sample_weight: Any = None) -> Any:
        loss = loss if sample_weight is None else np.multiply(loss, sample_weight)
        return loss if weight is None or weight == 1 else loss * weight

    return weighted(*args[isinstance(args[0], ModuleType) :], **kwargs)


def _reshape_like(F: Any, x: Any, y: Any) -> Any:
    """x in the shape of y, for losses written for MXNet 1."""
    return F.reshape_like(x, y)


class Loss(HybridBlock):
    """The base of the losses."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._weight, self._batch_axis = weight, batch_axis

    def _describe(self) -> str:
        return f"batch_axis={self._batch_axis}, w={self._weight}"

    def _like(self, label: Any, pred: Any) -> Any:
        """The label in the shape of the prediction."""
        if label.shape == pred.shape:
            return label
        if label.size != pred.size:
            raise ShapeError(
                f"{type(self).__name__}: a prediction of shape {pred.shape} cannot be compared"
                f" with {label.shape}."
            )
        return np.reshape(label, pred.shape)

    def _other_axes(self, loss: Any) -> tuple[int, ...]:
        return tuple(k for k in range(loss.ndim) if self._batch_axis not in (k, k - loss.ndim))

    def _finish(self, loss: Any, sample_weight: Any) -> Any:
        """Weight the loss, and average it for each sample."""
        loss = _apply_weighting(loss, self._weight, sample_weight)
        return np.mean(loss, axis=self._other_axes(loss)) if loss.ndim > 1 else loss


class L2Loss(Loss):
    """`(label - pred) ** 2 / 2`."""

    def __init__(self, weight: float | None = 1.0, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._finish(np.square(pred - self._like(label, pred)) * 0.5, sample_weight)


class L1Loss(Loss):
    """`abs(label - pred)`."""

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._finish(abs(pred - self._like(label, pred)), sample_weight)


class HuberLoss(Loss):
    """`d ** 2 / (2 * rho)` where the distance d is below `rho`, and `d - rho / 2` elsewhere."""

    def __init__(
        self, rho: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._rho = rho

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        distance, rho = abs(pred - self._like(label, pred)), self._rho
        loss = np.where(distance > rho, distance - rho / 2, np.square(distance) * (0.5 / rho))
        return self._finish(loss, sample_weight)


class SigmoidBinaryCrossEntropyLoss(Loss):
    """`-label * log(p) * pos_weight - (1 - label) * log(1 - p)`, with `p = sigmoid(pred)`.

    With `from_sigmoid`, the prediction is p itself, which is less accurate.
    """

    def __init__(
        self,
        from_sigmoid: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_sigmoid = from_sigmoid

    def forward(
        self, pred: Any, label: Any, sample_weight: Any = None, pos_weight: Any = None
    ) -> Any:
        label = self._like(label, pred).astype(pred.dtype, copy=False)
        if not self._from_sigmoid and pos_weight is None:
            return self._finish(invoke(logistic_loss, (pred, label)), sample_weight)
        if self._from_sigmoid:
            if_true, if_false = -np.log(pred + _TINY), -np.log(1 - pred + _TINY)
        else:
            if_true, if_false = _softplus(-pred), _softplus(pred)
        if pos_weight is not None:
            if_true = np.multiply(if_true, pos_weight)
        return self._finish(if_true * label + if_false * (1 - label), sample_weight)


class SoftmaxCrossEntropyLoss(Loss):
    """The negative log-probability of the label, under the softmax of the prediction along `axis`.

    The label is a class index; or, without `sparse_label`, a distribution over the classes.
    With `from_logits`, the prediction is already a log-probability.
    """

    def __init__(
        self,
        axis: int = -1,
        sparse_label: bool = True,
        from_logits: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._axis, self._sparse_label, self._from_logits = axis, sparse_label, from_logits
        self._plain = sparse_label and not from_logits and (axis, batch_axis) in ((-1, 0), (1, 0))

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        if self._plain and sample_weight is None and self._weight is None and pred.ndim == 2:
            return invoke(sparse_cross_entropy, (pred, label), (-1,))
        axis = self._axis
        if not self._from_logits:
            pred = npx.log_softmax(pred, axis=axis)
        if self._sparse_label:
            loss = -npx.pick(pred, label, axis=axis, keepdims=True)
        else:
            loss = -np.sum(pred * self._like(label, pred), axis=axis, keepdims=True)
        if getattr(sample_weight, "shape", None) == np.squeeze(loss, axis).shape:
            sample_weight = np.expand_dims(sample_weight, axis)  # one weight for each label
        return self._finish(loss, sample_weight)


SigmoidBCELoss, SoftmaxCELoss = SigmoidBinaryCrossEntropyLoss, SoftmaxCrossEntropyLoss


class KLDivLoss(Loss):
    """`label * (log(label) - pred)`, for a prediction that is a log-probability.

    Without `from_logits`, the prediction first goes through `log_softmax` along `axis`.
    """

    def __init__(
        self,
        from_logits: bool = True,
        axis: int = -1,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._axis = from_logits, axis

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        if not self._from_logits:
            pred = npx.log_softmax(pred, axis=self._axis)
        return self._finish(label * (np.log(label + _TINY) - pred), sample_weight)


class _MarginLoss(Loss):
    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def _shortfall(self, pred: Any, label: Any) -> Any:
        return npx.relu(self._margin - pred * self._like(label, pred))


class HingeLoss(_MarginLoss):
    """`max(0, margin - pred * label)`, for labels of -1 and 1."""

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._finish(self._shortfall(pred, label), sample_weight)


class SquaredHingeLoss(_MarginLoss):
    """`max(0, margin - pred * label) ** 2`, for labels of -1 and 1."""

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._finish(np.square(self._shortfall(pred, label)), sample_weight)


class TripletLoss(_MarginLoss):
    """`max(0, margin + |positive - pred|² - |negative - pred|²)`, over whole samples."""

    def forward(self, pred: Any, positive: Any, negative: Any, sample_weight: Any = None) -> Any:
        near, far = (np.square(pred - self._like(x, pred)) for x in (positive, negative))
        loss = npx.relu(np.sum(near - far, axis=self._other_axes(pred)) + self._margin)
        return _apply_weighting(loss, self._weight, _flat(sample_weight))


def _flat(sample_weight: Any) -> Any:
    return None if sample_weight is None else np.reshape(sample_weight, (-1,))


class LogisticLoss(Loss):
    """`log(1 + exp(-pred * label))`. Labels are "signed", -1 and 1, or "binary", 0 and 1."""

    def __init__(
        self,
        weight: float | None = None,
        batch_axis: int = 0,
        label_format: str = "signed",
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        if label_format not in ("signed", "binary"):
            raise ArgumentError(
                f"LogisticLoss: label_format must be 'signed' or 'binary', not {label_format!r}."
            )
        self._label_format = label_format

    def forward(self, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        label = self._like(label, pred).astype(pred.dtype, copy=False)
        if self._label_format == "signed":
            label = (label + 1) / 2
        return self._finish(invoke(logistic_loss, (pred, label)), sample_weight)


class PoissonNLLLoss(Loss):
    """`rate - target * log(rate)`, where the rate is `exp(pred)` if `from_logits`, or else `pred`.

    `compute_full` adds Stirling's approximation of `log(target!)` for targets above 1.
    """

    def __init__(
        self,
        weight: float | None = None,
        from_logits: bool = True,
        batch_axis: int = 0,
        compute_full: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._compute_full = from_logits, compute_full

    def forward(
        self, pred: Any, target: Any, sample_weight: Any = None, epsilon: float = 1e-8
    ) -> Any:
        target = self._like(target, pred).astype(pred.dtype, copy=False)
        if self._from_logits:
            loss = np.exp(pred) - target * pred
        else:
            loss = pred - target * np.log(pred + epsilon)
        if self._compute_full:
            n = np.maximum(target, 1)
            stirling = n * np.log(n) - n + np.log(2 * math.pi * n) / 2
            loss = loss + np.where(target > 1, stirling, 0)
        return self._finish(loss, sample_weight)


class CosineEmbeddingLoss(Loss):
    """`1 - cos` of two vectors where the label is 1, and `max(0, cos - margin)` where it is -1."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def forward(self, input1: Any, input2: Any, label: Any, sample_weight: Any = None) -> Any:
        def dot(a: Any, b: Any) -> Any:
            return np.reshape(np.sum(a * b, axis=-1), (-1, 1))

        input1 = self._like(input1, input2)
        squares = dot(input1, input1) * dot(input2, input2)
        cos = dot(input1, input2) / np.sqrt(np.maximum(squares, _TINY**2))
        alike = np.equal(self._like(label, cos), 1)
        loss = np.where(alike, 1 - cos, npx.relu(cos - self._margin))
        return self._finish(np.reshape(loss, (-1,)), _flat(sample_weight))


class SDMLLoss(Loss):
    """Smoothed deep metric learning (Bonadiman and others, 2019).

    Row k of `x1` should be nearer to row k of `x2` than to its other rows.
    """

    def __init__(
        self,
        smoothing_parameter: float = 0.3,
        weight: float | None = 1.0,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self.smoothing_parameter = smoothing_parameter

    def forward(self, x1: Any, x2: Any) -> Any:
        count, smoothing = x1.shape[0], self.smoothing_parameter
        if x1.shape != x2.shape or x1.ndim != 2 or count < 2:
            raise ShapeError(
                f"SDMLLoss: expected matrices of one shape with several rows, got {x1.shape} and"
                f" {x2.shape}."
            )
        gaps = np.subtract(np.expand_dims(x1, 1), np.expand_dims(x2, 0))
        scores = npx.log_softmax(-np.sum(np.square(gaps), axis=2), axis=1)
        same = np.eye(count, dtype=x1.dtype, device=x1.device)
        label = same * (1 - smoothing) + (1 - same) * (smoothing / (count - 1))
        return self._finish((scores - np.log(label + _TINY)) * -label, None)


class CTCLoss(Loss):
    """Connectionist temporal classification (Graves and others, 2006).

    The prediction holds scores before the softmax, and its last class is the blank. Labels are
    padded at the end with -1, unless `label_lengths` is given.
    """

    def __init__(
        self,
        layout: str = "NTC",
        label_layout: str = "NT",
        weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        if layout not in ("NTC", "TNC") or label_layout not in ("NT", "TN"):
            raise ArgumentError(
                f"CTCLoss: the layouts must be NTC or TNC, and NT or TN; got {layout!r} and"
                f" {label_layout!r}."
            )
        super().__init__(weight, label_layout.index("N"), **kwargs)
        self._layout = layout

    def forward(
        self,
        pred: Any,
        label: Any,
        pred_lengths: Any = None,
        label_lengths: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        loss = npx.ctc_loss(
            np.swapaxes(pred, 0, 1) if self._layout == "NTC" else pred,
            np.swapaxes(label, 0, 1) if self._batch_axis else label,
            pred_lengths,
            label_lengths,
            use_data_lengths=pred_lengths is not None,
            use_label_lengths=label_lengths is not None,
            blank_label="last",
        )
        return _apply_weighting(loss, self._weight, _flat(sample_weight))
