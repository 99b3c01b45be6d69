"""Optimizer updates. Each gives the new weight, and updates its state arrays in place.

The hyperparameters that a schedule may change are inputs, so changing them compiles nothing.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.ops.elementwise import clip
from ndengine.ops.families import Composite, composite
from ndengine.ops.node import Node
from ndengine.ops.registry import Attrs, Op
from ndengine.ops.samples import Sample, floats, uniform
from ndengine.ops.transcendental import sqrt


def prepared_gradient(
    weight: Node, grad: Node, wd: Node, rescale_grad: Node, clip_gradient: float | None
) -> Node:
    """The gradient rescaled, then clipped, then with weight decay added."""
    grad = grad * rescale_grad
    if clip_gradient is not None and clip_gradient >= 0:
        grad = clip(grad, -clip_gradient, clip_gradient)
    return grad + wd * weight


@composite(
    samples=[
        Sample(
            floats(5),
            floats(5),
            0.1,
            0.2,
            2.0,
            clip_gradient=1.0,
            expect=lambda w, g, *_: w - 0.1 * ((2 * g).clip(-1, 1) + 0.2 * w),
        ),
    ]
)
def sgd_update(
    weight: Node,
    grad: Node,
    lr: Node,
    wd: Node,
    rescale_grad: Node,
    *,
    clip_gradient: float | None = None,
) -> Node:
    """Stochastic gradient descent: weight - lr * grad."""
    return weight - lr * prepared_gradient(weight, grad, wd, rescale_grad, clip_gradient)


@composite(
    mutates=("mom",),
    samples=[
        Sample(
            floats(5),
            floats(5),
            floats(5),
            0.1,
            0.0,
            1.0,
            0.9,
            expect=lambda w, g, m, *_: (w + 0.9 * m - 0.1 * g, 0.9 * m - 0.1 * g),
        ),
    ],
)
def sgd_mom_update(
    weight: Node,
    grad: Node,
    mom: Node,
    lr: Node,
    wd: Node,
    rescale_grad: Node,
    momentum: Node,
    *,
    clip_gradient: float | None = None,
) -> tuple[Node, Node]:
    """Gradient descent with momentum: mom becomes momentum * mom - lr * grad, and is added."""
    mom = momentum * mom - lr * prepared_gradient(weight, grad, wd, rescale_grad, clip_gradient)
    return weight + mom, mom


def _adam_witness(w: Any, g: Any, mean: Any, var: Any, *_: float) -> tuple[Any, Any, Any]:
    mean, var = 0.9 * mean + 0.1 * g, 0.99 * var + 0.01 * g**2
    return w - 0.1 * mean / (np.sqrt(var) + 1e-3), mean, var


@composite(
    mutates=("mean", "var"),
    samples=[
        Sample(
            floats(5),
            floats(5),
            floats(5),
            uniform(1, 2, 5),
            0.1,
            0.0,
            1.0,
            0.9,
            0.99,
            1e-3,
            expect=_adam_witness,
        ),
    ],
)
def adam_update(
    weight: Node,
    grad: Node,
    mean: Node,
    var: Node,
    lr: Node,
    wd: Node,
    rescale_grad: Node,
    beta1: Node,
    beta2: Node,
    epsilon: Node,
    *,
    clip_gradient: float | None = None,
) -> tuple[Node, Node, Node]:
    """Adam (Kingma and Ba, 2015). The caller folds the bias correction into lr."""
    grad = prepared_gradient(weight, grad, wd, rescale_grad, clip_gradient)
    mean = beta1 * mean + (1 - beta1) * grad
    var = beta2 * var + (1 - beta2) * (grad * grad)
    return weight - lr * mean / (sqrt(var) + epsilon), mean, var


@functools.lru_cache(maxsize=256)
def update_all(rule: Op, attrs: Attrs, count: int, width: int) -> Op:
    """One op that applies `rule` in place to `count` weights.

    Its inputs are `width` arrays for each weight (itself, its gradient, its state), followed by the
    hyperparameters that they share.
    """

    def body(*inputs: Node) -> list[Node]:
        updated: list[Node] = []
        for start in range(0, count * width, width):
            result = rule.apply((*inputs[start : start + width], *inputs[count * width :]), attrs)
            updated += [result] if isinstance(result, Node) else result
        return updated

    mutates = [start + k for start in range(0, count * width, width) for k in (0, *rule.mutated)]
    return Composite(rule.name, body=body, mutates=mutates, hot=True, registered=False)


settings.on_change.append(update_all.cache_clear)
