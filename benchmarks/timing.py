"""Time one case: build it in every peer, check that they agree, and let them take turns."""

import contextlib
import dataclasses
import shelve
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import witness
from processes import MXNET_PYTHON, Peer, PeerError
from results import Row
from suites import SUITES
from workloads import Case


class Bench(contextlib.ExitStack):
    """The peers' processes, which serve one case after another, and how long to time them."""

    def __init__(self, cache: Path, rounds: int, seconds: float, skipped: list[str]) -> None:
        super().__init__()
        self.cache, self.rounds, self.seconds = cache, rounds, seconds
        self.skipped = {*skipped, *([] if MXNET_PYTHON else ["mxnet"])}
        self._peers: dict[str, Peer] = {}
        cache.mkdir(parents=True, exist_ok=True)

    def peer(self, label: str, name: str = "", **options: Any) -> Peer:
        """The process of a peer. One with a `name` is apart from the ordinary one."""
        if label + name not in self._peers:
            peer = Peer(label, self.cache, **options)
            self._peers[label + name] = self.enter_context(contextlib.closing(peer))
        return self._peers[label + name]

    def build(self, peer: Peer, case: Case) -> dict[str, Any]:
        return peer.ask(do="build", case=dataclasses.asdict(case), warm_up=2 * self.seconds)

    def present(self, case: Case, labels: list[str]) -> list[str]:
        """Those of these peers that take part in this run, and can run the case."""
        absent = {*case.without, *self.skipped}
        return [label for label in labels if not absent & {label, label.split(":")[0]}]

    def _checked(self, case: Case, labels: list[str], row: Row) -> Iterator[str]:
        """Build the case in these peers, and yield those that agree with the reference.

        That is the first rival to run it, which is kept for runs that have no rivals.
        """
        with shelve.open(self.cache / "witnesses") as saved:
            reference, fresh = saved.get(repr(case)), False
            for label in sorted(labels, key=lambda label: label.startswith("mx")):
                try:
                    built = self.build(self.peer(label), case)
                except PeerError as error:
                    row["failed"][label] = str(error)
                    continue
                if not fresh and not label.startswith("mx"):
                    reference = saved[repr(case)] = built["witness"]
                    fresh = True
                reference = reference or built["witness"]
                if wrong := witness.difference(reference, built["witness"], case.dtype):
                    row["failed"][label] = f"other results: {wrong}"
                else:
                    row["first"][label] = built["first"]
                    yield label

    def measure(self, case: Case, saved: Row | None) -> Row:
        """A case's row. Peers that take no part keep their saved figures, as `earlier` ones."""
        labels, saved = self.present(case, SUITES[case.suite].peers), saved or {}
        row: Row = {
            part: {k: v for k, v in saved.get(part, {}).items() if k not in labels}
            for part in ("times", "first", "failed")
        }
        row |= {"work": saved.get("work"), "earlier": list(row["times"])}
        times: dict[str, list[float]] = {x: [] for x in self._checked(case, labels, row)}
        for _ in range(self.rounds):
            for label in list(times):
                try:
                    times[label].append(self.peer(label).ask(do="time", seconds=self.seconds))
                except PeerError as error:
                    row["failed"][label] = str(error)
                    del times[label]
        row["times"] |= times
        # Where a workload does not state its flops, PyTorch's are counted.
        if counter := next((x for x in ("torch:eager", "numpy:eager") if x in times), None):
            row["work"] = self.peer(counter).ask(do="work")
        return row
