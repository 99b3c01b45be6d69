"""Saving `np` arrays as MXNet does, to exactly the name that is given."""

from __future__ import annotations

from typing import Any

from ndengine.formats import arrays
from ndengine.formats.arrays import File


def save(file: File, arr: Any) -> None:
    """Write one dense array as npy. Anything else goes in MXNet's list format, as in MXNet 1."""
    single = hasattr(arr, "shape") and getattr(arr, "stype", "default") == "default"
    arrays.save(
        "save", file, arr, "npy" if single else "list", numpy_shapes=True, with_devices=True
    )


def savez(file: File, /, *args: Any, **kwds: Any) -> None:
    """Write dense and sparse arrays as npz. Those without names are "arr_0", "arr_1" and so on."""
    arrays.save("savez", file, arrays.numbered(args, kwds), "npz")
