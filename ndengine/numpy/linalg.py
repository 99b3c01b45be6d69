"""Linear algebra, with NumPy's conventions. An operand may be a stack of matrices.

A matrix that turns out to be singular, or not positive definite, raises `LinAlgError` when the
result is read.

>>> from ndengine import np
>>> np.linalg.solve(np.array([[2, 0], [1, 1]]), np.array([2, 4]))
array([1., 3.])
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from ndengine.core import modes
from ndengine.core.operands import convert
from ndengine.errors import ArgumentError, DTypeError, LinAlgError, NotTraceable
from ndengine.frontend.calls import call
from ndengine.imperative import invoke, runtime
from ndengine.ndarray import NDArray
from ndengine.numpy.multiarray import ndarray
from ndengine.numpy.products import outer, tensordot, vecdot
from ndengine.ops.array import diagonals, shape
from ndengine.ops.linalg import (
    contractions,
    decompositions,
    least_squares,
    linear_systems,
    norms,
    products,
)
from ndengine.ops.linalg.norms import Order
from ndengine.ops.reduce.reduction import Axis

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace",
    "vecdot", "vector_norm",
]  # fmt: skip


class EigResult(NamedTuple):
    """Eigenvalues, and the matching unit eigenvectors as columns."""

    eigenvalues: ndarray
    eigenvectors: ndarray


class QRResult(NamedTuple):
    """Orthonormal columns, and an upper triangle."""

    Q: ndarray
    R: ndarray


class SVDResult(NamedTuple):
    """Orthonormal columns, singular values in descending order, and orthonormal rows."""

    U: ndarray
    S: ndarray
    Vh: ndarray


class SlogdetResult(NamedTuple):
    """A determinant, as `sign * exp(logabsdet)`."""

    sign: ndarray
    logabsdet: ndarray


# Products and parts


def matmul(a: Any, b: Any) -> ndarray:
    """The matrix product."""
    return invoke(products.matmul, (a, b), (), ndarray)


def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> ndarray:
    """The product of a chain of matrices, in the cheapest order. The ends may be vectors."""
    return call(contractions.multi_dot, list(arrays), (), out, ndarray)


def matrix_power(a: Any, n: int) -> ndarray:
    """Each matrix multiplied by itself n times; its inverse, if n is negative."""
    try:
        exponent = operator.index(n)
    except TypeError:
        raise DTypeError(f"matrix_power: the exponent must be an integer, not {n!r}.") from None
    return invoke(linear_systems.matrix_power, (a,), (exponent,), ndarray)


def cross(a: Any, b: Any, axis: int = -1) -> ndarray:
    """The cross product of the vectors along an axis."""
    return invoke(contractions.cross, (a, b), (axis, axis, axis), ndarray)


def matrix_transpose(a: Any) -> ndarray:
    """A view with the last two axes swapped."""
    return invoke(shape.swapaxes, (a,), (-1, -2), ndarray)


def diagonal(a: Any, offset: int = 0) -> ndarray:
    """A view of a diagonal of each matrix. Those above the main one have positive offsets."""
    return invoke(diagonals.diagonal, (a,), (offset, -2, -1), ndarray)


def trace(a: Any, offset: int = 0, *, dtype: Any = None) -> ndarray:
    """The sum of a diagonal of each matrix."""
    return diagonal(a, offset).sum(axis=-1, dtype=dtype)


# Norms


def _order(ord: Order) -> Order:
    return {"inf": inf, "-inf": -inf}.get(ord, ord) if isinstance(ord, str) else ord


def norm(x: Any, ord: Order = None, axis: Axis = None, keepdims: bool = False) -> ndarray:
    """A vector norm over one axis or a matrix norm over two. By default, the root of all squares.

    The gradient at zero is zero.
    """
    return invoke(norms.norm, (x,), (_order(ord), axis, keepdims), ndarray)


def vector_norm(x: Any, ord: Order = 2, axis: Axis = None, keepdims: bool = False) -> ndarray:
    """sum(|x| ** ord) ** (1 / ord) along some axes; by default, all. Order 0 counts non-zeros."""
    return invoke(norms.vector_norm, (x,), (_order(ord), axis, keepdims), ndarray)


def matrix_norm(
    x: Any, ord: Order = "fro", axis: Axis = (-2, -1), keepdims: bool = False
) -> ndarray:
    """A norm of each matrix: "fro", "nuc", or of order 1, 2, inf or their negatives."""
    return invoke(norms.matrix_norm, (x,), (_order(ord), axis, keepdims), ndarray)


def cond(x: Any, p: Order = None) -> ndarray:
    """The condition number in a matrix norm, by default of order 2. It is inf if x is singular."""
    return invoke(norms.cond, (x,), (_order(p),), ndarray)


# Equations


def solve(a: Any, b: Any) -> ndarray:
    """The x for which a @ x = b. b is a vector, or a stack of matrices."""
    return invoke(linear_systems.solve, (a, b), (), ndarray)


def solve_triangular(a: Any, b: Any, *, lower: bool = False) -> ndarray:
    """The x for which a @ x = b, where only the upper or the lower triangle of a is read."""
    return invoke(linear_systems.solve_triangular, (a, b), (bool(lower),), ndarray)


def inv(a: Any) -> ndarray:
    """The inverse of each matrix."""
    return invoke(linear_systems.inv, (a,), (), ndarray)


def det(a: Any) -> ndarray:
    """The determinant. Its first and second derivatives hold at singular matrices too."""
    return invoke(linear_systems.det, (a,), (), ndarray)


def slogdet(a: Any) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude, which cannot overflow."""
    return SlogdetResult(*invoke(linear_systems.slogdet, (a,), (), ndarray))


