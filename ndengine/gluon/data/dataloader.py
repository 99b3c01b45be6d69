"""`DataLoader`: reads a dataset in batches, ahead of the loop if it has workers.

Each batch has a random stream of its own. So what random transforms do depends on the seed, and not
on how many workers there are, or on which of them gets to a batch first.
"""

from __future__ import annotations

import collections
import concurrent.futures as futures
import itertools
import multiprocessing
import random as python_random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy

from ndengine.core import modes
from ndengine.device import Device, cpu, cpu_pinned, num_gpus
from ndengine.errors import ArgumentError, MXNetError
from ndengine.frontend.array import Array
from ndengine.gluon.data.batchify import Stack, is_on_gpu
from ndengine.gluon.data.dataset import Dataset
from ndengine.gluon.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from ndengine.sparse.batches import adopted
from ndengine.storage import random

default_batchify_fn = default_mp_batchify_fn = Stack()
Load = Callable[[Sequence[int], int], Any]

#: In a worker process, the function that loads a batch.
_load: Load


def _start_worker(load: Load) -> None:
    global _load
    _load = load


def _load_in_worker(indices: Sequence[int], seed: int) -> Any:
    # Every fork starts with the same state in these, so the workers would repeat one another.
    python_random.seed(seed)
    numpy.random.seed(seed % 2**32)
    return _load(indices, seed)


def _moved(batch: Any, device: Device) -> Any:
    """A batch with its arrays, other than those on a GPU, moved to `device`."""
    if type(batch) in (list, tuple):
        return type(batch)(_moved(part, device) for part in batch)
    if type(batch) is dict:
        return {key: _moved(part, device) for key, part in batch.items()}
    return batch.to_device(device) if isinstance(batch, Array) and not is_on_gpu(batch) else batch


class DataLoader:
    """Iterates over batches of a dataset.

    The order comes from `shuffle`, a `sampler` or a `batch_sampler`. `batchify_fn` makes a batch of
    a list of samples, and by default stacks them. With `num_workers`, that many forked processes
    (or, with `thread_pool`, threads) keep `prefetch` batches ready, by default two each. An error
    in a worker is raised by the loop, as is a wait of more than `timeout` seconds.
    If there is a GPU, `pin_memory` puts the batches on `cpu_pinned(pin_device_id)`.
    `try_nopython` changes nothing.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Iterable[int] | None = None,
        last_batch: str | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        try_nopython: bool | None = None,
    ) -> None:
        dataset = adopted(dataset)
        if batch_sampler is None:
            if batch_size is None:
                raise ArgumentError("DataLoader: it needs a batch_size or a batch_sampler.")
            if sampler is None:
                sampler = (RandomSampler if shuffle else SequentialSampler)(len(dataset))
            elif shuffle:
                raise ArgumentError("DataLoader: a sampler sets the order, so it cannot shuffle.")
            batch_sampler = BatchSampler(sampler, batch_size, last_batch or "keep")
        elif batch_size or shuffle or last_batch or sampler is not None:
            raise ArgumentError(
                "DataLoader: a batch_sampler leaves no use for batch_size, shuffle, sampler or"
                " last_batch."
            )
        self._dataset, self._batchify_fn = dataset, batchify_fn
        self._batch_sampler: Any = batch_sampler
        self._num_workers, self._thread_pool, self._timeout = num_workers, thread_pool, timeout
        self._prefetch = 2 * num_workers if prefetch is None else max(prefetch, 0)
        self._pinned = cpu_pinned(pin_device_id) if pin_memory and num_gpus() else None

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        batches, device = self._batches(), self._pinned
        return batches if device is None else (_moved(batch, device) for batch in batches)

    def _batches(self) -> Iterator[Any]:
        dataset, batchify = self._dataset, self._batchify_fn or default_batchify_fn
        plain = self._batchify_fn is None and isinstance(dataset, Dataset)
        gather = dataset._gatherer() if plain else None
        heavy = dataset._gatherer(heavy=True) if plain else None
        seed = int(random.next_key(cpu()))

        def load(indices: Sequence[int], seed: int) -> Any:
            with random.private_stream(seed), modes.changed(recording=False, training=False):
                return heavy(indices) if heavy else batchify([dataset[k] for k in indices])

        def jobs() -> Iterator[tuple[Sequence[int], int]]:
            # The sampler runs ahead of the loop, so it must not share the loop's stream either.
            with random.private_stream(seed):
                batches = iter(self._batch_sampler)
            for number in itertools.count(seed + 1, 2):
                with random.private_stream(number):
                    indices = next(batches, None)
                if indices is None:
                    return
                yield indices, number + 1

        if gather is not None:  # this takes less time than handing the batch over would
            return (gather(indices) for indices, _ in jobs())
        return (
            self._ahead(load, jobs()) if self._num_workers > 0 else itertools.starmap(load, jobs())
        )

    def _ahead(self, load: Load, jobs: Iterator[tuple[Sequence[int], int]]) -> Iterator[Any]:
        pool: futures.Executor
        if self._thread_pool or "fork" not in multiprocessing.get_all_start_methods():
            pool = futures.ThreadPoolExecutor(self._num_workers, "ndengine-loader")
        else:
            fork = multiprocessing.get_context("fork")
            pool = futures.ProcessPoolExecutor(self._num_workers, fork, _start_worker, (load,))
            load = _load_in_worker
        submitted = (pool.submit(load, *job) for job in jobs)
        stuck = False
        try:
            waiting = collections.deque(itertools.islice(submitted, self._prefetch))
            while True:
                waiting.extend(itertools.islice(submitted, 1))
                if not waiting:
                    return
                if stuck := not futures.wait([waiting[0]], self._timeout).done:
                    raise MXNetError(
                        f"DataLoader: no batch came within {self._timeout} s. If loading is meant"
                        " to take that long, raise `timeout`."
                    )
                yield waiting.popleft().result()
        except futures.BrokenExecutor as error:
            raise MXNetError(
                "DataLoader: a worker died. Set num_workers=0 to see whether the dataset crashes."
            ) from error
        finally:
            # The executor has no public way to stop a stuck process before Python 3.14.
            for process in list(getattr(pool, "_processes", {}).values()) if stuck else ():
                process.kill()
            pool.shutdown(wait=not stuck, cancel_futures=True)
