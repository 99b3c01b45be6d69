"""Run functions concurrently, with the results they would have had in push order.

Each push lists the variables it reads and those it writes. Reads of a variable may overlap; a
write has it alone. The engine knows nothing of arrays, ops or gradients.

Invariants:
  * One lock guards all the state here, and the engine never holds it while a task runs.
  * A failed task marks what it writes. Tasks that read those variables are skipped and pass the
    failure on. A task that writes a variable without reading it replaces the mark.
  * Threads that wait do not run other tasks, so Ctrl-C never lands in the middle of one. A worker
    that waits gives up its place in its lane, so tasks may themselves push and wait.
  * Ctrl-C may land anywhere else. An interrupted push has either happened whole or not at all.
  * Idle workers sleep on a lock.

Start reading at `Engine.push`. See docs/engine.md for the rules as users see them.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable

from ndengine import settings
from ndengine._utils.hooks import NaNError
from ndengine.engine.cgroups import usable_memory
from ndengine.engine.dependencies import (
    ExecType,
    Failure,
    Task,
    Var,
    check_alive,
    conflicts,
    downstream,
    link,
    unlink,
)
from ndengine.engine.lanes import COPY_LANE, Lane, Lanes
from ndengine.errors import ArgumentError, DTypeError, MXNetError

#: A push waits while unfinished tasks hold more than this.
QUEUE_BYTES = int(min(64 << 20, usable_memory() / 16))
#: A fork stops waiting for pending work when no task has finished for this many seconds.
FORK_PATIENCE = 10.0
_TASK_BYTES = 1 << 10
_FAILURES_SHOWN = 10


class _PerThread(threading.local):
    #: The tasks that this thread is in the middle of, outermost first.
    tasks: tuple[Task, ...] = ()
    #: Set on workers only.
    lane: Lane | None = None
    bulk_size = 0


def _in_full(step: Callable[..., None], *args: object) -> None:
    """Do a step that is safe to repeat. If Ctrl-C cuts it short, finish it before giving way."""
    try:
        step(*args)
    except BaseException:
        step(*args)
        raise


def _stops_the_caller(error: BaseException) -> bool:
    """Ctrl-C, `sys.exit` and the check for NaN are not left for a wait to raise."""
    return isinstance(error, NaNError) or not isinstance(error, Exception)


class Engine:
    """A dependency engine. The package has one, `ndengine.engine.default`."""

    def __init__(self) -> None:
        #: Clients that hold work back add a function here that pushes it.
        self.before_wait_for_all: list[Callable[[], None]] = []
        #: Each sees every task as it is pushed, and may replace its `function`.
        self.observers: list[Callable[[Task], None]] = []
        self._serials = itertools.count()
        self._thread = _PerThread()
        self._had_workers = False
        self._start_afresh()
        self.watch_forks()
        atexit.register(self._at_exit)

    def _start_afresh(self) -> None:
        #: Whoever writes a variable without pushing holds this, so that no update is lost.
        self.lock = threading.RLock()
        self._progress = threading.Condition(self.lock)
        self._lanes = Lanes(self._work)
        self._pending: dict[Task, None] = {}
        self._unreported: dict[Failure, None] = {}
        #: Pushed, but not yet shown to the workers.
        self._held: list[Task] = []
        self._bytes = 0
        self._forking: list[int] = []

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
        threads: int = 0,
    ) -> None:
        """Run `function` after the earlier tasks that it conflicts with.

        List a variable under both `reads` and `writes` if the function updates it. Among ready
        tasks of one device, the highest `priority` starts first. `nbytes` is the memory that the
        task holds while queued, and `threads` is how many cores of the budget it keeps busy.
        A kAsync function receives a callback, to be called once with no argument or an exception.
        """
        name = name or getattr(function, "__name__", None) or "task"
        if not callable(function) or not isinstance(exec_type, ExecType):
            raise DTypeError(
                f"push: expected a function and an ExecType: {function!r}, {exec_type!r}."
            )
        hash(device)  # a worker that met a bad lane, priority or count would have nobody to tell
        outer, copying = self._thread.tasks, exec_type is COPY_LANE
        task = Task(
            function, tuple(reads), tuple(writes), name, exec_type,
            COPY_LANE if copying else device, operator.index(priority),
            0 if copying else operator.index(threads), nbytes + _TASK_BYTES,
            outer[0].serial if outer else next(self._serials),
        )  # fmt: skip
        for observe in self.observers:
            observe(task)
        here = False
        try:
            with self.lock:
                if not outer and not self._has_room(task.nbytes):  # a task could wait for itself
                    self._wait(lambda: self._has_room(task.nbytes))
                check_alive(task)
                task.started = here = self._runs_here(task)
                _in_full(self._admit, task)
                if not here:
                    self._hand_over(task)
                elif task.blockers:
                    self._wait(lambda: not task.blockers)
            if here:
                self._run_here(task)
        except BaseException:
            self._recover(task, here)
            raise

    def wait_for_room(self, nbytes: int) -> None:
        """Wait as `push` would for a task that holds `nbytes`, before those are allocated."""
        if not self._thread.tasks and not self._has_room(nbytes):
            with self.lock:
                self._wait(lambda: self._has_room(nbytes))

    def _has_room(self, nbytes: int) -> bool:
        # Two tasks always fit, so that even the largest can overlap.
        fits = len(self._pending) < 2 or self._bytes + nbytes <= QUEUE_BYTES
        return fits and not self._forking

    def _runs_here(self, task: Task) -> bool:
        local = task.exec_type is ExecType.kLocal
        if not local and settings.current.engine != "sync":
            return False
        earlier = conflicts(task.reads, task.writes)
        if local:
            self._refuse_deadlock(earlier)
        return local or not self._follows_this_thread(earlier)

    def _admit(self, task: Task) -> None:
        if task not in self._pending:
            self._pending[task] = None
            self._bytes += task.nbytes
        link(task)
        if not task.started:
            self._held.append(task)

    def _hand_over(self, task: Task) -> None:
        if len(self._held) >= self._thread.bulk_size:
            self._release_held()
            # Python would let a woken worker wait 5 ms for the interpreter lock; give it up now.
            if self._lanes.is_next(task):
                self._sleep(lambda: task.started, timeout=0.001)

    def _release_held(self) -> None:
        if self._held and not self._had_workers:
            # Fork handlers run latest first. Tasks must finish before other handlers take locks,
            # such as the compiler's or those of `logging`, that the tasks may need.
            self._had_workers = True
            self.watch_forks()
        for task in self._held:
            if not task.blockers:
                self._lanes.add(task)
        self._held.clear()
        self._lanes.wake()

    def _recover(self, task: Task, here: bool) -> None:
        """Leave nothing stranded by a push that was interrupted."""
        with self.lock:
            if here and task in self._pending:
                if task.function is not None:  # it has not begun, so a worker takes it over
                    task.started = False
                    self._held.append(task)
                elif task.exec_type is not ExecType.kAsync:
                    self._retire(task, Failure(task.name, KeyboardInterrupt()))
            self._release_held()

    # Running

    def _work(self, lane: Lane) -> None:
        self._thread.lane = lane
        task, failure, done = None, None, False
        while self._thread.lane is lane:  # which ends only in the child of a task that forked
            with self.lock:
                if task is not None:
                    lane.running.discard(task)
                    if done:
                        self._settle(task, failure)
                task, failure = self._lanes.take(lane), None
                self._lanes.wake()
                self._progress.notify_all()
            if task is None:
                lane.bell.get()
            else:
                done, failure = self._execute(task)

    def _run_here(self, task: Task) -> None:
        inherited = task.inherited_failure()
        done, failure = self._execute(task)
        with self.lock:
            if done:
                _in_full(self._retire, task, failure)
            if failure and failure is not inherited and _stops_the_caller(failure.error):
                self._unreported.pop(failure, None)
                raise failure.error
            if task.exec_type is not ExecType.kLocal and not self._thread.tasks:
                self._wait_for_family(lambda serial: serial == task.serial)
            elif not task.finished:
                self._wait(lambda: task.finished)

    def _execute(self, task: Task) -> tuple[bool, Failure | None]:
        """Run a task that has no blockers. Say whether it is over, and how it failed."""
        outer, failure = self._thread.tasks, task.inherited_failure()
        # Once `function` goes out of scope, its arrays return to the pool: before anyone is told.
        function, task.function = task.function, None
        assert function is not None
        try:
            self._thread.tasks = (*outer, task)
            if failure is None and task.exec_type is ExecType.kAsync:
                function(functools.partial(self._complete, task))
                return False, None
            if failure is None:
                function()
        except BaseException as error:
            return True, self._new_failure(task, error)
        finally:
            # A forked child has no tasks. Nothing is called here, so Ctrl-C cannot land.
            self._thread.tasks = self._thread.tasks and outer
        return True, failure

    def _new_failure(self, task: Task, error: BaseException) -> Failure:
        failure = Failure(task.name, error)
        if settings.current.engine != "sync" and isinstance(error, Exception):
            failure.let_frames_go()  # but a debugger needs them
        with self.lock:
            self._unreported[failure] = None
        return failure

    def _complete(self, task: Task, error: object = None) -> None:
        if error is not None and not isinstance(error, BaseException):
            error = TypeError(f"its completion callback takes an exception, not {error!r}.")
        with self.lock:
            if task.finished:
                raise MXNetError(f"{task.name}: its completion callback was called too late.")
            _in_full(self._retire, task, None if error is None else self._new_failure(task, error))

    def _settle(self, task: Task, failure: Failure | None) -> None:
        if task in self._pending:
            for later in unlink(task, failure):
                if not later.started:
                    self._lanes.add(later)
            del self._pending[task]
            self._bytes -= task.nbytes
            task.finished, task.dependents = True, []

    def _retire(self, task: Task, failure: Failure | None) -> None:
        self._settle(task, failure)
        self._progress.notify_all()
        self._lanes.wake()

    # Waiting. Each of these is called with the lock held.

    def _sleep(self, done: Callable[[], bool], timeout: float | None = None) -> bool:
        try:
            return self._progress.wait_for(done, timeout)
        except BaseException:
            # A Condition can be interrupted between giving up the lock and its own `try`.
            if not self.lock._is_owned():  # type: ignore[attr-defined]
                self.lock.acquire()
            raise

    def _wait(self, done: Callable[[], bool]) -> None:
        lane, tasks = self._thread.lane, self._thread.tasks
        place = lane.running if lane and tasks and not done() else set()
        place.difference_update(tasks)
        self._release_held()
        self._sleep(done)
        place.update(tasks[:1])

    def _follows_this_thread(self, tasks: Iterable[Task]) -> bool:
        """Whether one of `tasks` cannot finish until the caller's own task has."""
        mine = [task for task in self._thread.tasks if not task.finished]
        return bool(mine) and not downstream(mine).isdisjoint(tasks)

    def _refuse_deadlock(self, tasks: Iterable[Task]) -> None:
        if self._follows_this_thread(tasks):
            name = self._thread.tasks[-1].name
            raise MXNetError(f"{name}: a task cannot wait for itself, or for work that follows it.")

    def _wait_for_tasks(self, tasks: list[Task]) -> None:
        def done() -> bool:
            while tasks and tasks[-1].finished:
                tasks.pop()
            return not tasks

        self._refuse_deadlock(tasks)
        self._wait(done)

    def _wait_for_family(self, chosen: Callable[[int], bool]) -> None:
        """Wait for the tasks with the chosen serials, and so for all that those push."""
        while tasks := [task for task in self._pending if chosen(task.serial)]:
            self._wait_for_tasks(tasks)

    def _holds(self, var: Var, *, alone: bool) -> bool:
        """Whether the caller's task has its turn at `var`, and has pushed no write to it."""
        for task in self._thread.tasks:
            if not task.finished and (var in task.writes or (var in task.reads and not alone)):
                writer = var.writer
                return writer is None or writer is task or writer.serial != task.serial
        return False

    def wait_for_var(self, var: Var, *, readers: bool = False) -> None:
        """Wait for the writes to `var` pushed so far, and raise the failure that spoiled it.

        With `readers`, also wait for the tasks that read it, so that the caller may overwrite it.
        """
        with self.lock:
            if self._holds(var, alone=readers):
                return
            self._wait_for_tasks(list(conflicts([var], ([var] if readers else []))))
            if var.failure is not None:
                self._unreported.pop(var.failure, None)
                raise var.failure.restated()

    def wait_for_all(self) -> None:
        """Wait for every task pushed so far, and raise the first failure not yet raised."""
        for push_the_rest in self.before_wait_for_all:
            push_the_rest()
        with self.lock:
            self._wait_for_family(next(self._serials).__gt__)
            failures, self._unreported = list(self._unreported), {}
        if failures:
            raise _summary(failures)

    def in_task(self) -> bool:
        """Whether this thread is running a task."""
        return bool(self._thread.tasks)

    def delete_variable(self, var: Var, on_delete: Callable[[], object] | None = None) -> None:
        """Refuse new uses of `var`, and call `on_delete` after those that are pending."""
        self.push(on_delete or (lambda: None), writes=[var], name="delete_variable")
        var.deleted = True

    def set_bulk_size(self, size: int) -> int:
        """Let this thread gather `size` tasks before it wakes a worker; return the old size.

        A wait that has to block releases the tasks gathered so far.
        """
        if operator.index(size) < 0:
            raise ArgumentError(f"set_bulk_size: the size cannot be negative, got {size}.")
        previous, self._thread.bulk_size = self._thread.bulk_size, size
        with self.lock:
            self._release_held()
        return previous

    # The life of the process

    def watch_forks(self) -> None:
        """Have a fork settle the engine before it runs the handlers registered so far."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork_in_parent,
                after_in_child=self._after_fork_in_child,
            )

    def _before_fork(self) -> None:
        """Finish the pending work and keep the lock, so that the child inherits a settled state."""
        self.lock.acquire()
        again = threading.get_ident() in self._forking
        self._forking.append(threading.get_ident())
        if not again and not self._thread.tasks:
            self._release_held()
            # A task may be waiting for something that this thread does only after the fork.
            while self._pending and self._progress.wait(FORK_PATIENCE):
                pass

    def _after_fork_in_parent(self) -> None:
        if threading.get_ident() not in self._forking:
            return  # this handler was registered while the fork was waiting
        self._forking.remove(threading.get_ident())
        self._progress.notify_all()
        self.lock.release()

    def _after_fork_in_child(self) -> None:
        """Start again without workers. Failures that nobody has seen are the parent's to report."""
        lost = Failure("fork", MXNetError("this value was still being computed in the parent."))
        for task in self._pending:
            unlink(task, lost)
            task.finished = True
        self._thread.tasks, self._thread.lane = (), None
        self._start_afresh()

    def _at_exit(self) -> None:
        """Finish the pending work, unless Ctrl-C is the reason to exit, and print lost failures."""
        if getattr(sys, "last_type", None) is KeyboardInterrupt:
            return
        try:
            self.wait_for_all()
        except MXNetError as error:
            lines = [f"ndengine: a failure was never waited for: {error}"]
            print(*lines, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)


def _summary(failures: list[Failure]) -> MXNetError:
    """The first failure, with notes on the others."""
    error = failures[0].restated()
    for other in failures[1:_FAILURES_SHOWN]:
        error.add_note(f"Also failed: {other.restated()}")
    if len(failures) > _FAILURES_SHOWN:
        error.add_note(f"So did {len(failures) - _FAILURES_SHOWN} more tasks.")
    return error
