"""`Trainer`: applies an optimizer to a set of parameters.

The first step gathers the operands of the fused update, and later steps reuse them for as long as
nothing changes. With several devices, the first one's copy is updated and then sent to the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ndengine import modes
from ndengine import optimizer as optimizers
from ndengine.errors import ArgumentError, AutogradError, DTypeError, UnsupportedError
from ndengine.formats.arrays import File
from ndengine.gluon.parameter import Parameter
from ndengine.optimizer import saving
from ndengine.optimizer.base import Group
from ndengine.tape import Mark

_revision = Parameter.revision


class StaleGradientError(AutogradError, UserWarning):
    """Backward has not reached a parameter since the last step. MXNet raises a `UserWarning`."""


class Trainer:
    """Updates `params`, a dict or list of parameters, from their gradients in one fused call.

    `optimizer` is an `Optimizer`, or its name with `optimizer_params` as its arguments. Gradients
    on several devices are summed in this process, so `kvstore` is "device", "local" or None.
    """

    def __init__(
        self,
        params: Mapping[str, Parameter] | Iterable[Parameter],
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: str | None = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if kvstore not in ("device", "local", None) or compression_params:
            raise UnsupportedError(
                f"Trainer: kvstore={kvstore!r} with compression_params={compression_params} is not"
                " supported. Gradients can only be summed as they are, within this process."
            )
        if not isinstance(params, Iterable):
            raise DTypeError(f"Trainer: expected a dict or list of parameters, got {params!r}.")
        self._names: dict[Parameter, str] = {}
        named = params.items() if isinstance(params, Mapping) else ((None, p) for p in params)
        for name, parameter in named:
            if not isinstance(parameter, Parameter):
                raise DTypeError(f"Trainer: expected parameters, got a {type(parameter).__name__}.")
            self._names.setdefault(parameter, name or parameter.name)
        self._params = list(self._names)
        self._optimizer = optimizers.create(optimizer, **(optimizer_params or {}))
        self._optimizer.param_dict = dict(enumerate(self._params))
        self._updater = optimizers.Updater(self._optimizer)
        self._scale = self._optimizer.rescale_grad
        # What the last step prepared, and the circumstances in which that holds.
        self._groups: list[Group] = []
        self._marks: list[Mark] = []
        self._revision = -1
        self._structure: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": [], "_marks": [], "_revision": -1}

    @property
    def optimizer(self) -> optimizers.Optimizer:
        """The optimizer."""
        return self._optimizer

    @property
    def learning_rate(self) -> float:
        """The learning rate now."""
        return self._optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Change the learning rate. This compiles nothing."""
        self._optimizer.set_learning_rate(lr)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update the parameters, with their gradients summed and divided by `batch_size`.

        A parameter that backward has not reached since the last step is an error, and then nothing
        is updated; or, with `ignore_stale_grad`, it is left as it is.
        """
        optimizer = self._optimizer
        if self._revision == _revision[0] and self._structure == optimizer.structure():
            for mark in self._marks:
                if not mark.fresh:
                    break
            else:
                optimizer.rescale_grad = self._scale / batch_size
                optimizer.run(self._groups)
                for mark in self._marks:
                    mark.fresh = False
                return
        self._update(batch_size, ignore_stale_grad, reduce=True)

    def allreduce_grads(self) -> None:
        """Give every device the sum of all devices' gradients, to be worked on before `update`."""
        for parameter in self._params:
            if parameter.grad_req != "null" and len(parameter._arrays) > 1:
                _reduce(parameter)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The second half of `step`, which follows `allreduce_grads`."""
        if self._revision == _revision[0]:  # steps are only prepared for single devices
            self.step(batch_size, ignore_stale_grad)
        else:
            self._update(batch_size, ignore_stale_grad, reduce=False)

    def save_states(self, fname: File) -> None:
        """Write the optimizer's states, its counts and its settings, and those of its scheduler."""
        saving.save(self._updater, fname)

    def load_states(self, fname: File) -> None:
        """Carry on from `save_states`, given the same kind of optimizer and the same parameters."""
        saving.load(self._updater, fname)
        self._revision = -1

    def _update(self, batch_size: float, ignore_stale_grad: bool, reduce: bool) -> None:
        if not batch_size:
            raise ArgumentError("step: batch_size cannot be 0.")
        optimizer, self._revision = self._optimizer, -1
        due, complete = self._due(ignore_stale_grad)
        replicated = [p for p in due.values() if len(p._arrays) > 1]
        for parameter in replicated if reduce else ():
            _reduce(parameter)
        indices, weights = list(due), [p._first() for p in due.values()]
        grads = [weight.grad for weight in weights]
        optimizer.rescale_grad = self._scale / batch_size
        marks = [mark for parameter in due.values() for mark in _marks_of(parameter)]
        if optimizer.can_prepare():
            states = list(map(self._updater.state_for, indices, weights))
            self._groups = optimizer.prepare(indices, weights, grads, states)
            optimizer.run(self._groups)
            if complete and not replicated:
                self._marks, self._revision = marks, _revision[0]
                self._structure = optimizer.structure()
        elif due:
            self._updater(indices, grads, weights)
        for parameter in replicated:
            _broadcast(parameter.list_data())
        for mark in marks:
            mark.fresh = False

    def _due(self, ignore_stale_grad: bool) -> tuple[dict[int, Parameter], bool]:
        """The parameters to update, by index, and whether those are all that are trained."""
        due, stale = {}, []
        for index, parameter in enumerate(self._params):
            if parameter.grad_req == "null":
                continue
            fresh = [mark.fresh for mark in _marks_of(parameter)]
            if parameter._arrays and not fresh:  # its dtype has no gradient
                continue
            if any(fresh):
                due[index] = parameter
            if not (fresh and all(fresh)):
                stale.append(parameter)
        if stale and not ignore_stale_grad:
            stale[0].list_device()  # not being initialised is the more likely cause
            raise StaleGradientError(
                f"step: backward has not reached {[self._names[p] for p in stale]} on every device"
                " since the last step. If the model is meant to use only some of its parameters,"
                " pass ignore_stale_grad=True."
            )
        return due, not stale


def _marks_of(parameter: Parameter) -> list[Mark]:
    return [x._ag.mark for x in parameter._arrays.values() if x.grad is not None]


def _reduce(parameter: Parameter) -> None:
    """Sum the gradients that are fresh, and give every device that sum."""
    grads = parameter.list_grad()
    fresh = [mark.grad for mark in _marks_of(parameter) if mark.fresh]
    if fresh:
        total: Any = fresh[0]
        with modes.changed(recording=False):
            for grad in fresh[1:]:
                total += grad.to_device(total.device)  # type: ignore[attr-defined]
        _broadcast([total, *(grad for grad in grads if grad is not total)])


def _broadcast(arrays: list[Any]) -> None:
    with modes.changed(recording=False):
        for target in arrays[1:]:
            arrays[0].copyto(target)
