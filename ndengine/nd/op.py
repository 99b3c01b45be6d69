"""Every operator of the table, as a function of arrays."""

from ndengine.frontend.classic import namespace
from ndengine.nd.ndarray import NDArray

__getattr__, __dir__ = namespace(__name__, "", NDArray)
