"""The dense layer, activations, dropout and softmax."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndengine.ops import activation, products, random
from ndengine.ops.classic.table import classic, one_of
from ndengine.ops.node import Node
from ndengine.ops.registry import call_by_name
from ndengine.ops.samples import Sample, floats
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
    samples=[Sample(floats(3, 4), floats(2, 4), num_hidden=2, no_bias=True, expect=np.inner)],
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


@classic(
    "Activation", "_npx_activation", samples=[Sample(floats(3), act_type="tanh", expect=np.tanh)]
)
def activate(data: Node, *, act_type: str) -> Node:
    """An activation by name: relu, sigmoid, tanh, softrelu, softsign, log_sigmoid or mish."""
    return activation.activation.body(data, act_type=act_type)


@classic(
    "Dropout",
    "_npx_dropout",
    implies=lambda mode: {"train": True} if mode == "always" else {},
    samples=[Sample(floats(9), train=True)],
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
    return random.dropout.body(seed, data, p=p, axes=axes, train=train)
