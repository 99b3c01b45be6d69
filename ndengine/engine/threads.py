"""The one thread budget that engine workers, generated kernels and BLAS share."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path

from ndengine import settings


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), member: str = "/") -> float:
    """How many CPUs' worth of time Linux grants the control group `member`; inf if unlimited."""
    group = root / member.lstrip("/")
    files = [
        (folder / "cpu.max",) for folder in (group, *group.parents) if folder.is_relative_to(root)
    ]
    version_1 = (root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us")
    quota = math.inf
    for paths in (*files, version_1):
        try:
            allowed, period = " ".join(path.read_text() for path in paths).split()
        except (OSError, ValueError):
            continue
        if allowed.isdecimal():  # "max" and "-1" mean no limit
            quota = min(quota, int(allowed) / int(period))
    return quota


def _usable_cpus() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = []
    member = next((line[3:] for line in lines if line.startswith("0::")), "/")
    return math.ceil(min(len(os.sched_getaffinity(0)), cgroup_quota(member=member)))


@functools.cache
def thread_budget() -> int:
    """How many threads may compute at once: the setting, or else the CPUs this process may use."""
    openmp = os.environ.get("OMP_NUM_THREADS", "")
    return settings.current.threads or (openmp.isdecimal() and int(openmp)) or _usable_cpus()


def limit_blas() -> None:
    """Hold every loaded BLAS to the budget. A lower limit that the user chose stays."""
    _limit_blas("scipy.linalg" in sys.modules)


@functools.cache
def _limit_blas(with_scipy: bool) -> None:
    # SciPy brings a BLAS of its own, so the scan is repeated once after it loads.
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.num_threads > thread_budget():
            library.set_num_threads(thread_budget())
