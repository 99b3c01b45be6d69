"""Run an op's reference kernel on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ndengine.storage.device import Device
from ndengine.storage.spec import Spec

if TYPE_CHECKING:
    from ndengine.ops.registry import Function, Op


def gpu_kernel(
    op: Op, specs: Sequence[Spec], device: Device, bound_to: Callable[[Any], Function]
) -> Function:
    """The kernel on CuPy. Operands that belong to no device are brought over, but for its key."""
    kernel = bound_to(device.xp)
    strays = [k for k, spec in enumerate(specs) if spec.device is None and k >= op.random]

    def run(*buffers: Any, **out: Any) -> Any:
        operands = list(buffers)
        for k in strays:
            if type(operands[k]) is np.ndarray:
                operands[k] = device.put(operands[k])
        return kernel(*operands, **out)

    return device.gpu.within(run)
