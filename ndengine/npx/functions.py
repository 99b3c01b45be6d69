"""The functions of `npx` whose signatures are not those of the classic operators."""

from __future__ import annotations

from typing import Any

from ndengine.core.modes import thread
from ndengine.errors import ArgumentError
from ndengine.frontend.classic import operator_function
from ndengine.imperative import invoke
from ndengine.ir.op import Function
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.array import indexing, shape
from ndengine.ops.linalg import products
from ndengine.ops.nn import activation as activations
from ndengine.ops.nn import losses
from ndengine.ops.random import draws
from ndengine.storage.dtypes import is_half

__all__ = [
    "activation", "batch_dot", "dropout", "fully_connected", "log_softmax", "nonzero", "one_hot",
    "pick", "relu", "sigmoid", "softmax", "sparse_cross_entropy",
]  # fmt: skip


def classic_function(name: str) -> Function:
    """The operator that MXNet offers in `npx` under this name."""
    return operator_function(f"_npx_{name}", ndarray, name)


_softmax, _log_softmax = classic_function("softmax"), classic_function("log_softmax")
_batch_dot, _one_hot = classic_function("batch_dot"), classic_function("one_hot")


def relu(data: Any) -> ndarray:
    """max(x, 0)."""
    return invoke(activations.relu, (data,), (), ndarray)


def sigmoid(data: Any) -> ndarray:
    """1 / (1 + exp(-x))."""
    return invoke(activations.sigmoid, (data,), (), ndarray)


def activation(data: Any, act_type: str = "relu", *, name: str | None = None) -> ndarray:
    """An activation by name: relu, sigmoid, tanh, softrelu, softsign, log_sigmoid or mish."""
    return invoke(activations.activation, (data,), (act_type,), ndarray)


def _tempered(data: Any, temperature: float | None, dtype: Any) -> tuple[Any, float | None]:
    """Divide an eager array now, so that a schedule of temperatures compiles nothing."""
    eager = isinstance(data, ndarray) and not thread.modes.interceptors and dtype is None
    eager = eager and not is_half(data.dtype)  # the op divides in float32
    return (data / temperature, None) if eager else (data, temperature)


def softmax(
    data: Any,
    length: Any = None,
    axis: int = -1,
    temperature: float | None = None,
    use_length: bool = False,
    dtype: Any = None,
) -> ndarray:
    """exp(data / temperature), scaled to add up to one along an axis.

    With use_length, only the first `length` elements of each line count, and the rest are zero.
    """
    if temperature is not None:
        data, temperature = _tempered(data, temperature, dtype)
    if length is None and temperature is None and dtype is None and not use_length:
        return invoke(activations.softmax, (data,), (axis,), ndarray)
    return _softmax(data, length, axis, temperature, dtype, use_length)


def log_softmax(
    data: Any,
    axis: int = -1,
    length: Any = None,
    temperature: float | None = None,
    use_length: bool = False,
    dtype: Any = None,
) -> ndarray:
    """The logarithm of softmax, computed without overflow or underflow."""
    if length is not None or use_length:
        raise ArgumentError("log_softmax: it takes no length. Use masked_log_softmax.")
    if temperature is not None:
        data, temperature = _tempered(data, temperature, dtype)
    if temperature is None and dtype is None:
        return invoke(activations.log_softmax, (data,), (axis,), ndarray)
    return _log_softmax(data, axis, temperature, dtype)


def pick(
    data: Any, index: Any, axis: int = -1, mode: str = "clip", keepdims: bool = False
) -> ndarray:
    """One element from each line along an axis. Positions out of range "clip" or "wrap"."""
    return invoke(indexing.pick, (data, index), (axis, keepdims, mode), ndarray)


def one_hot(
    data: Any, depth: int, on_value: float = 1.0, off_value: float = 0.0, dtype: Any = "float32"
) -> ndarray:
    """A new last axis that holds on_value at each index in data, and off_value elsewhere."""
    return _one_hot(data, depth, on_value, off_value, dtype)


def batch_dot(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str = "default",
) -> ndarray:
    """The products of two stacks of matrices."""
    return _batch_dot(a, b, transpose_a, transpose_b)


def nonzero(a: Any) -> ndarray:
    """The positions of the elements that are not zero, one to a row."""
    columns = invoke(indexing.nonzero, (a if a.ndim else a.reshape(1),), (), ndarray)
    return invoke(shape.stack, columns, (1,))


def dropout(
    data: Any,
    p: float = 0.5,
    mode: str = "training",
    axes: Any = None,
    cudnn_off: bool = False,
    *,
    name: str | None = None,
) -> ndarray:
    """Zero each element with probability p and scale up the rest: in "training", or "always".

    One choice is shared along `axes`.
    """
    if mode not in ("training", "always"):
        raise ArgumentError(f"dropout: mode must be 'training' or 'always', not {mode!r}.")
    attrs = p, () if axes is None else axes, True if mode == "always" else None
    return invoke(draws.dropout, (data,), attrs, ndarray)


def fully_connected(
    x: Any,
    weight: Any,
    bias: Any = None,
    num_hidden: int | None = None,
    no_bias: bool | None = None,
    flatten: bool = True,
    activation: str | None = None,
    *,
    name: str | None = None,
) -> ndarray:
    """`x @ weight.T + bias`, then an activation if one is named.

    With flatten, all axes of x after the first are its features.
    """
    inputs = (x, weight) if bias is None or no_bias else (x, weight, bias)
    if activation is not None and num_hidden is None:
        return invoke(activations.dense, inputs, (flatten, activation), ndarray)
    result = invoke(products.fully_connected, inputs, (num_hidden, flatten), ndarray)
    return (
        result if activation is None else invoke(activations.activation, (result,), (activation,))
    )


def sparse_cross_entropy(data: Any, label: Any, axis: int = -1) -> ndarray:
    """The negative log-probability of each label, under the softmax of data along an axis."""
    return invoke(losses.sparse_cross_entropy, (data, label), (axis,), ndarray)
