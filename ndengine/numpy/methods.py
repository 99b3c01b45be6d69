"""The methods that need nothing of an array but that ops accept it, so symbols share them."""

from __future__ import annotations

from typing import Any

from ndengine.errors import DTypeError
from ndengine.frontend.calls import as_shape
from ndengine.imperative import invoke
from ndengine.numpy import creation, elementwise, manipulation, reductions, searching
from ndengine.ops.array import shape


class NumpyMethods:
    """NumPy's functions as methods."""

    __slots__ = ()

    all, any, sum, prod = reductions.all, reductions.any, reductions.sum, reductions.prod
    max, min, mean = reductions.max, reductions.min, reductions.mean
    std, var, ptp, trace = reductions.std, reductions.var, reductions.ptp, reductions.trace
    argmax, argmin = reductions.argmax, reductions.argmin
    cumsum, cumprod = reductions.cumsum, reductions.cumprod
    clip, dot, round = elementwise.clip, elementwise.dot, elementwise.round
    argsort, nonzero, take = searching.argsort, searching.nonzero, searching.take
    searchsorted, choose, put = searching.searchsorted, searching.choose, searching.put
    sort = searching.sort  # a symbol cannot change, so it gives a sorted copy; arrays override it
    diagonal, ravel, repeat = manipulation.diagonal, manipulation.ravel, manipulation.repeat
    squeeze, swapaxes, tile = manipulation.squeeze, manipulation.swapaxes, manipulation.tile
    broadcast_to, diag = manipulation.broadcast_to, creation.diag

    @property
    def T(self) -> Any:
        """A view with the axes reversed."""
        return invoke(shape.transpose, (self,), (None,))

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        return invoke(shape.swapaxes, (self,), (-1, -2))

    @property
    def real(self) -> Any:
        """A view of the real part."""
        return elementwise.real(self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        """A view of the imaginary part. That of a real array is read-only."""
        return elementwise.imag(self)

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        if self.dtype.kind != "c":
            raise DTypeError(f"imag: a {self.dtype} array has no imaginary part to set.")
        self.imag[...] = value

    def conjugate(self) -> Any:
        """The complex conjugate."""
        return elementwise.conjugate(self)

    conj = conjugate

    def reshape(self, *sizes: Any, order: str = "C", copy: bool | None = None) -> Any:
        """The same elements in another shape, given as one tuple or as several sizes."""
        sizes = as_shape(sizes[0] if len(sizes) == 1 else sizes)
        if order != "C" or copy is not None:
            return manipulation.reshape(self, sizes, order, copy=copy)
        return invoke(shape.reshape, (self,), (sizes,))

    def transpose(self, *axes: Any) -> Any:
        """A view with the axes permuted, given as one tuple or one by one; by default, reversed."""
        return manipulation.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        """A one-dimensional copy."""
        return creation.copy(manipulation.ravel(self, order))
