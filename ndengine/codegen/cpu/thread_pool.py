"""The thread team: fork and join inside native code, in well under a microsecond.

The thread that has parallel work publishes it and starts at once. Helpers that are awake join in.
Each thread has its own range of tiles, so that data stays in one core's cache from step to step,
and takes from the others' ranges when its own is done. So the work finishes even if no helper is
ever scheduled. Results never depend on who ran a tile.

Helpers are native threads that never touch Python. They spin briefly after a job, then sleep on one
of CPython's portable locks.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any

from ndengine.codegen.llvm import builder
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.target import Target

# The team is an array of words. Fields that different threads write are 128 bytes apart.
_OWNED, _SIZE = 0, 1
_STATE, _JOB = 16, 17  # the job is five words: function, two arguments, tiles, tiles per claim
_MEMBERS, _MEMBER_WORDS = 32, 32
_NEXT, _END, _ASLEEP, _LOCK, _TEAM, _NUMBER = 0, 1, 16, 17, 18, 19
# The state word: a count of helpers at work, a bit that says they may still join, and a job number.
_OPEN = 1 << 16
_NEW_JOB = 1 << 17
_SPINS_PER_YIELD, _YIELDS_BEFORE_SLEEP = 128, 64


def _read(base: Reg, word: int) -> Reg:
    f = base.f
    return f.op("i64", f"load atomic i64, {f.pointer(base, word * builder.WORD)} seq_cst, align 8")


def _update(how: str, base: Reg, word: int, value: Reg | int) -> Reg:
    f = base.f
    return f.op(
        "i64", f"atomicrmw {how} {f.pointer(base, word * builder.WORD)}, {f.value(value)} seq_cst"
    )


def _member(team: Reg, number: Reg) -> Reg:
    return team + (number * _MEMBER_WORDS + _MEMBERS) * builder.WORD


def _relax(f: Function, spins: Cell, target: Target) -> None:
    """Spin once. Now and then offer the core to a thread that has real work."""
    if target.is_x86:
        f.call("void", "llvm.x86.sse2.pause")
    else:
        f.call("void", "llvm.aarch64.isb", f.value(15, "i32"))
    spins.set(spins.get() + 1)
    with f.when((spins.get() % _SPINS_PER_YIELD).equals(0)):
        f.call("i32", "SwitchToThread" if "windows" in target.triple else "sched_yield")


def _work(name: str) -> Function:
    f = Function(f"{name}_work", 2)
    team, me = f.args
    size = team[_SIZE]
    function, first, second, _, grain = (team[_JOB + k] for k in range(5))
    with f.loop(0, size) as turn:
        victim = _member(team, (me + turn) % size)
        end = victim[_END]
        with f.repeat() as only_while:
            only_while(_read(victim, _NEXT) < end)
            start = _update("add", victim, _NEXT, grain)
            only_while(start < end)
            f.call("i64", function, first, second, start, f.min(start + grain, end), me)
    return f


def _fork_join(name: str, target: Target) -> Function:
    f = Function(f"{name}_fork_join", 6)
    team, function, first, second, tiles, _ = f.args
    with f.when(_update("xchg", team, _OWNED, 1).differs(0)):  # another thread has the team
        f.give(f.call("i64", function, first, second, 0, tiles, 0))
    size = team[_SIZE]
    for k, value in enumerate(f.args[1:]):
        team[_JOB + k] = value
    with f.loop(0, size) as number:
        member = _member(team, number)
        member[_NEXT] = (tiles * number + size - 1) // size
        member[_END] = (tiles * (number + 1) + size - 1) // size
    _update("add", team, _STATE, _NEW_JOB + _OPEN)
    with f.loop(1, f.min(size, tiles)) as number:
        member = _member(team, number)
        with f.when(_read(member, _ASLEEP).differs(0)):
            with f.when(_update("xchg", member, _ASLEEP, 0).differs(0)):
                f.call("void", "PyThread_release_lock", member[_LOCK])
    f.call("i64", f"{name}_work", team, 0)
    _update("sub", team, _STATE, _OPEN)
    spins = Cell(f.value(0))
    with f.repeat() as only_while:
        only_while((_read(team, _STATE) & (_OPEN - 1)).differs(0))
        _relax(f, spins, target)
    _update("xchg", team, _OWNED, 0)
    return f


def _helper(name: str, target: Target) -> Function:
    f = Function(f"{name}_helper", 1)
    (member,) = f.args
    team = member[_TEAM]
    done, spins = Cell(f.value(0)), Cell(f.value(0))
    with f.repeat():
        state = _read(team, _STATE)
        job = state // _NEW_JOB
        with f.when(job.differs(done.get())):
            # Count in first and look afterwards: the job cannot change while the count is not zero.
            entered = _update("add", team, _STATE, 1)
            with f.when((entered & _OPEN).differs(0)):
                f.call("i64", f"{name}_work", team, member[_NUMBER])
            _update("sub", team, _STATE, 1)
            done.set(entered // _NEW_JOB)
            spins.set(0)
        _relax(f, spins, target)
        with f.when(spins.get() >= _SPINS_PER_YIELD * _YIELDS_BEFORE_SLEEP):
            # A job published just before this is missed, which costs its owner some help, no more.
            _update("xchg", member, _ASLEEP, 1)
            f.call("i32", "PyThread_acquire_lock", member[_LOCK], f.value(1, "i32"))
            spins.set(0)
    return f


def generate(name: str, target: Target) -> list[Function]:
    """Define `name_helper`, and `name_fork_join(team, function, a, b, tiles, grain)`.

    The latter calls `function(a, b, first, stop, thread)` on ranges that together cover the tiles.
    """
    return [_work(name), _fork_join(name, target), _helper(name, target)]


def _api(name: str, *argtypes: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *argtypes)((name, ctypes.pythonapi))


def start(size: int, helper: int) -> int:
    """Start `size - 1` helpers at the address `helper`, and return the address of their team."""
    word = ctypes.c_ssize_t
    count = _MEMBERS + size * _MEMBER_WORDS
    # The helpers outlive the interpreter, so this memory is never freed.
    team = _api("PyMem_RawCalloc", word, word)(count + 16, builder.WORD) + 127 & ~127
    words = (ctypes.c_int64 * count).from_address(team)

    def recruit() -> None:
        ctypes.memset(team, 0, count * builder.WORD)
        words[_SIZE] = size
        for number in range(1, size):
            base = _MEMBERS + number * _MEMBER_WORDS
            lock = _api("PyThread_allocate_lock")()
            _api("PyThread_acquire_lock", word, ctypes.c_int)(lock, 1)
            words[base + _LOCK], words[base + _TEAM], words[base + _NUMBER] = lock, team, number
            _api("PyThread_start_new_thread", word, word)(helper, team + base * builder.WORD)

    recruit()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=recruit)
    return int(team)
