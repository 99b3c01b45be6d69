"""`nd`: MXNet's classic array API."""

from typing import Any

from ndengine.engine import wait_for_all as waitall
from ndengine.nd import op
from ndengine.nd.creation import arange, array, empty, full, ones, zeros
from ndengine.nd.ndarray import NDArray

__all__ = ["NDArray", "arange", "array", "empty", "full", "ones", "op", "waitall", "zeros"]


def __getattr__(name: str) -> Any:
    function = globals()[name] = getattr(op, name)
    return function
