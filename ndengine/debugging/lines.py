"""Have the failure of a task say which of the user's lines pushed it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ndengine._utils.hooks import Line, user_line
from ndengine.engine import ExecType
from ndengine.engine.dependencies import Task
from ndengine.errors import MXNetError, blame

_CALLED_AT = "\nIt was called at\n"


def located(error: MXNetError, line: Line | None) -> MXNetError:
    """End the message of `error` with `line`, unless it names a line already."""
    if line is not None and _CALLED_AT not in str(error):
        error.args = (f"{error}{_CALLED_AT}{line.quoted()}",)
    return error


def locate_failure(task: Task) -> None:
    """Make a task that is being pushed remember the line."""
    function, name, line = task.function, task.name, user_line()
    assert function is not None

    def restated(error: Any) -> Any:
        return located(blame(name, error), line) if isinstance(error, Exception) else error

    def run(*callback: Any) -> None:
        try:
            function(*callback)
        except Exception as error:
            raise restated(error) from error

    def start(on_complete: Callable[..., None]) -> None:
        run(lambda error=None: on_complete(restated(error)))

    task.function = start if task.exec_type is ExecType.kAsync else run
