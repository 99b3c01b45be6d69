"""One library in a process of its own. It reads requests as JSON lines, and answers in kind."""

import importlib
import json
import os
import sys
import time
from typing import Any

import models
import numpy as np
from workloads import Workload

_CHECKED_STEPS = 3


def main() -> None:
    name = os.environ["BENCHMARK_PEER"]
    peer = importlib.import_module(f"peers.{'mx' if name == 'mxnet' else name}_peer")
    step: Any = None

    def seconds_per_step(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = step()
        getattr(peer, "wait", peer.fetch)(result)
        return (time.perf_counter() - start) / count

    for line in sys.stdin:
        request = json.loads(line)
        if "steps" in request:
            seconds_per_step(1 + request["steps"] // 8)  # wake the threads and fill the caches
            print(json.dumps(seconds_per_step(request["steps"])), flush=True)
            continue
        workload = Workload(**request["workload"])
        step = peer.build(workload.kind, request["variant"], workload.data())
        if step is None:
            print("null", flush=True)
            continue
        first = seconds_per_step(1)
        result = np.ravel([peer.fetch(step()) for _ in range(_CHECKED_STEPS)][-1])
        # For a network, the mean loss after a few steps witnesses the gradients and the update too.
        witness = (
            [result.mean()] if workload.kind in models.TRAINED else result[:: 1 + result.size // 99]
        )
        deadline = time.perf_counter() + 0.3
        while (each := seconds_per_step(3)) and time.perf_counter() < deadline:
            pass
        answer = {"first": first, "each": each, "witness": [float(x) for x in witness]}
        print(json.dumps(answer), flush=True)


main()
