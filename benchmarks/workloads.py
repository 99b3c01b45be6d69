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

        def kernel(inputs: int, filters: int) -> list[np.ndarray]:
            weight, bias = layer(9 * inputs, filters)
            return [weight.reshape(filters, inputs, 3, 3), bias]

        def norm(width: int) -> list[np.ndarray]:
            return [1 + normal(width, scale=0.1), normal(width, scale=0.1)]

        if self.kind == "mlp":
            batch, *widths = self.sizes
            weights = [w for pair in itertools.pairwise(widths) for w in layer(*pair)]
            return [normal(batch, widths[0]), rng.integers(0, widths[-1], batch), *weights]
        if self.kind == "recurrent":
            steps, batch, inputs, hidden, classes = self.sizes
            weights = [*layer(inputs, hidden), layer(hidden, hidden)[0], *layer(hidden, classes)]
            return [normal(steps, batch, inputs), rng.integers(0, classes, batch), *weights]
        if self.kind in ("lstm", "lstm_layer"):
            steps, batch, inputs, hidden, classes = self.sizes
            weights = [*layer(inputs, 4 * hidden), layer(hidden, 4 * hidden)[0]]
            labels = rng.integers(0, classes, batch)
            return [normal(steps, batch, inputs), labels, *weights, *layer(hidden, classes)]
        if self.kind == "cnn":
            batch, channels, side, width = self.sizes
            features = 2 * width * (side // 4) ** 2
            weights = [
                *kernel(channels, width),
                *kernel(width, 2 * width),
                *layer(features, 128),
                *layer(128, 10),
            ]
            return [normal(batch, channels, side, side), rng.integers(0, 10, batch), *weights]
        if self.kind == "resnet":
            batch, width, side = self.sizes
            weights = [w for _ in range(2) for w in (kernel(width, width)[0], *norm(width))]
            return [
                normal(batch, width, side, side),
                rng.integers(0, 10, batch),
                *weights,
                *layer(width, 10),
            ]
        if self.kind == "transformer":
            batch, length, width = self.sizes
            weights = [*norm(width), *layer(width, 3 * width), *layer(width, width), *norm(width)]
            weights += [*layer(width, 4 * width), *layer(4 * width, width), *layer(width, 10)]
            return [normal(batch, length, width), rng.integers(0, 10, batch), *weights]
        if self.kind == "embedding":
            rows, width, batch = self.sizes
            table = np.resize(normal(9973, width), (rows, width))
            return [rng.integers(0, rows, (16, batch)), normal(batch, width), table]
        if self.kind == "logistic" or self.kind.startswith("csr"):
            rows, cols, per_row, width = self.sizes
            # Sorted and distinct within each row: one column from each of `per_row` bands.
            band = cols // per_row
            indices = rng.integers(0, band, (rows, per_row)) + band * np.arange(per_row)
            matrix = [normal(rows * per_row), indices.ravel(), per_row * np.arange(rows + 1)]
            if self.kind == "logistic":
                return [
                    *matrix,
                    normal(cols, 1, scale=0.1),
                    (normal(rows, 1) > 0).astype("float32"),
                ]
            return [*matrix, normal(rows if self.kind == "csr_t" else cols, width), np.array(cols)]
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
_NETWORKS = (
    Workload("CNN 32-64 on 28 x 28, batch 64", "cnn", (64, 1, 28, 32)),
    Workload("ResNet block, 64 x 32 x 32, batch 32", "resnet", (32, 64, 32)),
    Workload("LSTM layer 256, 35 steps, batch 32", "lstm_layer", (35, 32, 128, 256, 10)),
    Workload("Transformer block 256, 128 tokens, batch 16", "transformer", (16, 128, 256)),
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
    "networks": Suite("mx:hybridized", _COMPILED_RIVALS, (), _NETWORKS),
    "networks-eager": Suite("mx:eager", ("torch:eager",), (), _NETWORKS),
    "sparse": Suite(
        "mx:eager",
        ("torch:eager", "mxnet:eager"),
        (),
        (
            Workload("Embedding 100,000 x 64, batch 1024", "embedding", (100_000, 64, 1024)),
            Workload("Embedding 10,000,000 x 64, batch 1024", "embedding", (10_000_000, 64, 1024)),
            Workload("Logistic, 1M features, 1024 x 40 entries", "logistic", (1024, 10**6, 40, 1)),
        ),
    ),
    "sparse-products": Suite(
        "mx:eager",
        ("numpy:eager",),
        (),
        tuple(
            Workload(
                f"{name}, {rows} x {cols}, {per_row} a row, width {width}",
                kind,
                (rows, cols, per_row, width),
            )
            for name, kind in (("CSR", "csr"), ("Transposed CSR", "csr_t"))
            for rows, cols, per_row, width in (
                (200, 5000, 20, 1),
                (20_000, 50_000, 50, 1),
                (5000, 20_000, 30, 48),
            )
        ),
    ),
    "large": Suite(
        "mx:eager",
        ("numpy:eager", "torch:eager"),
        (),
        tuple(
            Workload(f"{kind.replace('_', ' ')}, {rows} x {cols}", kind, (rows, cols))
            for kind in ("one_sum", "polynomial", "gaussian_loss", "heat_step")
            for rows, cols in ((1001, 999), (3000, 3333))
        ),
    ),
    "eager-odd": Suite("mx:eager", ("torch:eager",), (), _ODD),
    "hybridized-odd": Suite("mx:hybridized", _COMPILED_RIVALS, (), _ODD),
}
