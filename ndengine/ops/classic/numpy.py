"""The operators behind MXNet's `np`, which its 2.0 exports use. They follow NumPy's rules."""

from __future__ import annotations

import functools
from typing import Any

from ndengine.errors import ShapeError
from ndengine.ir.op import REQUIRED, Node, Op, registry
from ndengine.ops.array import arrangement, creation, diagonals, shape
from ndengine.ops.classic.arithmetic import binary, number, unary
from ndengine.ops.classic.table import TABLE, alias, classic, one_of, signed
from ndengine.ops.elementwise import maximum, minimum, where
from ndengine.ops.families import Composite
from ndengine.ops.linalg import products
from ndengine.ops.math import arithmetic
from ndengine.ops.reduce import cumulative, reduction, statistics
from ndengine.storage import dtypes
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import Shape

for _name in (
    "absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh degrees exp expm1"
    " floor isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not negative"
    " radians reciprocal rint sign sin sinh sqrt square tan tanh trunc"
).split():
    unary(f"_npi_{_name}", registry[_name].doc, registry[_name], "x")
unary("_npi_bitwise_not", registry["invert"].doc, registry["invert"], "x")
alias(TABLE["_npi_absolute"], "_npi_abs")
alias(TABLE["_npi_trunc"], "_npi_fix")

_RENAMED = {
    "true_divide": "divide",
    "mod": "remainder",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
}
_SYMMETRIC = (
    "add multiply maximum minimum fmax fmin hypot logaddexp gcd lcm bitwise_and bitwise_or"
    " bitwise_xor logical_and logical_or logical_xor equal not_equal"
).split()
_MIRRORED = ["less", "less_equal", "greater", "greater_equal"]
_REFLECTED = [
    *_RENAMED,
    "subtract",
    "power",
    "floor_divide",
    "fmod",
    "arctan2",
    "copysign",
    "ldexp",
]

for _name in (*_SYMMETRIC, *_MIRRORED, *_REFLECTED):
    _op = registry[_RENAMED.get(_name, _name)]
    _reflected = f"_npi_r{_name}_scalar" if _name in _REFLECTED else ""
    binary(_op, _op.doc, f"_npi_{_name}", "", f"_npi_{_name}_scalar", _reflected)


def _direct(names: str, core: Op, inputs: str, attrs: dict[str, Any], **declaration: Any) -> None:
    """An operator whose attributes are those of a core op, in the same order."""

    def body(*arrays: Node, **given: Any) -> Any:
        return core.apply(arrays, core.pack(*map(given.get, attrs)))

    classic(*names.split(), doc=core.doc, **declaration)(signed(body, inputs.split(), attrs))


_AXES, _AXIS, _DTYPE = ("Shape | None", None), ("int | None", None), ("DType | None", None)
_NEEDED = ("Shape", REQUIRED)
_REDUCING = {"axis": _AXES, "keepdims": False}
_SPREAD = _REDUCING | {"dtype": _DTYPE, "ddof": 0}

_direct("_npi_any _np_any _np_sometrue", reduction.any_, "data", _REDUCING)
_direct("_npi_all _np_all", reduction.all_, "data", _REDUCING)
_direct("_npi_argmax", reduction.argmax, "data", {"axis": _AXIS, "keepdims": False})
_direct("_npi_argmin", reduction.argmin, "data", {"axis": _AXIS, "keepdims": False})
_direct("_npi_mean", reduction.mean, "a", _REDUCING | {"dtype": _DTYPE})
_direct("_npi_var", statistics.var, "a", _SPREAD)
_direct("_npi_std", statistics.std, "a", _SPREAD)
_direct("_npi_squeeze _np_squeeze", shape.squeeze, "a", {"axis": _AXES})
_direct("_npi_broadcast_to", creation.broadcast_to, "array", {"shape": ("Shape", ())})
_direct(
    "_npi_moveaxis _np_moveaxis",
    arrangement.moveaxis,
    "a",
    {"source": _NEEDED, "destination": _NEEDED},
)
_direct("_npi_roll _np_roll", arrangement.roll, "data", {"shift": _NEEDED, "axis": _AXES})
_direct("_npi_cumsum _np_cumsum cumsum", cumulative.cumsum, "a", {"axis": _AXIS, "dtype": _DTYPE})
_direct("_npi_tril", diagonals.tril, "data", {"k": 0})
_direct("_npi_triu", diagonals.triu, "data", {"k": 0})
_direct("_npi_diag _np_diag", diagonals.diag, "data", {"k": 0})
_direct(
    "_npi_diagonal _np_diagonal", diagonals.diagonal, "data", {"offset": 0, "axis1": 0, "axis2": 1}
)
_direct("_npi_around", arithmetic.round_, "x", {"decimals": 0}, renames={"decimal": "decimals"})
_direct("_npi_diff", cumulative.diff, "a", {"n": 1, "axis": -1})
_direct("_npi_matmul", products.matmul, "a b", {})
_direct("_npi_dot _np_dot", products.dot, "a b", {})
_direct("_npi_copy _np_copy", registry["copy"], "a", {})
_direct("_npi_where", where, "condition x y", {})


