"""Operators that choose elements by position. Positions may be floats, as in all classic code."""

from __future__ import annotations

import math

from ndengine.errors import ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array import indexing as core
from ndengine.ops.array.creation import broadcast_to, filled, positions, positions_along
from ndengine.ops.array.indexing import ARRAY
from ndengine.ops.array.shape import along, stack
from ndengine.ops.array.topk import constraint_check
from ndengine.ops.classic.table import at_least_1d, classic, need_rank, one_of
from ndengine.ops.elementwise import floor_divide, remainder, where
from ndengine.ops.families import normal_axes
from ndengine.storage.dtypes import FLOAT32, INT64, DType
from ndengine.storage.spec import Shape


@classic("take", "_npi_take")
def take(a: Node, indices: Node, *, axis: int = 0, mode: str = "clip") -> Node:
    """The slices at some positions along an axis. Those out of range "clip", "wrap" or "raise"."""
    return core.take.body(a, indices, axis=axis, mode=mode)


@classic("pick", "choose_element_0index", "_npx_pick")
def pick(
    data: Node, index: Node, *, axis: int = -1, keepdims: bool = False, mode: str = "clip"
) -> Node:
    """One element from each line along an axis. Positions out of range "clip" or "wrap"."""
    return at_least_1d(core.pick.body(data, index, axis=axis, keepdims=keepdims, mode=mode))


@classic()
def batch_take(a: Node, indices: Node) -> Node:
    """One element from each row of a matrix."""
    need_rank(a, 2)
    return core.pick.body(a, indices)


@classic()
def fill_element_0index(lhs: Node, mhs: Node, rhs: Node) -> Node:
    """A copy of a matrix in which row i holds mhs[i] at position rhs[i]."""
    need_rank(lhs, 2)
    return core.gather_update(
        lhs, mhs, positions(lhs.shape[0]), rhs.astype(INT64), key=(ARRAY,) * 2
    )


@classic("one_hot", "_npx_one_hot")
def one_hot(
    indices: Node,
    *,
    depth: int,
    on_value: float = 1.0,
    off_value: float = 0.0,
    dtype: DType = FLOAT32,
) -> Node:
    """A new last axis that holds on_value at each index, and off_value elsewhere."""
    return core.one_hot(indices, depth, on_value, off_value, dtype)


def _coordinates(indices: Node, ndim: int) -> list[Node]:
    """One array of positions for each of the first axes."""
    if not indices.ndim or not 0 < indices.shape[0] <= ndim:
        raise ShapeError(f"indices of shape {indices.shape} do not fit an array with {ndim} axes.")
    return [indices[k].astype(INT64) for k in range(indices.shape[0])]


@classic("gather_nd", "_npi_gather_nd", "_npx_gather_nd")
def gather_nd(data: Node, indices: Node) -> Node:
    """`data[indices[0], indices[1], ...]`."""
    places = _coordinates(indices, data.ndim)
    return core.gather(data, *places, key=(ARRAY,) * len(places))


def _scattered(op: Op, base: Node, indices: Node, value: Node) -> Node:
    rows = indices if indices.ndim > 1 else indices.reshape((1, indices.size))
    places = _coordinates(rows, base.ndim)
    return op(base, value.astype(base.dtype), *places, key=(ARRAY,) * len(places))


@classic()
def scatter_nd(data: Node, indices: Node, *, shape: Shape) -> Node:
    """Zeros of some shape, with the data at `[indices[0], indices[1], ...]`."""
    return _scattered(core.scatter, filled(0, shape, data.dtype), indices, data)


@classic("_npx_index_add")
def index_add(a: Node, ind: Node, val: Node) -> Node:
    """A copy of a with val added at `[ind[0], ind[1], ...]`, once each time a place is named."""
    return _scattered(core.scatter_add, a, ind, val)


@classic("_npx_index_update")
def index_update(a: Node, ind: Node, val: Node) -> Node:
    """A copy of a with val at `[ind[0], ind[1], ...]`."""
    return _scattered(core.scatter, a, ind, val)


@classic("_contrib_index_copy")
def index_copy(old_tensor: Node, index_vector: Node, new_tensor: Node) -> Node:
    """A copy of old_tensor with the rows of new_tensor at some positions."""
    need_rank(index_vector, 1)
    return _scattered(core.scatter, old_tensor, index_vector, new_tensor)


