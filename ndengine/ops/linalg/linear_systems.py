"""Square systems of equations, inverses and determinants."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.engine import limit_blas
from ndengine.errors import ArgumentError, LinAlgError, ShapeError
from ndengine.ir.like_numpy import scipy_module
from ndengine.ir.op import Node, Op
from ndengine.ops.array.arrangement import moveaxis
from ndengine.ops.array.creation import broadcast_to
from ndengine.ops.array.shape import transpose
from ndengine.ops.families import broadcast_shapes, composite, normal_axes
from ndengine.ops.linalg.matrices import (
    as_column,
    as_matrix,
    example,
    float_of,
    identity,
    lapack,
    matrix_shape,
    real_of,
    triangle,
)
from ndengine.ops.reduce.reduction import sum_
from ndengine.ops.samples import Sample, floats, like
from ndengine.storage.spec import Spec


def square_spec(a: Spec) -> Spec:
    """A result with the shape of some square matrices."""
    matrix_shape(a, square=True)
    return Spec(a.shape, float_of(a))


def _solution_spec(a: Spec, b: Spec) -> Spec:
    stack, size, _ = matrix_shape(a, square=True)
    if b.shape[-2:-1] != (size,):
        raise ShapeError(
            f"matrices of shape {a.shape} need {size} rows on the right, not {b.shape}."
        )
    return Spec((*broadcast_shapes(stack, b.shape[:-2]), *b.shape[-2:]), float_of(a, b))


def _solution_cost(a: Spec, b: Spec) -> float:
    result, size = _solution_spec(a, b), a.shape[-1]
    return math.prod(result.shape[:-2]) * (200 + size**2 * (size / 3 + b.shape[-1]) / 10)


def _solve_grad(g: Node, a: Node, out: Node) -> list[Node]:
    to_b = lu_solve(a.mT, g)
    return [-(to_b @ out.mT), to_b]


lu_solve: Op = lapack(
    "lu_solve",
    doc="The primitive under `solve`: the right side is a stack of matrices.",
    kernel=lambda xp, a, b: xp.linalg.solve(a, b),
    effort=1,
    cost=_solution_cost,
    infer=_solution_spec,
    grad=_solve_grad,
    samples=[Sample(example(2, 3, 3), floats(3, 2), expect=lambda a, b: np.linalg.inv(a) @ b)],
)


def _solved(solver: Any, a: Node, b: Node) -> Node:
    """Apply a primitive solver to vectors too, and to a stack of right sides all at once."""
    stack, size, _ = matrix_shape(a, square=True)
    matrices_fit = b.shape[-2:-1] == (size,) and all(
        1 in pair or pair[0] == pair[1] for pair in zip(stack[::-1], b.shape[-3::-1], strict=False)
    )
    if b.ndim == 1 or (b.shape == a.shape[:-1] and not matrices_fit):
        return solver(a, as_column(b))[..., 0]
    if stack or b.ndim < 3 or not matrices_fit:
        return solver(a, b)
    sides = moveaxis(b, -2, 0)
    solution = solver(a, sides.reshape((size, math.prod(sides.shape[1:]))))
    return moveaxis(solution.reshape(sides.shape), 0, -2)


@composite(
    samples=[
        Sample(example(3, 3), floats(3), expect=np.linalg.solve),
        Sample(example(3, 3), floats(2, 3, 2), expect=np.linalg.solve),
        Sample(example(3, 3), floats(2), raises=ValueError),
    ]
)
def solve(a: Node, b: Node) -> Node:
    """The x for which a @ x = b. If b cannot be a stack of matrices, it may be one of vectors."""
    return _solved(lu_solve, a, b)


def _substitute(xp: Any, a: Any, b: Any, *, lower: bool) -> Any:
    if a.shape[-1] <= 64:
        # NumPy loops over a stack in C, and its LU leaves an upper triangle as it is.
        turn = (..., slice(None, None, -1 if lower else 1), slice(None))
        return xp.linalg.solve(xp.triu(a[turn][..., turn[1]]), b[turn])[turn]
    if not a.diagonal(0, -2, -1).all():
        raise LinAlgError("Singular matrix")
    solver, stack = scipy_module(xp, "linalg"), broadcast_shapes(a.shape[:-2], b.shape[:-2])
    limit_blas()
    result = xp.empty(stack + b.shape[-2:], xp.result_type(a, b))
    a, b = (
        xp.broadcast_to(x.astype(result.dtype, copy=False), stack + x.shape[-2:]) for x in (a, b)
    )
    for k in np.ndindex(stack):
        result[k] = solver.solve_triangular(a[k], b[k], lower=lower, check_finite=False)
    return result


def _substitute_grad(g: Node, a: Node, out: Node, lower: bool) -> list[Node]:
    to_b = substitute(a.mT, g, not lower)
    return [triangle(-(to_b @ out.mT), lower), to_b]


substitute: Op = lapack(
    "substitute",
    doc="The primitive under `solve_triangular`: the right side is a stack of matrices.",
    kernel=_substitute,
    effort=1,
    cost=_solution_cost,
    infer=_solution_spec,
    grad=_substitute_grad,
    samples=[
        Sample(
            example(2, 3, 3),
            floats(3, 2),
            lower=True,
            expect=lambda a, b: np.linalg.inv(np.tril(a)) @ b,
        )
    ],
)


@composite(
    samples=[Sample(example(3, 3), floats(3), expect=lambda a, b: np.linalg.solve(np.triu(a), b))]
)
def solve_triangular(a: Node, b: Node, *, lower: bool = False) -> Node:
    """The x for which a @ x = b, where only one triangle of a is read."""
    return _solved(functools.partial(substitute, lower=lower), a, b)


inv = lapack(
    "inv",
    doc="The inverse of each matrix.",
    kernel=lambda xp, a: xp.linalg.inv(a),
    effort=3,
    infer=square_spec,
    grad={"a": lambda g, out: -(out.mT @ g @ out.mT)},
    samples=[
        Sample(example(2, 3, 3), expect=np.linalg.inv),
        Sample(floats(2, 3), raises=np.linalg.LinAlgError),
    ],
)


# The determinant is a polynomial, so it is as smooth at a singular matrix as anywhere. Its first
# two derivatives are therefore ops that divide by no singular value.


def _products_of_others(xp: Any, values: Any) -> Any:
    """For each value along the last axis, the product of all the others."""
    return xp.where(xp.eye(values.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)


def _oriented_svd(xp: Any, a: Any) -> tuple[Any, Any, Any, Any]:
    """The sign of det(u @ vh), and the decomposition. It is NaN where `a` is not finite."""
    finite = xp.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = xp.linalg.svd(xp.where(finite, a, 0))
    return xp.where(finite, xp.sign(xp.linalg.det(u @ vh))[..., None, None], xp.nan), u, s, vh


def _cofactors(xp: Any, a: Any) -> Any:
    # However small the determinant, its error cancels that of the inverse (Stewart, 1998).
    volume = xp.linalg.det(a)
    regular = abs(volume) > 0
    if regular.all():
        return volume[..., None, None] * xp.linalg.inv(a).mT
    sign, u, s, vh = _oriented_svd(xp, a[~regular])
    result = xp.empty_like(a)
    result[~regular] = sign * (u * _products_of_others(xp, s)[..., None, :]) @ vh
    result[regular] = _cofactors(xp, a[regular])
    return result


def _cofactor_change(xp: Any, a: Any, step: Any) -> Any:
    sign, u, s, vh = _oriented_svd(xp, a)
    diagonal = xp.eye(a.shape[-1], dtype=bool)
    # The product of all the singular values but the i-th and the j-th, from both ends inward.
    rows = xp.where(diagonal, 1, s[..., None, :])
    minors = xp.ones_like(rows)
    minors[..., 1:] = rows[..., :-1].cumprod(-1)
    minors[..., :-1] *= rows[..., :0:-1].cumprod(-1)[..., ::-1]
    minors[..., diagonal] = 0
    turned = u.mT @ step @ vh.mT
    along = minors @ turned[..., diagonal][..., None]
    return sign * u @ xp.where(diagonal, along, -turned.mT * minors) @ vh


def _third_derivative(g: Node, a: Node, step: Node) -> Node:
    inverse = inv(a)
    x, y = inverse @ step, inverse @ g
    trace_x, trace_y, trace_xy = (
        as_matrix(sum_(left.mT * right, (-2, -1)))
        for left, right in ((inverse, step), (inverse, g), (x, y))
    )
    mixed = x @ y + y @ x - trace_y * x - trace_x * y
    return as_matrix(det(a)) * ((trace_x * trace_y - trace_xy) * inverse + mixed @ inverse).mT


def _cofactors_by_inverse(a: Any) -> Any:
    return np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT


cofactor_change: Op = lapack(
    "cofactor_change",
    doc="The derivative of the cofactors of a in the direction of step.",
    kernel=_cofactor_change,
    effort=30,
    infer=square_spec,
    grad={"a": _third_derivative, "step": lambda g, a: cofactor_change(a, g)},
    samples=[
        Sample(
            example(2, 3, 3),
            floats(2, 3, 3),
            expect=lambda a, step: (
                _cofactors_by_inverse(a + step.astype(float) * 1e-20j).imag * 1e20
            ),
        )
    ],
)

cofactors = lapack(
    "cofactors",
    doc="The signed minors of each matrix, which are the gradient of its determinant.",
    kernel=_cofactors,
    effort=4,
    infer=square_spec,
    grad={"a": lambda g, a: cofactor_change(a, g)},
    samples=[Sample(example(2, 3, 3), expect=_cofactors_by_inverse)],
)

det: Op = lapack(
    "det",
    doc="The determinant of each matrix.",
    kernel=lambda xp, a: xp.linalg.det(a),
    effort=1,
    infer=lambda a: Spec(square_spec(a).shape[:-2], float_of(a)),
    grad={"a": lambda g, a: as_matrix(g) * cofactors(a)},
    samples=[
        Sample(floats(2, 3, 3), expect=np.linalg.det),
        Sample(np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]]), expect=lambda a: 0.0),
    ],
)

slogdet = lapack(
    "slogdet",
    doc="The sign of each determinant, and the logarithm of its magnitude.",
    kernel=lambda xp, a: xp.linalg.slogdet(a),
    effort=1,
    infer=lambda a: [Spec(square_spec(a).shape[:-2], of(a)) for of in (float_of, real_of)],
    grad={"a": lambda g, a: as_matrix(g[1]) * inv(a).mT},
    samples=[Sample(-example(2, 3, 3), expect=np.linalg.slogdet)],
)


@composite(samples=[like(np.linalg.matrix_power, example(2, 2, 2), n=n) for n in (0, 5, -2)])
def matrix_power(a: Node, *, n: int) -> Node:
    """Each matrix multiplied by itself n times; its inverse, if n is negative."""
    _, size, _ = matrix_shape(a, square=True)
    if n == 0:
        return broadcast_to(identity(size, a.dtype), a.shape)
    result = base = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _as_square(a: Node, split: int) -> Node:
    """The matrix whose rows run over the axes before `split`."""
    rows, columns = math.prod(a.shape[:split]), math.prod(a.shape[split:])
    if rows != columns:
        raise LinAlgError(
            f"the sizes {a.shape[:split]} and {a.shape[split:]} have unequal products."
        )
    return a.reshape((rows, columns))


@composite(samples=[Sample(example(4, 4).reshape(2, 2, 4), expect=np.linalg.tensorinv)])
def tensorinv(a: Node, *, ind: int = 2) -> Node:
    """The inverse of a under `tensordot` over `ind` axes."""
    if ind <= 0:
        raise ArgumentError(f"ind must be positive, got {ind}.")
    return inv(_as_square(a, ind)).reshape(a.shape[ind:] + a.shape[:ind])


@composite(
    samples=[Sample(example(4, 4).reshape(4, 2, 2), floats(4), expect=np.linalg.tensorsolve)]
)
def tensorsolve(a: Node, b: Node, *, axes: Sequence[int] | None = None) -> Node:
    """The x for which tensordot(a, x, x.ndim) = b, after `axes` of a are moved to the end."""
    last = normal_axes(axes or (), a.ndim)
    a = transpose(a, (*(k for k in range(a.ndim) if k not in last), *last))
    return solve.body(_as_square(a, b.ndim), b.reshape((b.size,))).reshape(a.shape[b.ndim :])
