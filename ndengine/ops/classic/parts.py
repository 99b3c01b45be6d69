"""Operators that slice, split and join."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ndengine.errors import ShapeError
from ndengine.ir.graph import check_count
from ndengine.ir.op import Function, Node, constant, freeze_key
from ndengine.ops.array import shape as core
from ndengine.ops.array.indexing import index_update
from ndengine.ops.classic.table import at_least_1d, classic, need_rank
from ndengine.ops.families import normal_axes, normal_axis
from ndengine.storage.dims import least
from ndengine.storage.spec import Shape


def _slices(data: Node, begin: Shape, end: Shape, step: Shape) -> tuple[slice, ...]:
    if not len(begin) == len(end) == len(step or end) <= data.ndim:
        raise ShapeError(f"begin {begin}, end {end} and step {step} do not fit shape {data.shape}.")
    return tuple(itertools.starmap(slice, itertools.zip_longest(begin, end, step)))


@classic("slice", "crop", "_npi_slice", "_npx_slice")
def slice_(data: Node, *, begin: Shape, end: Shape, step: Shape = ()) -> Node:
    """A slice of each of the first axes. None means what it does in Python."""
    return data[_slices(data, begin, end, step)]


@classic("_slice_assign", "_crop_assign", "_npi_slice_assign")
def slice_assign(lhs: Node, rhs: Node, *, begin: Shape, end: Shape, step: Shape = ()) -> Node:
    """A copy of lhs in which a slice holds rhs."""
    return index_update(lhs, rhs, freeze_key(_slices(lhs, begin, end, step)))


@classic("_slice_assign_scalar", "_crop_assign_scalar", "_npi_slice_assign_scalar")
def slice_assign_scalar(
    data: Node, *, scalar: float = 0.0, begin: Shape, end: Shape, step: Shape = ()
) -> Node:
    """A copy of the data in which a slice holds a number."""
    return slice_assign.body(data, constant(scalar), begin=begin, end=end, step=step)


@classic()
def slice_axis(data: Node, *, axis: int, begin: int, end: int | None) -> Node:
    """A slice of one axis. It must lie within the axis."""
    axis = normal_axis(axis, data.ndim)
    if max(abs(begin), abs(end or 0)) > data.shape[axis]:
        raise ShapeError(f"{begin}:{end} does not lie within axis {axis} of shape {data.shape}.")
    return core.along(data, axis, begin, end)


def _window(data: Node, axis: int, start: int, size: int) -> Node:
    if start < 0 or start + size > data.shape[axis]:
        raise ShapeError(f"axis {axis} of shape {data.shape} has no {size} elements from {start}.")
    return core.along(data, axis, start, start + size)


@classic("slice_like", "_npx_slice_like")
def slice_like(data: Node, shape_like: Node, *, axes: Shape = ()) -> Node:
    """The start of some axes, by default all, cut to the sizes that another array has."""
    if not axes:
        need_rank(shape_like, data.ndim)
    for axis in normal_axes(axes or None, data.ndim):
        data = _window(data, axis, 0, shape_like.shape[normal_axis(axis, shape_like.ndim)])
    return data


@classic("Crop")
def crop(
    *data: Node, offset: Shape = (0, 0), h_w: Shape = (0, 0), center_crop: bool = False
) -> Node:
    """Images (N, C, H, W) cut to the height and width of a second input, or to h_w."""
    if len(data) not in (1, 2):
        raise ShapeError(f"it takes one or two arrays, not {len(data)}.")
    need_rank(images := data[0], 4)
    sizes = data[1].shape[2:] if len(data) == 2 else h_w
    for axis, start, size in zip((2, 3), offset, sizes, strict=True):
        images = _window(
            images, axis, (images.shape[axis] - size) // 2 if center_crop else start, size
        )
    return images


@classic("Concat", "concat", "_npi_concatenate")
def concat(*data: Node, dim: int | None = 1) -> Node:
    """Join arrays along an existing axis. With no axis, they are flattened first."""
    return core.concatenate.body(*data, axis=dim)


@classic("_rnn_param_concat", "_npi_rnn_param_concat")
def rnn_param_concat(*data: Node, dim: int = 1) -> Node:
    """`concat`, under the name with which graphs gather the parameters of a recurrent layer."""
    return concat.body(*data, dim=dim)


@classic("stack", "_npi_stack")
def stack(*data: Node, axis: int = 0) -> Node:
    """Join arrays of one shape along a new axis."""
    return core.stack.body(*data, axis=axis)


def _parts(
    data: Node, axis: int, starts: Sequence[int], squeeze: bool, finish: Function = at_least_1d
) -> Node | list[Node]:
    parts = [core.along(data, axis, *bounds) for bounds in itertools.pairwise([*starts, None])]
    if squeeze:
        parts = [finish(core.squeeze.body(part, axis=axis)) for part in parts]
    return parts if len(parts) > 1 else parts[0]


def _rejoined(g: Node | list[Node], data: Node, axis: int, squeeze_axis: bool) -> Node:
    """One join. The slices' own rules would add up as many whole arrays as there are parts."""
    axis, parts = normal_axis(axis, data.ndim), [g] if isinstance(g, Node) else g
    if squeeze_axis:
        parts = [x.reshape((*data.shape[:axis], 1, *data.shape[axis + 1 :])) for x in parts]
    return core.concatenate.body(*parts, axis=axis)


def _split(finish: Function, *names: str) -> None:
    def body(
        data: Node, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
    ) -> Node | list[Node]:
        """Cut an axis into equal parts. With squeeze_axis, each has size 1 and loses that axis."""
        axis = normal_axis(axis, data.ndim)
        if num_outputs < 1 or data.shape[axis] % num_outputs:
            raise ShapeError(
                f"axis {axis} of {data.shape} does not split into {num_outputs} parts."
            )
        size = data.shape[axis] // check_count("num_outputs", num_outputs)
        return _parts(data, axis, [k * size for k in range(num_outputs)], squeeze_axis, finish)

    classic(*names, outputs=lambda num_outputs: num_outputs, grad={"data": _rejoined})(body)


_split(at_least_1d, "SliceChannel", "split")
_split(lambda x: x, "_npx_slice_channel")


@classic(
    "_split_v2",
    "_npi_split",
    "_npi_array_split",
    outputs=lambda indices, sections: sections or len(indices),
)
def split_v2(
    data: Node, *, indices: Shape = (), axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> Node | list[Node]:
    """Cut an axis into nearly equal sections, or else into parts that start at the indices."""
    axis = normal_axis(axis, data.ndim)
    if sections > 0:
        size, longer = divmod(data.shape[axis], check_count("sections", sections))
        indices = tuple(k * size + least(k, longer) for k in range(sections))
    if not indices:
        raise ShapeError(f"it needs indices or a positive number of sections, not {sections}.")
    return _parts(data, axis, indices, squeeze_axis)
