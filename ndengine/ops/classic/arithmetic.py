"""Elementwise operators."""

from __future__ import annotations

import operator
from typing import Any

from ndengine.errors import ShapeError
from ndengine.ops.classic.table import classic
from ndengine.ops.node import Node
from ndengine.ops.samples import Sample, floats, uniform


def _binary(function: Any, broadcasting: str, strict: str, scalar: str) -> None:
    def broadcast(lhs: Node, rhs: Node) -> Node:
        return function(lhs, rhs)

    def same_shape(lhs: Node, rhs: Node) -> Node:
        if lhs.shape != rhs.shape:
            raise ShapeError(f"the shapes {lhs.shape} and {rhs.shape} differ.")
        return function(lhs, rhs)

    def with_scalar(data: Node, *, scalar: float = 1.0, is_int: bool = True) -> Node:
        return function(data, int(scalar) if is_int and scalar.is_integer() else scalar)

    pair = [Sample(floats(3), uniform(1, 2, 3), expect=function)]
    one = [Sample(floats(3), scalar=2.0, expect=lambda x: function(x, 2))]
    classic(broadcasting, doc=function.__doc__, samples=pair)(broadcast)
    classic(strict, doc=function.__doc__, samples=pair)(same_shape)
    classic(scalar, doc=function.__doc__, samples=one)(with_scalar)


_binary(operator.add, "broadcast_add", "elemwise_add", "_plus_scalar")
_binary(operator.sub, "broadcast_sub", "elemwise_sub", "_minus_scalar")
_binary(operator.mul, "broadcast_mul", "elemwise_mul", "_mul_scalar")
_binary(operator.truediv, "broadcast_div", "elemwise_div", "_div_scalar")
