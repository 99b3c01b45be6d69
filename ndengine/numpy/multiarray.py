"""`ndarray`: the array class that follows NumPy."""

from __future__ import annotations

from typing import Any

import numpy

from ndengine.frontend.array import Array
from ndengine.frontend.calls import as_shape, require_default
from ndengine.imperative import binary_operator, invoke
from ndengine.ops import elementwise, shape
from ndengine.storage import dtypes
from ndengine.storage.device import cpu


class ndarray(Array):
    """An n-dimensional array with NumPy's behaviour. Make one with `np.array`, `np.zeros`..."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    __eq__ = binary_operator(elementwise.equal)
    __ne__ = binary_operator(elementwise.not_equal)
    __lt__, __le__ = binary_operator(elementwise.less), binary_operator(elementwise.less_equal)
    __gt__, __ge__ = (
        binary_operator(elementwise.greater),
        binary_operator(elementwise.greater_equal),
    )

    @property
    def T(self) -> ndarray:
        """A view with the axes reversed."""
        return invoke(shape.transpose, (self,), (None,))

    @property
    def mT(self) -> ndarray:
        """A view with the last two axes swapped."""
        return invoke(shape.swapaxes, (self,), (-1, -2))

    def reshape(self, *sizes: Any, order: str = "C") -> ndarray:
        """The same elements in another shape, given as one tuple or as several sizes."""
        if order != "C":
            require_default("reshape", order=(order, "C"))
        return invoke(shape.reshape, (self,), (as_shape(sizes[0] if len(sizes) == 1 else sizes),))

    def transpose(self, *axes: Any) -> ndarray:
        """A view with the axes permuted, given as one tuple or one by one; by default, reversed."""
        order = axes[0] if len(axes) == 1 else axes or None
        return invoke(shape.transpose, (self,), (None if order is None else as_shape(order),))

    def flatten(self) -> ndarray:
        """A one-dimensional copy."""
        return self.reshape(-1 if self.size else 0).copy()

    def __str__(self) -> str:
        return str(self.asnumpy()) + self._place()

    def __repr__(self) -> str:
        values = self.asnumpy()
        text = numpy.array2string(values, separator=", ", prefix="array(")
        if not self.size and self.shape != (0,):
            text += f", shape={self.shape}"
        if self.dtype not in (dtypes.default_float(), dtypes.BOOL):
            text += f", dtype={self.dtype}"
        return f"array({text}{'' if self.device is cpu() else f', device={self.device}'})"

    def _place(self) -> str:
        return "" if self.device is cpu() else f" @{self.device}"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.size == 1 else format(str(self), spec)
