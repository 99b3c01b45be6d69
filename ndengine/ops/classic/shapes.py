"""Operators that rearrange elements."""

from __future__ import annotations

import math

from ndengine.errors import ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array import arrangement, creation, diagonals, padding
from ndengine.ops.array import shape as core
from ndengine.ops.classic.table import at_least_1d, classic, need_rank, one_of
from ndengine.ops.families import composite, normal_axes, normal_axis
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
            match None if code > 0 else codes.get(code):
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


@composite(
    aliases=True,
    samples=[Sample(floats(2, 3, 4), shape=(0, -3), expect=lambda x: x.reshape(2, 12))],
)
def reshaped_view(x: Node, *, shape: Shape, reverse: bool = False) -> Node:
    """The `reshape` method of classic arrays. Unlike the operator, it shares their memory."""
    return x.reshape(decode_shape(x.shape, shape, reverse, CLASSIC_CODES))


@classic("Reshape", "reshape")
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
    return reshaped_view.body(data, shape=shape, reverse=reverse)


@classic("Flatten", "flatten", "_npx_batch_flatten")
def flatten(data: Node) -> Node:
    """A matrix with one row for each entry of the first axis."""
    return data.reshape((math.prod(data.shape[:1]), math.prod(data.shape[1:])))


@classic("_npx_reshape", "_npi_reshape")
def numpy_reshape(a: Node, *, newshape: Shape, reverse: bool = False, order: str = "C") -> Node:
    """The same elements in another shape.

    Among the sizes, -1 is worked out, -2 keeps one, -3 drops one that is 1, -4 keeps all the rest,
    -5 merges two, and -6 splits one into the two that follow.
    """
    one_of("order", order, ("C",))
    return a.reshape(decode_shape(a.shape, newshape, reverse, NUMPY_CODES))


@classic("reshape_like", "_npx_reshape_like")
def reshape_like(
    lhs: Node,
    rhs: Node,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Node:
    """lhs in the shape of rhs; or with a range of its sizes replaced by a range of those of rhs."""
    sizes = list(lhs.shape)
    sizes[lhs_begin:lhs_end] = rhs.shape[rhs_begin:rhs_end]
    return lhs.reshape(sizes)


@classic()
def transpose(data: Node, *, axes: Shape = ()) -> Node:
    """The axes permuted; by default, reversed."""
    return core.transpose(data, axes or None)


@classic("SwapAxis", "swapaxes", "_npi_swapaxes")
def swapaxes(data: Node, *, dim1: int = 0, dim2: int = 0) -> Node:
    """Two axes exchanged."""
    return core.swapaxes.body(data, axis1=dim1, axis2=dim2)


@classic("expand_dims", "_npi_expand_dims")
def expand_dims(data: Node, *, axis: int) -> Node:
    """A new axis of size one."""
    return core.expand_dims.body(data, axis=axis)


@classic()
def squeeze(data: Node, *, axis: Shape | None = None) -> Node:
    """Without some axes of size one; by default, without all of them."""
    return at_least_1d(core.squeeze.body(data, axis=axis))


@classic("reverse", "flip")
def reverse(data: Node, *, axis: Shape) -> Node:
    """The elements in the opposite order along some axes."""
    return arrangement.flip(data, axis)


@classic()
def broadcast_to(data: Node, *, shape: Shape = ()) -> Node:
    """Axes of size one repeated to fill a shape, in which 0 keeps a size."""
    old = (1,) * (len(shape) - data.ndim) + data.shape
    if len(old) != len(shape):
        raise ShapeError(f"cannot broadcast {data.shape} to {shape}, which has fewer axes.")
    return creation.broadcast_to(
        data, tuple(new or size for size, new in zip(old, shape, strict=True))
    )


@classic("broadcast_axis", "broadcast_axes")
def broadcast_axis(data: Node, *, axis: Shape = (), size: Shape = ()) -> Node:
    """Axes of size one repeated up to the given sizes."""
    if len(axis) != len(size):
        raise ShapeError(f"it needs one size for each axis, not {size} for {axis}.")
    sizes = dict(enumerate(data.shape)) | dict(zip(normal_axes(axis, data.ndim), size, strict=True))
    return creation.broadcast_to(data, tuple(sizes.values()))


@classic("broadcast_like", "_npx_broadcast_like")
def broadcast_like(
    lhs: Node, rhs: Node, *, lhs_axes: Shape | None = None, rhs_axes: Shape | None = None
) -> Node:
    """lhs repeated to the shape of rhs; or just lhs_axes, to the sizes of rhs_axes."""
    if lhs_axes is None and rhs_axes is None:
        return creation.broadcast_to(lhs, rhs.shape)
    sizes = tuple(rhs.shape[normal_axis(k, rhs.ndim)] for k in rhs_axes or ())
    return broadcast_axis.body(lhs, axis=lhs_axes or (), size=sizes)


@classic("tile", "_npi_tile")
def tile(data: Node, *, reps: Shape) -> Node:
    """The whole array repeated along each axis."""
    return arrangement.tile(data, reps)


@classic("repeat", "_npi_repeat")
def repeat(data: Node, *, repeats: int, axis: int | None = None) -> Node:
    """Each element repeated along an axis, or in the flattened array."""
    return arrangement.repeat(data, repeats=repeats, axis=axis)


@classic("Pad", "pad", "_npx_pad")
def pad(data: Node, *, mode: str, pad_width: Shape, constant_value: float = 0.0) -> Node:
    """A border of "constant", "edge" or "reflect" values, with two widths for each axis."""
    one_of("mode", mode, ("constant", "edge", "reflect"))
    if len(pad_width) != 2 * data.ndim:
        raise ShapeError(f"shape {data.shape} needs {2 * data.ndim} widths, not {pad_width}.")
    widths = tuple(zip(pad_width[::2], pad_width[1::2], strict=True))
    return padding.pad(data, widths, mode, constant_value)


def _check_blocks(data: Node, block_size: int, sizes: Shape, divisor: int) -> None:
    need_rank(data, 4)
    if block_size < 1 or any(size % divisor for size in sizes):
        raise ShapeError(f"shape {data.shape} does not divide into blocks of size {block_size}.")


@classic()
def depth_to_space(data: Node, *, block_size: int) -> Node:
    """Channels moved into square blocks of pixels: (N, C, H, W) to (N, C / b², H b, W b)."""
    _check_blocks(data, b := block_size, data.shape[1:2], b * b)
    n, c, h, w = data.shape
    blocks = core.transpose(data.reshape((n, b, b, c // (b * b), h, w)), (0, 3, 4, 1, 5, 2))
    return blocks.reshape((n, c // (b * b), h * b, w * b))


@classic()
def space_to_depth(data: Node, *, block_size: int) -> Node:
    """The inverse of depth_to_space."""
    _check_blocks(data, b := block_size, data.shape[2:], b)
    n, c, h, w = data.shape
    blocks = core.transpose(data.reshape((n, c, h // b, b, w // b, b)), (0, 3, 5, 1, 2, 4))
    return blocks.reshape((n, c * b * b, h // b, w // b))


@classic()
def diag(data: Node, *, k: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """Diagonal k of two axes; or, from a vector, the matrix that has it as diagonal k."""
    if data.ndim == 1:
        return diagonals.diag(data, k)
    return diagonals.diagonal(data, k, axis1, axis2)
