"""Where and when a ready task runs. Each device has a lane of workers, and so have copies.

The caller holds the engine's lock. `add` and `wake` may be repeated without harm, and only workers
change the rest, so Ctrl-C cannot leave anything here half done.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from queue import SimpleQueue

from ndengine.engine.dependencies import ExecType, Task
from ndengine.engine.threads import thread_budget

#: The key of the copy lane. Those of the other lanes are devices.
COPY_LANE = ExecType.kCrossDeviceCopy


@dataclass(eq=False)
class Lane:
    """Ready tasks, and workers that run up to `width` of them at once. Idle ones wait on `bell`."""

    name: str
    width: int
    ready: list[tuple[int, int, Task]] = field(default_factory=list)
    running: set[Task] = field(default_factory=set)
    idle: set[int] = field(default_factory=set)
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Lanes:
    """All the lanes of one engine. A new worker runs `work(lane)`."""

    def __init__(self, work: Callable[[Lane], None]) -> None:
        self._work = work
        self._lanes: dict[Hashable, Lane] = {}
        self._order = itertools.count()

    def add(self, task: Task) -> None:
        """Queue a task that has no blockers."""
        lane = self._lanes.get(task.lane)
        if lane is None:
            # Even with one CPU, a task that blocks on I/O should not hold up every other.
            usual = Lane(str(task.lane or "default"), max(2, thread_budget()))
            lane = self._lanes[task.lane] = Lane("copy", 1) if task.lane is COPY_LANE else usual
        heapq.heappush(lane.ready, (-task.priority, next(self._order), task))

    def _next(self, lane: Lane) -> Task | None:
        while lane.ready and lane.ready[0][2].started:
            heapq.heappop(lane.ready)
        if not lane.ready or len(lane.running) >= lane.width:
            return None
        task, busy = lane.ready[0][2], 0
        for other in tuple(self._lanes.values()):
            for running in other.running:
                busy += running.threads
        fits = not busy or not task.threads or busy + task.threads <= thread_budget()
        return task if fits else None

    def is_next(self, task: Task) -> bool:
        """Whether a worker is about to start `task`."""
        return not task.blockers and self._next(self._lanes[task.lane]) is task

    def take(self, lane: Lane) -> Task | None:
        """The task that the calling worker is to run. If there is none, it counts as idle."""
        task = self._next(lane)
        if task is None:
            lane.idle.add(threading.get_ident())
        else:
            lane.idle.discard(threading.get_ident())
            lane.running.add(task)
            task.started = True
        return task

    def wake(self) -> None:
        """Rouse or start a worker in each lane whose next task may begin."""
        for lane in tuple(self._lanes.values()):
            if not lane.ready or self._next(lane) is None:
                continue
            if not lane.idle:
                name = f"ndengine-{lane.name}"
                threading.Thread(target=self._start, args=(lane,), name=name, daemon=True).start()
            elif lane.bell.empty():
                lane.bell.put(None)

    def _start(self, lane: Lane) -> None:
        lane.idle.add(threading.get_ident())  # without the lock, or `wake` would start more
        self._work(lane)
