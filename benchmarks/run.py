"""Time ndengine beside its peers, and print a Markdown table for each suite.

Each library runs in its own process, and the others are suspended meanwhile so that their idle
threads cannot spin. Results are checked equal first. Then the libraries take turns, round after
round; a time is the median over rounds, and a ratio is the median of each round's ratio.

Set MXNET_PYTHON to a command that runs a Python with real MXNet 2.0, to include that too.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from workloads import SUITES, Suite, Workload

HERE = Path(__file__).resolve().parent
ORACLE = HERE.parent.parent / "shared" / "real-mxnet"
MXNET_PYTHON = (
    shlex.split(os.environ.get("MXNET_PYTHON", "")) or [str(ORACLE), "2"] * ORACLE.exists()
)
TITLES = {"mx": "ndengine", "mxnet": "MXNet", "torch": "PyTorch", "jax": "JAX", "numpy": "NumPy"}


class Peer:
    """A worker process, which runs only while it is answering."""

    def __init__(self, label: str, cache: str, worker: str = "worker.py") -> None:
        name, self.variant = label.split(":")
        self.title = TITLES[name] + ("" if self.variant == "eager" else f" {self.variant}")
        env = os.environ | {"BENCHMARK_PEER": name, "PYTHONPATH": str(HERE.parent)}
        env |= {"NDENGINE_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        if name != "mxnet":  # these hold a current OpenBLAS back, though an old one may need them
            env = {k: v for k, v in env.items() if not k.startswith("OPENBLAS_")}
        command = [
            *(MXNET_PYTHON if name == "mxnet" else [sys.executable]),
            str(HERE / worker),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process: Any = subprocess.Popen(command, env=env, text=True, **pipes)
        self.process.send_signal(signal.SIGSTOP)

    def ask(self, **request: Any) -> Any:
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.title} failed.")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1 or unit == "µs":
            return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999.5 else f"1000 {unit}"
    raise AssertionError


def measure(
    workload: Workload, peers: list[Peer], rivals: int, rounds: int
) -> tuple[list[str], float]:
    """A table row, and how many times faster the first peer is than the best of the next few."""
    built = {
        peer: peer.ask(workload=dataclasses.asdict(workload), variant=peer.variant)
        for peer in peers
    }
    able = [peer for peer in peers if built[peer]]
    ours = np.array(built[peers[0]]["witness"])
    for peer in able:
        tolerance = 1e-4 * np.abs(ours).max()
        np.testing.assert_allclose(built[peer]["witness"], ours, atol=tolerance, err_msg=peer.title)
    times: dict[Peer, list[float]] = {peer: [] for peer in able}
    for _ in range(rounds):
        for peer in able:
            times[peer].append(peer.ask(steps=max(3, int(0.1 / built[peer]["each"]))))
    best = min(
        (p for p in peers[1 : 1 + rivals] if p in times),
        key=lambda peer: statistics.median(times[peer]),
    )
    ratio = statistics.median(b / a for a, b in zip(times[peers[0]], times[best], strict=True))
    cells = [
        f"{duration(statistics.median(times[p]))} ({duration(built[p]['first'])})"
        if p in times
        else "-"
        for p in peers
    ]
    return [workload.name, *cells, f"{ratio:.2f}x"], ratio


def run(name: str, suite: Suite, options: argparse.Namespace) -> None:
    rival_labels, others = (
        [x for x in labels if MXNET_PYTHON or "mxnet" not in x]
        for labels in (suite.rivals, () if options.rivals_only else suite.others)
    )
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        labels = (suite.ours, *rival_labels, *others)
        peers = [stack.enter_context(contextlib.closing(Peer(x, cache))) for x in labels]
        rivals = ", ".join(peer.title for peer in peers[1 : 1 + len(rival_labels)])
        print(
            f"\n## {name}\n\nTime for a step (first step, empty cache). Lead over the best of:"
            f" {rivals}.\n"
        )
        print("| Workload |", " | ".join(peer.title for peer in peers), "| Lead |")
        print("|---" * (len(peers) + 2) + "|")
        ratios = []
        for workload in (w for w in suite.workloads if options.only in w.name):
            row, ratio = measure(workload, peers, len(rival_labels), options.rounds)
            print("|", " | ".join(row), "|", flush=True)
            ratios.append(ratio)
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x; worst {min(ratios):.2f}x."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--only", default="", help="run just the workloads with this in their name")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--rivals-only", action="store_true", help="skip peers that are only shown")
    arguments = parser.parse_args()
    for suite_name in arguments.suites or SUITES:
        run(suite_name, SUITES[suite_name], arguments)
