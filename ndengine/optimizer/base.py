"""`Optimizer`: schedules and multipliers, around an update rule that runs fused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from ndengine import numpy as np
from ndengine.errors import ArgumentError
from ndengine.imperative import invoke
from ndengine.modes import thread
from ndengine.ops.registry import Op
from ndengine.ops.updates import update_all

_registry: dict[str, type[Optimizer]] = {}
Kind = TypeVar("Kind", bound="type[Optimizer]")


class Optimizer:
    """The base of the optimizers.

    A built-in subclass names its update op in `rule`, and gives that op's scalar inputs in
    `hyperparameters`. Weights that get the same ones are then updated in a single native call.
    """

    rule: Op

    def __init__(
        self,
        rescale_grad: float = 1.0,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float = 0.01,
        param_dict: dict[int, Any] | None = None,
    ) -> None:
        self.rescale_grad, self.wd, self.clip_gradient = rescale_grad, wd, clip_gradient
        self.lr, self.param_dict = learning_rate, param_dict or {}
        self.num_update = 0
        self._index_update_count: dict[Any, int] = {}

    @property
    def learning_rate(self) -> float:
        """The learning rate now."""
        return self.lr

    def set_learning_rate(self, lr: float) -> None:
        """Change the learning rate. This compiles nothing."""
        self.lr = lr

    def create_state(self, index: Any, weight: Any) -> tuple[Any, ...]:
        """The arrays that the rule keeps for one weight."""
        return tuple(np.zeros_like(weight) for _ in self.rule.mutated)

    def hyperparameters(self, lr: float, wd: float, count: int) -> tuple[float, ...]:
        """The rule's scalar inputs, for a weight that is getting its update number `count`."""
        return lr, wd, self.rescale_grad

    def update(
        self,
        indices: Sequence[Any],
        weights: Sequence[Any],
        grads: Sequence[Any],
        states: Sequence[Any],
    ) -> None:
        """Update some weights in place."""
        counts, parameters = self._index_update_count, self.param_dict
        groups: dict[Any, list[Any]] = {}
        for index, weight, grad, state in zip(indices, weights, grads, states):  # noqa: B905
            count = counts[index] = counts.get(index, 0) + 1
            parameter = parameters.get(index)
            key = (parameter.lr_mult, parameter.wd_mult, count) if parameter else (1.0, 1.0, count)
            if key in groups:
                groups[key] += weight, grad, *state
            else:
                groups[key] = [weight, grad, *state]
                self.num_update = max(self.num_update, count)
        rule, lr, modes = self.rule, self.learning_rate, thread.modes
        width = 2 + len(rule.mutated)
        recording, modes.recording = modes.recording, False
        try:
            for (lr_mult, wd_mult, count), operands in groups.items():
                op = update_all(rule, (self.clip_gradient,), len(operands) // width, width)
                operands += self.hyperparameters(lr * lr_mult, self.wd * wd_mult, count)
                invoke(op, operands)
        finally:
            modes.recording = recording


def register(kind: Kind) -> Kind:
    """Make an optimizer class available to `create`, under its name in lower case."""
    _registry[kind.__name__.lower()] = kind
    return kind


def create(name: str, **kwargs: Any) -> Optimizer:
    """An optimizer by name."""
    if name.lower() not in _registry:
        raise ArgumentError(f"there is no optimizer called {name!r}; try one of {list(_registry)}.")
    return _registry[name.lower()](**kwargs)
