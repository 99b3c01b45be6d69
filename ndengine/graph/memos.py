"""Memos: where inference keeps what it makes of weights, such as packed copies. See `Op.fixed`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine import engine
from ndengine.ndarray import NDArray, storage_of, wrap
from ndengine.ops.registry import STATE

#: A block keeps memos for this many sets of weights. Most have one.
_MOST = 2
_NONE: Any = None, None, None

_stamp_of = operator.attrgetter("_var", "_var.version", "_var.exposed")


class Memos:
    """The memos of one block. Signatures that use the same weights share one."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], tuple[list[Any], NDArray, Sequence[NDArray]]] = {}

    def get(self, key: tuple[int, ...], weights: Sequence[NDArray]) -> NDArray:
        """The memo for weights whose ids are `key`. It is new if any of them may have changed."""
        stamp, memo, _ = self._kept.get(key, _NONE)
        if stamp == [*map(_stamp_of, weights)]:
            return memo
        memo = wrap(NDArray, np.array({}, STATE.dtype), STATE)
        exposed = any([storage_of(x).exposed for x in weights])
        with engine.default.lock:  # a write that is under way has counted itself already
            self._kept.pop(key, None)
            if len(self._kept) >= _MOST:
                del self._kept[next(iter(self._kept))]
            if not exposed:
                self._kept[key] = [*map(_stamp_of, weights)], memo, weights
        return memo
