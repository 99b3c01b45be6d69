"""What a program pays once: the import, and a first step with nothing in any cache."""

import contextlib
import dataclasses
import statistics
import subprocess
import sys
import tempfile

from processes import Peer, environment
from steps import find
from suites import COMPILED, HYBRIDIZED
from timing import Bench
from workloads import Case

CASES = [
    find(f"training: {text}")
    for text in ("MLP 64-128-64-10", "LeNet on 28 x 28, batch 64", "Transformer 1 x 256")
]
_IMPORT = "from time import perf_counter as now; t = now(); import ndengine; print(now() - t)"


def import_seconds(bench: Bench) -> float:
    """With NumPy's import, and with bytecode, which the first of the runs writes."""
    env = environment("mx", bench.cache) | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = (subprocess.check_output([sys.executable, "-c", _IMPORT], env=env) for _ in range(5))
    return statistics.median(map(float, runs))


def _first_step(case: Case, label: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        # torch.compile keeps its precompiled headers in TMPDIR, wherever its cache is.
        with contextlib.closing(Peer(label, empty, env={"TMPDIR": empty})) as peer:
            return peer.ask(do="build", case=dataclasses.asdict(case), warm_up=0)["first"]


def measure(bench: Bench, case: Case) -> dict[str, float]:
    return {x: _first_step(case, x) for x in bench.present(case, [HYBRIDIZED, COMPILED])}
