"""`ndarray`: the array class that follows NumPy."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Self

import numpy

from ndengine.core.view_history import is_watched
from ndengine.errors import ArgumentError, DTypeError
from ndengine.frontend.array import Array, shown
from ndengine.frontend.indexing import get_item
from ndengine.imperative import binary_operator, invoke
from ndengine.ir.op import Op
from ndengine.numpy import creation, interop, searching, standard
from ndengine.numpy.methods import NumpyMethods
from ndengine.ops import elementwise
from ndengine.storage import dtypes
from ndengine.storage.device import cpu


def _equality(op: Op) -> Callable[[Any, Any], Any]:
    compare = binary_operator(op)

    def method(self: Any, other: Any) -> Any:
        # Libraries ask whether an argument == "auto", or is `in` a list that holds None.
        return NotImplemented if other is None or type(other) is str else compare(self, other)

    return method


def _one_axis(name: str, axis: int | None) -> int:
    if axis is None:
        raise DTypeError(f"{name}: in place, it needs an axis. `np.{name}` takes axis=None.")
    return axis


class ndarray(NumpyMethods, Array):
    """An n-dimensional array with NumPy's behaviour. Make one with `np.array`, `np.zeros`..."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    __eq__, __ne__ = _equality(elementwise.equal), _equality(elementwise.not_equal)
    __lt__, __le__ = binary_operator(elementwise.less), binary_operator(elementwise.less_equal)
    __gt__ = binary_operator(elementwise.greater)
    __ge__ = binary_operator(elementwise.greater_equal)

    def __getitem__(self, key: Any) -> Any:
        """One element is a copy, as NumPy's scalars are; so `a[0], a[1] = a[1], a[0]` swaps."""
        part = get_item(self, key)
        if part._spec.ndim or key is ... or (type(key) is tuple and any(k is ... for k in key)):
            return part
        return invoke(elementwise.copy, (part,))

    def __contains__(self, value: Any) -> bool:
        return (found := self == value) is not False and bool(found.any())

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return other // self, other % self

    def __round__(self, ndigits: int | None = None) -> Any:
        """With no digits, one element rounds to an int, as a NumPy scalar does."""
        return round(self.item()) if ndigits is None and not self.ndim else self.round(ndigits or 0)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all elements."""
        return self._spec.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes between neighbours along each axis; 0 along an axis of size one."""
        return tuple(step * self.itemsize for step in self._spec.strides)

    def astype(  # type: ignore[override]
        self,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Self:
        """The values in another dtype. Without `copy`, an array that has it is returned as is."""
        creation.check_order("astype", order)
        if casting != "unsafe" and not numpy.can_cast(self.dtype, dtypes.as_dtype(dtype), casting):
            raise DTypeError(f"astype: the rule {casting!r} forbids {self.dtype} to {dtype}.")
        return Array.astype(self, dtype, copy)

    def copy(self, order: str = "C") -> Self:
        """The same values in new memory."""
        creation.check_order("copy", order)
        return Array.copy(self)

    def fill(self, value: Any) -> None:
        """Set every element to one value."""
        self[...] = value

    def sort(  # type: ignore[override]
        self,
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
        self, kth: Any, axis: int = -1, kind: str = "introselect", order: None = None
    ) -> None:
        """`np.partition`, in place."""
        self[...] = searching.partition(self, kth, _one_axis("partition", axis), kind, order)

    def tobytes(self) -> bytes:
        """The elements' bytes, row by row."""
        return self.asnumpy().tobytes()

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in standard.VERSIONS:
            raise ArgumentError(
                f"__array_namespace__: the versions are {standard.VERSIONS}, not {api_version!r}."
            )
        return sys.modules["ndengine.numpy"]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return interop.array_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return interop.array_function(func, types, args, kwargs)

    @shown
    def __str__(self) -> str:
        return str(self.asnumpy()) + ("" if self.device is cpu() else f" @{self.device}")

    @shown
    def __repr__(self) -> str:
        text = numpy.array2string(self.asnumpy(), separator=", ", prefix="array(")
        if not self.size and self.shape != (0,):
            text += f", shape={self.shape}"
        if self.dtype not in (dtypes.default_float(), dtypes.BOOL):
            text += f", dtype={self.dtype}"
        return f"array({text}{'' if self.device is cpu() else f', device={self.device}'})"


Array.modern = ndarray
