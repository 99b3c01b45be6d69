"""Random streams. Each device has one, and a random op takes the next key from it at the call.

An op's values depend on its key alone, so they do not depend on when or where it runs.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.storage.device import Device
from ndengine.storage.dtypes import UINT64
from ndengine.storage.pool import Array
from ndengine.storage.spec import Spec

#: The constants of SplitMix64 (Steele, Lea and Flood, 2014; mixer 13 of Stafford, 2011).
GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_MASK = (1 << 64) - 1

KEY = Spec((), UINT64)

_streams: dict[Device, Iterator[int]] = {}
_seed = int.from_bytes(os.urandom(8))
#: The latest seed, in a list that each call of `seed` replaces. Other generators can follow it.
latest = [_seed]


class _Private(threading.local):
    stream: Iterator[int] | None = None


_private = _Private()


def _mix(bits: int) -> int:
    for shift, factor in MIX_ROUNDS:
        bits = (bits ^ bits >> shift) * factor & _MASK
    return bits


def _stream(value: int, device: Device | None) -> Iterator[int]:
    salt = 0 if device is None else device.device_typeid << 32 | device.device_id
    return itertools.count(_mix(_mix(value + GOLDEN & _MASK) ^ salt), GOLDEN)


def seed(seed_state: int, device: Device | str = "all", ctx: Device | str | None = None) -> None:
    """Fix every later random choice.

    With "all", each device gets a different stream. With one device, its stream depends on the
    seed alone, so two devices seeded alike draw the same numbers.
    """
    global _seed, latest
    value, device = operator.index(seed_state) & _MASK, ctx or device
    if isinstance(device, Device):
        _streams[device] = _stream(value, None)
    elif device == "all":
        _seed = value
        _streams.clear()
    else:
        raise ArgumentError(f"seed: expected a device or 'all', got {device!r}.")
    latest = [value]


@contextmanager
def private_stream(value: int) -> Iterator[None]:
    """Have this thread's keys come from a stream of its own, which other threads cannot shift."""
    outer, _private.stream = _private.stream, _stream(value, None)
    try:
        yield
    finally:
        _private.stream = outer


def next_key(device: Device) -> Array:
    """Take a key from the stream of `device`."""
    stream = _private.stream or _streams.get(device)
    stream = stream or _streams.setdefault(device, _stream(_seed, device))
    return np.array(_mix(next(stream) & _MASK), UINT64)


@functools.cache
def _words_class() -> Any:
    """Made at first use, because NumPy loads its `random` package only then."""

    class Words(np.random.bit_generator.ISeedSequence):
        """A key is well mixed already, and NumPy's own seeding takes five times as long."""

        def __init__(self, key: int) -> None:
            self._key = key

        def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
            return np.array([self._key, _mix(self._key), self._key, GOLDEN], dtype)

    return Words


def generator(key: Array) -> np.random.Generator:
    """A NumPy generator that depends only on `key`."""
    return np.random.Generator(np.random.PCG64(_words_class()(int(key))))
