"""What the Array API standard asks a namespace to say about itself."""

from __future__ import annotations

from typing import Any

from ndengine.numpy.datatypes import isdtype, result_type
from ndengine.storage import dtypes
from ndengine.storage.device import Device, cpu, current_device, gpu, num_gpus
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import MAX_NDIM

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DTYPES = (dtypes.BOOL, *dtypes.INTEGERS, dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEXES)


class Info:
    """The capabilities, devices and dtypes of `np`. They are the same on every device."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_NDIM}

    def default_device(self) -> Device:
        """Where this thread creates arrays."""
        return current_device()

    def devices(self) -> tuple[Device, ...]:
        """The first CPU device, and each GPU. `cpu(1)` and so on name the same processor."""
        return cpu(), *map(gpu, range(num_gpus()))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        """The dtypes that `asarray` gives to Python numbers, and that of positions."""
        return {
            "real floating": result_type(1.0),
            "complex floating": result_type(1j),
            "integral": result_type(1),
            "indexing": result_type(1),
        }

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name: all, or those of a kind as in `isdtype`."""
        chosen = (dtype for dtype in _DTYPES if kind is None or isdtype(dtype, kind))
        return {dtype.name: dtype for dtype in sorted(chosen, key=lambda dtype: dtype.num)}
