"""Python's operators as methods. They are the most frequent calls, so they skip what they can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ndengine.compiler.plan import Plan, plans_of
from ndengine.core import dispatch
from ndengine.core.modes import thread
from ndengine.imperative import invoke, invoke_into
from ndengine.ir.op import Op
from ndengine.ndarray import NDArray, wrap
from ndengine.storage.spec import SCALARS


def in_place_operator(op: Op) -> Callable[[Any, Any], Any]:
    """The method for `a += b` and its kin."""

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        if not modes.recording and not modes.interceptors:
            cache = op.inline_caches.get((self._spec, getattr(other, "_spec", None)))
            if cache:
                cache((self, other), type(self))
                return self
        return invoke_into(op, (self, other), (), self)

    return method


def binary_operator(op: Op, *, swap: bool = False) -> Callable[[Any, Any], Any]:
    """A method that applies `op` to an array and another operand: `invoke`, unrolled for speed."""
    plans: dict[Any, Plan] = plans_of(op)

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        if not modes.recording and not modes.interceptors and self._var.readable:
            if isinstance(other, NDArray):
                spec, buffer = other._spec if other._var.readable else None, other._data
            else:
                spec, buffer = SCALARS.get(type(other)), other
            plan = plans.get(((), spec, self._spec) if swap else ((), self._spec, spec))
            if plan is not None and plan.plain:
                try:
                    data = plan.run(buffer, self._data) if swap else plan.run(self._data, buffer)
                except Exception as error:
                    return dispatch.failed(plan, error, type(self))[0]
                return wrap(type(self), data, plan.outputs[0])
        return invoke(op, (other, self) if swap else (self, other))

    return method