def _reduction(name: str, core: Composite, combine: Op, *aliases: str) -> None:
    def body(
        a: Node,
        *,
        axis: Shape | None = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        initial: float | None = None,
    ) -> Node:
        result = core(a, axis, keepdims, *([dtype] if dtype is not None else []))
        return result if initial is None else combine(result, number(initial)).astype(result.dtype)

    classic(f"_npi_{name}", f"_np_{name}", *aliases, doc=core.doc)(body)


_reduction("sum", reduction.sum_, registry["add"])
_reduction("prod", reduction.prod, registry["multiply"], "_np_product")
_reduction("max", reduction.max_, maximum, "_npi_amax", "_np_amax")
_reduction("min", reduction.min_, minimum, "_npi_amin", "_np_amin")


@classic("_np_reshape")
def reshape(a: Node, *, newshape: Shape, order: str = "C") -> Node:
    """The same elements in another shape. One size may be -1."""
    one_of("order", order, ("C",))
    return a.reshape(newshape)


@classic("_npi_transpose", "_np_transpose")
def transpose(a: Node, *, axes: Shape | None = None) -> Node:
    """The axes permuted; by default, reversed."""
    return shape.transpose(a, axes or None)


@classic("_npi_flip")
def flip(data: Node, *, axis: Shape | None = None) -> Node:
    """The elements in the opposite order along some axes; by default, all."""
    return arrangement.flip(data, axis)


@classic("_npi_full_like", ignores=("ctx",))
def full_like(a: Node, *, fill_value: float, dtype: DType | None = None) -> Node:
    """An array with the shape of a, filled with a number."""
    return creation.filled(fill_value, a.shape, dtype or a.dtype)


@classic("_npi_where_rscalar")
def where_else_number(condition: Node, y: Node, *, scalar: float = 0.0) -> Node:
    """y where the condition holds, and a number elsewhere."""
    return where(condition, y, number(scalar))


@classic("_npi_where_lscalar")
def where_number(condition: Node, x: Node, *, scalar: float = 0.0) -> Node:
    """A number where the condition holds, and x elsewhere."""
    return where(condition, number(scalar), x)


@classic("_npi_where_scalar2")
def where_numbers(condition: Node, *, x: float = 0.0, y: float = 0.0) -> Node:
    """One number where the condition holds, and another elsewhere."""
    return where(condition, x, y)


@classic("amp_cast", "_npi_amp_cast")
def amp_cast(data: Node, *, dtype: DType) -> Node:
    """Floats in another dtype. Any other array stays as it is."""
    return data.astype(dtype) if dtypes.is_float(data.dtype) else data


@classic("amp_multicast", "_npi_amp_multicast", outputs=lambda num_outputs: num_outputs)
def amp_multicast(*data: Node, num_outputs: int, cast_narrow: bool = False) -> Node | list[Node]:
    """The arrays of floats, all in the widest of their dtypes or in the narrowest."""
    if len(data) != num_outputs:
        raise ShapeError(f"{len(data)} inputs cannot give {num_outputs} outputs.")
    floats = [x.dtype for x in data if dtypes.is_float(x.dtype)] or [dtypes.FLOAT32]
    dtype = (
        min(floats, key=lambda d: d.itemsize)
        if cast_narrow
        else functools.reduce(dtypes.promote, floats)
    )
    results = [amp_cast.body(x, dtype=dtype) for x in data]
    return results if num_outputs > 1 else results[0]
