"""What is timed: each workload's sizes and data. Every peer builds its own version from these."""

import itertools
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 0.05


@dataclass(frozen=True)
class Workload:
    """`kind` names the function that a peer defines, and `sizes` are what `data` needs."""

    name: str
    kind: str
    sizes: tuple[int, ...]

    def data(self) -> list[np.ndarray]:
        """The arguments of the peer's function. They are the same in every process."""
        rng = np.random.default_rng(0)

        def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
            return (scale * rng.standard_normal(shape)).astype("float32")

        def layer(inputs: int, units: int) -> list[np.ndarray]:
            return [normal(units, inputs, scale=inputs**-0.5), normal(units, scale=0.1)]

        if self.kind == "mlp":
            batch, *widths = self.sizes
            weights = [w for pair in itertools.pairwise(widths) for w in layer(*pair)]
            return [normal(batch, widths[0]), rng.integers(0, widths[-1], batch), *weights]
        if self.kind == "recurrent":
            steps, batch, inputs, hidden, classes = self.sizes
            weights = [*layer(inputs, hidden), layer(hidden, hidden)[0], *layer(hidden, classes)]
            return [normal(steps, batch, inputs), rng.integers(0, classes, batch), *weights]
        if self.kind == "lstm":
            steps, batch, inputs, hidden, classes = self.sizes
            weights = [*layer(inputs, 4 * hidden), layer(hidden, 4 * hidden)[0]]
            labels = rng.integers(0, classes, batch)
            return [normal(steps, batch, inputs), labels, *weights, *layer(hidden, classes)]
        if self.kind.startswith("gemm"):
            rows, terms, cols = self.sizes
            return [normal(rows, terms), normal(terms, cols)]
        return [normal(*self.sizes), normal(*self.sizes)]


@dataclass(frozen=True)
class Suite:
    """Workloads on which `ours` has to beat the fastest of `rivals`. `others` are only shown."""

    ours: str
    rivals: tuple[str, ...]
    others: tuple[str, ...]
    workloads: tuple[Workload, ...]


_SMALL_MLP = Workload("MLP 64-128-64-10, batch 32", "mlp", (32, 64, 128, 64, 10))
_LARGE_MLP = Workload("MLP 784-1024-1024-10, batch 256", "mlp", (256, 784, 1024, 1024, 10))
_RECURRENT = Workload("tanh cell 128, 30 steps, batch 32", "recurrent", (30, 32, 32, 128, 10))
_ODD = (
    Workload("MLP 37-50-3, batch 13", "mlp", (13, 37, 50, 3)),
    Workload("MLP 300-500-250-47, batch 100", "mlp", (100, 300, 500, 250, 47)),
    Workload("MLP 2000-1500-700-20, batch 64", "mlp", (64, 2000, 1500, 700, 20)),
    Workload("tanh cell 300, 20 steps, batch 50", "recurrent", (20, 50, 70, 300, 7)),
    Workload("LSTM cell 96, 25 steps, batch 24", "lstm", (25, 24, 40, 96, 5)),
)
_COMPILED_RIVALS = ("torch:eager", "torch:compiled", "jax:jit")

SUITES = {
    "eager": Suite(
        "mx:eager",
        ("torch:eager",),
        ("numpy:eager", "mxnet:eager"),
        (
            Workload("4 tiny ops, array operands", "array_ops", (4, 4)),
            Workload("4 tiny ops, scalar operands", "scalar_ops", (4, 4)),
            Workload("20 tiny ops, forward and backward", "tape", (4, 4)),
            _SMALL_MLP,
            _LARGE_MLP,
        ),
    ),
    "hybridized": Suite(
        "mx:hybridized",
        _COMPILED_RIVALS,
        ("mxnet:hybridized",),
        (_SMALL_MLP, _LARGE_MLP, _RECURRENT),
    ),
    "gemm": Suite(
        "mx:eager",
        ("numpy:eager",),
        ("torch:eager", "jax:jit"),
        (
            *(Workload(f"{n} a side", "gemm", (n, n, n)) for n in (64, 128, 256, 512, 1024, 2048)),
            Workload("100 x 333 x 77", "gemm", (100, 333, 77)),
            Workload("1500 x 700 x 1100", "gemm", (1500, 700, 1100)),
            Workload("700 a side, A transposed", "gemm_tn", (700, 700, 700)),
            Workload("700 a side, B transposed", "gemm_nt", (700, 700, 700)),
        ),
    ),
    "eager-odd": Suite("mx:eager", ("torch:eager",), (), _ODD),
    "hybridized-odd": Suite("mx:hybridized", _COMPILED_RIVALS, (), _ODD),
}
