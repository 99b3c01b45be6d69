"""Sum one model's gradients over ranks, starting while backward is still running.

A rank cannot know which backward pass is the last before a step, so it guesses that this step will
go as the previous one did. A wrong guess costs time, and changes no result. In every step, each
rank issues exactly these collectives:

  1. Every bucket once, in a fixed order: during backward if it seems ready, or else at the step.
  2. A vote on which gradients any rank has, and which buckets changed after a rank had sent them.
  3. Those buckets again.

Buckets hold copies, so a gradient keeps its local value until `sum_gradients`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.core.delivery import watchers
from ndengine.kvstore import buckets
from ndengine.kvstore.channel import Channel, library
from ndengine.ndarray import Mark, NDArray, storage_of


@dataclass
class _Gradient:
    mark: Mark
    #: How many backward passes have reached it since the last step, and how many are expected to.
    passes: int = 0
    expected: float = 1
    #: Its `stamp` after the latest pass, and when it was sent.
    delivered: Any = None
    sent: Any = None

    def term(self) -> NDArray | None:
        """What this rank adds to the sum."""
        return self.mark.grad if self.mark.fresh else None

    def stamp(self) -> Any:
        """A value that changes whenever `term` may have."""
        if not self.mark.fresh:
            return None
        var = storage_of(self.mark.grad)
        return object() if var.exposed else (var, var.version)

    def learn(self) -> None:
        """Expect the next step to be like this one."""
        edited = self.passes and self.delivered != self.stamp()  # clipped, for instance
        self.expected = math.inf if edited else max(self.passes, self.mark.fresh)
        self.passes = 0


class Replicas:
    """Keeps the copies of one model, one on each rank, the same."""

    _made = 0

    def __init__(self, channel: Channel) -> None:
        Replicas._made += 1
        self._channel = channel
        self._gradients: dict[str, _Gradient] = {}
        self._buckets: list[buckets.Bucket] = []
        self._layout = ""
        #: How many of the buckets have been sent since the last step.
        self._started = 0

    def broadcast(self, name: str, x: NDArray) -> None:
        """Give `x` the values that it has on rank 0."""
        buckets.broadcast(self._channel, name, x)

    def sum_gradients(self, marks: Mapping[str, Mark], check: Callable[[set[str]], None]) -> None:
        """Give each gradient the sum of those that are fresh on any rank, and make it fresh.

        `check` first gets the names of those. If it raises, the gradients stay as they were.
        """
        self._follow(marks)
        gradients, early = self._gradients, self._buckets[: self._started]
        changed = [any(g.sent != g.stamp() for g in self._members(bucket)) for bucket in early]
        self._send_the_rest()
        votes = np.array([*(g.mark.fresh for g in gradients.values()), *changed], np.uint8)
        votes = np.pad(votes, (0, len(self._buckets) - len(early)))
        comm, mpi = self._channel.comm, library()
        self._channel.run("a step", lambda: comm.Allreduce(mpi.IN_PLACE, votes, mpi.MAX))
        reached = {name for name, vote in zip(gradients, votes.tolist(), strict=False) if vote}
        check(reached)
        for bucket, again in zip(self._buckets, votes[len(gradients) :], strict=True):
            if again:
                self._send(bucket)
        self._channel.finish()
        for name, gradient in gradients.items():
            gradient.learn()
            gradient.mark.fresh = name in reached
        for bucket in self._buckets:
            bucket.unload([g.term() for g in self._members(bucket)])

    def stop_watching(self) -> None:
        """Have backward passes send nothing."""
        for gradient in self._gradients.values():
            watchers.pop(gradient.mark, None)

    def _follow(self, marks: Mapping[str, Mark]) -> None:
        """Catch up with parameters that have been frozen, cast or replaced."""
        if marks == {name: gradient.mark for name, gradient in self._gradients.items()}:
            return
        # Backward tends to reach the last parameters first.
        grads = {name: marks[name].grad for name in reversed(list(marks))}
        layout = buckets.describe(grads)
        if layout != self._layout:
            self._send_the_rest()  # another rank may have sent them already
            self._layout, self._buckets = layout, buckets.fill_buckets(grads)
        self.stop_watching()
        # Whatever has been sent for these names counts as changed.
        self._gradients = {name: _Gradient(mark, sent=object()) for name, mark in marks.items()}
        for gradient in self._gradients.values():
            watchers[gradient.mark] = functools.partial(self._on_delivery, gradient)

    def _on_delivery(self, gradient: _Gradient) -> None:
        gradient.passes += 1
        gradient.delivered = gradient.stamp()
        if settings.current.engine == "sync":  # sending would wait for the other ranks
            return
        for bucket in self._buckets[self._started :]:
            members = self._members(bucket)
            # NCCL can hang if ranks order the sums of two communicators differently. Steps come in
            # the same order everywhere, but early sums do not.
            unsafe = Replicas._made > 1 and any(g.mark.grad.device.is_gpu for g in members)
            if unsafe or any(g.passes < g.expected for g in members):
                break
            self._send(bucket)
            self._started += 1

    def _members(self, bucket: buckets.Bucket) -> list[_Gradient]:
        return [self._gradients[name] for name in bucket.names]

    def _send(self, bucket: buckets.Bucket) -> None:
        members = self._members(bucket)
        bucket.start_sum(self._channel, [g.term() for g in members])
        for gradient in members:
            gradient.sent = gradient.stamp()

    def _send_the_rest(self) -> None:
        for bucket in self._buckets[self._started :]:
            self._send(bucket)
        self._started = 0
