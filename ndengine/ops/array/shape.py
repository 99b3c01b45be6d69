"""Ops that rearrange elements without changing them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.codegen.cpu.tiling import Operand
from ndengine.errors import ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.families import View, common_dtype, composite, normal_axes, normal_axis
from ndengine.ops.samples import Sample, floats, integers
from ndengine.storage import views
from ndengine.storage.spec import Spec

reshape = View(
    "reshape",
    doc="The same elements in another shape. One size may be -1. It is a view where it can be.",
    kernel=lambda xp, x, *, shape: x.reshape(shape),
    layout=lambda x, shape: views.reshaped(x, shape),
    grad={"x": lambda g, x: g.reshape(x.shape)},
    samples=[
        Sample(floats(2, 6), shape=(3, -1), expect=lambda x: x.reshape(3, 4)),
        Sample(floats(1), shape=(), expect=lambda x: x.reshape(())),
        Sample(floats(2, 6), shape=(5,), raises=ValueError),
    ],
)


def _transpose_grad(g: Node, axes: Sequence[int] | None) -> Node:
    order = None if axes is None else tuple(np.argsort(normal_axes(axes, g.ndim)).tolist())
    return transpose(g, order)


def _transposed(x: Spec, axes: Sequence[int] | None) -> views.Layout:
    order = range(x.ndim)[::-1] if axes is None else normal_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"the axes {axes} do not match an array with {x.ndim} dimensions.")
    return views.permuted(x, order)


transpose: View = View(
    "transpose",
    doc="A view with the axes permuted; by default, reversed.",
    kernel=lambda xp, x, *, axes=None: x.transpose(axes),
    layout=_transposed,
    grad={"x": _transpose_grad},
    samples=[
        Sample(floats(2, 3), expect=lambda x: x.T),
        Sample(floats(2, 3, 4), axes=(1, -1, 0), expect=lambda x: x.transpose(1, 2, 0)),
        Sample(floats(2, 3), axes=(0, 0), raises=ValueError),
    ],
)


@composite(aliases=True, samples=[Sample(floats(2, 3, 4), axis1=0, axis2=-1, expect=lambda x: x.T)])
def swapaxes(x: Node, *, axis1: int, axis2: int) -> Node:
    """A view with two axes exchanged."""
    axes, first, second = [*range(x.ndim)], normal_axis(axis1, x.ndim), normal_axis(axis2, x.ndim)
    axes[first], axes[second] = second, first
    return transpose(x, tuple(axes))


@composite(
    aliases=True, samples=[Sample(floats(2, 3), axis=(0, -1), expect=lambda x: x[None, ..., None])]
)
def expand_dims(x: Node, *, axis: int | Sequence[int]) -> Node:
    """A view with new axes of size one."""
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    axes, sizes = normal_axes(axis, ndim), iter(x.shape)
    return x.reshape([1 if k in axes else next(sizes) for k in range(ndim)])


@composite(
    aliases=True,
    samples=[
        Sample(floats(1, 3, 1), expect=np.squeeze),
        Sample(floats(2, 1), axis=0, raises=ValueError),
    ],
)
def squeeze(x: Node, *, axis: int | Sequence[int] | None = None) -> Node:
    """A view without some axes of size one; by default, without all of them."""
    axes = normal_axes(axis, x.ndim)
    if axis is not None and any(x.shape[k] != 1 for k in axes):
        raise ShapeError(f"axis {axis} of shape {x.shape} does not have size 1.")
    return x.reshape([size for k, size in enumerate(x.shape) if size != 1 or k not in axes])


def flat(x: Node) -> Node:
    """The elements in one dimension."""
    return x.reshape((x.size,))


def along(x: Node, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Node:
    """Slice one axis."""
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def alike(parts: Sequence[Node]) -> tuple[Node, ...]:
    """Some arrays and numbers, at least one, in their common dtype."""
    if not parts:
        raise ShapeError("it needs at least one array.")
    dtype = common_dtype(parts)
    return tuple(part.astype(dtype) for part in parts)


def _join_spec(parts: Sequence[Spec], axis: int) -> Spec:
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    return Spec((*before, sum(part.shape[axis] for part in parts), *after), parts[0].dtype)


def _bounds(parts: Sequence[Any], axis: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate((x.shape[axis] for x in parts), initial=0)))


def _join_steps(parts: Sequence[Operand], out: Operand, axis: int, copy: Any) -> list[Any]:
    return [
        step
        for part, (start, _) in zip(parts, _bounds(parts, axis), strict=True)
        for step in copy(part, out.window(part.shape, out.strides, start * out.strides[axis]))
    ]


join = Op(
    "join",
    doc="The primitive under `concatenate`: the parts fit together and have one dtype.",
    kernel=lambda xp, *parts, axis, out: xp.concatenate(parts, axis, out=out),
    infer=_join_spec,
    grad=lambda g, parts, axis: [along(g, axis, *bounds) for bounds in _bounds(parts, axis)],
    native=_join_steps,
    cuda=_join_steps,
    any_strides=True,
    exact=True,
    samples=[
        Sample(floats(2, 3), floats(2, 0), floats(2, 1), axis=1, expect=lambda *xs: np.hstack(xs))
    ],
)


@composite(
    samples=[
        Sample(
            floats(2, 3),
            integers(0, 5, 1, 3),
            expect=lambda x, y: np.vstack([x, y.astype(x.dtype)]),
        ),
        Sample(floats(2, 3), floats(4), axis=None, expect=lambda x, y: np.append(x, y)),
        Sample(floats(2, 3), floats(2, 4), raises=ValueError),
    ]
)
def concatenate(*parts: Node, axis: int | None = 0) -> Node:
    """Join arrays along an existing axis. With no axis, they are flattened first."""
    parts = alike(parts)
    if axis is None:
        parts, axis = tuple(map(flat, parts)), 0
    axis = normal_axis(axis, parts[0].ndim)
    first, *others = ((x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts)
    if any(sizes != first for sizes in others):
        shapes = ", ".join(map(str, dict.fromkeys(part.shape for part in parts)))
        raise ShapeError(f"the shapes {shapes} differ in more than axis {axis}.")
    return join(*parts, axis=axis)


@composite(
    samples=[Sample(floats(2, 3), floats(2, 3), axis=-1, expect=lambda *xs: np.stack(xs, -1))]
)
def stack(*parts: Node, axis: int = 0) -> Node:
    """Join arrays of one shape along a new axis."""
    return concatenate(*(expand_dims(part, axis) for part in alike(parts)), axis=axis)
