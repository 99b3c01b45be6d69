"""`Spec`, everything about an array except its values, and `Kind`, that without the layout.

Equal specs are the same object, and so are equal kinds. An op finds its plans by hashing its
operands' kinds by identity. The sizes and strides of a spec may be `Dim`s.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.errors import ShapeError
from ndengine.storage import dims
from ndengine.storage.device import Device
from ndengine.storage.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, DType
from ndengine.storage.pool import Array

Shape = tuple[int, ...]
MAX_NDIM = 64

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()
_kinds: dict[tuple[Any, ...], Kind] = {}
#: How many specs of buffers each kind keeps at hand.
_RECENT = 512


def moves(size: int) -> bool:
    """Whether an axis of some size may have a second element."""
    return size > 1 if type(size) is int else dims.varies(size) or size > 1


def dense_strides(shape: Shape) -> Shape:
    """The strides of a C-contiguous array, in elements, with 0 on axes that never move."""
    if 0 in shape:
        return (0,) * len(shape)
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step if moves(size) else 0)
        step *= size
    return tuple(reversed(strides))


def _plain(sizes: tuple[Any, ...], *, least: int) -> tuple[Any, ...]:
    """Some sizes, with an int for each that cannot vary. Those under `least` are pinned."""
    return tuple(
        n if type(n) is dims.Dim and dims.varies(n) and n >= least else int(n) for n in sizes
    )


class Kind:
    """A dtype, a device and a storage type. For `weak` and a `device` of None, see `Spec`."""

    __slots__ = ("_recent", "device", "dtype", "kind", "stype", "weak")
    dtype: DType
    device: Device | None
    stype: str
    weak: bool
    #: Itself, so that it can stand where only a spec's kind is asked for.
    kind: Kind
    _recent: dict[Any, Spec]

    def __new__(cls, dtype: DType, device: Device | None, stype: str, weak: bool) -> Kind:
        if (kind := _kinds.get(key := (dtype, device, stype, weak))) is None:
            kind = super().__new__(cls)
            kind.dtype, kind.device, kind.stype, kind.weak = key
            kind.kind, kind._recent = kind, {}
            kind = _kinds.setdefault(key, kind)
        return kind

    def spec_of(self, buffer: Any) -> Spec:
        """The spec of a buffer of this kind, or of a Python number."""
        if self.weak:
            return SCALARS[type(buffer)]
        dense = self.stype == "default"
        spec = self._recent.get(key := (buffer.shape, dense and buffer.strides))
        if spec is None:
            if len(self._recent) >= _RECENT:
                self._recent.clear()
            sparse = None if dense else Spec(key[0], self.dtype, self.device, stype=self.stype)
            spec = self._recent[key] = sparse or Spec.of(buffer, self.device)
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        return Kind, (self.dtype, self.device, self.stype, self.weak)

    def __repr__(self) -> str:
        return f"{'weak ' if self.weak else ''}{self.stype} {self.dtype} on {self.device}"


class Spec:
    """Shape, dtype, strides (in elements), device and storage type.

    `weak` marks a Python scalar, which adapts to the dtype of the arrays it meets. A `device` of
    `None` marks a value that can be made wherever it is needed, such as a constant.
    """

    __slots__ = (
        "__weakref__", "_phantom", "contiguous", "device", "dtype", "kind", "nbytes", "ndim",
        "shape", "size", "strides", "stype", "weak",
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
    kind: Kind

    def __new__(
        cls,
        shape: Shape,
        dtype: DType,
        device: Device | None = None,
        strides: Shape | None = None,
        stype: str = "default",
        weak: bool = False,
    ) -> Spec:
        tracker, interned = dims.thread.tracker, _interned
        if tracker:
            shape = _plain(shape, least=2)
        if strides is not None:
            pairs = zip(shape, strides, strict=True)
            strides = tuple(step if size > 1 else 0 for size, step in pairs)
            if 0 in shape or (dims.are_equal if tracker else operator.eq)(
                strides, dense_strides(shape)
            ):
                strides = None
            elif tracker:
                strides = tuple(n if dims.varies(n) else int(n) for n in strides)
        key: Any = shape, dtype, device, strides, stype, weak
        if tracker and dims.varies(*shape, *(strides or ())):
            sizes: Any = (*shape, None, *(strides or ()))
            key = *((n.serial,) if type(n) is dims.Dim else n for n in sizes), *key[1:3], *key[4:]
            interned = tracker.memo  # type: ignore[assignment]
        spec = interned.get(key)
        if spec is None:
            shape = tuple(shape if tracker else map(int, shape))
            if len(shape) > MAX_NDIM or any(size < 0 for size in shape):
                raise ShapeError(f"a shape has up to {MAX_NDIM} sizes, none negative; got {shape}.")
            spec = super().__new__(cls)
            spec.shape, spec.dtype, spec.device = shape, dtype, device
            spec.stype, spec.weak, spec.contiguous = stype, weak, strides is None
            spec.strides = dense_strides(shape) if strides is None else strides
            spec.ndim, spec.size = len(shape), math.prod(shape)
            spec.nbytes, spec.kind = spec.size * dtype.itemsize, Kind(dtype, device, stype, weak)
            spec = interned.setdefault(key, spec)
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

    def mapped(self, function: Callable[[Any], Any]) -> Spec:
        """The spec with a function applied to each `Dim` in it."""
        shape, strides = dims.mapped((self.shape, self.strides), function)
        same = shape is self.shape and strides is self.strides
        return (
            self if same else Spec(shape, self.dtype, self.device, strides, self.stype, self.weak)
        )

    @property
    def overlapping(self) -> bool:
        """Whether several elements share an address, as after broadcasting."""
        pairs = zip(self.shape, self.strides, strict=True)
        return not self.contiguous and any(size > 1 and not step for size, step in pairs)

    def phantom(self) -> Array:
        """A NumPy array with this layout and no memory behind it. Never read it."""
        if (array := getattr(self, "_phantom", None)) is None:
            strides = [step * self.dtype.itemsize for step in self.strides]
            array = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, strides)
            self._phantom = array
        return array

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
SCALAR_KINDS = {kind: spec.kind for kind, spec in SCALARS.items()}


#: `Spec(shape, dtype, device)` for arrays that no plan describes. It keeps the latest specs alive.
recent_spec = functools.lru_cache(maxsize=256)(Spec)
