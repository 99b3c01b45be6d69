"""Pseudo-inverses, least squares and rank. Each treats small singular values as zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.errors import LinAlgError
from ndengine.ir.op import Node, Op, constant
from ndengine.ops.array.creation import filled
from ndengine.ops.array.indexing import check_fits
from ndengine.ops.elementwise import absolute, maximum, where
from ndengine.ops.families import composite
from ndengine.ops.linalg.decompositions import eigvalsh, svd, svdvals, svdvals_grad
from ndengine.ops.linalg.matrices import (
    as_column,
    as_row,
    example,
    float_of,
    lapack,
    matrix_shape,
    real_of,
    reciprocal_or_zero,
)
from ndengine.ops.reduce.reduction import any_, max_, sum_
from ndengine.ops.samples import Sample, floats
from ndengine.storage.dtypes import FLOAT64, INT64, finfo
from ndengine.storage.spec import Spec


def _tolerance(a: Node, rtol: Node | None) -> Node:
    """The fraction of the largest singular value at or below which one counts as zero."""
    stack, rows, columns = matrix_shape(a)
    if rtol is None:
        # The data's own rounding, or the factorisation's, which is in double precision. The longer
        # side must not scale the former: a million rows of float32 would give a cutoff of 12%.
        of_data = min(rows, columns) * float(finfo(real_of(a)).eps)
        return constant(max(of_data, max(rows, columns) * float(finfo(FLOAT64).eps)), FLOAT64)
    check_fits(rtol.shape, stack)
    return rtol.astype(FLOAT64)


def _significant(values: Node, rtol: Node) -> Node:
    return values > max_(values, -1, True) * as_column(rtol) if values.size else values > 0


def _dropped_share(g: Node, a: Node, rtol: Node) -> Node:
    """What `_pinv_grad` misses when the singular values that were dropped are not quite zero."""
    u, s, vh = svd(a)
    kept = _significant(s, rtol)
    straddles = as_row(kept) != as_column(kept)
    top = where(straddles, maximum(as_row(s), as_column(s)), 0)
    turned, scale = u.mT @ g.mT @ vh.mT, reciprocal_or_zero(top)
    even = (turned + turned.mT) * (reciprocal_or_zero(absolute(as_row(s) - as_column(s))) - scale)
    odd = (turned - turned.mT) * (reciprocal_or_zero(as_row(s) + as_column(s)) - scale)
    return u @ ((even + odd) * scale / 2) @ vh


def _pinv_grad(g: Node, a: Node, out: Node, rtol: Node) -> Node:
    """Golub and Pereyra's formula, which holds at tied singular values too."""
    if a.shape[-2] < a.shape[-1]:  # every square product below is then the smaller one
        return _pinv_grad(g.mT, a.mT, out.mT, rtol).mT
    mixed, projector = out @ g.mT, out @ a
    beside_range = (g.mT - a @ mixed) @ (out @ out.mT)
    beside_rows = out.mT @ (mixed - mixed @ projector)
    return beside_range + beside_rows - out.mT @ mixed.mT + _dropped_share(g, a, rtol)


pseudo_inverse = lapack(
    "pseudo_inverse",
    doc="The primitive under `pinv`.",
    kernel=lambda xp, a, rtol, *, hermitian=False: xp.linalg.pinv(a, rtol, hermitian),
    effort=40,
    infer=lambda a: Spec((*a.shape[:-2], a.shape[-1], a.shape[-2]), float_of(a)),
    grad={"a": _pinv_grad, "rtol": None},
    samples=[Sample(example(4, 3), np.array(0.6), expect=np.linalg.pinv)],
)


@composite(samples=[Sample(example(2, 2, 3), expect=np.linalg.pinv)])
def pinv(a: Node, rtol: Node | None = None, *, hermitian: bool = False) -> Node:
    """The Moore-Penrose inverse, without singular values up to rtol times the largest."""
    matrix_shape(a, square=hermitian)
    return pseudo_inverse(a, _tolerance(a, rtol), hermitian)


def _fit_grad(g: Sequence[Node], a: Node, b: Node, rtol: Node) -> list[Node | None]:
    inverse = pseudo_inverse(a, rtol)
    to_a = _pinv_grad(g[0] @ b.mT, a, inverse, rtol) + svdvals_grad(g[2], a)
    return [to_a, inverse.mT @ g[0], None]


def _fit(xp: Any, a: Any, b: Any, rtol: Any) -> tuple[Any, ...]:
    x, _, rank, values = xp.linalg.lstsq(a, b, float(rtol))
    return x, rank, values


fit: Op = lapack(
    "least_squares",
    doc="The primitive under `lstsq`: the solution for a matrix b, the rank and svdvals(a).",
    kernel=_fit,
    effort=20,
    infer=lambda a, b: [
        Spec((a.shape[1], b.shape[1]), float_of(a, b)),
        Spec((), INT64),
        Spec((min(a.shape),), real_of(a, b)),
    ],
    grad=_fit_grad,
    samples=[
        Sample(
            example(2, 3),
            floats(2, 2),
            np.array(1e-3),
            expect=lambda a, b, _: (np.linalg.pinv(a) @ b, 2, np.linalg.svdvals(a)),
        )
    ],
)


@composite(
    samples=[
        Sample(example(4, 2), floats(4), expect=np.linalg.lstsq),
        Sample(example(4, 2), floats(3), raises=ValueError),
    ]
)
def lstsq(a: Node, b: Node, rtol: Node | None = None) -> tuple[Node, Node, Node, Node]:
    """The shortest x that minimises |a @ x - b|, the squared residuals, the rank and svdvals(a).

    There are residuals, one for each column of b, if a has more rows than columns.
    """
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(
            f"it needs a matrix, and as many rows on the right; got {a.shape} and {b.shape}."
        )
    sides = as_column(b) if b.ndim == 1 else b
    x, rank, values = fit(a, sides, _tolerance(a.astype(float_of(a, b)), rtol))
    misses = absolute(a @ x - sides) if x.dtype.kind == "c" else a @ x - sides
    tall = a.shape[0] > a.shape[1]
    residuals = sum_(misses * misses, 0) if tall else filled(0, (0,), values.dtype)
    return x.reshape(a.shape[1:] + b.shape[1:]), residuals, rank, values


@composite(
    samples=[
        Sample(np.array([[[1.0, 2], [2, 4]], [[1, 2], [3, 4]]]), expect=lambda a: np.array([1, 2])),
        Sample(example(3, 3), 2.5, relative=False, expect=np.linalg.matrix_rank),
    ]
)
def matrix_rank(
    a: Node, tol: Node | None = None, *, relative: bool = True, hermitian: bool = False
) -> Node:
    """How many singular values exceed tol, which may be relative to the largest."""
    if a.ndim < 2:
        return any_(a != 0).astype(INT64)
    values = absolute(eigvalsh(a)) if hermitian else svdvals(a)
    bound = _tolerance(a, tol)
    return sum_(
        _significant(values, bound) if relative or tol is None else values > as_column(bound), -1
    )
