"""Products beyond `dot` and `matmul`."""

from __future__ import annotations

import operator
import string
from collections.abc import Sequence
from typing import Any

from ndengine.errors import ArgumentError
from ndengine.frontend.calls import call, optional_dtype, require_default
from ndengine.imperative import invoke
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.linalg import contractions

__all__ = ["cross", "einsum", "inner", "kron", "outer", "tensordot", "vdot", "vecdot"]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def _spelled(labels: Any) -> str:
    """A list of numbers and ellipses as subscripts."""
    try:
        numbers = [k if k is Ellipsis else operator.index(k) for k in labels]
    except TypeError:
        numbers = [-1]
    if any(k is not Ellipsis and not 0 <= k < len(_LETTERS) for k in numbers):
        raise ArgumentError(f"einsum: expected a list of numbers below 52, got {labels!r}.")
    return "".join("..." if k is Ellipsis else _LETTERS[k] for k in numbers)


def _order(optimize: Any) -> contractions.Order:
    if optimize in (False, True, None, "greedy", "optimal"):
        return "optimal" if optimize == "optimal" else "greedy"
    if isinstance(optimize, list | tuple) and optimize and optimize[0] == "einsum_path":
        return tuple(map(tuple, optimize[1:]))
    raise ArgumentError(
        f"einsum: optimize is a bool, 'greedy', 'optimal' or a path; got {optimize!r}."
    )


def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
) -> ndarray:
    """A sum of products, given as `subscripts, *arrays` or as `array, labels, ..., [labels]`.

    It always runs as a series of matrix products. `optimize` may ask for the "optimal" order, or
    give one from `numpy.einsum_path`; otherwise the order is greedy.

    >>> from ndengine import np
    >>> np.einsum("ij,j", np.ones((2, 3)), np.arange(3))
    array([3., 3.])
    """
    if order not in ("K", "C") or casting != "safe":
        require_default("einsum", order=(order, "K"), casting=(casting, "safe"))
    if len(operands) < 2:
        raise ArgumentError("einsum: it needs subscripts and at least one array.")
    if isinstance(operands[0], str):
        subscripts, arrays = operands[0], operands[1:]
    else:
        subscripts, arrays = ",".join(map(_spelled, operands[1::2])), operands[:-1:2]
        subscripts += "->" + _spelled(operands[-1]) if len(operands) % 2 else ""
    attrs = subscripts, _order(optimize), optional_dtype(dtype)
    return call(contractions.einsum, arrays, attrs, out, ndarray)


def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> ndarray:
    """Sum the product over the last n axes of a and the first n of b, or over two lists of axes."""
    return invoke(contractions.tensordot, (a, b), (axes,), ndarray)


def inner(a: Any, b: Any) -> ndarray:
    """Sum the product over the last axis of each."""
    return invoke(contractions.inner, (a, b), (), ndarray)


def outer(a: Any, b: Any, out: Any = None) -> ndarray:
    """The matrix of each element of a times each element of b."""
    return call(contractions.outer, (a, b), (), out, ndarray)


def vdot(a: Any, b: Any) -> ndarray:
    """The dot product of the flattened arrays, with a conjugated."""
    return invoke(contractions.vdot, (a, b), (), ndarray)


def vecdot(a: Any, b: Any, axis: int | None = -1) -> ndarray:
    """The dot products along an axis, with a conjugated. With no axis, it is `vdot`."""
    return vdot(a, b) if axis is None else invoke(contractions.vecdot, (a, b), (axis,), ndarray)


def kron(a: Any, b: Any) -> ndarray:
    """The Kronecker product: a copy of b for each element of a, scaled by it."""
    return invoke(contractions.kron, (a, b), (), ndarray)


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> ndarray:
    """The cross product of vectors of 3 or 2 elements. `axis` stands for the other three."""
    axes = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    return invoke(contractions.cross, (a, b), axes, ndarray)
