"""Scaled dot-product attention.

Scores are made for one block of queries at a time, and made again in the backward pass, so memory
grows with the length of the sequence and not with its square.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ir.op import Node, freeze_key
from ndengine.ops.array.creation import broadcast_to, positions, zeros_like
from ndengine.ops.array.indexing import check_fits, index_update
from ndengine.ops.array.shape import concatenate
from ndengine.ops.elementwise import maximum, where
from ndengine.ops.families import broadcast_shapes, composite
from ndengine.ops.linalg.products import gemm
from ndengine.ops.math.transcendental import exp, log
from ndengine.ops.nn.layout import float_dtypes
from ndengine.ops.reduce.reduction import all_, any_, fold_max, fold_sum
from ndengine.ops.samples import Sample, bools, floats
from ndengine.storage.dtypes import BOOL

#: How many queries are scored at once.
BLOCK = 128


def _blocks(q: Node, k: Node, causal: bool) -> Iterator[tuple[slice, slice]]:
    """Each block of queries, with the keys that it may see.

    The last comes first, so that the memory of each block's scores is large enough for the next.
    """
    count = int(-(-q.shape[-2] // BLOCK))
    for start in reversed(range(0, count * BLOCK, BLOCK)):
        stop = q.shape[-2] if start + BLOCK == count * BLOCK else start + BLOCK
        yield slice(start, stop), slice(0, min(stop, k.shape[-2]) if causal else k.shape[-2])


def _scores(
    q: Node, k: Node, mask: Node | None, rows: slice, cols: slice, scale: float, causal: bool
) -> Node:
    scores = gemm(q[..., rows, :], k[..., cols, :].mT) * scale
    if mask is not None:
        part = broadcast_to(mask, (*q.shape[:-1], k.shape[-2]))[..., rows, cols]
        scores = where(part, scores, -math.inf) if mask.dtype == BOOL else scores + part
    if causal:
        seen = positions(cols.stop) <= positions(rows.stop)[rows, None]
        scores = where(seen, scores, -math.inf)
    return scores


def _joined(parts: Sequence[Node]) -> Node:
    return concatenate(*parts[::-1], axis=-2) if len(parts) > 1 else parts[0]


def _added(total: Node | None, part: Node, like: Node) -> Node:
    """`total + part`, where the part may have only the first rows."""
    if part.shape == like.shape:
        return part if total is None else total + part
    key = ..., slice(0, part.shape[-2]), slice(None)
    if total is None:
        return index_update(zeros_like(like), part, freeze_key(key))
    return index_update(total, total[key] + part, freeze_key(key))


def _attend_grad(
    g: Sequence[Node],
    out: Sequence[Node],
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    scale: float,
    causal: bool,
) -> list[Node | None]:
    expected = fold_sum(g[0] * out[0], (q.ndim - 1,)) - g[1]
    to_q, to_k, to_v, to_mask = [], None, None, []
    for rows, cols in _blocks(q, k, causal):
        to_rows = g[0][..., rows, :]
        scores = _scores(q, k, mask, rows, cols, scale, causal)
        weights = exp(scores - out[1][..., rows, :] - out[2][..., rows, :])
        to_v = _added(to_v, gemm(weights.mT, to_rows), v)
        to_scores = weights * (gemm(to_rows, v[..., cols, :].mT) - expected[..., rows, :])
        to_q.append(gemm(to_scores, k[..., cols, :]) * scale)
        to_k = _added(to_k, gemm(to_scores.mT, q[..., rows, :]) * scale, k)
        unseen = broadcast_to(
            zeros_like(q[..., rows, :1]), (*to_scores.shape[:-1], k.shape[-2] - cols.stop)
        )
        to_mask.append(concatenate(to_scores, unseen, axis=-1) if unseen.size else to_scores)
    return [_joined(to_q), to_k, to_v, *([_joined(to_mask)] if mask is not None else [])]


def _attended(q: Any, k: Any, v: Any, mask: Any = True) -> Any:
    weights = np.exp(q @ k.mT / 2) * mask
    total = weights.sum(-1, keepdims=True)
    return weights @ v / np.where(total, total, 1), np.log(total), np.zeros_like(total)


_OPERANDS = floats(2, 3, 4), floats(2, 5, 4), floats(2, 5, 2)


@composite(grad=_attend_grad, samples=[Sample(*_OPERANDS, scale=0.5, expect=_attended)])
def attend(
    q: Node, k: Node, v: Node, mask: Node | None = None, *, scale: float, causal: bool = False
) -> list[Node]:
    """The core of `attention`, for operands that agree.

    It also gives each row's log-sum-exp, and what rounding took from that. In a row that is masked
    with a large number, rounding takes the whole logarithm of the sum.
    """
    results, logs, errors, axes = [], [], [], (q.ndim - 1,)
    for rows, cols in _blocks(q, k, causal):
        scores = _scores(q, k, mask, rows, cols, scale, causal)
        # A query that may see no key gets weights of zero. Every other total is at least one.
        top = fold_max(scores, axes)
        top = where(top == -math.inf, 0, top)
        weights = exp(scores - top)
        total = maximum(fold_sum(weights, axes), 1)
        logs.append(top + (beyond := log(total)))
        errors.append(top - logs[-1] + beyond)
        results.append(gemm(weights, v[..., cols, :]) / total)
    return [_joined(results), _joined(logs), _joined(errors)]


def _additive(mask: Node) -> Node:
    """What a mask of floats adds. `np.array` makes floats of a list of ones and zeros."""
    zeros, ones = mask == 0, mask == 1
    return where(zeros & (all_(zeros | ones) & any_(ones)), -math.inf, mask)


@composite(
    samples=[
        Sample(*_OPERANDS, causal=True, expect=lambda q, k, v: _attended(q, k, v, np.tri(3, 5))[0]),
        Sample(*_OPERANDS, bools(3, 5), expect=lambda *xs: _attended(*xs)[0]),
        Sample(*_OPERANDS, floats(5), expect=lambda q, k, v, m: _attended(q, k, v, np.exp(m))[0]),
        Sample(floats(3, 4), floats(5, 3), floats(5, 2), raises=ValueError),
    ]
)
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Node:
    """`softmax(query @ key.mT * scale) @ value`. The scale defaults to `1 / sqrt(features)`.

    A mask of bools or integers says which keys a query may see, and so do floats that are ones and
    zeros, with some ones. Any other floats are added to the scores. If causal, query i sees the
    keys up to i. A query that sees nothing gives zeros.
    """
    operands = query, key, value
    ranked = min(x.ndim for x in operands) >= 2
    if not ranked or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ShapeError(
            "it needs shapes (..., queries, features), (..., keys, features) and"
            f" (..., keys, values), not {query.shape}, {key.shape} and {value.shape}."
        )
    batch, (dtype, wide) = (
        broadcast_shapes(*(x.shape[:-2] for x in operands)),
        float_dtypes(*operands),
    )
    q, k, v = (x.astype(wide) for x in operands)
    q, k, v = (
        x if x.shape[:-2] == batch else broadcast_to(x, batch + x.shape[-2:]) for x in (q, k, v)
    )
    if mask is not None:
        check_fits(mask.shape, (*q.shape[:-1], k.shape[-2]))
        mask = mask.astype(BOOL) if mask.dtype.kind in "biu" else _additive(mask.astype(wide))
    if not q.shape[-2] or not k.shape[-2]:
        return gemm(gemm(q, k.mT), v).astype(dtype)
    scale = max(1, q.shape[-1]) ** -0.5 if scale is None else scale
    return attend(q, k, v, mask, scale, causal)[0].astype(dtype)
