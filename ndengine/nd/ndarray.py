"""`NDArray`: the array class with MXNet's classic conventions."""

from __future__ import annotations

from ndengine.frontend.array import Array


class NDArray(Array):
    """An n-dimensional array with MXNet's classic behaviour. Make one with `nd.array`..."""

    __slots__ = ()

    def __repr__(self) -> str:
        sizes = "x".join(map(str, self.shape))
        return f"\n{self.asnumpy()}\n<NDArray {sizes} @{self.device}>"
