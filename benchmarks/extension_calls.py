"""The cost of calling a binary extension's operators, and the memory that 100,000 calls leave.

python benchmarks/extension_calls.py [PYTHON]

PYTHON is an interpreter that has MXNet 2, to measure too. The library is that of the tests, so this
needs what tests/support/cpp_libraries.py does. Linux only.
"""

import gc
import importlib
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CALLS = 100_000


def resident_kib():
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])


def measure(package, path):
    mx = importlib.import_module(package)
    mx.library.load(path, verbose=False)
    x, w, total = mx.nd.ones((4, 4)), mx.nd.ones((4,)), mx.nd.zeros((4, 4))
    csr, leaf = x.tostype("csr"), x.copy()
    leaf.attach_grad()

    def with_backward():
        with mx.autograd.record():
            y = mx.nd.cube(leaf)
        y.backward()

    cases = {
        "plain": lambda: mx.nd.twice(x),
        "attribute and workspace": lambda: mx.nd.weigh(x, w, factor=2),
        "stateful": lambda: mx.nd.cube(x),
        "mutating": lambda: mx.nd.tally(x, total),
        "sparse": lambda: mx.nd.twice(csr),
        "forward and backward": with_backward,
    }
    for name, call in cases.items():

        def batch(call=call):
            start = time.perf_counter()
            for _ in range(1000):
                call()
            mx.nd.waitall()
            return (time.perf_counter() - start) * 1000

        for _ in range(3):
            batch()
        before = resident_kib()
        times = sorted(batch() for _ in range(CALLS // 1000))
        grown = resident_kib() - before
        print(f"{package:<10}{name:<26}{times[len(times) // 2]:8.1f} us{grown:8} KiB", flush=True)


def main(peer=None):
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    path = importlib.import_module("cpp_libraries").library(
        ROOT / "tests/support/extension_library.cc"
    )
    print(f"The median cost of a call, and the growth of the process over {CALLS:,} calls")
    measure("ndengine", path)
    if peer:
        subprocess.run([peer, __file__, "--measure", "mxnet", path], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
