"""Run functions concurrently, with the results they would have had in push order.

Each push lists the variables it reads and those it writes. Reads of a variable may overlap; a
write has it alone. The engine knows nothing of arrays, ops or gradients.

Invariants:
  * One lock guards all the state here, and it is never held while a task runs.
  * A failed task marks what it writes. Tasks that read those variables are skipped and pass the
    failure on. A task that writes a variable without reading it replaces the mark.
  * Threads that wait do not run other tasks, so Ctrl-C never lands in the middle of one. A worker
    that waits gives up its share of the budget, so tasks may themselves push and wait.
  * Idle workers sleep on a lock.

Start reading at `Engine.push`.
"""

from __future__ import annotations

import heapq
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from ndengine import settings
from ndengine.engine.dependencies import ExecType, Failure, Task, Var, check_alive, link, unlink
from ndengine.engine.threads import thread_budget
from ndengine.errors import ArgumentError, MXNetError, blame

#: A push waits while unfinished tasks hold more than this.
QUEUE_BYTES = 64 << 20
_TASK_BYTES = 1 << 10
_FAILURES_KEPT = 100
_COPY_LANE = "copy"


@dataclass(eq=False)
class _Lane:
    """The ready tasks of one device, and the workers that take them."""

    name: str
    wake: threading.Condition
    ready: list[tuple[int, int, Task]] = field(default_factory=list)
    idle: int = 0
    running: int = 0


class _PerThread(threading.local):
    task: Task | None = None
    bulk_size = 0


