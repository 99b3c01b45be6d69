"""The loss of connectionist temporal classification."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, IndexingError, ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.creation import filled, positions
from ndengine.ops.array.shape import concatenate
from ndengine.ops.elementwise import where
from ndengine.ops.families import composite
from ndengine.ops.nn.activation import log_softmax
from ndengine.ops.nn.labels import counted_labels
from ndengine.ops.nn.layout import check_shape
from ndengine.ops.nn.losses import wide
from ndengine.ops.reduce.reduction import fold_min
from ndengine.ops.samples import Sample, floats
from ndengine.storage.dtypes import INT64
from ndengine.storage.spec import Spec


def _arrivals(xp: Any, scores: Any, path: Any) -> Any:
    """For each time and each state then entered, the log-probability of the earlier frames."""
    may_skip = xp.where(path[2:] != path[:-2], 0, -xp.inf)
    result = xp.full(scores.shape, -xp.inf)
    result[:1, :2] = 0
    for time in range(1, len(scores)):
        before, now = result[time - 1] + scores[time - 1], result[time]
        now[0], now[1:] = before[0], xp.logaddexp(before[1:], before[:-1])
        now[2:] = xp.logaddexp(now[2:], before[:-2] + may_skip)
    return result


def _align(xp: Any, x: Any, labels: Any, frames: Any, counts: Any, *, blank: int, out: Any) -> None:
    losses, slopes = out
    slopes[...] = 0
    for k, (length, count) in enumerate(zip(frames, counts, strict=True)):
        if not (0 <= length <= len(x) and 0 <= count <= labels.shape[1]):
            raise IndexingError(f"sequence {k} cannot have {length} frames and {count} labels.")
        wanted = labels[k, :count]
        if ((wanted < 0) | (wanted >= x.shape[2]) | (wanted == blank)).any():
            raise IndexingError(f"labels are below {x.shape[2]} and not {blank}; got {wanted}.")
        path = xp.full(2 * count + 1, blank)
        path[1::2] = wanted
        scores = x[:length, k, path]
        forward = _arrivals(xp, scores, path) + scores
        total = xp.logaddexp.reduce(forward[-1, -2:]) if length else -xp.inf if count else 0
        losses[k] = -total
        if total != -xp.inf:
            backward = _arrivals(xp, scores[::-1, ::-1], path[::-1])[::-1, ::-1]
            xp.subtract.at(slopes[:length, k].T, path, xp.exp(forward + backward - total).T)


def _one_label(x: Any, *_: Any) -> Any:
    """One frame that has to say label 1."""
    return -x[0, :, 1], -np.eye(3)[1].reshape(x.shape)


_ONE = np.ones(1, "int64")

ctc_alignment = Op(
    "ctc_alignment",
    doc="The primitive under `ctc_loss`: from log-probabilities, each loss and its gradient.",
    kernel=_align,
    infer=lambda x: [Spec(x.shape[1:2], x.dtype), x],
    grad={"x": lambda g, out, x: g[0][:, None] * _final(out[1], x)},
    gpu_lacks=lambda: "CuPy has no routine for aligning sequences",
    cost=lambda x: 10_000 * x.shape[0] * x.shape[1],
    samples=[
        Sample(
            floats(1, 1, 3),
            _ONE[None],
            _ONE,
            _ONE,
            blank=0,
            expect=_one_label,
            differentiable=False,
        )
    ],
)

#: It has no gradient rule, so a second derivative of the loss is an error, and not a wrong zero.
_final: Op = Op(
    "ctc_gradient",
    kernel=lambda xp, slopes, x: slopes,
    infer=lambda slopes: slopes,
    registered=False,
)


def _two_frames(x: Any, _: Any) -> Any:
    first, second = np.exp(x[:, 0]) / np.exp(x[:, 0]).sum(1, keepdims=True)
    return -np.log([first[1] * (second[0] + second[1]) + first[0] * second[1]])


@composite(
    samples=[
        Sample(floats(2, 1, 3), np.array([[1, 0]]), expect=_two_frames, differentiable=False),
        Sample(floats(2, 1, 3), np.array([[1], [1]]), raises=ValueError),
    ]
)
def ctc_loss(
    x: Node,
    label: Node,
    *lengths: Node,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
) -> Node:
    """The negative log-probability of each row of labels, over all its alignments with the frames.

    x is `(time, batch, alphabet)`, before softmax. The blank is the "first" letter and labels are
    padded with 0, or it is the "last" and they are padded with -1. Labels that cannot fit give inf.
    Either way, a row also ends at a negative label, or at 255 where that is no letter.
    """
    if blank_label not in ("first", "last"):
        raise ArgumentError(f"blank_label is 'first' or 'last', not {blank_label!r}.")
    if x.ndim != 3 or label.ndim != 2 or label.shape[0] != x.shape[1]:
        raise ShapeError(
            "it needs shapes (time, batch, alphabet) and (batch, labels),"
            f" not {x.shape} and {label.shape}."
        )
    if len(lengths) != use_data_lengths + use_label_lengths:
        raise ArgumentError(
            f"it got {len(lengths)} arrays of lengths, which its flags do not match."
        )
    (steps, batch, letters), width = x.shape, label.shape[1]
    for given in lengths:
        check_shape("lengths", given, (batch,), x)
    frames = lengths[0].astype(INT64) if use_data_lengths else filled(steps, (batch,), INT64)
    blank, classes = (0, letters) if blank_label == "first" else (letters - 1, letters - 1)
    if use_label_lengths:
        counts = lengths[-1].astype(INT64)
        beyond = positions(width) >= counts.reshape((batch, 1))
        label = where(beyond, filled(0, (), label.dtype), label)
        ended = ~counted_labels(label, classes)
    else:
        counts = filled(width, (batch,), INT64)
        ended = ~counted_labels(label, classes) | (label == blank)
    # A row with no padding keeps its count, so that the kernel refuses one that is too large.
    ends = where(ended, positions(width), counts.reshape((batch, 1)))
    counts = fold_min(concatenate(ends, counts.reshape((batch, 1)), axis=1), (1,)).reshape((batch,))
    x = wide(x)
    if use_data_lengths:  # what follows a sequence may be -inf or NaN
        x = where(positions(steps).reshape((steps, 1, 1)) < frames.reshape((batch, 1)), x, 0)
    return ctc_alignment(log_softmax(x), label.astype(INT64), frames, counts, blank)[0]
