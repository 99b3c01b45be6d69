"""The operators that MXNet calls contributed, and control flow."""

from ndengine.errors import ShapeError
from ndengine.frontend.classic import namespace
from ndengine.imperative import invoke
from ndengine.nd.ndarray import NDArray
from ndengine.npx.control_flow import cond, foreach, while_loop  # noqa: F401
from ndengine.ops.array import indexing

__getattr__, __dir__ = namespace(__name__, "_contrib_", NDArray)


def boolean_mask(data: NDArray, index: NDArray, axis: int = 0) -> NDArray:
    """The slices along an axis for which the vector `index` is not zero."""
    if index.shape != data.shape[axis:][:1]:
        raise ShapeError(f"boolean_mask: {index.shape} does not fit axis {axis} of {data.shape}.")
    return invoke(indexing.take, (data, *invoke(indexing.nonzero, (index,))), (axis, "raise"))
