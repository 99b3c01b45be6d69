"""Reductions, sorting and products."""

from __future__ import annotations

import functools
import math

from ndengine.errors import ShapeError
from ndengine.ir.op import Function, Node
from ndengine.ops.array.creation import filled, positions_along
from ndengine.ops.array.indexing import ARRAY, gather, scatter
from ndengine.ops.array.shape import stack, swapaxes, transpose
from ndengine.ops.array.topk import top_positions
from ndengine.ops.classic.table import TABLE, at_least_1d, classic, need_rank, one_of
from ndengine.ops.elementwise import absolute, isnan, where
from ndengine.ops.families import normal_axes, normal_axis, widening
from ndengine.ops.linalg import products
from ndengine.ops.math.transcendental import sqrt
from ndengine.ops.reduce import reduction
from ndengine.ops.sparse.products import has_sparse_product, sparse_product
from ndengine.ops.sparse.storage import with_storage
from ndengine.storage import dtypes
from ndengine.storage.dtypes import FLOAT32, DType
from ndengine.storage.spec import Shape

#: float32 holds every whole number up to this one.
_EXACT_IN_FLOAT32 = 2**24
_AS_EXPORTED = {"is_ascend_s": "is_ascend"}


def _reduction(names: str, what: str, core: Function, for_nan: int | None = None) -> None:
    def body(
        data: Node, *, axis: Shape | None = None, keepdims: bool = False, exclude: bool = False
    ) -> Node:
        axes = normal_axes(axis or None, data.ndim)
        if exclude and axis:
            axes = tuple(k for k in range(data.ndim) if k not in axes)
        values = data if for_nan is None else where(isnan(data), for_nan, data)
        return at_least_1d(core(values, axes, keepdims))

    doc = f"The {what} along some axes, by default all; with exclude, along the others."
    classic(*names.split(), doc=doc)(body)


_reduction("sum sum_axis", "sum", reduction.sum_)
_reduction("mean", "average", reduction.mean)
_reduction("prod", "product", reduction.prod)
_reduction("max max_axis", "largest element", reduction.max_)
_reduction("min min_axis", "smallest element", reduction.min_)
_reduction("nansum", "sum, without NaNs,", reduction.sum_, 0)
_reduction("nanprod", "product, without NaNs,", reduction.prod, 1)


def _as_positions(found: Node, among: int, dtype: DType = FLOAT32) -> Node:
    """Positions as floats, in the classic way; but wider ones if float32 would round them."""
    return found.astype(dtypes.FLOAT64 if dtype == FLOAT32 and among > _EXACT_IN_FLOAT32 else dtype)


def _position_of(name: str, word: str, core: Function) -> None:
    def body(data: Node, *, axis: int | None = None, keepdims: bool = False) -> Node:
        found = at_least_1d(core(data, axis, keepdims))
        dtype = dtypes.widened(data.dtype) if data.dtype.itemsize > 1 else FLOAT32
        return _as_positions(found, data.size if axis is None else data.shape[axis], dtype)

    doc = f"The position of the first {word} element along an axis, or in the flattened array."
    classic(name, doc=doc)(body)


_position_of("argmax", "largest", reduction.argmax)
_position_of("argmin", "smallest", reduction.argmin)


@classic()
def argmax_channel(data: Node) -> Node:
    """The position of the largest element along axis 1."""
    return TABLE["argmax"](data, axis=1)


@classic("norm", "_npx_norm")
def norm(
    data: Node,
    *,
    ord: int = 2,
    axis: Shape | None = None,
    out_dtype: DType | None = None,
    keepdims: bool = False,
) -> Node:
    """The 1-norm or the 2-norm of the elements along some axes; by default, all."""
    one_of("ord", ord, (1, 2))
    dtype = out_dtype or dtypes.to_float(data.dtype)
    x = data.astype(dtypes.for_squares(dtypes.promote(dtypes.to_float(data.dtype), dtype)))
    total = reduction.sum_(absolute(x) if ord == 1 else x * x, axis or None, keepdims)
    if ord == 2:  # this way round, the gradient at zero is zero
        total = where(total == 0, 0, sqrt(where(total == 0, 1, total)))
    return at_least_1d(total.astype(dtype))


@classic(ignores=("num_arrays",))
def multi_sum_sq(*data: Node, scale: float = 1.0) -> Node:
    """For each array, the sum of the squares of its scaled elements."""
    scaled = (x.astype(FLOAT32) * scale for x in data)
    return stack(*(reduction.sum_(x * x) for x in scaled))


