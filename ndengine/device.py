"""Devices, and waiting for them. MXNet 1 calls this module `context`."""

from ndengine import engine
from ndengine.storage.device import Device, cpu, current_device, gpu, num_gpus
from ndengine.storage.gpu import synchronize_all

#: MXNet 1's names.
Context, current_context = Device, current_device

__all__ = [
    "Context", "Device", "cpu", "cpu_pinned", "current_context", "current_device", "gpu",
    "gpu_memory_info", "num_gpus",
]  # fmt: skip


def cpu_pinned(device_id: int = 0) -> Device:
    """A CPU device whose memory GPUs copy without staging. With no GPU, it is ordinary memory."""
    return Device("cpu_pinned", device_id)


def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
    """The free and total bytes of a GPU."""
    return gpu(device_id).gpu.memory_info()


def waitall() -> None:
    """Wait for all work on every device, and raise the first failure that no wait has raised."""
    engine.wait_for_all()
    synchronize_all()
