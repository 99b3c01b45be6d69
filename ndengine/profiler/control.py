"""Configuring, starting and stopping the profiler, and asking for its results."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from ndengine import engine
from ndengine.errors import ArgumentError, MXNetError, UnsupportedError
from ndengine.formats.atomic import FileName, replacing
from ndengine.profiler import probes, reports
from ndengine.profiler.log import log

__all__ = [
    "dump", "dump_profile", "dumps", "pause", "profile", "profiler_set_config",
    "profiler_set_state", "resume", "set_config", "set_state",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Config:
    filename: FileName = "profile.json"
    profile_all: bool = False
    profile_symbolic: bool = True
    profile_imperative: bool = True
    profile_memory: bool = True
    continuous_dump: bool = True
    profile_process: str = "worker"
    # MXNet's options for what ndengine does not have, or always does.
    profile_api: bool = True
    aggregate_stats: bool = True
    dump_period: float = 1.0
    gpu_memory_profile_filename_prefix: str = ""


@dataclasses.dataclass
class _State:
    config: _Config = dataclasses.field(default_factory=_Config)
    running: bool = False
    paused: bool = False
    #: The trace has been written for good, so the next run starts another.
    finished: bool = False


_state = _State()


def _change(**fields: Any) -> None:
    vars(_state).update(fields)
    config = _state.config
    probes.switch(
        _state.running and not _state.paused,
        ops=bool(config.profile_all or config.profile_symbolic or config.profile_imperative),
        memory=bool(config.profile_all or config.profile_memory),
    )


def _check_choice(call: str, name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ArgumentError(f"{call}: {name} must be one of {list(choices)}, not {value!r}.")


def _check_process(call: str, process: str) -> None:
    _check_choice(call, "profile_process", process, "worker", "server")
    if process == "server":
        raise UnsupportedError(f"{call}: there are no servers to profile; each rank is a worker.")


def set_config(**kwargs: Any) -> None:
    """Set the options that docs/debugging.md lists. Those left out go back to their defaults."""
    for name in kwargs:
        _check_choice("set_config", "an option", name, *vars(_Config()))
    config = _Config(**kwargs)
    _check_process("set_config", config.profile_process)
    if not isinstance(config.filename, str | os.PathLike):
        raise ArgumentError(f"set_config: filename must be a path, not {config.filename!r}.")
    _change(config=config)


def set_state(state: str = "stop", profile_process: str = "worker") -> None:
    """Start profiling, with "run", or "stop". Neither waits for queued work.

    Stopping writes the trace, unless `continuous_dump` is off.
    """
    _check_choice("set_state", "state", state, "run", "stop")
    _check_process("set_state", profile_process)
    if state == "run":
        if _state.finished:
            log.clear_events()
        _change(running=True, paused=False, finished=False)
    elif _state.running:
        _change(running=False)
        if _state.config.continuous_dump:
            dump(finished=False)


def pause(profile_process: str = "worker") -> None:
    """Leave out what happens from now until `resume`."""
    _check_process("pause", profile_process)
    _change(paused=True)


def resume(profile_process: str = "worker") -> None:
    """Undo `pause`."""
    _check_process("resume", profile_process)
    _change(paused=False)


def dump(finished: bool = True, profile_process: str = "worker") -> None:
    """Write the trace so far to the configured file. If `finished`, also stop profiling."""
    _check_process("dump", profile_process)
    if finished:
        _change(running=False)
    with replacing("dump", _state.config.filename) as path, path.open("wb") as file:
        reports.write_trace(file, *log.events())
    _state.finished |= bool(finished)


def dumps(
    reset: bool = False, format: str = "table", sort_by: str = "total", ascending: bool = False
) -> str:
    """The totals by op, as a "table" or as "json". `reset` starts them afresh.

    Rows are in order of "total", "avg", "min", "max" or "count".
    """
    _check_choice("dumps", "format", format, "table", "json")
    _check_choice("dumps", "sort_by", sort_by, "total", "avg", "min", "max", "count")
    summary = reports.summary(log.tables(reset), sort_by, ascending)
    return reports.as_table(summary) if format == "table" else reports.as_json(summary)


@contextlib.contextmanager
def profile(filename: FileName | None = None) -> Iterator[None]:
    """Profile just this block, in place of any earlier results. `dumps` then gives its table.

    It waits for queued work at both ends. The trace goes to `filename`, if there is one.
    """
    if _state.running:
        raise MXNetError("profile: the profiler is running already. To time a part, use `scope`.")
    engine.wait_for_all()
    outer = _state.config
    set_config(filename=filename or outer.filename, continuous_dump=filename is not None)
    log.clear_rows()
    log.clear_events()
    set_state("run")
    try:
        yield
        engine.wait_for_all()
    finally:
        try:
            set_state("stop")
        finally:
            _change(config=outer, finished=True)


def _warn_of_old_name(old: str, new: str) -> None:
    warnings.warn(f"profiler.{old} is the old name of {new}.", DeprecationWarning, stacklevel=3)


def profiler_set_config(mode: str = "symbolic", filename: FileName = "profile.json") -> None:
    """The old form of `set_config`."""
    _warn_of_old_name("profiler_set_config", "set_config")
    _check_choice("profiler_set_config", "mode", mode, "symbolic", "all")
    set_config(filename=filename, profile_all=mode == "all")


def profiler_set_state(state: str = "stop") -> None:
    """The old name of `set_state`."""
    _warn_of_old_name("profiler_set_state", "set_state")
    set_state(state)


def dump_profile() -> None:
    """The old name of `dump`."""
    _warn_of_old_name("dump_profile", "dump")
    dump()


def _stop_in_child() -> None:
    """A forked child would otherwise overwrite its parent's file."""
    log.lock = threading.RLock()
    if _state.running:
        _change(running=False, finished=True)


atexit.register(set_state, "stop")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