def tensorinv(a: Any, ind: int = 2) -> ndarray:
    """The inverse of a under `tensordot` over `ind` axes."""
    return invoke(linear_systems.tensorinv, (a,), (ind,), ndarray)


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> ndarray:
    """The x for which tensordot(a, x, x.ndim) = b, after `axes` of a are moved to the end."""
    return invoke(linear_systems.tensorsolve, (a, b), (axes,), ndarray)


def _tolerance(function: str, **spellings: Any) -> list[Any]:
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise ArgumentError(f"{function}: give {' or '.join(spellings)}, not both.")
    return given


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> ndarray:
    """The Moore-Penrose inverse, without the singular values up to rtol times the largest.

    rcond is another name for rtol. The default is min(rows, columns) times the dtype's epsilon, and
    at least max(rows, columns) times float64's.
    """
    inputs = a, *_tolerance("pinv", rcond=rcond, rtol=rtol)
    return invoke(least_squares.pinv, inputs, (bool(hermitian),), ndarray)


def matrix_rank(M: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> ndarray:
    """How many singular values exceed tol, or rtol times the largest. The default is `pinv`'s."""
    inputs = M, *_tolerance("matrix_rank", tol=tol, rtol=rtol)
    return invoke(least_squares.matrix_rank, inputs, (tol is None, bool(hermitian)), ndarray)


def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The shortest x that minimises |a @ x - b|, the squared residuals, the rank and svdvals(a).

    There are residuals, one for each column of b, if a has more rows than columns. rcond is as in
    `pinv`.
    """
    usual = rcond is None or (isinstance(rcond, str) and rcond == "warn")
    x, residuals, rank, values = invoke(
        least_squares.lstsq, (a, b) if usual else (a, b, rcond), (), ndarray
    )
    return x, residuals, rank, values


# Factorisations


def cholesky(a: Any, upper: bool = False) -> ndarray:
    """The lower triangular l with l @ l.T = a, or its transpose. It reads that triangle of a."""
    return invoke(decompositions.cholesky, (a,), (bool(upper),), ndarray)


def qr(a: Any, mode: str = "reduced") -> Any:
    """Q and R with Q @ R = a. With mode "complete", Q is square; with "r", it gives R alone."""
    if mode == "r":
        return invoke(decompositions.qr_triangle, (a,), (), ndarray)
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}.")
    return QRResult(*invoke(decompositions.qr, (a,), (mode == "complete",), ndarray))


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """U, S and Vh with a = (U * S) @ Vh; or S alone, unless `compute_uv`.

    With `full_matrices`, U and Vh are completed to squares. With `hermitian`, only the lower
    triangle of a is read.
    """
    a = invoke(decompositions.self_adjoint, (a,), (), ndarray) if hermitian else a
    if not compute_uv:
        return svdvals(a)
    return SVDResult(*invoke(decompositions.svd, (a,), (bool(full_matrices),), ndarray))


def svdvals(a: Any) -> ndarray:
    """The singular values, in descending order."""
    return invoke(decompositions.svdvals, (a,), (), ndarray)


def _reads_upper(function: str, UPLO: str | bool, upper: bool) -> bool:
    if UPLO not in ("L", "l", "U", "u", False, True):
        raise ArgumentError(f"{function}: UPLO must be 'L' or 'U', not {UPLO!r}.")
    return bool(upper) or UPLO in ("U", "u", True)


def eigh(a: Any, UPLO: str | bool = "L", *, upper: bool = False) -> EigResult:
    """The ascending eigenvalues of a symmetric matrix and its eigenvectors, from one triangle."""
    attrs = (_reads_upper("eigh", UPLO, upper),)
    return EigResult(*invoke(decompositions.eigh, (a,), attrs, ndarray))


def eigvalsh(a: Any, UPLO: str | bool = "L", *, upper: bool = False) -> ndarray:
    """The ascending eigenvalues of a symmetric matrix, from one triangle."""
    return invoke(decompositions.eigvalsh, (a,), (_reads_upper("eigvalsh", UPLO, upper),), ndarray)


def _spectrum(a: Any, vectors: bool) -> list[ndarray]:
    """As in NumPy, the results are real if they can be. Only a look at the values can tell."""
    if isinstance(a, NDArray) and modes.thread.modes.interceptors:
        raise NotTraceable("eig: the dtype of its results depends on the data.")
    parts = invoke(decompositions.eig_parts, (a,), (vectors,), ndarray)
    known = isinstance(parts[1], NDArray)  # a symbol has no values, so it gives complex results
    if (
        known
        and convert(runtime, [a], ndarray)[0].dtype.kind != "c"
        and not parts[1].asnumpy().any()
    ):
        return parts[::2]
    return [real + 1j * imaginary for real, imaginary in zip(parts[::2], parts[1::2], strict=True)]


def eig(a: Any) -> EigResult:
    """The eigenvalues and eigenvectors. If all are real, they come as floats, with gradients."""
    return EigResult(*_spectrum(a, True))


def eigvals(a: Any) -> ndarray:
    """The eigenvalues. If all are real, they come as floats, with gradients."""
    return _spectrum(a, False)[0]
