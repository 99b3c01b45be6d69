"""Peak memory of training, beside PyTorch's. Linux only.

Each library, in a fresh process, trains a tiny version of the network first, so that its own code
is loaded. The figure is how far the resident set then rises when the real one takes three steps.
"""

import contextlib
import dataclasses

from processes import Peer
from suites import EAGER, HYBRIDIZED, TORCH
from timing import Bench
from workloads import Case, smallest

CASES = [
    Case("training", "VGG 32-64-128 on 32 x 32, batch 128", "vgg", ([32, 64, 128], 32, 128)),
    Case("training", "ResNet block 64 x 32 x 32, batch 128", "resnet_block", (64, 32, 128)),
    Case("training", "LSTM layer 256-512, 100 steps, batch 64", "lstm_layer", (256, 512, 100, 64)),
    Case(
        "training", "Transformer 1 x 256, 256 tokens, batch 32", "transformer", (1, 256, 4, 256, 32)
    ),
]


def _peak(bench: Bench, case: Case, label: str) -> int:
    tiny = dataclasses.replace(case, sizes=smallest()[case.model].sizes)
    with contextlib.closing(Peer(label, bench.cache)) as peer:
        return peer.ask(do="peak", case=dataclasses.asdict(case), tiny=dataclasses.asdict(tiny))


def measure(bench: Bench, case: Case) -> dict[str, int]:
    return {x: _peak(bench, case, x) for x in bench.present(case, [HYBRIDIZED, EAGER, TORCH])}
