"""`Spec`: everything about an array except its values.

Equal specs are the same object. That is what makes dispatch fast: an op finds its plan by hashing
its operands' specs by identity.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import numpy as np

from ndengine.errors import ShapeError
from ndengine.storage.device import Device
from ndengine.storage.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, DType
from ndengine.storage.pool import Array

Shape = tuple[int, ...]
MAX_NDIM = 64

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()


def dense_strides(shape: Shape) -> Shape:
    """The strides of a C-contiguous array, in elements, with 0 on axes that never move."""
    if 0 in shape:
        return (0,) * len(shape)
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step if size > 1 else 0)
        step *= size
    return tuple(reversed(strides))


class Spec:
    """Shape, dtype, strides (in elements), device and storage type.

    `weak` marks a Python scalar, which adapts to the dtype of the arrays it meets. A `device` of
    `None` marks a value that can be made wherever it is needed, such as a constant.
    """

    __slots__ = (
        "__weakref__", "contiguous", "device", "dtype", "nbytes", "ndim", "shape", "size",
        "strides", "stype", "weak",
    )  # fmt: skip
    shape: Shape
    dtype: DType
    device: Device | None
    strides: Shape
    stype: str
    weak: bool
    contiguous: bool
    ndim: int
    size: int
    nbytes: int

    def __new__(
        cls,
        shape: Shape,
        dtype: DType,
        device: Device | None = None,
        strides: Shape | None = None,
        stype: str = "default",
        weak: bool = False,
    ) -> Spec:
        if strides is not None:
            strides = tuple(
                step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)
            )
            if 0 in shape or strides == dense_strides(shape):
                strides = None
        key = shape, dtype, device, strides, stype, weak
        spec = _interned.get(key)
        if spec is None:
            shape = tuple(map(int, shape))
            if len(shape) > MAX_NDIM or min(shape, default=0) < 0:
                raise ShapeError(f"a shape has up to {MAX_NDIM} sizes, none negative; got {shape}.")
            spec = super().__new__(cls)
            spec.shape, spec.dtype, spec.device = shape, dtype, device
            spec.stype, spec.weak, spec.contiguous = stype, weak, strides is None
            spec.strides = dense_strides(shape) if strides is None else strides
            spec.ndim, spec.size = len(shape), math.prod(shape)
            spec.nbytes = spec.size * dtype.itemsize
            spec = _interned.setdefault(key, spec)
        return spec

    @staticmethod
    def of(array: Array, device: Device | None) -> Spec:
        """Describe a NumPy array."""
        if array.flags.c_contiguous:
            return Spec(array.shape, array.dtype, device)
        strides = tuple(step // array.itemsize for step in array.strides)
        return Spec(array.shape, array.dtype, device, strides)

    def dense(self) -> Spec:
        """The spec of a C-contiguous copy."""
        return (
            self
            if self.contiguous and self.stype == "default"
            else Spec(self.shape, self.dtype, self.device)
        )

    def copied(self) -> Spec:
        """The spec of a copy with the same storage type."""
        return Spec(self.shape, self.dtype, self.device, stype=self.stype)

    def on(self, device: Device | None) -> Spec:
        """The same layout on another device."""
        if device is self.device:
            return self
        return Spec(self.shape, self.dtype, device, self.strides, self.stype, self.weak)

    @property
    def overlapping(self) -> bool:
        """Whether several elements share an address, as after broadcasting."""
        pairs = zip(self.shape, self.strides, strict=True)
        return not self.contiguous and any(size > 1 and not step for size, step in pairs)

    def phantom(self) -> Array:
        """A NumPy array with this layout and no memory behind it. Never read it."""
        strides = [step * self.dtype.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.dtype, self.device, self.strides, self.stype, self.weak)

    def __repr__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        if not self.contiguous:
            text += f" strides {self.strides}"
        return text if self.stype == "default" else f"{text} {self.stype}"


#: The specs of Python scalars, by type.
SCALARS: dict[type, Spec] = {
    kind: Spec((), dtype, weak=True)
    for kind, dtype in ((bool, BOOL), (int, INT64), (float, FLOAT64), (complex, COMPLEX128))
}


#: `Spec(shape, dtype, device)` for arrays that no plan describes. It keeps the latest specs alive.
recent_spec = functools.lru_cache(maxsize=256)(Spec)
