"""Memos: where inference keeps what it makes of weights, such as packed copies. See `Op.fixed`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine import engine
from ndengine.ndarray import NDArray, storage_of, wrap
from ndengine.ops.registry import STATE, Op

#: A memo can be a few times the size of the weights, so a block keeps those of few signatures.
_MOST = 4

_stamp_of = operator.attrgetter("_var", "_var.version", "_var.exposed")


class Memos:
    """The memos of one block's latest signatures."""

    def __init__(self) -> None:
        self._kept: dict[Op, tuple[list[Any], NDArray]] = {}

    def get(self, op: Op, weights: Sequence[NDArray]) -> NDArray:
        """The memo for `op`. It is a new one if any of the weights may have changed."""
        stamp, memo = self._kept.get(op, _NONE)
        if stamp == [*map(_stamp_of, weights)]:
            return memo
        memo = wrap(NDArray, np.empty((), STATE.dtype), STATE)
        exposed = any([storage_of(x).exposed for x in weights])
        with engine.default.lock:  # a write that is under way has counted itself already
            self._kept.pop(op, None)
            if len(self._kept) >= _MOST:
                del self._kept[next(iter(self._kept))]
            if not exposed:
                self._kept[op] = [*map(_stamp_of, weights)], memo
        return memo


_NONE: Any = None, None
