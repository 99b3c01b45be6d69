"""Products with a CSR matrix, and the row-sparse gradient of a table lookup.

As in SciPy, an entry that is not stored is an exact zero here: times infinity, it gives zero.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.codegen.cpu import spmm
from ndengine.codegen.target import host
from ndengine.ir.like_numpy import scipy_module
from ndengine.ir.op import Node, Op, registry
from ndengine.ops.families import common_dtype
from ndengine.ops.sparse.storage import is_sparse, with_storage
from ndengine.storage import dtypes, pool
from ndengine.storage.dtypes import FLOAT32, FLOAT64, INT64, DType
from ndengine.storage.sparse import CSR, RowSparse, group_by
from ndengine.storage.spec import Shape, Spec

_GENERATED_FROM, _PARALLEL_FROM = 1024, 200_000


@functools.lru_cache(maxsize=256)
def _prepared(rows: int, tail: Shape, dtype: DType, magnitude: int) -> tuple[Any, Any, Any]:
    """An allocator, a generated kernel or None, and its sizes, for about 2**magnitude entries."""
    width, mode, kernel = math.prod(tail), settings.current.kernels, None
    entries = (1 << magnitude) // 2
    wanted = mode == "generated" or (mode == "auto" and entries * width >= _GENERATED_FROM)
    if entries * width and wanted and dtype in (FLOAT32, FLOAT64) and host().usable:
        kernel = spmm.product(dtype, width, entries * (width + 16) >= _PARALLEL_FROM)
    return pool.allocator((rows, *tail), dtype), kernel, np.array([rows, width], INT64)


settings.on_change.append(_prepared.cache_clear)


def weighted_rows(xp: Any, matrix: CSR, table: Any) -> Any:
    """`matrix @ table` as a dense array. Both have one dtype."""
    if isinstance(table, RowSparse):
        if len(table.indices) < table.shape[0]:  # look up just the rows that are needed
            rows, places = xp.unique(matrix.indices, return_inverse=True)
            shape = matrix.shape[0], len(rows)
            return weighted_rows(
                xp, CSR(matrix.data, places, matrix.indptr, shape), table.at_keys(rows)
            )
        table = table.data
    if xp is not np:
        return _product_on_gpu(xp, matrix, table)
    entries = matrix.data.size
    allocate, kernel, sizes = _prepared(
        matrix.shape[0], table.shape[1:], table.dtype, entries.bit_length()
    )
    out = allocate()
    if kernel:
        kernel(sizes, matrix.indptr, matrix.indices, matrix.data, np.ascontiguousarray(table), out)
    else:
        _add_up(np, matrix, table, out)
    return out


def _add_up(xp: Any, matrix: CSR, table: Any, out: Any) -> Any:
    out[...] = 0
    weights = matrix.data.reshape(-1, *[1] * (table.ndim - 1))
    xp.add.at(out, matrix.rows(), weights * table[matrix.indices])
    return out


def _product_on_gpu(xp: Any, matrix: CSR, table: Any) -> Any:
    """Through cuSPARSE, which takes neither integers nor empty operands."""
    if table.dtype.char not in "fdFD" or not matrix.data.size or not table.size:
        return _add_up(
            xp, matrix, table, xp.empty((matrix.shape[0], *table.shape[1:]), table.dtype)
        )
    arrays = matrix.data, matrix.indices, matrix.indptr
    product = scipy_module(xp, "sparse").csr_matrix(arrays, shape=matrix.shape) @ table
    return xp.ascontiguousarray(product)


def _scattered(a: CSR, b: Any, sizes: Any) -> RowSparse:
    """`a.T @ b` with no sort. If most columns are empty, the others are numbered afresh first."""
    shape = (a.shape[1], *b.shape[1:])
    wide = shape[0] > a.data.size
    columns, places = spmm.ranked(a.indices, shape[0]) if wide else (range(shape[0]), a.indices)
    out, touched = np.zeros((len(columns), *shape[1:]), b.dtype), np.zeros(len(columns), bool)
    kernel = spmm.transposed_product(b.dtype, bool(sizes[1] == 1))
    kernel(sizes, a.indptr, places, a.data, np.ascontiguousarray(b), out, touched)
    used = np.asarray(columns) if wide else np.flatnonzero(touched)
    return RowSparse(out if len(used) == len(out) else out.take(used, 0), used, shape)


def _transposed_times(xp: Any, a: CSR, b: Any) -> RowSparse:
    shape, first_use = (a.shape[1], *b.shape[1:]), not a.multiplied
    a.multiplied = True
    # Transposing takes a sort. It pays if the matrix is used again, or if a bit for each column
    # would be far larger than the matrix.
    if first_use and isinstance(b, np.ndarray) and a.shape[1] <= 256 * a.data.size:
        _, generated, sizes = _prepared(a.shape[0], b.shape[1:], b.dtype, a.data.size.bit_length())
        if generated:
            return _scattered(a, b, sizes)
    columns, transposed = a.transposed
    return RowSparse(weighted_rows(xp, transposed, b), columns, shape)


def _outer(left: Node, right: Node) -> Node:
    """The gradient of the sparse matrix, which is dense."""
    left, right = (with_storage(x, "default") for x in (left, right))
    return left[:, None] * right if left.ndim == 1 else left @ right.mT


# These two are reached only through `sparse_product`, so they have no dense kernel to test.
csr_times: Op = Op(
    "csr_times",
    kernel=lambda xp, a, b: a @ b,
    kernel_ex=lambda xp, a, b: weighted_rows(xp, a, b),
    infer=lambda a, b: Spec((a.shape[0], *b.shape[1:]), b.dtype),
    infer_storage=lambda a, b: ["default"] if a == "csr" != b else None,
    grad={"a": lambda g, b: _outer(g, b), "b": lambda g, a: csr_transposed_times(a, g)},
    registered=False,
)

csr_transposed_times: Op = Op(
    "csr_transposed_times",
    kernel=lambda xp, a, b: a.T @ b,
    kernel_ex=_transposed_times,
    infer=lambda a, b: Spec((a.shape[1], *b.shape[1:]), b.dtype),
    infer_storage=lambda a, b: ["row_sparse"] if a == "csr" != b else None,
    grad={"a": lambda g, b: _outer(b, g), "b": lambda g, a: csr_times(a, g)},
    registered=False,
)


def has_sparse_product(a: Node, b: Node) -> bool:
    """Whether `sparse_product` can multiply these: a CSR matrix, and a vector or other matrix."""
    return (a.spec.stype == "csr") != (b.spec.stype == "csr") and {a.ndim, b.ndim} <= {1, 2}


def sparse_product(a: Node, b: Node, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    """The product, whose sizes fit. It is row-sparse if a is CSR and transposed, and else dense."""
    if a.spec.stype != "csr":
        result = sparse_product(b, a, not transpose_b, not transpose_a)
        return result if result.ndim == 1 else with_storage(result, "default").mT
    dtype = common_dtype([a, b])
    a, b = (x.astype(dtype).astype(dtypes.widened(dtype)) for x in (a, b))
    if transpose_b and b.ndim == 2:
        b = (with_storage(b, "default") if is_sparse(b) else b).mT
    return (csr_transposed_times if transpose_a else csr_times)(a, b).astype(dtype)


def _rows_gradient(xp: Any, values: Any, rows: Any, *, count: int) -> RowSparse:
    order, distinct, starts = group_by(rows, count)
    summing = CSR(xp.ones(len(rows), values.dtype), order, starts, (len(distinct), len(rows)))
    return RowSparse(weighted_rows(xp, summing, values), distinct, (count, values.shape[1]))


#: The transpose of `take_rows`, with a row-sparse result: add each row of values to its row.
rows_gradient = Op(
    "rows_gradient",
    kernel=_rows_gradient,
    infer=lambda values, count: Spec((count, values.shape[1]), values.dtype, stype="row_sparse"),
    grad={"values": lambda g, rows: registry["take_rows"](g, rows), "rows": None},
    registered=False,
)