@classic(outputs=lambda: 2)
@widening
def moments(data: Node, *, axes: Shape | None = None, keepdims: bool = False) -> list[Node]:
    """The mean and the variance along some axes; by default, all."""
    mean = reduction.mean(data, axes, True)
    variance = at_least_1d(reduction.mean((data - mean) * (data - mean), axes, keepdims))
    return [mean.reshape(variance.shape), variance]


@classic("topk", "_npx_topk", outputs=lambda ret_typ: 1 + (ret_typ == "both"))
def topk(
    data: Node,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: DType = FLOAT32,
) -> Node | list[Node]:
    """The k largest elements along an axis, or the smallest; all of them if k is below 1.

    It gives their "indices", their "value", "both", or a "mask" that is 1 where they are.
    """
    one_of("ret_typ", ret_typ, ("indices", "value", "both", "mask"))
    line = 0 if axis is None else normal_axis(axis, data.ndim)
    rows = swapaxes(data.reshape((data.size,)) if axis is None else data, line, -1)
    found = top_positions(rows, k if k > 0 else rows.shape[-1], not is_ascend)
    places = *(positions_along(found.shape, j) for j in range(found.ndim - 1)), found
    key = (ARRAY,) * found.ndim
    if ret_typ == "mask":
        mask = scatter(
            filled(0, rows.shape, data.dtype), filled(1, (), data.dtype), *places, key=key
        )
        return swapaxes(mask, line, -1).reshape(data.shape)
    value = swapaxes(gather(rows, *places, key=key), line, -1)
    indices = swapaxes(_as_positions(found, rows.shape[-1], dtype), line, -1)
    return [value, indices] if ret_typ == "both" else value if ret_typ == "value" else indices


@classic("sort", "_npi_sort", renames=_AS_EXPORTED)
def sort(data: Node, *, axis: int | None = -1, is_ascend: bool = True) -> Node:
    """The elements in order along an axis, or in the flattened array."""
    return topk.body(data, axis=axis, k=0, ret_typ="value", is_ascend=is_ascend)


@classic("argsort", "_npi_argsort", renames=_AS_EXPORTED)
def argsort(
    data: Node, *, axis: int | None = -1, is_ascend: bool = True, dtype: DType = FLOAT32
) -> Node:
    """The positions that put the elements in order along an axis, or in the flattened array."""
    return topk.body(data, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)


@classic()
def dot(
    lhs: Node,
    rhs: Node,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
) -> Node:
    """A sum over the last axis of lhs and the first of rhs; of a transposed one, the other end."""
    for x in (lhs, rhs):
        need_rank(x, 1, or_more=True)
    left = (*lhs.shape[1:], lhs.shape[0]) if transpose_a else lhs.shape
    right = (rhs.shape[-1], *rhs.shape[:-1]) if transpose_b else rhs.shape
    if left[-1] != right[0]:
        raise ShapeError(
            f"cannot multiply {left} by {right}: the inner sizes, {left[-1]} and {right[0]},"
            " differ."
        )
    if has_sparse_product(lhs, rhs):
        product = sparse_product(lhs, rhs, transpose_a, transpose_b)
    else:
        a = transpose(lhs, (*range(1, lhs.ndim), 0)) if transpose_a else lhs
        b = transpose(rhs, (rhs.ndim - 1, *range(rhs.ndim - 1))) if transpose_b else rhs
        product = products.matmul.body(a, b.reshape((right[0], math.prod(right[1:]))))
    product = at_least_1d(product.reshape(left[:-1] + right[1:]))
    return product if forward_stype is None else with_storage(product, forward_stype)


@classic("batch_dot", "_npx_batch_dot", ignores=("forward_stype",))
def batch_dot(
    lhs: Node, rhs: Node, *, transpose_a: bool = False, transpose_b: bool = False
) -> Node:
    """The products of two stacks of matrices."""
    if min(lhs.ndim, rhs.ndim) < 3 or lhs.shape[:-2] != rhs.shape[:-2]:
        raise ShapeError(f"it needs two equal stacks of matrices, not {lhs.shape} and {rhs.shape}.")
    return products.matmul.body(lhs.mT if transpose_a else lhs, rhs.mT if transpose_b else rhs)


@classic()
def khatri_rao(*args: Node) -> Node:
    """The Kronecker product of matrices, column by column."""
    if not args or any(x.ndim != 2 or x.shape[1] != args[0].shape[1] for x in args):
        raise ShapeError(f"it needs matrices of one width, not {[x.shape for x in args]}.")
    return functools.reduce(
        lambda a, b: (a[:, None] * b).reshape((a.shape[0] * b.shape[0], a.shape[1])), args
    )
