"""Factorisations of matrices.

An op that reads one triangle of a symmetric matrix gives it a symmetric gradient. Where eigenvalues
or singular values tie, their vectors are not unique, and turning them into each other is given no
gradient; nor is turning the extra columns that complete a basis. If the values count too, the right
gradient cannot be found from theirs and the vectors', and it is NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.errors import LinAlgError, ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.creation import positions, zeros_like
from ndengine.ops.array.diagonals import tri
from ndengine.ops.array.shape import concatenate
from ndengine.ops.elementwise import is_literal, where
from ndengine.ops.families import composite
from ndengine.ops.linalg.contractions import conjugated, contract
from ndengine.ops.linalg.linear_systems import lu_solve, square_spec, substitute
from ndengine.ops.linalg.matrices import (
    as_column,
    as_row,
    example,
    float_of,
    lapack,
    matrix_shape,
    on_diagonal,
    real_of,
    reciprocal_or_zero,
    symmetric_part,
)
from ndengine.ops.random.distributions import Source, sample_shape
from ndengine.ops.reduce.reduction import sum_
from ndengine.ops.samples import Sample, floats
from ndengine.storage import dtypes
from ndengine.storage.spec import Shape, Spec

_SYMMETRIC = example(2, 3, 3) + example(2, 3, 3).mT


def _cholesky_grad(g: Node, out: Node, upper: bool) -> Node:
    factor, g = (out.mT, g.mT) if upper else (out, g)
    half = substitute(factor.mT, self_adjoint(factor.mT @ g) / 2, False)
    return symmetric_part(substitute(factor.mT, half.mT, False))


cholesky = lapack(
    "cholesky",
    doc="The lower triangular l with l @ l.T = a, or its transpose. It reads that triangle of a.",
    kernel=lambda xp, a, *, upper=False: xp.linalg.cholesky(a, upper=upper),
    effort=1,
    infer=square_spec,
    grad={"a": _cholesky_grad},
    samples=[Sample(_SYMMETRIC, expect=np.linalg.cholesky, differentiable=False)],
)


def _covariance_root(xp: Any, a: Any, *, tolerance: float) -> Any:
    if not a.size:
        return a
    bound = tolerance * abs(a).max((-2, -1), keepdims=True)
    if (abs(a - a.mT) > bound).any():
        raise LinAlgError("the covariance is not symmetric.")
    try:
        return xp.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        values, vectors = xp.linalg.eigh(a)
    if (values < -bound[..., 0]).any():
        raise LinAlgError(f"the covariance has the negative eigenvalue {values.min():.6g}.")
    return xp.linalg.qr((vectors * xp.sqrt(values.clip(0))[..., None, :]).mT, "r").mT


covariance_root = lapack(
    "covariance_root",
    doc="Like `cholesky`, but a may be singular, or negative by a fraction of its largest element.",
    kernel=_covariance_root,
    effort=1,
    infer=square_spec,
    grad={"a": lambda g, out: _cholesky_grad(g, out, False)},
    samples=[Sample(_SYMMETRIC, tolerance=0.0, expect=np.linalg.cholesky, differentiable=False)],
)


@composite(
    "random_multivariate_normal",
    samples=[
        Sample(floats(3), _SYMMETRIC, shape=(4,), differentiable=False),
        Sample(floats(2), _SYMMETRIC, raises=ValueError),
    ],
)
def multivariate_normal(
    seed: Node, mean: Node, cov: Node, *, shape: Shape = (), tolerance: float = 1e-5
) -> Node:
    """Normal vectors with a mean and a covariance, `shape` of them for each in those stacks."""
    stack, size, _ = matrix_shape(cov, square=True)
    if mean.shape[-1:] != (size,):
        raise ShapeError(f"a mean of shape {mean.shape} does not fit a covariance of {cov.shape}.")
    dtype = float_of(mean, cov)
    shape = (*shape, *sample_shape(None, mean.shape[:-1], stack))
    noise = Source(seed, (*shape, size), dtypes.widened(dtype))("standard_normal")
    labels = [[*range(-len(stack), 0), "i", "j"], [*range(-len(shape), 0), "j"]]
    root = covariance_root(cov, tolerance)
    return (mean + contract([root, noise], labels, [*range(-len(shape), 0), "i"])).astype(dtype)


def _leading(basis: Node, g: Node, count: int) -> tuple[Node, Node]:
    """The first columns of a basis and their gradient, given that the others stay orthogonal."""
    if basis.shape[-1] == count:
        return basis, g
    first, rest = basis[..., :count], basis[..., count:]
    return first, g[..., :count] - rest @ (g[..., count:].mT @ first)


def _qr_specs(a: Spec, complete: bool) -> list[Spec]:
    stack, rows, columns = matrix_shape(a)
    inner = rows if complete else min(rows, columns)
    return [Spec((*stack, *shape), float_of(a)) for shape in ((rows, inner), (inner, columns))]


def _tall_qr_grad(q: Node, r: Node, to_q: Node, to_r: Node) -> Node:
    return substitute(r, (to_q + q @ self_adjoint(r @ to_r.mT - to_q.mT @ q)).mT, False).mT


def _qr_grad(g: Sequence[Node], a: Node, out: Sequence[Node]) -> Node:
    count = min(a.shape[-2:])
    q, to_q = _leading(out[0], g[0], count)
    r, to_r = out[1][..., :count, :count], g[1][..., :count, :count]
    if count == a.shape[-1]:
        return _tall_qr_grad(q, r, to_q, to_r)
    # The columns beyond the square are only projected on q.
    beyond = g[1][..., count:]
    square = _tall_qr_grad(q, r, to_q + a[..., count:] @ beyond.mT, to_r)
    return concatenate(square, q @ beyond, axis=-1)


qr = lapack(
    "qr",
    doc="Orthonormal columns q and an upper triangle r with q @ r = a. If complete, q is square.",
    kernel=lambda xp, a, *, complete=False: xp.linalg.qr(a, "complete" if complete else "reduced"),
    effort=8,
    infer=_qr_specs,
    grad={"a": _qr_grad},
    samples=[
        Sample(example(2, 4, 2), expect=np.linalg.qr),
        Sample(example(2, 4), expect=np.linalg.qr),
        Sample(example(3, 2), complete=True, expect=lambda a: np.linalg.qr(a, "complete")),
    ],
)


def _triangle_grad(g: Node, a: Node) -> Node:
    q, r = qr(a)
    return _qr_grad([zeros_like(q), g], a, [q, r])


qr_triangle = lapack(
    "qr_triangle",
    doc="The r of `qr` alone.",
    kernel=lambda xp, a: xp.linalg.qr(a, "r"),
    effort=4,
    infer=lambda a: _qr_specs(a, False)[1],
    grad={"a": _triangle_grad},
    samples=[Sample(example(4, 2), expect=lambda a: np.linalg.qr(a).R)],
)


def _over_gaps(turns: Node, values: Node, to_values: Node, overlaps: Sequence[Node]) -> Node:
    """`turns[i, j] / (values[j] - values[i])`. `overlaps` pair each vector with each gradient."""
    gaps = as_row(values) - as_column(values)
    result = turns * reciprocal_or_zero(gaps)
    if is_literal(to_values.source()[0], 0):
        return result
    places = positions(values.shape[-1])
    tied = (gaps == 0) & (places[:, None] != places)
    for overlap in overlaps:
        result = where(tied & (overlap != 0), np.nan, result)
    return result


def _svd_specs(a: Spec, full_matrices: bool) -> list[Spec]:
    stack, rows, columns = matrix_shape(a)
    count = min(rows, columns)
    return [
        Spec((*stack, rows, rows if full_matrices else count), float_of(a)),
        Spec((*stack, count), real_of(a)),
        Spec((*stack, columns if full_matrices else count, columns), float_of(a)),
    ]


def _svd_grad(g: Sequence[Node], out: Sequence[Node]) -> Node:
    s, count = out[1], out[1].shape[-1]
    (u, to_u), (v, to_v) = _leading(out[0], g[0], count), _leading(out[2].mT, g[2].mT, count)
    left, right = u.mT @ to_u, v.mT @ to_v
    turn_u, turn_v = left - left.mT, right - right.mT
    # Turning u against v stays well defined at a tie, so it has a term of its own.
    together = _over_gaps(turn_u + turn_v, s, g[1], (left, right))
    against = (turn_u - turn_v) * reciprocal_or_zero(as_row(s) + as_column(s))
    result = u @ (on_diagonal(g[1]) + (together + against) / 2)
    scale = as_row(reciprocal_or_zero(s))
    if u.shape[-2] > count:
        result = result + (to_u - u @ left) * scale
    result = result @ v.mT
    return result + (u * scale) @ (to_v - v @ right).mT if v.shape[-2] > count else result


svd = lapack(
    "svd",
    doc="Orthonormal columns u, descending values s and orthonormal rows vh with a = (u * s) @ vh.",
    kernel=lambda xp, a, *, full_matrices=False: xp.linalg.svd(a, full_matrices),
    effort=40,
    infer=_svd_specs,
    grad={"a": _svd_grad},
    samples=[
        Sample(example(2, 4, 2), expect=lambda a: np.linalg.svd(a, False)),
        Sample(example(2, 3), full_matrices=True, expect=np.linalg.svd),
    ],
)


def svdvals_grad(g: Node, a: Node) -> Node:
    """The gradient of `a`, given that of its singular values."""
    u, _, vh = svd(a)
    return (u * as_row(g)) @ vh


svdvals = lapack(
    "svdvals",
    doc="The singular values of each matrix, in descending order.",
    kernel=lambda xp, a: xp.linalg.svdvals(a),
    effort=15,
    infer=lambda a: _svd_specs(a, False)[1],
    grad={"a": svdvals_grad},
    samples=[Sample(example(2, 3, 4), expect=np.linalg.svdvals)],
)


def _eigh_specs(a: Spec) -> list[Spec]:
    return [Spec(square_spec(a).shape[:-1], real_of(a)), square_spec(a)]


def _eigh_grad(g: Sequence[Node], out: Sequence[Node]) -> Node:
    values, vectors = out
    turns = vectors.mT @ g[1]
    inner = on_diagonal(g[0]) + _over_gaps(turns, values, g[0], (turns,))
    return symmetric_part(vectors @ inner @ vectors.mT)


eigh = lapack(
    "eigh",
    doc="The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns.",
    kernel=lambda xp, a, *, upper=False: xp.linalg.eigh(a, "U" if upper else "L"),
    effort=20,
    infer=_eigh_specs,
    grad={"a": _eigh_grad},
    samples=[Sample(_SYMMETRIC, expect=np.linalg.eigh, differentiable=False)],
)


def _eigvalsh_grad(g: Node, a: Node, upper: bool) -> Node:
    vectors = eigh(a, upper)[1]
    return (vectors * as_row(g)) @ vectors.mT


eigvalsh = lapack(
    "eigvalsh",
    doc="The eigenvalues of a symmetric matrix, in ascending order.",
    kernel=lambda xp, a, *, upper=False: xp.linalg.eigvalsh(a, "U" if upper else "L"),
    effort=8,
    infer=lambda a: _eigh_specs(a)[0],
    grad={"a": _eigvalsh_grad},
    samples=[Sample(_SYMMETRIC, expect=np.linalg.eigvalsh, differentiable=False)],
)


@composite(samples=[Sample(floats(3, 3), expect=lambda a: np.tril(a) + np.tril(a, -1).T)])
def self_adjoint(a: Node) -> Node:
    """The symmetric or Hermitian matrix that has the lower triangle of a."""
    _, size, _ = matrix_shape(a, square=True)
    return where(tri(size, size, 0, dtypes.BOOL), a, conjugated(a).mT)


def _eig_parts(xp: Any, a: Any, *, vectors: bool = True) -> list[Any]:
    results = xp.linalg.eig(a) if vectors else [xp.linalg.eigvals(a)]
    return [part for x in results for part in (x.real, x.imag)]


def _eig_specs(a: Spec, vectors: bool) -> list[Spec]:
    shapes = [square_spec(a).shape[:-1], a.shape][: 1 + vectors]
    return [Spec(shape, real_of(a)) for shape in shapes for _ in range(2)]


def _eig_grad(g: Sequence[Node], a: Node, out: Sequence[Node]) -> Node:
    """It holds for real eigenvalues. With others, the parts are used only as complex numbers."""
    values, _, vectors, _ = out if len(out) == 4 else eig_parts(a)
    inner = on_diagonal(g[0])
    if len(out) == 4:
        sideways = g[2] - vectors * sum_(vectors * g[2], -2, True)  # their lengths stay one
        turns = vectors.mT @ sideways
        inner = inner + _over_gaps(turns, values, g[0], (turns,))
    return lu_solve(vectors.mT, inner @ vectors.mT)


eig_parts: Op = lapack(
    "eig_parts",
    doc="The real and imaginary parts of the eigenvalues, and then those of the eigenvectors.",
    kernel=_eig_parts,
    effort=100,
    infer=_eig_specs,
    grad={"a": _eig_grad},
    samples=[
        Sample(
            example(2, 3, 3),
            expect=lambda a: [part for x in np.linalg.eig(a) for part in (x.real, x.imag)],
        ),
        Sample(
            example(3, 3), vectors=False, expect=lambda a: (np.linalg.eigvals(a).real, np.zeros(3))
        ),
    ],
)
