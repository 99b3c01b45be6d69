"""More of the operators behind MXNet's `np`: those that its exports spell in ways of their own."""

from __future__ import annotations

from typing import Any

from ndengine.errors import ArgumentError
from ndengine.ir.op import Node, Op
from ndengine.ops.array import arrangement, diagonals, padding
from ndengine.ops.array.creation import filled
from ndengine.ops.classic.creation import linspace
from ndengine.ops.classic.indexing import gather_nd
from ndengine.ops.classic.table import classic, one_of, signed
from ndengine.ops.math import arithmetic
from ndengine.ops.random import draws
from ndengine.ops.reduce import reduction
from ndengine.storage.device import Device
from ndengine.storage.dtypes import FLOAT32, DType
from ndengine.storage.spec import Shape


def _stacking(how: str) -> None:
    def body(*data: Node) -> Node:
        return arrangement.stack_as.body(*data, how=how)

    classic(f"_npi_{how}", doc=f"NumPy's {how}.", ignores=("dim",))(body)


for _how in ("hstack", "vstack", "dstack", "column_stack"):
    _stacking(_how)

classic("_npi_advanced_indexing_multiple")(gather_nd.body)


@classic("_npi_repeats")
def repeats(data: Node, *, repeats: Shape, axis: int | None = None) -> Node:
    """Each element repeated along an axis: all equally often, or each by its own count."""
    return arrangement.repeat(data, repeats, axis)


@classic("_npi_pad")
def pad(
    data: Node,
    *,
    pad_width: Any,
    mode: str = "constant",
    constant_values: float = 0.0,
    reflect_type: str = "even",
) -> Node:
    """Margins of (before, after) elements along each axis."""
    one_of("reflect_type", reflect_type, ("even",))
    return padding.pad(data, pad_width, mode, constant_values if mode == "constant" else None)


@classic("_npi_trace", "_np_trace")
def trace(data: Node, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The sum along a diagonal."""
    return reduction.sum_(diagonals.diagonal(data, offset, axis1, axis2), -1)


@classic("_npi_nan_to_num", ignores=("copy",))
def nan_to_num(
    data: Node, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Node:
    """The data with finite numbers in place of NaN and the infinities."""
    return arithmetic.nan_to_num(data, nan, posinf, neginf)


@classic("_npi_eye")
def eye(
    *,
    N: int,
    M: int | None = None,
    k: int = 0,
    device: Device | None = None,
    dtype: DType = FLOAT32,
) -> Node:
    """A matrix with N rows, M or else N columns, and ones on diagonal k."""
    return diagonals.eye(N, N if M is None else M, k, dtype, None)


# A number is written three times: as a signed integer, an unsigned one and a float. `value_type`
# says which of them holds it.


@classic("_npi_full", renames={"value": "double_value"})
def full(
    *, shape: Shape = (), device: Device | None = None, dtype: DType = FLOAT32,
    double_value: float = 0.0, int_value: int = 0, uint_value: int = 0, value_type: int = 2,
) -> Node:  # fmt: skip
    """An array of one value."""
    return filled((int_value, uint_value, double_value)[value_type], shape, dtype)


@classic("_npi_linspace", renames={"start": "start_double", "stop": "stop_double"})
def spaced(
    *, start_double: float = 0.0, stop_double: float = 0.0, start_int: int = 0, stop_int: int = 0,
    start_uint: int = 0, stop_uint: int = 0, num: int, endpoint: bool = True,
    device: Device | None = None, dtype: DType = FLOAT32, value_type: int = 2,
) -> Node:  # fmt: skip
    """num evenly spaced values from a start to a stop."""
    ends = (start_int, stop_int), (start_uint, stop_uint), (start_double, stop_double)
    start, stop = ends[value_type]
    return linspace.body(start=start, stop=stop, num=num, endpoint=endpoint, dtype=dtype)


def _distribution(name: str, core: Op, *parameters: str) -> None:
    """Each parameter is an attribute, or else the next input."""

    def body(
        seed: Node, *data: Node, size: Shape | None, dtype: DType | None, device: Any, **given: Any
    ) -> Node:
        if len(data) != list(given.values()).count(None):
            raise ArgumentError(f"it got {len(data)} inputs for the parameters {given}.")
        arrays = iter(data)
        values = [next(arrays) if given[key] is None else given[key] for key in parameters]
        return core(seed, *values, shape=size, dtype=dtype)

    attrs = dict.fromkeys(parameters, ("float | None", None)) | {
        "size": ("Shape | None", None),
        "device": ("Device | None", None),
        "dtype": ("DType | None", None),
    }
    classic(f"_npi_{name}", doc=core.doc)(signed(body, ["seed", "*data"], attrs))


_distribution("normal", draws.normal, "loc", "scale")
_distribution("uniform", draws.uniform, "low", "high")
