"""`npx`: what goes with `np` but is not in NumPy."""

from __future__ import annotations

from typing import Any

from ndengine.engine import wait_for_all as waitall  # noqa: F401
from ndengine.imperative import invoke
from ndengine.npx.nn import *  # noqa: F403
from ndengine.numpy.multiarray import ndarray
from ndengine.ops import activation as activations
from ndengine.ops import indexing, products, random


def relu(data: Any) -> ndarray:
    """max(x, 0)."""
    return invoke(activations.relu, (data,), (), ndarray)


def sigmoid(data: Any) -> ndarray:
    """1 / (1 + exp(-x))."""
    return invoke(activations.sigmoid, (data,), (), ndarray)


def activation(data: Any, act_type: str = "relu") -> ndarray:
    """An activation function by name."""
    return invoke(activations.activation, (data,), (act_type,), ndarray)


def softmax(data: Any, axis: int = -1) -> ndarray:
    """exp(x), scaled to add up to one along an axis."""
    return invoke(activations.softmax, (data,), (axis,), ndarray)


def log_softmax(data: Any, axis: int = -1) -> ndarray:
    """The logarithm of softmax."""
    return invoke(activations.log_softmax, (data,), (axis,), ndarray)


def pick(
    data: Any, index: Any, axis: int = -1, mode: str = "clip", keepdims: bool = False
) -> ndarray:
    """One element from each line along an axis."""
    return invoke(indexing.pick, (data, index), (axis, keepdims, mode), ndarray)


def dropout(data: Any, p: float = 0.5, mode: str = "training", axes: Any = None) -> ndarray:
    """Zero elements at random in training."""
    return invoke(
        random.dropout, (data,), (p, axes or (), True if mode == "always" else None), ndarray
    )


def fully_connected(
    x: Any,
    weight: Any,
    bias: Any = None,
    num_hidden: int | None = None,
    no_bias: bool | None = None,
    flatten: bool = True,
    activation: str | None = None,
) -> ndarray:
    """x @ weight.T + bias."""
    inputs = (x, weight) if bias is None or no_bias else (x, weight, bias)
    if activation is not None and num_hidden is None:
        return invoke(activations.dense, inputs, (flatten, activation), ndarray)
    return invoke(products.fully_connected, inputs, (num_hidden, flatten), ndarray)


def sparse_cross_entropy(data: Any, label: Any, axis: int = -1) -> ndarray:
    """The negative log-probability of each label, under the softmax of data along an axis."""
    return invoke(activations.sparse_cross_entropy, (data, label), (axis,), ndarray)
