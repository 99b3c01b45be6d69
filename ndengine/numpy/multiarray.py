"""`ndarray`: the array class that follows NumPy. Its functions' methods are in `methods`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy

from ndengine.frontend import plain_indexing
from ndengine.frontend.array import Array, shown
from ndengine.frontend.calls import as_shape
from ndengine.frontend.indexing import get_item
from ndengine.frontend.operators import binary_operator
from ndengine.imperative import invoke
from ndengine.ir.op import Op
from ndengine.ops import elementwise
from ndengine.ops.array import creation
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device, cpu


def _equality(op: Op) -> Callable[[Any, Any], Any]:
    compare = binary_operator(op)

    def method(self: Any, other: Any) -> Any:
        # Libraries ask whether an argument == "auto", or is `in` a list that holds None.
        return NotImplemented if other is None or type(other) is str else compare(self, other)

    return method


def _get_item(x: Any, key: Any) -> Any:
    """One element is a copy, as NumPy's scalars are; so `a[0], a[1] = a[1], a[0]` swaps."""
    part = get_item(x, key)
    if part.ndim or key is ... or (type(key) is tuple and any(k is ... for k in key)):
        return part
    return invoke(elementwise.copy, (part,))


class ndarray(Array):
    """An n-dimensional array with NumPy's behaviour. Make one with `np.array`, `np.zeros`..."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __new__(cls, shape: Any, dtype: Any = None, device: Device | None = None) -> Self:
        """An array whose values are yet to be set, as from `np.empty`."""
        attrs = as_shape(shape), dtypes.as_dtype(dtype), choose_device(device)
        return invoke(creation.full, (0,), attrs, cls)

    __eq__, __ne__ = _equality(elementwise.equal), _equality(elementwise.not_equal)
    __lt__, __le__ = binary_operator(elementwise.less), binary_operator(elementwise.less_equal)
    __gt__ = binary_operator(elementwise.greater)
    __ge__ = binary_operator(elementwise.greater_equal)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    __getitem__ = plain_indexing.getter(_get_item, like_numpy=True)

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

    def tobytes(self) -> bytes:
        """The elements' bytes, row by row."""
        return self.asnumpy().tobytes()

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
