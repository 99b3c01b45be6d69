"""`Trainer`: applies an optimizer to a set of parameters."""

from __future__ import annotations

from typing import Any

from ndengine import optimizer as optimizers
from ndengine.errors import MXNetError
from ndengine.gluon.parameter import Parameter


class Trainer:
    """Updates `params` from their gradients, in one fused call."""

    def __init__(
        self,
        params: dict[str, Parameter],
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
    ) -> None:
        self._params = list(dict.fromkeys(params.values()))
        if isinstance(optimizer, str):
            optimizer = optimizers.create(optimizer, **(optimizer_params or {}))
        self.optimizer = optimizer
        self.optimizer.param_dict = dict(enumerate(self._params))
        self._scale = optimizer.rescale_grad
        self._states: dict[int, Any] = {}

    def step(self, batch_size: int, ignore_stale_grad: bool = False) -> None:
        """Update the parameters, with their gradients divided by `batch_size`."""
        indices, weights, grads, states = [], [], [], []
        for index, parameter in enumerate(self._params):
            if parameter.grad_req == "null":
                continue
            weight = parameter.data()
            mark = weight._ag.mark
            if not mark.fresh:
                if ignore_stale_grad:
                    continue
                raise MXNetError(
                    f"the gradient of {parameter.name!r} has not changed since the last step."
                )
            if index not in self._states:
                self._states[index] = self.optimizer.create_state(index, weight)
            mark.fresh = False
            indices.append(index)
            weights.append(weight)
            grads.append(mark.grad)
            states.append(self._states[index])
        self.optimizer.rescale_grad = self._scale / batch_size
        self.optimizer.update(indices, weights, grads, states)
