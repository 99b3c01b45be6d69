"""The operators that MXNet calls contributed, and control flow."""

from ndengine.nd.calls import namespace
from ndengine.nd.ndarray import NDArray
from ndengine.npx.control_flow import cond, foreach, while_loop  # noqa: F401

__getattr__, __dir__ = namespace(__name__, "_contrib_", NDArray)
