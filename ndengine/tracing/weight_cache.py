"""Where inference keeps what it makes of weights, such as packed copies. See `Op.invariants`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine import engine
from ndengine.ir.op import STATE
from ndengine.ndarray import NDArray, storage_of, wrap

#: A block keeps caches for this many sets of weights. Most have one.
_MOST = 2
_NONE: Any = None, None, None

_stamp_of = operator.attrgetter("_var", "_var.version", "_var.exposed")


class WeightCaches:
    """The caches of one block. Signatures that use the same weights share one."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], tuple[list[Any], NDArray, Sequence[NDArray]]] = {}

    def get(self, key: tuple[int, ...], weights: Sequence[NDArray]) -> NDArray:
        """The cache for weights whose ids are `key`. It is new if any of them may have changed."""
        stamp, cache, _ = self._kept.get(key, _NONE)
        if stamp == [*map(_stamp_of, weights)]:
            return cache
        cache = wrap(NDArray, np.array({}, STATE.dtype), STATE)
        exposed = any([storage_of(x).exposed for x in weights])
        with engine.default.lock:  # a write that is under way has counted itself already
            self._kept.pop(key, None)
            if len(self._kept) >= _MOST:
                del self._kept[next(iter(self._kept))]
            if not exposed:
                self._kept[key] = [*map(_stamp_of, weights)], cache, weights
        return cache
