"""`ndarray`: the array class that follows NumPy."""

from __future__ import annotations

import numpy

from ndengine.frontend.array import Array
from ndengine.imperative import binary_operator
from ndengine.numpy import searching
from ndengine.numpy.methods import NumpyMethods
from ndengine.ops import elementwise
from ndengine.storage import dtypes
from ndengine.storage.device import cpu


class ndarray(NumpyMethods, Array):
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

    sort = searching.sort

    def as_np_ndarray(self) -> ndarray:
        """This array."""
        return self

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
