"""Devices, under the names that MXNet 1.x gives them."""

from ndengine.device import Device, cpu, cpu_pinned, current_device, gpu, gpu_memory_info, num_gpus

Context, current_context = Device, current_device

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "gpu_memory_info", "num_gpus"]