class Engine:
    """A dependency engine. The package has one, `ndengine.engine.default`."""

    def __init__(self) -> None:
        self._pending: dict[Task, None] = {}
        self._unreported: dict[Failure, None] = {}
        self._held: list[Task] = []
        self._bytes = 0
        self._order = itertools.count()
        self._thread = _PerThread()
        self._forget_threads()

    def _forget_threads(self) -> None:
        #: Whoever writes a variable without pushing holds this, so that no update is lost.
        self.lock = threading.RLock()
        self._progress = threading.Condition(self.lock)
        self._lanes: dict[Hashable, _Lane] = {}
        self._threads_in_use = 0
        self._gate_closed = False

    def push(
        self,
        function: Callable[..., object],
        reads: Iterable[Var] = (),
        writes: Iterable[Var] = (),
        *,
        priority: int = 0,
        device: Hashable = None,
        exec_type: ExecType = ExecType.kSync,
        name: str | None = None,
        nbytes: int = 0,
        threads: int = 1,
    ) -> None:
        """Run `function` after the earlier tasks that it conflicts with.

        List a variable under both `reads` and `writes` if the function updates it. Among ready
        tasks of one device, the highest `priority` starts first. `nbytes` is the memory that the
        task holds while queued, and `threads` the share of the budget that it uses while it runs.
        A kAsync function receives a callback, to be called once with no argument or an exception.
        """
        copying = exec_type is ExecType.kCrossDeviceCopy
        name = name or getattr(function, "__name__", None) or "task"
        task = Task(
            function, tuple(reads), tuple(writes), name, exec_type,
            _COPY_LANE if copying else device, priority, 0 if copying else threads,
            nbytes + _TASK_BYTES,
        )  # fmt: skip
        synchronous = settings.current.engine == "sync"
        task.started = here = synchronous or exec_type is ExecType.kLocal
        with self.lock:
            if self._thread.task is None:  # a task that waited for room could wait for itself
                self._wait(lambda: self._has_room(task))
            check_alive(task)
            if not here:
                self._enqueue(task)
                return
        self._run_here(task)

    def _has_room(self, task: Task) -> bool:
        if self._gate_closed:
            return False
        # Two tasks always fit, so that even the largest can overlap.
        return len(self._pending) < 2 or self._bytes + task.nbytes <= QUEUE_BYTES

    def _admit(self, task: Task) -> None:
        if task not in self._pending:
            self._pending[task] = None
            self._bytes += task.nbytes
        link(task)
        if not task.blockers and not task.started:
            self._held.append(task)

    def _enqueue(self, task: Task) -> None:
        try:
            self._admit(task)
        except BaseException:
            self._admit(task)
            self._release_held()
            raise
        if self._held and len(self._held) >= self._thread.bulk_size:
            self._release_held()
            # Python would let a woken worker wait 5 ms for the interpreter lock; hand it over.
            if not task.blockers and self._may_start(task):
                self._progress.wait_for(lambda: task.started, timeout=0.001)

    def _run_here(self, task: Task) -> None:
        task.threads = 0
        try:
            with self.lock:
                self._admit(task)
                self._wait(lambda: not task.blockers)
        except BaseException:  # interrupted before it began, so a worker takes it over
            with self.lock:
                task.started = False
                self._admit(task)
                self._release_held()
            raise
        escaped = self._execute(task)
        if escaped is not None and not isinstance(escaped, Exception):
            raise escaped
        with self.lock:
            self._wait(lambda: task.finished)

    # Choosing where and when a ready task runs

    def _release_held(self) -> None:
        while self._held:
            self._make_ready(self._held[0])
            del self._held[0]
        self._wake_workers()

    def _make_ready(self, task: Task) -> None:
        lane = self._lanes.get(task.lane)
        if lane is None:
            lane = self._lanes[task.lane] = _Lane(str(task.lane), threading.Condition(self.lock))
        heapq.heappush(lane.ready, (-task.priority, next(self._order), task))

    def _may_start(self, task: Task) -> bool:
        if task.lane == _COPY_LANE:
            return not self._lanes[task.lane].running
        # Even with one CPU, a task that blocks on I/O should not hold up every other.
        room = max(2, thread_budget()) - self._threads_in_use
        return not self._threads_in_use or task.threads <= room

    def _next_task(self, lane: _Lane) -> Task | None:
        while lane.ready and lane.ready[0][2].started:
            heapq.heappop(lane.ready)
        if lane.ready and self._may_start(lane.ready[0][2]):
            return lane.ready[0][2]
        return None

    def _wake_workers(self, except_in: _Lane | None = None) -> None:
        for lane in self._lanes.values():
            if lane is except_in or self._next_task(lane) is None:
                continue
            if lane.idle:
                lane.wake.notify()
            else:
                name = f"ndengine-{lane.name}"
                threading.Thread(target=self._work, args=(lane,), name=name, daemon=True).start()
                lane.idle += 1

    def _occupy(self, task: Task, sign: int) -> None:
        self._threads_in_use += sign * task.threads
        self._lanes[task.lane].running += sign

    def _work(self, lane: _Lane) -> None:
        self._thread.task = None
        with self.lock:
            while True:
                while (task := self._next_task(lane)) is None:
                    lane.wake.wait()
                task.started = True
                lane.idle -= 1
                self._occupy(task, 1)
                self._wake_workers()
                self._progress.notify_all()
                self.lock.release()
                try:
                    self._execute(task, lane)
                finally:
                    self.lock.acquire()
                self._occupy(task, -1)
                lane.idle += 1
                self._wake_workers(except_in=lane)

    def _execute(self, task: Task, lane: _Lane | None = None) -> BaseException | None:
        """Run a task that has no blockers, and return what it raised. `lane` is the caller's."""
        function, task.function = task.function, None
        assert function is not None
        outer = self._thread.task
        failure, escaped = task.inherited_failure(), None
        try:
            # A task run by its pusher inherits that thread's share of the budget, if it has one.
            self._thread.task = task if lane or outer is None else outer
            if failure is None and task.exec_type is ExecType.kAsync:
                function(lambda error=None: self._complete(task, error))
                return None
            if failure is None:
                function()
        except BaseException as error:
            failure, escaped = self._new_failure(task, error), error
        finally:
            self._thread.task = outer
        del function  # its arrays go back to the pool before anyone is told
        self._finish(task, failure, lane)
        return escaped

    def _new_failure(self, task: Task, error: BaseException) -> Failure:
        failure = Failure(task.name, error)
        with self.lock:
            if len(self._unreported) < _FAILURES_KEPT:
                self._unreported[failure] = None
        return failure

    def _complete(self, task: Task, error: BaseException | None) -> None:
        if task.finished:
            raise MXNetError(f"{task.name}: its completion callback was called twice.")
        self._finish(task, None if error is None else self._new_failure(task, error))

    def _finish(self, task: Task, failure: Failure | None, lane: _Lane | None = None) -> None:
        with self.lock:
            if task.finished:
                return
            try:
                self._retire(task, failure, lane)
            except BaseException:
                self._retire(task, failure, lane)
                raise

    def _retire(self, task: Task, failure: Failure | None, lane: _Lane | None) -> None:
        for later in unlink(task, failure):
            if not later.started:
                self._make_ready(later)
        if task in self._pending:
            del self._pending[task]
            self._bytes -= task.nbytes
        task.dependents = []
        self._progress.notify_all()
        self._wake_workers(except_in=lane)  # that lane's own worker is about to look

    # Waiting

    def _wait(self, done: Callable[[], bool]) -> None:
        """Sleep until `done()`. The caller holds the lock."""
        if done():
            return
        task = self._thread.task
        lent = task if task is not None and (task.threads or task.lane == _COPY_LANE) else None
        if lent is not None and lent.lane not in self._lanes:
            lent = None
        if lent is not None:
            self._occupy(lent, -1)
        try:
            self._release_held()
            self._progress.wait_for(done)
        finally:
            if lent is not None:
                self._occupy(lent, 1)

    def _wait_for_tasks(self, tasks: list[Task]) -> None:
        if self._thread.task in tasks:
            raise MXNetError(f"{self._thread.task.name}: a task cannot wait for itself.")

        def done() -> bool:
            while tasks and tasks[-1].finished:
                tasks.pop()
            return not tasks

        self._wait(done)

    def _raise(self, failure: Failure) -> None:
        self._unreported.pop(failure, None)
        raise blame(failure.name, failure.error)

    def wait_for_var(self, var: Var, *, readers: bool = False) -> None:
        """Wait for the writes to `var` pushed so far, and raise the failure that spoiled it.

        With `readers`, also wait for the tasks that read it, so that the caller may overwrite it.
        """
        with self.lock:
            tasks = [var.writer] if var.writer else []
            self._wait_for_tasks([*tasks, *(var.readers or ())] if readers else tasks)
            if var.failure is not None:
                self._raise(var.failure)

    def wait_for_all(self) -> None:
        """Wait for every task pushed so far, and raise the first failure that no wait has raised."""
        with self.lock:
            self._wait_for_tasks(list(self._pending))
            if not self._unreported:
                return
            first, *others = self._unreported
            self._unreported.clear()
        error = blame(first.name, first.error)
        for other in others:
            error.add_note(f"Also failed: {blame(other.name, other.error)}")
        raise error

    def delete_variable(self, var: Var, on_delete: Callable[[], object] | None = None) -> None:
        """Refuse new uses of `var`, and call `on_delete` after those that are pending."""
        self.push(on_delete or (lambda: None), writes=[var], name="delete_variable")
        var.deleted = True

    def set_bulk_size(self, size: int) -> int:
        """Let this thread gather `size` ready tasks before it wakes a worker; return the old size.

        Any wait releases the tasks gathered so far.
        """
        if size < 0:
            raise ArgumentError(f"set_bulk_size: the size cannot be negative, got {size}.")
        previous, self._thread.bulk_size = self._thread.bulk_size, size
        with self.lock:
            self._release_held()
        return previous

    # The life of the process

    def before_fork(self) -> None:
        """Finish the pending work and keep the lock, so that the child inherits a settled state."""
        self.lock.acquire()
        if self._thread.task is None:
            self._gate_closed = True
            self._wait(lambda: not self._pending)

    def after_fork_in_parent(self) -> None:
        """Undo `before_fork`."""
        self._gate_closed = False
        self._progress.notify_all()
        self.lock.release()

    def after_fork_in_child(self) -> None:
        """Start again without workers. Work is left over only if a task itself forked."""
        self._forget_threads()
        lost = Failure("fork", MXNetError("this value was still being computed in the parent."))
        for task in self._pending:
            unlink(task, lost)
        self._pending.clear()
        self._held.clear()
        self._bytes = 0
        self._thread.task = None

    def at_exit(self) -> None:
        """Finish the pending work, unless Ctrl-C is the reason to exit, and print lost failures."""
        if getattr(sys, "last_type", None) is KeyboardInterrupt:
            return
        try:
            while self._pending or self._unreported:
                self.wait_for_all()
        except MXNetError as error:
            print(f"ndengine: a failure was never waited for: {error}", file=sys.stderr)
