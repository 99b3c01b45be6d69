"""Samplers, which choose the order in which a dataset is read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy

from ndengine.errors import ArgumentError
from ndengine.storage import random
from ndengine.storage.device import cpu

__all__ = [
    "BatchSampler", "FilterSampler", "IntervalSampler", "RandomSampler", "Sampler",
    "SequentialSampler",
]  # fmt: skip


def host_generator() -> numpy.random.Generator:
    """A NumPy generator that `mx.random.seed` fixes."""
    return random.generator(random.next_key(cpu()))


def uniform() -> float:
    """A number in [0, 1) that `mx.random.seed` fixes. It costs far less than making a generator."""
    return (int(random.next_key(cpu())) >> 11) / 2**53


def happens(probability: float) -> bool:
    """A random choice that `mx.random.seed` fixes."""
    return uniform() < probability


class Sampler:
    """Gives indices. A subclass defines `__iter__` and `__len__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define `__iter__`.")

    def __len__(self) -> int:
        # A TypeError is how `list` learns that there is no length.
        raise TypeError(f"{type(self).__name__} does not define `__len__`.")


class _Listed(Sampler):
    _indices: Sequence[int]

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class SequentialSampler(_Listed):
    """`length` indices in order, from `start`."""

    def __init__(self, length: int, start: int = 0) -> None:
        self._indices = range(start, start + length)


class RandomSampler(_Listed):
    """The indices below `length`, in a new order each time."""

    def __init__(self, length: int) -> None:
        self._indices = range(length)

    def __iter__(self) -> Iterator[int]:
        return iter(host_generator().permutation(len(self)).tolist())


class FilterSampler(_Listed):
    """The indices of the samples for which `fn` is true."""

    def __init__(self, fn: Callable[[Any], Any], dataset: Any) -> None:
        self._indices = [k for k in range(len(dataset)) if fn(dataset[k])]


class IntervalSampler(_Listed):
    """Every `interval`-th index from 0; and with `rollover`, then from 1, and so on."""

    def __init__(self, length: int, interval: int, rollover: bool = True) -> None:
        if not 1 <= interval <= length:
            raise ArgumentError(f"IntervalSampler: {interval} is not between 1 and {length}.")
        starts = range(interval if rollover else 1)
        self._indices = [k for start in starts for k in range(start, length, interval)]


class BatchSampler(Sampler):
    """Groups another sampler's indices into lists of `batch_size`.

    `last_batch` says what to do with a short one: "keep" it, "discard" it, or "rollover" to the
    start of the next pass.
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, last_batch: str = "keep") -> None:
        if batch_size < 1 or last_batch not in ("keep", "discard", "rollover"):
            raise ArgumentError(
                "BatchSampler: batch_size must be positive, and last_batch 'keep', 'discard' or"
                f" 'rollover'; got {batch_size} and {last_batch!r}."
            )
        self._sampler: Any = sampler
        self._batch_size, self._last_batch = batch_size, last_batch
        self._left_over: list[Any] = []

    def __iter__(self) -> Iterator[list[Any]]:
        indices, self._left_over = itertools.chain(self._left_over, self._sampler), []
        while batch := list(itertools.islice(indices, self._batch_size)):
            if len(batch) == self._batch_size or self._last_batch == "keep":
                yield batch
            elif self._last_batch == "rollover":
                self._left_over = batch

    def __len__(self) -> int:
        full, rest = divmod(len(self._left_over) + len(self._sampler), self._batch_size)
        return full + (rest > 0 and self._last_batch == "keep")
