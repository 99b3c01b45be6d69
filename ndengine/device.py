"""Devices, under the module name that MXNet 2.0 gives them."""

from ndengine.errors import DeviceError
from ndengine.storage.device import Device, cpu, current_device, gpu, num_gpus

__all__ = ["Device", "cpu", "cpu_pinned", "current_device", "gpu", "gpu_memory_info", "num_gpus"]


def cpu_pinned(device_id: int = 0) -> Device:
    """A CPU device that MXNet uses to feed GPUs. Here it is ordinary memory."""
    return Device("cpu_pinned", device_id)


def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
    """The free and total bytes of a GPU. This version has none, so it is an error."""
    raise DeviceError(
        f"gpu_memory_info: there is no {gpu(device_id)}; this version uses CPUs only."
    )
