"""The operators of `nd.linalg`, which are named after BLAS and LAPACK routines."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ndengine.errors import ShapeError
from ndengine.ir.op import Function, Node
from ndengine.ops.array.arrangement import moveaxis
from ndengine.ops.array.creation import filled, positions
from ndengine.ops.array.diagonals import diagonal, with_diagonal
from ndengine.ops.array.indexing import ARRAY, scatter, take
from ndengine.ops.classic.table import Classic, at_least_1d, classic, one_of
from ndengine.ops.elementwise import floor_divide, where
from ndengine.ops.families import widening
from ndengine.ops.linalg import contractions, decompositions, linear_systems, norms
from ndengine.ops.linalg.matrices import identity, matrix_shape, triangle
from ndengine.ops.math.transcendental import log
from ndengine.ops.reduce.reduction import argmax, sum_
from ndengine.storage.dtypes import INT64
from ndengine.storage.spec import Shape


def _routine(name: str, **declaration: Any) -> Callable[[Function], Classic]:
    return classic(f"_linalg_{name}", f"linalg_{name}", **declaration)


def _turned(x: Node, transpose: bool) -> Node:
    matrix_shape(x)
    return x.mT if transpose else x


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * factor


def _product(a: Node, b: Node, factor: float) -> Node:
    """The product may fit in 16 bits only once it is scaled."""
    return a @ b if factor == 1 else widening(lambda a, b: a @ b * factor)(a, b)


@_routine("gemm2")
def gemm2(
    A: Node,
    B: Node,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: int = -2,
) -> Node:
    """alpha * A @ B, with either transposed first. The rows of the matrices run along `axis`."""
    left, right = moveaxis(A, axis, -2), moveaxis(B, axis, -2)
    product = _product(_turned(left, transpose_a), _turned(right, transpose_b), alpha)
    return moveaxis(product, -2, axis)


@_routine("gemm")
def gemm(
    A: Node,
    B: Node,
    C: Node,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    axis: int = -2,
) -> Node:
    """`gemm2`, plus beta * C."""
    product = gemm2.body(
        A, B, transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha, axis=axis
    )
    return product + (_scaled(C, beta) if beta else 0)  # as in BLAS, C is then not read


@_routine("syrk")
def syrk(A: Node, *, transpose: bool = False, alpha: float = 1.0) -> Node:
    """alpha * A @ A.T, or alpha * A.T @ A if `transpose`."""
    return _product(_turned(A, transpose), _turned(A, not transpose), alpha)


@_routine("trmm")
def trmm(
    A: Node,
    B: Node,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> Node:
    """alpha * A @ B, or alpha * B @ A if `rightside`, for one triangle of A, perhaps transposed."""
    matrix_shape(A, square=True)
    factor = _turned(triangle(A, lower), transpose)
    return _product(B, factor, alpha) if rightside else _product(factor, B, alpha)


@_routine("trsm")
@widening
def trsm(
    A: Node,
    B: Node,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> Node:
    """`trmm` with the inverse of the triangle."""
    turn = transpose != rightside
    solution = linear_systems.substitute(_turned(A, turn), _turned(B, rightside), lower != turn)
    return _scaled(_turned(solution, rightside), alpha)


@_routine("potrf")
def potrf(A: Node, *, lower: bool = True) -> Node:
    """The Cholesky factor: the lower triangle L with L @ L.T = A, or else its transpose."""
    return decompositions.cholesky(A, not lower)


@_routine("potri")
def potri(A: Node, *, lower: bool = True) -> Node:
    """The inverse of the matrix whose Cholesky factor is A."""
    _, size, _ = matrix_shape(A, square=True)
    root = linear_systems.substitute(_turned(A, not lower), identity(size, A.dtype), True)
    return root.mT @ root


@_routine("gelqf", outputs=lambda: 2)
def gelqf(A: Node) -> tuple[Node, Node]:
    """Orthonormal rows Q and a lower triangle L, with L @ Q = A."""
    q, r = decompositions.qr(_turned(A, True))
    return q.mT, r.mT


@_routine("syevd", outputs=lambda: 2)
def syevd(A: Node) -> tuple[Node, Node]:
    """The eigenvectors of a symmetric matrix as rows, and its ascending eigenvalues.

    The element of largest magnitude in each eigenvector is positive.
    """
    values, columns = decompositions.eigh(A)
    rows = columns.mT
    if not rows.size:
        return rows, values
    leads = positions(rows.shape[-1]) == argmax(rows * rows, -1, True)
    return where(sum_(where(leads, rows, 0), -1, True) < 0, -rows, rows), values


@_routine("inverse")
def inverse(A: Node) -> Node:
    """The inverse of each matrix."""
    return linear_systems.inv(A)


@_routine("det")
def det(A: Node) -> Node:
    """The determinant of each matrix."""
    return at_least_1d(linear_systems.det(A))


@_routine("slogdet", outputs=lambda: 2)
def slogdet(A: Node) -> tuple[Node, ...]:
    """The sign of each determinant, and the logarithm of its magnitude."""
    return tuple(map(at_least_1d, linear_systems.slogdet(A)))


@_routine("sumlogdiag")
@widening
def sumlogdiag(A: Node) -> Node:
    """The sum of the logarithms of each diagonal."""
    return at_least_1d(sum_(log(extractdiag.body(A)), -1))


@_routine("extractdiag")
def extractdiag(A: Node, *, offset: int = 0) -> Node:
    """A diagonal of each square matrix. Those above the main one have positive offsets."""
    matrix_shape(A, square=True)
    return diagonal(A, offset, -2, -1)


@_routine("makediag")
def makediag(A: Node, *, offset: int = 0) -> Node:
    """Square matrices with the vectors of A on a diagonal."""
    size = at_least_1d(A).shape[-1] + abs(offset)
    return with_diagonal(filled(0, (*A.shape[:-1], size, size), A.dtype), A, offset, -2, -1)


def _packed_places(size: int, offset: int, lower: bool) -> tuple[Node, Node, int]:
    """Which elements are in a triangle, the place of each when it is packed, and their number.

    An offset moves the triangle away from the main diagonal, and its sign overrides `lower`.
    """
    side = size - abs(offset)
    if side < 0:
        raise ShapeError(f"a matrix of size {size} has no triangle at offset {offset}.")
    row = positions(size).reshape((size, 1)) + min(offset, 0)
    column = positions(size) - max(offset, 0)
    major, minor = (row, column) if offset < 0 or (offset == 0 and lower) else (column, row)
    return minor <= major, floor_divide(major * (major + 1), 2) + minor, side * (side + 1) // 2


@_routine("extracttrian")
def extracttrian(A: Node, *, offset: int = 0, lower: bool = True) -> Node:
    """The lower triangle of each matrix row by row, or the upper one column by column.

    With an offset, its sign chooses which.
    """
    stack, size, _ = matrix_shape(A, square=True)
    inside, places, count = _packed_places(size, offset, lower)
    # Inverting the map of places sends all the other elements to one spare place.
    sources = scatter(
        filled(0, (count + 1,), INT64),
        positions(size * size).reshape((size, size)),
        where(inside, places, count),
        key=(ARRAY,),
    )
    return take(A.reshape((*stack, size * size)), sources[:count], -1)


@_routine("maketrian")
def maketrian(A: Node, *, offset: int = 0, lower: bool = True) -> Node:
    """The inverse of `extracttrian`, with zeros outside the triangle."""
    length = at_least_1d(A).shape[-1]
    inside, places, count = _packed_places(math.isqrt(2 * length) + abs(offset), offset, lower)
    if count != length:
        raise ShapeError(f"{length} elements do not fill a triangle.")
    return where(inside, take(A, where(inside, places, 0), -1), 0)


# The names under which MXNet 2 writes the functions of `np` to a model file


@classic("_npi_einsum", ignores=("optimize",))
def _einsum(*data: Node, subscripts: str) -> Node:
    """`np.einsum`."""
    return contractions.einsum(*data, subscripts=subscripts)


@classic("_npi_tensordot")
def _tensordot(a: Node, b: Node, *, a_axes_summed: Shape, b_axes_summed: Shape) -> Node:
    """`np.tensordot` over two lists of axes."""
    return contractions.tensordot(a, b, (a_axes_summed, b_axes_summed))


@classic("_npi_tensordot_int_axes")
def _tensordot_last(a: Node, b: Node, *, axes: int) -> Node:
    """`np.tensordot` over a number of axes."""
    return contractions.tensordot(a, b, axes)


@classic("_npi_cross")
def _cross(a: Node, b: Node, *, axisa: int = -1, axisb: int = -1, axisc: int = -1) -> Node:
    """`np.cross`."""
    return contractions.cross(a, b, axisa, axisb, axisc)


@classic("_npi_norm")
def _norm(
    data: Node,
    *,
    ord: float = 2.0,
    axis: Shape | None = None,
    keepdims: bool = False,
    flag: int = -1,
) -> Node:
    """`np.linalg.norm`. A flag of 1 is the Frobenius norm, 2 the nuclear, and -2 the default."""
    named: dict[int, norms.Order] = {-2: None, 1: None, 2: "nuc"}
    return norms.norm(data, named.get(flag, ord), axis, keepdims)


@classic("_npi_eigh", outputs=lambda: 2)
def _eigh(A: Node, *, UPLO: str = "L") -> tuple[Node, Node]:
    """`np.linalg.eigh`."""
    one_of("UPLO", UPLO, ("L", "U"))
    return decompositions.eigh(A, UPLO == "U")


@classic("_npi_eigvalsh")
def _eigvalsh(A: Node, *, UPLO: str = "L") -> Node:
    """`np.linalg.eigvalsh`."""
    return _eigh.body(A, UPLO=UPLO)[0]


classic("_npi_cholesky", doc="`np.linalg.cholesky`.")(potrf.body)
classic("_npi_kron", doc="`np.kron`.")(lambda a, b: contractions.kron(a, b))
classic("_npi_solve", doc="`np.linalg.solve`.")(lambda A, B: linear_systems.solve(A, B))
classic("_npi_qr", doc="`np.linalg.qr`.", outputs=lambda: 2)(lambda A: decompositions.qr(A))
classic("_npi_svd", doc="The reduced `np.linalg.svd`.", outputs=lambda: 3)(
    lambda A: decompositions.svd(A)
)
