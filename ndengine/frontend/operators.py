"""Python's operators as methods. They are the most frequent calls, so they skip what they can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ndengine.core import dispatch
from ndengine.core.modes import thread
from ndengine.imperative import invoke, invoke_into
from ndengine.ir.op import Op
from ndengine.ndarray import NDArray, wrap
from ndengine.storage.spec import SCALAR_KINDS


def in_place_operator(op: Op) -> Callable[[Any, Any], Any]:
    """The method for `a += b` and its kin."""

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        if not modes.recording and not modes.interceptors:
            cache = op.inline_caches.get((self._kind, getattr(other, "_kind", None)))
            if cache:
                cache((self, other), (), type(self))
                return self
        return invoke_into(op, (self, other), (), self)

    return method


def binary_operator(op: Op, *, swap: bool = False) -> Callable[[Any, Any], Any]:
    """A method that applies `op` to an array and another operand: `invoke`, unrolled for speed."""
    variants = op.variants

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        if not modes.recording and not modes.interceptors and self._var.readable:
            if isinstance(other, NDArray):
                kind, b = other._kind if other._var.readable else None, other._data
            else:
                kind, b = SCALAR_KINDS.get(type(other)), other
            kinds: Any
            if swap:
                a, b, kinds = b, self._data, (kind, self._kind)
            else:
                a, kinds = self._data, (self._kind, kind)
            plans = variants.get(((), kinds, None, 0, False))
            if plans is not None and (fit := plans.match(a, b)) and (plan := fit[0]).plain:
                try:
                    data = plan.run(a, b, fit)
                except Exception as error:
                    return dispatch.failed(plan, fit, error, type(self))[0]
                return wrap(type(self), data, plan.kinds[0])
        return invoke(op, (other, self) if swap else (self, other))

    return method
