"""Containers and the dense layer."""

from __future__ import annotations

import math
from typing import Any

from ndengine import npx
from ndengine.gluon.block import Block, HybridBlock
from ndengine.gluon.parameter import Parameter


class Sequential(Block):
    """Blocks that run one after another."""

    def add(self, *blocks: Block) -> None:
        """Append blocks."""
        for block in blocks:
            self.register_child(block)

    def forward(self, x: Any) -> Any:
        for block in self._children.values():
            x = block(x)
        return x


class HybridSequential(Sequential, HybridBlock):
    """A `Sequential` that can be compiled as a whole."""


class Dense(HybridBlock):
    """`activation(x @ weight.T + bias)`."""

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        in_units: int = 0,
    ) -> None:
        super().__init__()
        self._units, self._activation, self._flatten = units, activation, flatten
        self.weight = Parameter("weight", shape=(units, in_units))
        self.bias = Parameter("bias", shape=(units,), init="zeros") if use_bias else None

    def forward(self, x: Any) -> Any:
        if self.weight._pending:
            self.weight.shape = (
                self._units,
                math.prod(x.shape[1:]) if self._flatten else x.shape[-1],
            )
            self.weight.finish_initialization()
        bias = self.bias and self.bias.data()
        return npx.fully_connected(
            x, self.weight.data(), bias, None, None, self._flatten, self._activation
        )
