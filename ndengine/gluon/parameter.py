"""`Parameter`: an array that a block owns and a trainer updates."""

from __future__ import annotations

from typing import Any

from ndengine import initializer, modes
from ndengine import numpy as np
from ndengine.errors import MXNetError
from ndengine.graph.cached_op import invalidate_all
from ndengine.modes import thread
from ndengine.storage.device import Device, choose_device


class Parameter:
    """A named array with a gradient. A size of 0 or -1 in `shape` is filled in at first use."""

    def __init__(
        self,
        name: str = "weight",
        grad_req: str = "write",
        shape: Any = None,
        dtype: Any = "float32",
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: Any = None,
    ) -> None:
        self.name, self.grad_req, self.shape, self.dtype = name, grad_req, shape, dtype
        self.lr_mult, self.wd_mult, self.init = lr_mult, wd_mult, init
        self._array: Any = None
        self._pending: tuple[Any, Device] | None = None

    def initialize(
        self, init: Any = None, device: Device | None = None, default_init: Any = "uniform"
    ) -> None:
        """Give the parameter values, now or as soon as its shape is known."""
        self._pending = init or self.init or default_init, choose_device(device)
        self.finish_initialization()

    def finish_initialization(self) -> None:
        """Carry out a pending `initialize`, if the shape is known by now."""
        if self._pending is None or self.shape is None or min(self.shape, default=1) < 1:
            return
        init, device = self._pending
        with modes.changed(recording=False, intercept=None):
            array = np.zeros(self.shape, self.dtype, device)
            initializer.create(init)(self.name, array)
            array.attach_grad(self.grad_req)
        self._array, self._pending = array, None
        invalidate_all()  # traces hold the array that this one replaces

    def data(self, device: Device | None = None) -> Any:
        """The values."""
        if self._array is None:
            raise MXNetError(f"parameter {self.name!r} has no values yet. Call `initialize`.")
        tracer = thread.modes.intercept
        # The stand-in cannot be read in Python, so a trace cannot freeze the parameter's value.
        return self._array if tracer is None else tracer.operand(self._array)

    def grad(self, device: Device | None = None) -> Any:
        """The gradient."""
        return self.data(device).grad
