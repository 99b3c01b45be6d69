"""Time every registered op beside NumPy and PyTorch, and list those that miss their target.

Each op runs on its own sample (tiny) and on that sample scaled up to about a million elements
(large; fewer for factorisations), contiguous and strided, forward and then forward with backward.
ndengine is called through its public function if that takes the op's own arguments, and otherwise
through `invoke`. The targets are for forward calls: at most 1.2 times NumPy's time when large, and
1.5 times PyTorch's when tiny. Backward calls are held to the same ratios against PyTorch, and
listed apart.

Each library has a process of its own. Results are compared first; a peer whose result differs is
not timed, and is listed. Then the libraries take turns, and a time is the least of a few rounds.
"""

import argparse
import contextlib
import itertools
import pickle
import statistics
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from op_inputs import IDIOMS, arguments, sample_of
from processes import Peer
from tables import duration

from ndengine.ir.op import registry

LIMITS = {"tiny": 1.5, "large": 1.2}
#: Their vectors are fixed only up to sign, so only sizes are compared; as for random ops.
_NOT_UNIQUE = {"qr", "svd", "eigh"}


@dataclass
class Timing:
    """Seconds for one call, by library."""

    name: str
    size: str
    layout: str
    direction: str
    first: float
    seconds: dict[str, float]
    differing: list[str]

    @property
    def rival(self) -> str:
        return "NumPy" if (self.size, self.direction) == ("large", "forward") else "PyTorch"

    @property
    def ratio(self) -> float | None:
        theirs = self.seconds.get(self.rival)
        return theirs and self.seconds["ndengine"] / theirs

    @property
    def misses(self) -> bool:
        return (self.ratio or 0) > LIMITS[self.size]

    def __str__(self) -> str:
        times = [self.seconds.get(title) for title in ("ndengine", "NumPy", "PyTorch")]
        cells = [duration(t) if t else "-" for t in (self.first, *times)]
        ratio = f"{self.ratio:.2f}x" if self.ratio else "-"
        return (
            f"| {' | '.join([self.name, self.size, self.layout, self.direction, *cells, ratio])} |"
        )


def _agree(name: str, ours: list[Any], theirs: list[Any]) -> bool:
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    count = 1 if name in _NOT_UNIQUE or (name in registry and registry[name].random) else None
    for a, b in zip(ours, theirs, strict=True):
        scale = np.abs(np.nan_to_num(a[1:], posinf=0, neginf=0)).max(initial=0)
        if a[0] != b[0] or not np.allclose(a[:count], b[:count], 1e-3, 1e-3 * scale, True):
            return False
    return True


def measure(name: str, peers: list[Peer], file: Path, options: Any) -> Iterator[Timing]:
    """Each timing of one op that its sample allows."""
    sample = sample_of(name)
    for size in options.sizes if sample else ():
        if (given := arguments(name, sample, size == "large")) is None:
            continue
        file.write_bytes(pickle.dumps(given))
        has_arrays = any(getattr(x, "ndim", 0) for x in given[0])
        layouts = options.layouts if has_arrays else options.layouts[:1]
        for layout, direction in itertools.product(layouts, options.directions):
            backward = direction == "backward"
            if not backward:
                able = peers
            request = {"name": name, "file": str(file), "layout": layout, "large": size == "large"}
            built = {
                peer: peer.ask(**request, backward=backward)
                for peer in able
                if not (backward and peer.title == "NumPy")
            }
            if not (ours := built.get(peers[0])):
                continue
            built = {peer: answer for peer, answer in built.items() if answer}
            able = [p for p in built if _agree(name, ours["witness"], built[p]["witness"])]
            differing = [peer.title for peer in built if peer not in able]
            timing = Timing(name, size, layout, direction, ours["first"], {}, differing)
            # Noise only adds time, so a miss gets more rounds before it counts.
            for number in range(3 * options.rounds):
                if number >= options.rounds and not (timing.misses and timing.ratio < 3):
                    break
                for peer in able:
                    timing.seconds[peer.title] = min(
                        timing.seconds.get(peer.title, 9e9), peer.ask()
                    )
                if len(able) == 1 and size == "large":
                    break
            yield timing


def _table(title: str, timings: list[Timing]) -> None:
    print(f"\n## {title}\n")
    print("| Op | Size | Layout | Direction | First call | ndengine | NumPy | PyTorch | Ratio |")
    print("|---" * 9 + "|", *timings, sep="\n")


def _names(title: str, names: list[str]) -> None:
    if names:
        print("\n" + textwrap.fill(f"{title} ({len(names)}): {', '.join(names)}.", 100))


def report(names: list[str], timings: list[Timing], options: Any) -> None:
    if options.only or options.all:
        _table("Every timing", timings)
    for direction in options.directions:
        misses = [t for t in timings if t.misses and t.direction == direction]
        _table(f"Misses, {direction}", sorted(misses, key=lambda t: (t.size, -t.ratio)))
    print("\n## Summary\n\nA ratio is ndengine's time over its rival's.\n")
    print("| Size | Layout | Direction | Timed | Rival | Compared | Missed |", end=" ")
    print("Geometric mean | Median first call |")
    print("|---" * 9 + "|")
    for kind in itertools.product(options.sizes, options.layouts, options.directions):
        group = [t for t in timings if (t.size, t.layout, t.direction) == kind]
        if ratios := [t.ratio for t in group if t.ratio]:
            counts = len(group), group[0].rival, len(ratios), sum(t.misses for t in group)
            first = duration(statistics.median(t.first for t in group))
            cells = *kind, *map(str, counts), f"{statistics.geometric_mean(ratios):.2f}x", first
            print("|", " | ".join(cells), "|")
    differing = {f"{t.name} ({x}, {t.direction})" for t in timings for x in t.differing}
    _names("Not compared, as the results differ", sorted(differing))
    timed = {t.name for t in timings}
    _names("Timed, but with no rival", sorted(timed - {t.name for t in timings if t.ratio}))
    if "large" in options.sizes:
        large = {t.name for t in timings if t.size == "large"}
        _names("Timed only when tiny, as the sample does not scale", sorted(timed - large))
    untimed = [name for name in names if name not in timed]
    _names("Not timed", [name for name in untimed if not name.startswith("nd.")])
    classic = [name[3:] for name in untimed if name.startswith("nd.")]
    _names("Not timed: MXNet's names, which translate onto the ops above", classic)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="time just these ops")
    parser.add_argument("--all", action="store_true", help="print every timing, not just misses")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--sizes", nargs="+", choices=list(LIMITS), default=list(LIMITS))
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=["contiguous", "strided", "transposed"],
        default=["contiguous", "strided"],
        help="strided is every other element of the last axis",
    )
    parser.add_argument("--forward-only", action="store_true")
    options = parser.parse_args()
    options.directions = ["forward"] if options.forward_only else ["forward", "backward"]
    names = options.only or [*registry, *IDIOMS]
    if unknown := set(names) - {*registry, *IDIOMS}:
        parser.error(f"no op is called {', '.join(sorted(unknown))}.")
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(contextlib.closing(Peer(f"{x}:eager", cache, "op_worker.py")))
            for x in ("mx", "numpy", "torch")
        ]
        file = Path(cache, "arguments")
        timings = [t for name in names for t in measure(name, peers, file, options)]
    report(names, timings, options)


if __name__ == "__main__":
    main()
