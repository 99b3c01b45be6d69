"""The "mpi" store. Every rank holds all the values, and applies the same updates to them."""

from __future__ import annotations

from typing import Any

from ndengine.kvstore import buckets, channel
from ndengine.kvstore.replicas import Replicas
from ndengine.kvstore.store import Key, KVStore


class MPIStore(KVStore):
    """`init` takes rank 0's value, and `push` sums over all ranks. All must make the same calls."""

    def __init__(self) -> None:
        super().__init__("mpi")
        self._channel = channel.world()

    @property
    def rank(self) -> int:
        return self._channel.comm.rank

    @property
    def num_workers(self) -> int:
        return self._channel.comm.size

    def replicas(self) -> Replicas:
        return Replicas(self._channel.duplicate())

    def _from_first_rank(self, key: Key, value: Any) -> Any:
        buckets.broadcast(self._channel, repr(key), value)
        return value

    def _over_ranks(self, key: Key, total: Any) -> Any:
        bucket, result = buckets.bucket_for({repr(key): total}), total.copy()
        bucket.start_sum(self._channel, [total])
        self._channel.finish()
        bucket.unload([result])
        return result
