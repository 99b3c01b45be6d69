"""ndengine: a NumPy-like array and autograd engine that runs MXNet programs.

>>> import ndengine as mx
>>> mx.np.ones((2,)) + 1
array([2., 2.])
"""

from ndengine import (
    autograd,
    engine,
    gluon,
    initializer,
    lr_scheduler,
    nd,
    npx,
    optimizer,
    random,
    settings,
)
from ndengine import numpy as np
from ndengine.errors import MXNetError
from ndengine.imperative import Imperative
from ndengine.storage.device import Device, cpu, current_device, gpu, num_gpus
from ndengine.version import VERSION

__version__ = VERSION
init = initializer
ndarray = nd  # `from ndengine.ndarray import ...` still reaches the module of the handle
Context, current_context = Device, current_device

__all__ = [
    "Context", "Device", "Imperative", "MXNetError", "autograd", "cpu", "current_context",
    "current_device", "engine", "gluon", "gpu", "init", "initializer", "lr_scheduler", "optimizer", "np", "npx", "nd", "num_gpus", "random", "settings",
]  # fmt: skip
