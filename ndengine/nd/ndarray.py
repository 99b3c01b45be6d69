"""`NDArray`: the array class with MXNet's classic conventions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ndengine.frontend.array import Array, shown
from ndengine.frontend.calls import as_shape
from ndengine.frontend.classic import operator_function
from ndengine.frontend.operators import binary_operator
from ndengine.imperative import invoke, invoke_into
from ndengine.ir.op import Function
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.array import shape as shape_ops
from ndengine.ops.classic import METHODS, TABLE
from ndengine.ops.classic.shapes import reshaped_view

_divide = TABLE["broadcast_div"]


def _equality(name: str) -> Function:
    compare = binary_operator(TABLE[name])
    return lambda self, other: NotImplemented if other is None else compare(self, other)


class NDArray(Array):
    """An n-dimensional array with MXNet's classic behaviour. Make one with `nd.array`...

    Comparisons give 1 and 0 in the operands' dtype, and a single number has shape (1,). Most
    functions of `nd` are methods too.
    """

    __slots__ = ()
    __hash__ = object.__hash__

    __eq__, __ne__ = _equality("broadcast_equal"), _equality("broadcast_not_equal")
    __lt__ = binary_operator(TABLE["broadcast_lesser"])
    __le__ = binary_operator(TABLE["broadcast_lesser_equal"])
    __gt__ = binary_operator(TABLE["broadcast_greater"])
    __ge__ = binary_operator(TABLE["broadcast_greater_equal"])
    __truediv__, __rtruediv__ = binary_operator(_divide), binary_operator(_divide, swap=True)

    def __itruediv__(self, other: Any) -> NDArray:
        return invoke_into(_divide, (self, other), (), self)

    def __getitem__(self, key: Any) -> NDArray:
        """A view if the part is contiguous, and otherwise a copy."""
        part = Array.__getitem__(self, key)
        if not part.ndim:
            return invoke(shape_ops.reshape, (part,), ((1,),))
        return part if part._spec.contiguous else part.copy()

    def __bool__(self) -> bool:
        return self.size > 0 and super().__bool__()

    @shown
    def __repr__(self) -> str:
        sizes = "x".join(map(str, self.shape))
        return f"\n{self.asnumpy()}\n<NDArray {sizes} @{self.device}>"

    @property
    def T(self) -> NDArray:
        """A copy with the axes reversed. A vector is its own transpose."""
        return self.transpose() if self.ndim > 1 else self

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view in another shape, given as a tuple or size by size. See `nd.reshape` for codes."""
        new = as_shape(sizes[0] if len(sizes) == 1 else sizes or shape)
        return invoke(reshaped_view, (self,), (new, reverse))

    def flatten(self, inplace: bool = False) -> NDArray:
        """A matrix with one row for each entry of the first axis; with inplace, a view."""
        return self.reshape(0, -1) if inplace else invoke(TABLE["Flatten"], (self,))

    def expand_dims(self, axis: int, inplace: bool = False) -> NDArray:
        """The array with a new axis of size one; with inplace, a view."""
        return invoke(shape_ops.expand_dims if inplace else TABLE["expand_dims"], (self,), (axis,))

    def squeeze(self, axis: Any = None, inplace: bool = False) -> NDArray:
        """The array without some axes of size one, by default all; with inplace, a view."""
        view = invoke(shape_ops.squeeze, (self,), (axis,))
        view = view if view.ndim else view.reshape(1)
        return view if inplace else view.copy()

    def split_v2(self, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
        """Cut an axis into a number of equal parts, or at some positions."""
        if isinstance(indices_or_sections, int):
            return invoke(TABLE["split"], (self,), (indices_or_sections, axis, squeeze_axis))
        starts = (0, *as_shape(indices_or_sections))
        return invoke(TABLE["_split_v2"], (self,), (starts, axis, squeeze_axis, 0))

    def slice_assign(self, rhs: Any, begin: Any, end: Any, step: Any) -> NDArray:
        """Write an array or a number to a slice of each of the first axes. Returns this array."""
        self[tuple(map(slice, begin, end, step))] = rhs
        return self

    slice_assign_scalar = slice_assign

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


Array.classic = NDArray
for _name in METHODS:
    if _name not in vars(NDArray):
        setattr(NDArray, _name, operator_function(_name, NDArray))
    # Loaders and parameters may hand `np` arrays to a program that was written for `nd` ones.
    if not hasattr(ndarray, _name):
        setattr(ndarray, _name, getattr(NDArray, _name))
