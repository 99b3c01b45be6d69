"""Ways to choose the first values of a parameter."""

from __future__ import annotations

import math
from typing import Any

from ndengine import numpy as np
from ndengine.errors import ArgumentError


class Initializer:
    """Fills a parameter. A subclass defines `_init_weight(name, arr)`."""

    def __call__(self, name: str, arr: Any) -> None:
        self._init_weight(name, arr)

    def _init_weight(self, name: str, arr: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define `_init_weight`.")


class Constant(Initializer):
    """One value, or an array that broadcasts to the parameter."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _init_weight(self, name: str, arr: Any) -> None:
        arr[...] = self.value


class Uniform(Initializer):
    """Values spread evenly between -scale and scale."""

    def __init__(self, scale: float = 0.07) -> None:
        self.scale = scale

    def _init_weight(self, name: str, arr: Any) -> None:
        arr[...] = np.random.uniform(-self.scale, self.scale, arr.shape, device=arr.device)


class Xavier(Initializer):
    """Uniform values whose variance suits the layer's size (Glorot and Bengio, 2010)."""

    def _init_weight(self, name: str, arr: Any) -> None:
        fans = (arr.shape[0] + arr.shape[1]) * math.prod(arr.shape[2:])
        Uniform(math.sqrt(6 / fans))(name, arr)


def create(init: str | Initializer) -> Initializer:
    """The initializer with this name, or `init` itself if it is one."""
    if isinstance(init, Initializer):
        return init
    known = {"zeros": Constant(0), "ones": Constant(1), "uniform": Uniform(), "xavier": Xavier()}
    if init not in known:
        raise ArgumentError(f"there is no initializer called {init!r}; try one of {list(known)}.")
    return known[init]
