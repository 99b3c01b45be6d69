"""What the linear algebra ops share. An operand is a stack of matrices in its last two axes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ndengine.engine import limit_blas
from ndengine.errors import LinAlgError
from ndengine.ir.op import Function, Node, Op
from ndengine.ops.array.diagonals import eye, tril, triu
from ndengine.ops.elementwise import where
from ndengine.ops.families import common_dtype
from ndengine.storage import dtypes
from ndengine.storage.dtypes import FLOAT64, DType
from ndengine.storage.spec import Shape, Spec

_FLOPS_PER_NANOSECOND, _NANOSECONDS_PER_MATRIX = 20, 200


def matrix_shape(a: Spec | Node, *, square: bool = False) -> tuple[Shape, int, int]:
    """The shape of the stack, and the rows and columns of each matrix."""
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        what = "square matrices" if square else "matrices"
        raise LinAlgError(f"it needs {what} in the last two axes, got shape {a.shape}.")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def float_of(*operands: Spec | Node) -> DType:
    """The float or complex dtype of a result."""
    return dtypes.to_float(common_dtype(operands))


def real_of(*operands: Spec | Node) -> DType:
    """The dtype of a result that is real even if the operands are not."""
    dtype = float_of(*operands)
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def lapack(name: str, *, kernel: Function, effort: float, **declaration: Any) -> Op:
    """Declare an op whose kernel calls LAPACK, for about `effort * n**3` flops a matrix.

    The kernel gets its operands in double precision, in which NumPy would compute anyway.
    """

    @functools.wraps(kernel)
    def in_double(xp: Any, *arrays: Any, **attrs: Any) -> Any:
        if arrays[0].size > 256:
            limit_blas()
        wide = (xp.asarray(x, complex if xp.iscomplexobj(x) else FLOAT64) for x in arrays)
        return kernel(xp, *wide, **attrs)

    def cost(a: Spec) -> float:
        stack, rows, columns = matrix_shape(a)
        flops = effort * rows * columns * min(rows, columns)
        return math.prod(stack) * (_NANOSECONDS_PER_MATRIX + flops / _FLOPS_PER_NANOSECOND)

    declaration.setdefault("cost", cost)
    return Op(name, kernel=in_double, **declaration)


def identity(size: int, dtype: DType = dtypes.BOOL) -> Node:
    """The identity matrix; by default, as a mask of the diagonal."""
    return eye(size, size, 0, dtype)


def triangle(x: Node, lower: bool) -> Node:
    """One triangle, diagonal included, with zeros in the other."""
    return tril(x) if lower else triu(x)


def symmetric_part(x: Node) -> Node:
    """The nearest symmetric matrix."""
    return (x + x.mT) / 2


def on_diagonal(values: Node) -> Node:
    """Matrices with `values` on the diagonal, and zeros elsewhere."""
    return where(identity(values.shape[-1]), as_row(values), 0)


def as_row(vectors: Node) -> Node:
    """Each vector as a matrix of one row."""
    return vectors[..., None, :]


def as_column(vectors: Node) -> Node:
    """Each vector as a matrix of one column."""
    return vectors[..., None]


def as_matrix(numbers: Node) -> Node:
    """Each number as a matrix of one element."""
    return numbers[..., None, None]


def reciprocal_or_zero(x: Node) -> Node:
    """1 / x, but 0 at 0, with finite derivatives there."""
    return where(x == 0, 0, 1 / where(x == 0, 1, x))


def example(*shape: int) -> Any:
    """Fixed, well-conditioned matrices with distinct singular values, for the samples of ops."""
    waves = np.sin(np.arange(math.prod(shape)) ** 2.0).reshape(shape)
    return waves / 2 + np.eye(shape[-2], shape[-1]) * np.arange(2, 2 + shape[-1])
