"""One workload's step in one library. To profile it, with this folder on the path:

from steps import step_of
step = step_of("training: MLP 37", "mx:eager")
step.seconds(1000)  # or step(), and then step.wait()
"""

import pkgutil
import time
from typing import Any

import numpy as np
import witness
from peers.library import SLOTS
from suites import HYBRIDIZED, SUITES
from workloads import CASES, Case

_CLASSES = {
    "mx": "mx_peer:Gluon",
    "mxnet": "mx_peer:Gluon",
    "torch": "torch_peer:Torch",
    "onnx": "onnx_peer:Onnx",
    "jax": "jax_peer:Jax",
    "numpy": "numpy_peer:NumPy",
}


class Step:
    """A case, built for one peer."""

    def __init__(self, case: Case, label: str, alternative: bool = False) -> None:
        library, variant = label.split(":")
        path = _CLASSES[library]
        if case.suite in ("sparse", "csr"):
            path = path.replace("Gluon", "Classic")
        kind = pkgutil.resolve_name(f"peers.{path}")
        self.lib = kind(case, variant, SUITES[case.suite].training, alternative)
        self.function = self.lib.build()
        self.result: Any = None

    def __call__(self) -> Any:
        self.result = self.function()
        return self.result

    def wait(self) -> None:
        self.lib.wait(self.result)

    def seconds(self, count: int = 1) -> float:
        """The time for each of so many steps, waited for."""
        function, start = self.function, time.perf_counter()
        for _ in range(count):
            self.result = function()
        self.wait()
        return (time.perf_counter() - start) / count

    def _outputs(self) -> list[np.ndarray]:
        many = isinstance(self.result, tuple | list)
        return [self.lib.fetch(x) for x in (self.result if many else [self.result])]

    def _weights(self) -> list[np.ndarray]:
        # A library may keep several weights in one array.
        ends = np.cumsum(self.lib.weight_sizes)[:-1]
        parts = np.split(np.concatenate(self.lib.weights(), axis=None), ends)
        return [witness.sketch(part) for part in parts]

    def begin(self) -> tuple[float, witness.Witness]:
        """Take the first two steps. Gives the time of the first, and what the two did."""
        training = self.lib.training
        before = self._weights() if training else []
        first, self.each = self.seconds(), self.seconds()
        outputs = [x.mean(dtype="float64") if training else x for x in self._outputs()]
        moves = [b - a for a, b in zip(before, self._weights(), strict=True)] if training else []
        return first, {
            "results": [witness.sketch(x).tolist() for x in outputs],
            "moves": [move.tolist() for move in moves],
        }

    def work(self) -> dict[str, int]:
        """The flops of a step, the bytes that it must move, and the bytes that those occupy."""
        lib, program = self.lib, self.lib.program
        data = lib.input_bytes + sum(x.nbytes for x in self._outputs())
        weights = sum(lib.weight_sizes) * np.dtype(lib.dtype).itemsize
        weights *= 1 + SLOTS[lib.case.optimizer]
        visits = program.calls * len(program.batches) * (2 if lib.training else 1)
        flops = program.flops
        if flops is None:
            flops = pkgutil.resolve_name("peers.counting:flops")(self.function)
        traffic = program.traffic or data + visits * weights
        return {"flops": flops, "traffic": traffic, "footprint": min(traffic, data + weights)}


def find(text: str) -> Case:
    """The first case with this in its "suite: name"."""
    for case in CASES:
        if text.lower() in case.key.lower():
            return case
    raise LookupError(f"No workload has {text!r} in its name. `run.py --list` shows them all.")


def step_of(text: str, label: str = HYBRIDIZED) -> Step:
    return Step(find(text), label)
