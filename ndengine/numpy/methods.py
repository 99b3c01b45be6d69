"""The methods of `ndarray` that call the functions of `np`, which in turn make `ndarray`s."""

from __future__ import annotations

import sys
from typing import Any

import numpy

from ndengine.core.view_history import is_watched
from ndengine.errors import ArgumentError, DTypeError
from ndengine.frontend.array import Array
from ndengine.frontend.calls import as_shape
from ndengine.frontend.operators import PYTHON_NUMBERS
from ndengine.imperative import invoke
from ndengine.numpy import (
    creation,
    elementwise,
    interop,
    manipulation,
    reductions,
    searching,
    standard,
)
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.array import shape
from ndengine.storage import dtypes

_REFLECTED = {
    numpy.add: "__radd__", numpy.subtract: "__rsub__", numpy.multiply: "__rmul__",
    numpy.divide: "__rtruediv__",
}  # fmt: skip


class NumpyMethods:
    """The methods that need nothing of an array but that ops accept it, so symbols share them."""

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


def _one_axis(name: str, axis: int | None) -> int:
    if axis is None:
        raise DTypeError(f"{name}: in place, it needs an axis. `np.{name}` takes axis=None.")
    return axis


class _ArrayMethods:
    """Those that only an array has."""

    def astype(
        self: Any,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        """The values in another dtype. Without `copy`, an array that has it is returned as is."""
        creation.check_order("astype", order)
        if casting != "unsafe" and not numpy.can_cast(self.dtype, dtypes.as_dtype(dtype), casting):
            raise DTypeError(f"astype: the rule {casting!r} forbids {self.dtype} to {dtype}.")
        return Array.astype(self, dtype, copy)

    def copy(self: Any, order: str = "C") -> Any:
        """The same values in new memory."""
        creation.check_order("copy", order)
        return Array.copy(self)

    def fill(self: Any, value: Any) -> None:
        """Set every element to one value."""
        self[...] = value

    def sort(
        self: Any,
        axis: int = -1,
        kind: str | None = None,
        order: None = None,
        *,
        stable: bool | None = None,
        descending: bool = False,
    ) -> None:
        """Sort each line along an axis, in place. `np.sort` gives a sorted copy."""
        axis = _one_axis("sort", axis)
        if not isinstance(kind, str | None):  # MXNet has `descending` here
            raise DTypeError(f"sort: kind must be a name, not {kind!r}. Pass `descending` by name.")
        source = self.copy() if is_watched((self,)) else self  # the gradient needs the old order
        self[...] = searching.sort(source, axis, descending, order=order)

    def partition(
        self: Any, kth: Any, axis: int = -1, kind: str = "introselect", order: None = None
    ) -> None:
        """`np.partition`, in place."""
        self[...] = searching.partition(self, kth, _one_axis("partition", axis), kind, order)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in standard.VERSIONS:
            raise ArgumentError(
                f"__array_namespace__: the versions are {standard.VERSIONS}, not {api_version!r}."
            )
        return sys.modules["ndengine.numpy"]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # This is how `numpy.float64(2) * x` arrives.
        if type(inputs[0]) in PYTHON_NUMBERS and method == "__call__" and not kwargs:
            if reflected := _REFLECTED.get(ufunc):
                return getattr(self, reflected)(inputs[0])
        return interop.array_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return interop.array_function(func, types, args, kwargs)


for _name, _method in (vars(NumpyMethods) | vars(_ArrayMethods)).items():
    if callable(_method) or isinstance(_method, property):
        setattr(ndarray, _name, _method)
