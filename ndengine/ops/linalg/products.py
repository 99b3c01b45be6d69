"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndengine.codegen.cpu import gemm_tiling, tiling
from ndengine.codegen.cuda import blas
from ndengine.engine import limit_blas
from ndengine.errors import ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.shape import transpose
from ndengine.ops.families import broadcast_shapes, common_dtype, composite
from ndengine.ops.reduce.reduction import fold_sum
from ndengine.ops.samples import Sample, floats, integers
from ndengine.ops.sparse.products import has_sparse_product, sparse_product
from ndengine.storage import dtypes
from ndengine.storage.dtypes import FLOAT32, FLOAT64, DType
from ndengine.storage.spec import Shape, Spec

#: From this length, the product of two vectors is quicker as one loop than as a GEMM.
_LONG_VECTOR = 1024


def _gemm_spec(a: Spec, b: Spec) -> Spec:
    return Spec((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


def _gemm_kernel(xp: Any, a: Any, b: Any, *, out: Any) -> None:
    if out.size > 1024:
        limit_blas()
    # For small matrices `dot` is twice as quick. With one element, it would let 0 * NaN be 0.
    if a.ndim == b.ndim == 2 and a.size > 1 and b.size > 1:
        a.dot(b, out)
    else:
        xp.matmul(a, b, out=out)


def _like(x: Node, left: Node, right: Node) -> Node:
    """`left @ right`, laid out as `x` is, so that the gradient of `w.T` needs no transposing."""
    if x.spec.strides[-2] == 1 and x.spec.strides[-1] > 1:
        return gemm(right.mT, left.mT).mT
    return gemm(left, right)


gemm: Op = Op(
    "gemm",
    doc="The primitive under `matmul`: stacks of matrices of one dtype, whose sizes agree.",
    kernel=_gemm_kernel,
    infer=_gemm_spec,
    grad={"a": lambda g, a, b: _like(a, g, b.mT), "b": lambda g, a, b: _like(b, a.mT, g)},
    native=gemm_tiling.matmul,
    native_if=lambda a: a.dtype in (FLOAT32, FLOAT64) and a.size > 0,
    cuda=blas.matmul,
    cuda_if=blas.can_multiply,
    takes_epilogue=True,
    any_strides=True,
    reuses=(1,),
    cost=lambda a, b: 2 * _gemm_spec(a, b).size * a.shape[-1] / tiling.FLOPS_PER_NANOSECOND,
    samples=[
        Sample(floats(7, 5), floats(5, 19), expect=np.matmul),
        Sample(floats(2, 1, 3, 4), floats(3, 4, 2), expect=np.matmul),
        Sample(floats(3, 0), floats(0, 2), expect=np.matmul),
    ],
)


def _product_samples(function: Any) -> list[Sample]:
    shapes: list[tuple[Shape, Shape]] = [
        ((4,), (4,)), ((3, 4), (4,)), ((4,), (4, 5)), ((3, 4), (4, 5)), ((2, 3, 4), (4, 5)),
        ((2, 3, 4), (2, 4, 5)), ((4,), (2, 4, 5)),
    ]  # fmt: skip
    return [
        *(Sample(floats(*a), floats(*b), expect=function) for a, b in shapes),
        Sample(floats(_LONG_VECTOR), floats(_LONG_VECTOR), expect=function, differentiable=False),
        Sample(integers(-9, 9, 2, 3), integers(-9, 9, 3, 2), expect=function),
        Sample(floats(2, 3), floats(4, 2), raises=ValueError),
    ]


def multiplied_in(dtype: DType, *operands: Node) -> DType:
    """The dtype that a product takes its operands in. Tensor cores sum 16-bit ones in float32."""
    on_gpu = any(x.spec.device and x.spec.device.is_gpu for x in operands)
    return dtype if on_gpu else dtypes.widened(dtype)


def _inner_size(a: Node, b: Node) -> int:
    if not a.ndim or not b.ndim:
        raise ShapeError(f"cannot multiply {a.shape} by {b.shape}: use * for a scalar.")
    left, right = a.shape[-1], b.shape[-min(2, b.ndim)]
    if left != right:
        raise ShapeError(
            f"cannot multiply {a.shape} by {b.shape}: the inner sizes, {left} and {right}, differ."
        )
    return left


@composite(samples=_product_samples(np.matmul))
def matmul(a: Node, b: Node) -> Node:
    """The matrix product. Axes before the last two broadcast, and a vector acts as a matrix."""
    inner, dtype = _inner_size(a, b), common_dtype([a, b])
    if has_sparse_product(a, b):
        return sparse_product(a, b)
    left, right = (x.astype(dtype).astype(multiplied_in(dtype, a, b)) for x in (a, b))
    if a.ndim == b.ndim == 1 and inner >= _LONG_VECTOR and left.dtype.kind == "f":
        wide = dtypes.widened(dtype)
        return fold_sum(left.astype(wide) * right.astype(wide), (0,)).astype(dtype).reshape(())
    if b.ndim <= 2:  # one tall product is quicker than a stack, and so is its gradient
        rows = left.reshape((math.prod(a.shape[:-1]), inner))
        result = gemm(rows, right.reshape((inner, 1)) if b.ndim == 1 else right).astype(dtype)
        return result.reshape(a.shape[:-1] + b.shape[1:])
    result = gemm(left.reshape((1, inner)) if a.ndim == 1 else left, right).astype(dtype)
    return result.reshape(b.shape[:-2] + b.shape[-1:]) if a.ndim == 1 else result


@composite(samples=[*_product_samples(np.dot), Sample(floats(), floats(3), expect=np.dot)])
def dot(a: Node, b: Node) -> Node:
    """NumPy's dot: a sum over the last axis of a and the second to last of b."""
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return matmul.body(a, b)
    inner, rest = _inner_size(a, b), b.shape[:-2] + b.shape[-1:]
    columns = transpose(b, (b.ndim - 2, *range(b.ndim - 2), b.ndim - 1))
    return matmul(a, columns.reshape((inner, math.prod(rest)))).reshape(a.shape[:-1] + rest)


def _features(x: Spec | Node, flatten: bool) -> int:
    return math.prod(x.shape[1:]) if flatten else x.shape[-1]


@composite(
    fill=lambda x, num_hidden, flatten: {
        "weight": (num_hidden, _features(x, flatten)),
        "bias": (num_hidden,),
    },
    samples=[
        Sample(
            floats(3, 2, 2),
            floats(5, 4),
            floats(5),
            expect=lambda x, w, b: x.reshape(3, 4) @ w.T + b,
        ),
        Sample(floats(3, 2, 4), floats(5, 4), flatten=False, expect=lambda x, w: x @ w.T),
        Sample(floats(3, 4), floats(5, 3), raises=ValueError),
        Sample(floats(3, 4), floats(5, 4), num_hidden=6, raises=ValueError),
    ],
)
def fully_connected(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    num_hidden: int | None = None,
    flatten: bool = True,
) -> Node:
    """`x @ weight.T + bias`. With flatten, all axes of x after the first are its features."""
    if not x.ndim or weight.ndim != 2:
        raise ShapeError(f"it needs a batch and a weight matrix, not {x.shape} and {weight.shape}.")
    units, features = weight.shape[0] if num_hidden is None else num_hidden, _features(x, flatten)
    if weight.shape != (units, features):
        raise ShapeError(
            f"an input of shape {x.shape} needs a weight of shape {(units, features)}, not"
            f" {weight.shape}."
        )
    if bias is not None and (bias.size != units or bias.shape[:1] != (units,)):
        raise ShapeError(f"the bias must have shape {(units,)}, not {bias.shape}.")
    batch = x.shape[:1] if flatten else x.shape[:-1]
    result = matmul.body(x.reshape((math.prod(batch), features)), weight.mT)
    return (result if bias is None else result + bias.reshape((units,))).reshape((*batch, units))
