"""The classic linear algebra operators, which work on stacks of matrices."""

from ndengine.frontend.classic import namespace
from ndengine.nd.ndarray import NDArray

__getattr__, __dir__ = namespace(__name__, "_linalg_", NDArray)
