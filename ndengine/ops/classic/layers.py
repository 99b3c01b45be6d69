"""The dense layer, activations, dropout and softmax."""

from __future__ import annotations

import math
from typing import Any

from ndengine.errors import ShapeError
from ndengine.ir.op import Function, Node, call_by_name
from ndengine.ops.array.creation import filled, positions_along
from ndengine.ops.array.indexing import check_fits
from ndengine.ops.classic.table import classic, need_rank, one_of, signed
from ndengine.ops.elementwise import where
from ndengine.ops.families import normal_axis
from ndengine.ops.linalg import products
from ndengine.ops.nn import activation
from ndengine.ops.random import draws
from ndengine.ops.reduce.reduction import any_
from ndengine.storage import dtypes
from ndengine.storage.dtypes import INT64, DType
from ndengine.storage.spec import Shape, Spec


def _dense_shapes(data: Spec, num_hidden: int, flatten: bool) -> Any:
    assert products.fully_connected.fill is not None
    scope = {"x": data, "num_hidden": num_hidden, "flatten": flatten}
    return call_by_name(products.fully_connected.fill, scope)


@classic(
    "FullyConnected",
    "_npx_fully_connected",
    uses=lambda no_bias: ("data", "weight", "bias")[: 3 - no_bias],
    fill=_dense_shapes,
)
def fully_connected(
    data: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Node:
    """`data @ weight.T + bias`. With flatten, all axes of data after the first are its features."""
    return products.fully_connected.body(data, weight, bias, num_hidden=num_hidden, flatten=flatten)


@classic("Activation", "_npx_activation")
def activate(data: Node, *, act_type: str) -> Node:
    """An activation by name: relu, sigmoid, tanh, softrelu, softsign, log_sigmoid or mish."""
    return activation.activation.body(data, act_type=act_type)


@classic(
    "Dropout", "_npx_dropout", implies=lambda mode: {"train": True} if mode == "always" else {}
)
def dropout(
    seed: Node,
    data: Node,
    *,
    p: float = 0.5,
    mode: str = "training",
    axes: Shape = (),
    train: bool | None = None,
) -> Node:
    """Zero each element with probability p and scale up the rest: in "training", or "always"."""
    one_of("mode", mode, ("training", "always"))
    return draws.dropout.body(seed, data, p=p, axes=axes, train=train)


def _tempered(data: Node, temperature: float | None, dtype: DType | None = None) -> Node:
    data = data.astype(dtype or dtypes.to_float(data.dtype))
    if temperature in (None, 1):
        return data
    return data.astype(dtypes.widened(data.dtype)) / temperature  # 16 bits may not hold it


def _masked(core: Function, x: Node, mask: Node, axis: int) -> Node:
    """Softmax or its logarithm over the chosen elements. The rest have probability zero."""
    check_fits(mask.shape, x.shape)
    # A line that has nothing else gets zeros, since -inf throughout would give NaN.
    alive = any_(where(mask, x != -math.inf, False), axis, True)
    lowest = where(alive, filled(-math.inf, (), x.dtype), 0)
    nothing = 0 if core is activation.softmax else -math.inf
    return where(mask, core(where(mask, x, lowest), axis), nothing)


def _softmax(name: str, core: Function, doc: str, negated: bool = False) -> None:
    def body(
        data: Node,
        length: Node | None = None,
        *,
        axis: int = -1,
        temperature: float | None = None,
        dtype: DType | None = None,
        use_length: bool = False,
    ) -> Node:
        x, axis = (
            _tempered(-data if negated else data, temperature, dtype),
            normal_axis(axis, data.ndim),
        )
        dtype = dtype or dtypes.to_float(data.dtype)
        if length is None:
            return core(x, axis).astype(dtype)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if length.shape not in (before + after, before + after or (1,)):
            raise ShapeError(f"the lengths must have shape {before + after}, not {length.shape}.")
        limit = length.reshape((*before, 1, *after)).astype(INT64)
        return _masked(core, x, positions_along(x.shape, axis) < limit, axis).astype(dtype)

    if name == "softmax":
        classic(
            name,
            "_npx_softmax",
            doc=doc,
            uses=lambda use_length: ("data", "length")[: 1 + use_length],
        )(body)
    else:  # these have no `length`, so their second argument is the axis
        attrs = {"axis": -1, "temperature": ("float | None", None), "dtype": ("DType | None", None)}
        classic(name, f"_npx_{name}", doc=doc, ignores=("use_length",))(
            signed(body, ["data"], attrs)
        )


def _masked_softmax(name: str, core: Function) -> None:
    def body(
        data: Node,
        mask: Node,
        *,
        axis: int = -1,
        temperature: float | None = None,
        normalize: bool = True,
    ) -> Node:
        result = _masked(core, _tempered(data, temperature), mask, axis)
        return result.astype(dtypes.to_float(data.dtype))

    doc = f"`{name}` over the elements where the mask is true. The rest have probability zero."
    classic(f"masked_{name}", f"_npx_masked_{name}", doc=doc)(body)


_softmax(
    "softmax",
    activation.softmax,
    "exp(data / temperature), scaled to add up to one along an axis, or over its first `length`.",
)
_softmax("softmin", activation.softmax, "The softmax of -data.", negated=True)
_softmax("log_softmax", activation.log_softmax, "The logarithm of softmax.")
_masked_softmax("softmax", activation.softmax)
_masked_softmax("log_softmax", activation.log_softmax)


@classic("SoftmaxActivation")
def softmax_activation(data: Node, *, mode: str = "instance") -> Node:
    """Softmax along the last axis for each "instance", or along axis 1, the "channel"."""
    one_of("mode", mode, ("instance", "channel"))
    need_rank(data, 2, or_more=True)
    return activation.softmax(data, 1 if mode == "channel" else -1)
