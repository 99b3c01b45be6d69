"""What Linux's control groups, of version 1 or 2, allow this process. Without a limit it is inf.

A group is also held to the limits of the groups above it, so the smallest one on the way up counts.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _folders(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's group, and of those above it, that may have this controller."""
    groups = {}
    for line in _text(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _text(process / "mountinfo").splitlines():
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container mounts only its own part of the tree, which starts at `top`.
            below = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else Path()
            yield from (Path(mount, part) for part in (below, *below.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some files. "max" and "-1", which mean no limit, are left out."""
    return [
        int(word) for name in names for word in _text(folder / name).split() if word.isdecimal()
    ]


def cpu_quota(process: Path = PROCESS) -> float:
    """How many CPUs' worth of time the process gets."""
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    found = (_numbers(folder, *files) for folder in _folders("cpu", process))
    return min((pair[0] / pair[1] for pair in found if len(pair) == 2), default=math.inf)


@functools.cache
def memory_limit(process: Path = PROCESS) -> float:
    """How many bytes the process may use before it is killed or stalled."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    found = (n for folder in _folders("memory", process) for n in _numbers(folder, *files))
    # Version 1 writes no limit as the last page below 2**63.
    return min((n for n in found if n < 1 << 62), default=math.inf)


@functools.cache
def usable_memory() -> float:
    """The machine's memory in bytes, or the control group's limit if that is less."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_limit())