@classic("_contrib_index_array")
def index_array(data: Node, *, axes: Shape | None = None) -> Node:
    """Each element's coordinates along some axes, by default all, on a new last axis."""
    grids = (positions_along(data.shape, k) for k in normal_axes(axes, data.ndim))
    return stack(*(broadcast_to(grid, data.shape) for grid in grids), axis=-1)


@classic("_ravel_multi_index", "ravel_multi_index")
def ravel_multi_index(data: Node, *, shape: Shape) -> Node:
    """Positions in a flattened array, from one row of coordinates for each axis."""
    if data.shape[:1] != (len(shape),):
        raise ShapeError(f"shape {shape} needs {len(shape)} rows of coordinates, not {data.shape}.")
    places = _coordinates(data, len(shape))
    steps = [x * math.prod(shape[k + 1 :]) for k, x in enumerate(places)]
    return at_least_1d(sum(steps[1:], steps[0]).astype(data.dtype))


@classic("_unravel_index", "unravel_index", "_npi_unravel_index")
def unravel_index(data: Node, *, shape: Shape) -> Node:
    """The inverse of ravel_multi_index. The first size may be -1."""
    rows = [floor_divide(data.astype(INT64), math.prod(shape[k + 1 :])) for k in range(len(shape))]
    return stack(rows[0], *map(remainder, rows[1:], shape[1:])).astype(data.dtype)


@classic("_npx_constraint_check")
def check(input: Node, *, msg: str = "Constraint violated.") -> Node:
    """True if every element is; otherwise it fails with the message."""
    return constraint_check(input, msg)


# Sequences: steps lie along `axis`, and examples along the other of the first two axes.


def _with_lengths(use_sequence_length: bool) -> tuple[str, ...]:
    return ("data", "sequence_length")[: 1 + use_sequence_length]


def _length_shape(data: Node, axis: int) -> dict[str, Shape]:
    return {"sequence_length": data.shape[1 - axis : 2 - axis]}


def _lengths(data: Node, lengths: Node | None, axis: int) -> Node | None:
    """The lengths, in a shape that broadcasts against the first two axes."""
    need_rank(data, 2, or_more=True)
    one_of("axis", axis, (0, 1))
    if lengths is None:
        return None
    if lengths.shape != (batch := data.shape[1 - axis],):
        raise ShapeError(f"{batch} sequences need as many lengths, not shape {lengths.shape}.")
    return lengths.astype(INT64).reshape((batch, 1) if axis else (1, batch))


def _at_steps(data: Node, steps: Node, axis: int) -> Node:
    examples = positions_along(data.shape[:2], 1 - axis)
    return core.gather(data, *((examples, steps) if axis else (steps, examples)), key=(ARRAY,) * 2)


@classic("SequenceMask", "_npx_sequence_mask", uses=_with_lengths, fill=_length_shape)
def sequence_mask(
    data: Node,
    sequence_length: Node | None = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0.0,
    axis: int = 0,
) -> Node:
    """The data, with a value at the steps beyond each sequence's length."""
    if (lengths := _lengths(data, sequence_length, axis)) is None:
        return data
    kept = positions_along(data.shape[:2], axis) < lengths
    return where(
        kept.reshape(kept.shape + (1,) * (data.ndim - 2)), data, filled(value, (), data.dtype)
    )


@classic("SequenceLast", "_npx_sequence_last", uses=_with_lengths, fill=_length_shape)
def sequence_last(
    data: Node,
    sequence_length: Node | None = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Node:
    """The last step of each sequence."""
    lengths = _lengths(data, sequence_length, axis)
    last = along(data, axis, -1, None) if lengths is None else _at_steps(data, lengths - 1, axis)
    return last.reshape((data.shape[1 - axis], *data.shape[2:]))


@classic("SequenceReverse", "_npx_sequence_reverse", uses=_with_lengths, fill=_length_shape)
def sequence_reverse(
    data: Node,
    sequence_length: Node | None = None,
    *,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Node:
    """Each sequence backward. The steps beyond its length stay where they are."""
    if (lengths := _lengths(data, sequence_length, axis)) is None:
        return along(data, axis, None, None, -1)
    steps = positions_along(data.shape[:2], axis)
    return _at_steps(data, where(steps < lengths, lengths - 1 - steps, steps), axis)
