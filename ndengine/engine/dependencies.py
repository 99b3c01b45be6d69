"""Variables and tasks: who has to wait for whom. Nothing here runs a task or takes a lock.

A task waits for the last writer of everything it touches, and for the readers of what it writes.
`link` and `unlink` may be repeated without harm, so a caller that Ctrl-C interrupts halfway
through either one calls it again before it lets go of the lock.
"""

from __future__ import annotations

import contextlib
import enum
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from ndengine.errors import DTypeError, MXNetError, blame


class ExecType(enum.Enum):
    """Where a task runs, and when it counts as finished."""

    kSync = "on a worker of its device; finished when the function returns"
    kAsync = "on a worker of its device; finished when it calls its completion callback"
    kLocal = "on the thread that pushes it, which first waits for its dependencies"
    kCrossDeviceCopy = "on the copy lane, outside the thread budget, so it overlaps with compute"


class Failure:
    """One task's error, shared by every variable that it spoils."""

    def __init__(self, name: str, error: BaseException) -> None:
        self.name, self.error = name, error

    def let_frames_go(self) -> None:
        """Turn the traceback into a note. Its frames would keep the task's arrays alive."""
        error = self.error
        with contextlib.suppress(AttributeError):  # a frozen dataclass can be an exception
            if error.__traceback__ is not None:
                error.__notes__ = ["In the task:\n" + "".join(traceback.format_exception(error))]
            error.__traceback__ = error.__context__ = error.__cause__ = None

    def restated(self) -> MXNetError:
        """A new exception for a wait to raise."""
        error = blame(self.name, self.error)
        error.__cause__ = self.error
        return error


class Var:
    """A token that stands for some mutable thing.

    `version` counts the writes pushed so far. `readable` is true when no write is pending and the
    last one succeeded; it is the one field that inline callers read without the engine's lock.
    """

    # Defaults on the class and no __init__: the tape makes a variable for every array it saves.
    version = 0
    readable = True
    deleted = False
    writer: Task | None = None
    readers: set[Task] | None = None
    failure: Failure | None = None


@dataclass(eq=False, slots=True)
class Task:
    """A pushed function and its place in the dependency graph.

    `serial` grows with each push, except that a task has the serial of the task that pushed it.
    """

    function: Callable[..., object] | None
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]
    name: str
    exec_type: ExecType
    lane: Hashable
    priority: int
    threads: int
    nbytes: int
    serial: int
    started: bool = False
    finished: bool = False
    blockers: set[Task] = field(default_factory=set)
    dependents: list[Task] = field(default_factory=list)

    def inherited_failure(self) -> Failure | None:
        """The failure of something that this task reads. Ask only once it has no blockers."""
        return next((var.failure for var in self.reads if var.failure), None)


def check_alive(task: Task) -> None:
    """Refuse a task that touches a deleted variable."""
    for var in (*task.reads, *task.writes):
        if not isinstance(var, Var):
            raise DTypeError(f"{task.name}: expected engine variables, got {type(var).__name__}.")
        if var.deleted:
            raise MXNetError(f"{task.name}: one of its variables has been deleted.")


def conflicts(reads: Iterable[Var], writes: Iterable[Var]) -> Iterator[Task]:
    """The unfinished tasks that a new one with these variables would have to follow."""
    for var in reads:
        if var.writer:
            yield var.writer
    for var in writes:
        if var.writer:
            yield var.writer
        yield from var.readers or ()


def downstream(tasks: Iterable[Task]) -> set[Task]:
    """`tasks`, and all that cannot start until one of them has finished."""
    found = set(tasks)
    stack = list(found)
    while stack:
        fresh = set(stack.pop().dependents) - found
        found |= fresh
        stack += fresh
    return found


def link(task: Task) -> None:
    """Place `task` after the unfinished tasks that it conflicts with."""
    for earlier in conflicts(task.reads, task.writes):
        if earlier is not task:
            earlier.dependents.append(task)
            task.blockers.add(earlier)
    for var in task.writes:
        if var.writer is not task:
            var.readable = False
            var.version += 1
            var.writer, var.readers = task, None
    for var in task.reads:
        if var.writer is not task:
            if var.readers is None:
                var.readers = set()
            var.readers.add(task)


def unlink(task: Task, failure: Failure | None) -> list[Task]:
    """Record how `task` ended, and return the tasks that now wait for nothing."""
    for var in task.writes:
        var.failure = failure
        if var.writer is task:
            var.readable = failure is None
            var.writer = None
    for var in task.reads:
        if var.readers:
            var.readers.discard(task)
    for later in task.dependents:
        later.blockers.discard(task)
    return [later for later in task.dependents if not later.blockers]
