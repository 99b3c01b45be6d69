"""Peak memory of a training step, beside PyTorch's. Linux only.

Each library trains a tiny version of the network first, so that its own code is loaded. The
figure is how far the resident set then rises while the real network is built and takes four steps.
"""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from workloads import Workload

#: The name, the kind, the real sizes and the tiny ones.
CASES = (
    ("CNN 32-64 on 28 x 28, batch 512", "cnn", (512, 1, 28, 32), (2, 1, 28, 32)),
    ("ResNet block, 64 x 32 x 32, batch 128", "resnet", (128, 64, 32), (2, 64, 32)),
    ("LSTM 512, 100 steps, batch 64", "lstm_layer", (100, 64, 256, 512, 10), (3, 8, 16, 64, 10)),
    ("Transformer block 256, 256 tokens, batch 32", "transformer", (32, 256, 256), (1, 16, 256)),
)  # fmt: skip
PEERS = ("torch:eager", "mx:eager", "mx:hybridized")


def mebibytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) >> 10


def measure(label: str, number: int) -> int:
    name, variant = label.split(":")
    os.environ["BENCHMARK_PEER"] = name
    peer = importlib.import_module(f"peers.{name}_peer")
    title, kind, *both = CASES[number]
    real, tiny = (Workload(title, kind, sizes).data() for sizes in both)
    peer.fetch(peer.build(kind, variant, tiny)())
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = mebibytes("VmRSS")
    step = peer.build(kind, variant, real)
    for _ in range(4):
        peer.fetch(step())
    return mebibytes("VmHWM") - before


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(measure(sys.argv[1], int(sys.argv[2])))
    else:
        print("| Workload | PyTorch | ndengine | ndengine hybridized |\n|---|---|---|---|")
        for k, (title, *_) in enumerate(CASES):
            runs = (subprocess.check_output([sys.executable, __file__, p, str(k)]) for p in PEERS)
            print(
                f"| {title} |", " | ".join(f"{int(output)} MiB" for output in runs), "|", flush=True
            )
