"""The built-in optimizers. Their arithmetic is in `ndengine.ops.updates`."""

from __future__ import annotations

import math
from typing import Any

from ndengine.ops import updates
from ndengine.optimizer.base import Optimizer, register


@register
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(self, learning_rate: float = 0.1, momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum
        self.rule = updates.sgd_mom_update if momentum else updates.sgd_update

    def hyperparameters(self, lr: float, wd: float, count: int) -> tuple[float, ...]:
        common = lr, wd, self.rescale_grad
        return (*common, self.momentum) if self.rule.mutated else common


@register
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    rule = updates.adam_update

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon

    def hyperparameters(self, lr: float, wd: float, count: int) -> tuple[float, ...]:
        lr *= math.sqrt(1 - self.beta2**count) / (1 - self.beta1**count)
        return lr, wd, self.rescale_grad, self.beta1, self.beta2, self.epsilon
