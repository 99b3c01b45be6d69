"""Python's operators as methods. They are the most frequent calls, so they skip what they can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.core import dispatch
from ndengine.core.modes import thread
from ndengine.imperative import invoke, invoke_into
from ndengine.ir.op import Op
from ndengine.ndarray import FREE, NDArray
from ndengine.storage.spec import SCALAR_KINDS

#: The Python number that each of the usual NumPy scalars counts as.
PYTHON_NUMBERS: dict[type, type] = {
    np.float64: float, np.float32: float, np.int64: int, np.int32: int, np.bool_: bool,
}  # fmt: skip
_new: Any = object.__new__


def in_place_operator(op: Op) -> Callable[[Any, Any], Any]:
    """The method for `a += b` and its kin."""
    caches = op.inline_caches

    def method(self: NDArray, other: Any) -> Any:
        if (kind := getattr(other, "_kind", None)) is None and type(other) in PYTHON_NUMBERS:
            other = PYTHON_NUMBERS[type(other)](other)
        modes = thread.modes
        if not modes.recording and not modes.interceptors:
            if cache := caches.get((self._kind, kind)):
                cache((self, other), (), type(self))
                return self
        return invoke_into(op, (self, other), (), self)

    return method


def binary_operator(op: Op, *, swap: bool = False) -> Callable[[Any, Any], Any]:
    """A method that applies `op` to an array and another operand: `invoke`, unrolled for speed."""
    #: For an array's kind, the plans by the other operand's kind, or by its type if it is a number.
    tables: dict[Any, Any] = op.operator_tables[swap]

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        key: Any
        if isinstance(other, NDArray):
            key, b = other._kind if other._var.readable else None, other._data
        elif (key := type(b := other)) in PYTHON_NUMBERS:
            key = PYTHON_NUMBERS[key]
            b = other = key(other)
        if not modes.recording and not modes.interceptors and self._var.readable:
            a = self._data
            try:
                plans = tables[self._kind][key]
            except KeyError:
                plans = first_plans(self, key)
            if swap:
                a, b = b, a
            if plans is not None and (fit := plans.match(a, b)) and (plan := fit[0]).plain:
                result = _new(type(self))  # this is `wrap`, without the cost of a call
                try:
                    result._data = plan.run(a, b, fit)
                except Exception as error:
                    return dispatch.failed(plan, fit, error, type(self))[0]
                result._kind, result._var = plan.kinds[0], FREE
                result._alias = result._ag = result._dc = None
                return result
        return invoke(op, (other, self) if swap else (self, other))

    def first_plans(self: NDArray, key: Any) -> Any:
        kinds = self._kind, SCALAR_KINDS.get(key, key)
        plans = op.variants.get(((), kinds[::-1] if swap else kinds, None, 0, False))
        if plans is not None:
            tables.setdefault(self._kind, {})[key] = plans
        return plans

    return method
