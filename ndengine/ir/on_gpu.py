"""Run an op's reference kernel for a GPU: on CuPy, or on the host if the op says that it must."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine.ir.like_numpy import completed
from ndengine.storage import gpu
from ndengine.storage.device import Device
from ndengine.storage.spec import Spec

Function = Callable[..., Any]

_warned: set[tuple[str, str]] = set()


class HostFallbackWarning(UserWarning):
    """An op on a GPU's arrays was computed on the CPU, because CuPy lacks what it needs."""


def gpu_kernel(
    takes_key: bool, specs: Sequence[Spec], device: Device, bound_to: Callable[[Any], Function]
) -> Function:
    """The kernel on CuPy. Operands that belong to no device are brought over, but for its key."""
    kernel = bound_to(completed(device.xp))
    strays = [k for k, spec in enumerate(specs) if spec.device is None and k >= takes_key]

    def run(*buffers: Any, **out: Any) -> Any:
        operands = list(buffers)
        for k in strays:
            if type(operands[k]) is np.ndarray:
                operands[k] = device.put(operands[k])
        return kernel(*operands, **out)

    return device.gpu.within(run)


def _each(function: Function, buffers: Any) -> Any:
    return tuple(map(function, buffers)) if isinstance(buffers, tuple | list) else function(buffers)


def host_kernel(name: str, lack: str, device: Device, kernel: Function) -> Function:
    """A NumPy kernel, on copies of a GPU's dense buffers. It warns once of what CuPy lacks."""
    if (name, lack) not in _warned:
        _warned.add((name, lack))
        message = f"{name}: {lack}, so it is computed on the CPU, and the GPU has to wait."
        warnings.warn(message, HostFallbackWarning, stacklevel=1)

    def fetched(x: Any) -> Any:
        return x if gpu.owner(x) is None else gpu.to_host(x)

    def run(*buffers: Any, out: Any = None) -> Any:
        if out is None:
            return _each(lambda x: device.put(np.asarray(x)), kernel(*map(fetched, buffers)))
        results = _each(fetched, out)
        kernel(*map(fetched, buffers), out=results)
        for pair in zip(results, out, strict=True) if type(results) is tuple else [(results, out)]:
            gpu.transfer(*pair)
        return out

    return run
