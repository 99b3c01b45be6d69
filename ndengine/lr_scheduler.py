"""Learning-rate schedules. Each maps the number of updates so far to a rate, and keeps no state."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

from ndengine.errors import ArgumentError

__all__ = [
    "CosineScheduler", "FactorScheduler", "LRScheduler", "MultiFactorScheduler", "PolyScheduler",
]  # fmt: skip


class LRScheduler:
    """The base of the schedules. A subclass defines `__call__(num_update)`.

    For `warmup_steps` updates the rate rises from `warmup_begin_lr` to `base_lr`; or, with
    a `warmup_mode` of "constant", it stays at `warmup_begin_lr`.
    """

    def __init__(
        self,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        self._require(warmup_steps >= 0, f"warmup_steps cannot be {warmup_steps}")
        self._require(
            warmup_mode in ("linear", "constant"),
            f"warmup_mode must be 'linear' or 'constant', not {warmup_mode!r}",
        )
        self.base_lr, self.warmup_steps = base_lr, warmup_steps
        self.warmup_begin_lr, self.warmup_mode = warmup_begin_lr, warmup_mode

    def _require(self, condition: bool, complaint: str) -> None:
        if not condition:
            raise ArgumentError(f"{type(self).__name__}: {complaint}.")

    def get_warmup_lr(self, num_update: int) -> float:
        """The rate during the warm-up."""
        share = num_update / self.warmup_steps if self.warmup_mode == "linear" else 0
        return self.warmup_begin_lr + (self.base_lr - self.warmup_begin_lr) * share

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        return self._after_warmup(num_update)

    def _after_warmup(self, num_update: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`.")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self._require(step >= 1, f"step must be at least 1, not {step}")
        self._require(factor <= 1, f"factor must be at most 1, not {factor}")
        self.step, self.factor, self.stop_factor_lr = step, factor, stop_factor_lr

    def _after_warmup(self, num_update: int) -> float:
        drops = math.ceil(num_update / self.step) - 1
        if drops < 1:
            return self.base_lr
        return max(self.base_lr * self.factor**drops, self.stop_factor_lr)


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each of the update counts listed in `step`."""

    def __init__(
        self,
        step: Sequence[int],
        factor: float = 1,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        rising = all(a < b for a, b in zip([0, *step], step, strict=False))
        self._require(rising, f"step must be a rising list of positive counts, not {step}")
        self._require(factor <= 1, f"factor must be at most 1, not {factor}")
        self.step, self.factor = list(step), factor

    def _after_warmup(self, num_update: int) -> float:
        return self.base_lr * self.factor ** bisect.bisect_left(self.step, num_update)


class _Annealing(LRScheduler):
    """Goes from `base_lr` to `final_lr` between the warm-up and `max_update`, and stays there."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self._require(
            max_update > warmup_steps,
            f"max_update, {max_update}, must exceed warmup_steps, {warmup_steps}",
        )
        self.max_update, self.final_lr = max_update, final_lr

    def _after_warmup(self, num_update: int) -> float:
        progress = (num_update - self.warmup_steps) / (self.max_update - self.warmup_steps)
        return self.final_lr + (self.base_lr - self.final_lr) * self._left(min(progress, 1))

    def _left(self, progress: float) -> float:
        raise NotImplementedError


class CosineScheduler(_Annealing):
    """Falls to `final_lr` at `max_update` along half a cosine wave."""

    def _left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class PolyScheduler(_Annealing):
    """Falls to `final_lr` at `max_update` like (1 - progress) ** pwr."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        pwr: float = 2,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self.power = pwr

    def _left(self, progress: float) -> float:
        return (1 - progress) ** self.power
