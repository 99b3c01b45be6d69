"""The `check` setting: errors that name the user's line, and stopping at the first NaN.

Each check is swapped in when the setting calls for it, and leaves nothing behind otherwise. See
docs/debugging.md.
"""

from ndengine import engine, settings
from ndengine._utils.hooks import NaNError, set_member, set_wrapper
from ndengine.compiler import program
from ndengine.core import dispatch
from ndengine.debugging import lines, nans, stepping
from ndengine.graph import cached_op
from ndengine.tracing import trace

__all__ = ["NaNError"]


def _follow_settings() -> None:
    locating, stopping = settings.current.check != "off", settings.current.check == "nan"
    set_member(engine.default.observers, lines.locate_failure, locating)
    set_wrapper(trace.Recorder, "apply", stepping.apply_with_line, active=locating)
    set_wrapper(cached_op, "invoke", stepping.invoke_op_by_op, active=locating)
    program.set_observer(nans.checked_program, active=stopping)
    set_wrapper(dispatch, "run_dynamic", nans.checked_dynamic_op, active=stopping)


_follow_settings()
settings.on_change.append(_follow_settings)
