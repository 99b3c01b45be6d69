"""Norms of vectors and of matrices, and condition numbers."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

import numpy as np

from ndengine.errors import ArgumentError, LinAlgError, ShapeError
from ndengine.ir.op import Node, constant
from ndengine.ops.array.shape import transpose
from ndengine.ops.elementwise import absolute, stop_gradient, where
from ndengine.ops.families import composite, normal_axes, widening
from ndengine.ops.linalg.decompositions import svdvals
from ndengine.ops.linalg.linear_systems import inv, slogdet
from ndengine.ops.linalg.matrices import (
    as_matrix,
    example,
    float_of,
    identity,
    matrix_shape,
    real_of,
    reciprocal_or_zero,
)
from ndengine.ops.math.transcendental import sqrt
from ndengine.ops.reduce.reduction import Axis, max_, min_, sum_
from ndengine.ops.samples import Sample, floats, like, uniform
from ndengine.storage import dtypes

Order = float | str | None


@composite(
    grad={"x": lambda g, out: g * reciprocal_or_zero(2 * out)},
    samples=[like(np.sqrt, uniform(1, 2, 3))],
)
def norm_root(x: Node) -> Node:
    """The square root, with derivatives of zero at 0."""
    return sqrt(x)


def _power(x: Node, exponent: float) -> Node:
    """x ** exponent for x >= 0, with derivatives of zero at 0."""
    return where(x == 0, 0 if exponent > 0 else inf, where(x == 0, 1, x) ** exponent)


def _length(x: Node, order: float, axes: Axis) -> Node:
    """The norm over some axes of floats that are wide enough."""
    if order == 2:
        x = absolute(x) if x.dtype.kind == "c" else x
        return norm_root(sum_(x * x, axes))
    if order == 0:
        return sum_((x != 0).astype(real_of(x)), axes)
    if order == 1 or (order == inf and not x.size):
        return sum_(absolute(x), axes)
    if abs(order) == inf:
        return (max_ if order > 0 else min_)(absolute(x), axes)
    sizes, unit = absolute(x), constant(1)
    if abs(order) > 1 and x.size:  # in units of the term that counts most, no power overflows
        unit = stop_gradient((max_ if order > 0 else min_)(sizes, axes, True))
        unit = where((unit > 0) & (unit < inf), unit, 1)
    total = sum_(_power(sizes / unit, order), axes)
    # With a negative order, one zero makes the total infinite and the norm zero.
    return _power(total, 1 / order) * unit.reshape(total.shape if unit.ndim else ())


def _widened(x: Node) -> Node:
    return x.astype(dtypes.for_squares(float_of(x)))


def _finished(result: Node, x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    shape = [1 if k in axes else size for k, size in enumerate(x.shape)]
    return (result.reshape(shape) if keepdims else result).astype(real_of(x))


@composite(
    hot=True,
    samples=[
        *(like(np.linalg.vector_norm, floats(3, 4), ord=p, axis=1) for p in (2, 1.5)),
        Sample(floats(3), ord="fro", raises=ValueError),
    ],
)
def vector_norm(x: Node, *, ord: Order = 2, axis: Axis = None, keepdims: bool = False) -> Node:
    """sum(|x| ** ord) ** (1 / ord) along some axes, or all. Its gradient at zero is zero."""
    if isinstance(ord, str):
        raise ArgumentError(f"the order of a vector norm is a number, not {ord!r}.")
    axes = normal_axes(axis, x.ndim)
    return _finished(_length(_widened(x), 2 if ord is None else ord, axes), x, axes, keepdims)


@composite(
    samples=[
        *(like(np.linalg.matrix_norm, example(2, 3, 4), ord=p) for p in (1, "nuc")),
        Sample(floats(3, 3), ord=3, raises=ValueError),
    ]
)
def matrix_norm(
    x: Node, *, ord: Order = "fro", axis: Axis = (-2, -1), keepdims: bool = False
) -> Node:
    """A norm of the matrices in two axes: "fro", "nuc", or of order plus or minus 1, 2 or inf."""
    axes = normal_axes(axis, x.ndim)
    if len(axes) != 2:
        raise ShapeError(f"a norm takes one axis or two, not axes {axes} of shape {x.shape}.")
    a = transpose(_widened(x), (*(k for k in range(x.ndim) if k not in axes), *axes))
    if ord in (None, "fro", "f"):
        result = _length(a, 2, (-2, -1))
    elif ord == "nuc":
        result = sum_(svdvals(a), -1)
    elif isinstance(ord, str) or ord is None or abs(ord) not in (1, 2, inf):
        raise ArgumentError(f"there is no matrix norm of order {ord!r}.")
    else:
        values = svdvals(a) if abs(ord) == 2 else _length(a, 1, -2 if abs(ord) == 1 else -1)
        result = _length(values, inf if ord > 0 else -inf, -1)
    return _finished(result, x, axes, keepdims)


@composite(
    hot=True,
    samples=[
        *(like(np.linalg.norm, example(3, 4), ord=p) for p in (None, 2)),
        like(np.linalg.norm, floats(3, 4), ord=inf, axis=0, keepdims=True),
    ],
)
def norm(x: Node, *, ord: Order = None, axis: Axis = None, keepdims: bool = False) -> Node:
    """A vector norm over one axis or a matrix norm over two. By default, sqrt(sum(x * x))."""
    of_vectors = len(normal_axes(axis, x.ndim)) == 1 or (ord is None and axis is None)
    return (vector_norm if of_vectors else matrix_norm).body(
        x, ord=ord, axis=axis, keepdims=keepdims
    )


@composite(
    samples=[
        Sample(example(2, 3, 4), expect=np.linalg.cond),
        like(np.linalg.cond, example(3, 3), p=1),
    ]
)
@widening
def cond(a: Node, *, p: Order = None) -> Node:
    """The condition number, norm(a, p) * norm(inv(a), p). It is infinite for a singular matrix."""
    _, rows, columns = matrix_shape(a, square=p not in (None, 2, -2))
    if not rows * columns:
        raise LinAlgError(f"it is not defined for the empty matrices of shape {a.shape}.")
    if p in (None, 2, -2):
        values = svdvals(a)
        top, bottom = values[..., 0], values[..., -1]
        return where(top == 0, inf, bottom / top if p == -2 else top / bottom)
    singular = slogdet(a)[0] == 0
    inverse = inv(where(as_matrix(singular), identity(rows), a))
    return where(singular, inf, matrix_norm.body(a, ord=p) * matrix_norm.body(inverse, ord=p))
