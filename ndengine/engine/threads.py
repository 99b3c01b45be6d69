"""The one thread budget that engine workers, generated kernels and BLAS share."""

from __future__ import annotations

import functools
import math
import os
import sys

from ndengine import settings
from ndengine.engine import cgroups

#: The files of the BLAS libraries that have been held to the budget.
_limited: set[str] = set()


def _usable_cpus() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return math.ceil(min(len(os.sched_getaffinity(0)), cgroups.cpu_quota()))


@functools.cache
def thread_budget() -> int:
    """How many threads may compute at once: the setting, or else the CPUs this process may use."""
    openmp = os.environ.get("OMP_NUM_THREADS", "")
    return settings.current.threads or (openmp.isdecimal() and int(openmp)) or _usable_cpus()


def limit_blas() -> None:
    """Lower each loaded BLAS to the budget, once. A lower limit stays, and so does a later one."""
    _limit_blas("scipy.linalg" in sys.modules)


@functools.cache
def _limit_blas(with_scipy: bool) -> None:
    # SciPy brings a BLAS of its own, so the scan is repeated once after it loads.
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.filepath not in _limited and library.num_threads > thread_budget():
            # From threadpoolctl 3.8, the first thread to call OpenBLAS's `set_num_threads` owns
            # it, and calls from other threads do nothing. This one is often a worker.
            getattr(library, "_real_set_num_threads", library.set_num_threads)(thread_budget())
        _limited.add(library.filepath)
