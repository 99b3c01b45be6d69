"""How much longer a step takes in conditions that are less kind than a benchmark's."""

import statistics
from typing import Any

import witness
from machine import CORES
from processes import Peer, PeerError
from steps import find
from suites import EAGER, HYBRIDIZED, NUMPY, TORCH
from timing import Bench
from workloads import Case

CASES = [
    find(text)
    for text in (
        "training: MLP 64-128-64-10",
        "training: MLP 784",
        "training: VGG 20-44",
        "training: Transformer 2 x 96",
        "large: Polynomial, 1001",
    )
]
#: The side of the user's own product.
_SIDE = 256
_NORMAL, _TWO, _PRODUCTS = "normal", "Two processes", "NumPy between steps"
_THREADS = dict.fromkeys(("NDENGINE_THREADS", "OMP_NUM_THREADS"), str(4 * len(CORES)))
_AVX2 = {
    "NDENGINE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
#: How each condition's own process is started. The ordinary process is the second of two.
_STARTS: dict[str, dict[str, Any]] = {
    "One core": {"cores": {CORES[0]}},
    "Four threads a core": {"env": _THREADS | {"MKL_DYNAMIC": "FALSE"}},
    "AVX2": {"env": _AVX2},
    _TWO: {},
}


def _round(peers: dict[str, Peer], product: Peer, seconds: float) -> dict[str, float]:
    """Each condition's time over the normal one."""
    normal = peers[_NORMAL].ask(do="time", seconds=seconds)
    ratios = {x: peers[x].ask(do="time", seconds=seconds) / normal for x in _STARTS if x != _TWO}
    pair = peers[_NORMAL], peers[_TWO]
    for peer in pair:
        peer.send(do="time", seconds=3 * seconds)
    # The one that ends first had company throughout, but may have had more than its share.
    ratios[_TWO] = statistics.mean(peer.receive() for peer in pair) / normal
    apart = normal + product.ask(do="time", seconds=seconds)
    ratios[_PRODUCTS] = peers[_NORMAL].ask(do="time", seconds=seconds, product=_SIDE) / apart
    return ratios


def measure(bench: Bench, case: Case) -> dict[str, dict[str, float]]:
    """For ndengine and PyTorch, the median ratio in each condition."""
    labels = bench.present(case, [HYBRIDIZED if case.suite == "training" else EAGER, TORCH])
    product = bench.peer(NUMPY)
    bench.build(product, find(f"gemm: A B, {_SIDE} x {_SIDE} x {_SIDE}"))
    peers = {
        label: {_NORMAL: bench.peer(label)}
        | {name: bench.peer(label, name, **start) for name, start in _STARTS.items()}
        for label in labels
    }
    built = [bench.build(peer, case)["witness"] for x in peers.values() for peer in x.values()]
    for other in built[1:]:
        if wrong := witness.difference(built[0], other, case.dtype):
            raise PeerError(f"other results: {wrong}")
    rounds = [
        {label: _round(peers[label], product, bench.seconds) for label in labels}
        for _ in range(bench.rounds)
    ]
    return {
        label: {x: statistics.median(r[label][x] for r in rounds) for x in rounds[0][label]}
        for label in labels
    }
