"""Devices, and the per-thread default that `with device:` sets."""

from __future__ import annotations

import operator
import threading
from typing import ClassVar

from ndengine.errors import DeviceError
from ndengine.storage import pool

_TYPE_IDS = {"cpu": 1, "gpu": 2, "cpu_pinned": 3, "cpu_shared": 5}


class Device:
    """Where an array lives. `cpu(0)`, `cpu(1)`... share memory but are distinct devices.

    There is one object for each device, so `is` compares them. `with device:` makes it the default.
    """

    __slots__ = ("device_id", "device_type")
    _known: ClassVar[dict[tuple[str, int], Device]] = {}
    device_type: str
    device_id: int

    def __new__(cls, device_type: str | Device, device_id: int = 0) -> Device:
        if isinstance(device_type, Device):
            return device_type
        key = device_type, operator.index(device_id)
        if key not in cls._known:
            if device_type not in _TYPE_IDS or device_id < 0:
                raise DeviceError(f"Device: there is no device {device_type!r} {device_id}.")
            device = super().__new__(cls)
            device.device_type, device.device_id = key
            cls._known.setdefault(key, device)
        return cls._known[key]

    @property
    def device_typeid(self) -> int:
        """The number that MXNet's files use for this kind of device."""
        return _TYPE_IDS[self.device_type]

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __reduce__(self) -> tuple[type[Device], tuple[str, int]]:
        return Device, (self.device_type, self.device_id)

    def __enter__(self) -> Device:
        _default.outer += (_default.device,)
        _default.device = self
        return self

    def __exit__(self, *exception: object) -> None:
        _default.device, _default.outer = _default.outer[-1], _default.outer[:-1]

    def require(self) -> None:
        """Raise unless arrays can be placed here."""
        if self.device_type == "gpu":
            raise DeviceError(f"cannot use {self}: this version of ndengine runs on CPUs only.")

    def empty_cache(self) -> None:
        """Give the memory that the pool holds for reuse back to the system."""
        pool.release()


class _Default(threading.local):
    device = Device("cpu")
    outer: tuple[Device, ...] = ()


_default = _Default()


def cpu(device_id: int = 0) -> Device:
    """A CPU device."""
    return Device("cpu", device_id)


def gpu(device_id: int = 0) -> Device:
    """Name a GPU. Placing an array on it is an error in this version."""
    return Device("gpu", device_id)


def num_gpus() -> int:
    """How many GPUs ndengine can use, which is none in this version."""
    return 0


def current_device() -> Device:
    """The device on which this thread creates arrays by default."""
    return _default.device


def choose_device(device: Device | None, ctx: Device | None = None) -> Device:
    """Resolve a `device=` argument and its older spelling `ctx=`."""
    chosen = device or ctx or _default.device
    if not isinstance(chosen, Device):
        raise DeviceError(f"expected a device such as mx.cpu(0), got {chosen!r}.")
    return chosen
