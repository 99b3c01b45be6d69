"""Operators that rearrange elements."""

from __future__ import annotations

import math

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ops import shape as core
from ndengine.ops.classic.table import at_least_1d, classic
from ndengine.ops.families import normal_axis
from ndengine.ops.node import Node
from ndengine.ops.samples import Sample, floats
from ndengine.storage.spec import Shape

#: What the special sizes of a new shape mean. `npx.reshape` numbers them differently.
CLASSIC_CODES = {0: "keep", -2: "rest", -3: "merge", -4: "split"}
NUMPY_CODES = {-2: "keep", -3: "drop", -4: "rest", -5: "merge", -6: "split"}


def _split_size(size: int, first: int, second: int) -> list[int]:
    if first == -1 and second > 0:
        first = size // second
    elif second == -1 and first > 0:
        second = size // first
    if first * second != size or first < 0:
        raise ShapeError(f"a size of {size} does not split into {first} and {second}.")
    return [first, second]


def decode_shape(old: Shape, new: Shape, reverse: bool, codes: dict[int, str]) -> Shape:
    """`new` with its codes worked out against `old`, from the right if `reverse`. A -1 stays."""
    order = -1 if reverse else 1
    sizes, wanted, result = iter(old[::order]), iter(new[::order]), []
    try:
        for code in wanted:
            match codes.get(code):
                case "keep":
                    result.append(next(sizes))
                case "rest":
                    result += sizes
                case "merge":
                    result.append(next(sizes) * next(sizes))
                case "split":
                    result += _split_size(next(sizes), next(wanted), next(wanted))
                case "drop":
                    if next(sizes) != 1:
                        raise ShapeError(f"{new} drops an axis of {old} whose size is not 1.")
                case _:
                    result.append(code)
                    next(sizes, None)
    except StopIteration:
        raise ShapeError(f"the codes in {new} ask for more sizes than {old} has.") from None
    return tuple(result[::order])


@classic(
    "Reshape",
    "reshape",
    samples=[Sample(floats(2, 3, 4), shape=(0, -3), expect=lambda x: x.reshape(2, 12))],
)
def reshape(
    data: Node,
    *,
    shape: Shape = (),
    reverse: bool = False,
    target_shape: Shape = (),
    keep_highest: bool = False,
) -> Node:
    """The same elements in another shape.

    Among the sizes, 0 keeps one, -1 is worked out, -2 keeps all the rest, -3 merges two, and -4
    splits one into the two that follow. With reverse, they are matched from the right.
    """
    if not shape and target_shape:  # the oldest spelling, in which 0 is worked out
        sizes = [size or -1 for size in target_shape]
        return data.reshape([data.shape[0], *sizes[1:]] if keep_highest else sizes)
    return data.reshape(decode_shape(data.shape, shape, reverse, CLASSIC_CODES))


@classic(
    "Flatten",
    "flatten",
    "_npx_batch_flatten",
    samples=[Sample(floats(2, 3, 4), expect=lambda x: x.reshape(2, 12))],
)
def flatten(data: Node) -> Node:
    """A matrix with one row for each entry of the first axis."""
    return data.reshape((math.prod(data.shape[:1]), math.prod(data.shape[1:])))


@classic(
    "Concat",
    "concat",
    samples=[Sample(floats(2, 3), floats(2, 1), expect=lambda *xs: np.hstack(xs))],
)
def concat(*data: Node, dim: int = 1) -> Node:
    """Join arrays along an existing axis."""
    return core.concatenate.body(*data, axis=dim)


@classic(
    "SliceChannel",
    "split",
    "_npx_slice_channel",
    outputs=lambda num_outputs: num_outputs,
    samples=[Sample(floats(2, 4), num_outputs=2, expect=lambda x: np.hsplit(x, 2))],
)
def split(
    data: Node, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
) -> Node | list[Node]:
    """Cut an axis into equal parts. With squeeze_axis, each part has size 1 and loses that axis."""
    axis = normal_axis(axis, data.ndim)
    if num_outputs < 1 or data.shape[axis] % num_outputs:
        raise ShapeError(f"axis {axis} of {data.shape} does not split into {num_outputs} parts.")
    size = data.shape[axis] // num_outputs
    parts = [core.along(data, axis, k * size, (k + 1) * size) for k in range(num_outputs)]
    if squeeze_axis:
        parts = [at_least_1d(core.squeeze.body(part, axis=axis)) for part in parts]
    return parts if num_outputs > 1 else parts[0]
