"""Sparse gradients and sparse matrices."""

from typing import Any

import numpy as np

from workloads.declaring import Program, size, supervised, workload


def random_csr(lib: Any, rows: int, cols: int, per_row: int) -> Any:
    # Sorted and distinct within each row: one column from each of `per_row` bands.
    band = cols // per_row
    indices = lib.rng.integers(0, band, (rows, per_row)) + band * np.arange(per_row)
    parts = lib.sample(rows * per_row), indices.ravel(), per_row * np.arange(rows + 1)
    return lib.csr(parts, (rows, cols))


@workload(
    "Sparse embedding {} x {}, 8 batches of {}",
    sparse=[size(50_021, 50, 333), size(500_000, 64, 1024)],
)
def sparse_embedding(lib: Any, rows: int, width: int, batch: int) -> Program:
    table, target = lib.sparse_embedding(rows, width), lib.normal(batch, width)
    return Program(
        lambda ids: ((table(ids) - target) ** 2).sum(1),
        [(lib.integers(rows, batch),) for _ in range(8)],
        traffic=8 * 2 * 4 * batch * width,
    )


@workload(
    "Sparse logistic regression, {1} features, {0} x {2} entries",
    sparse=[size(250, 47_236, 75), size(1024, 1_000_000, 40)],
)
def sparse_logistic(lib: Any, rows: int, cols: int, per_row: int) -> Program:
    net, matrix = lib.sparse_dense(cols), random_csr(lib, rows, cols, per_row)
    program = supervised(lib, net, (matrix,), lib.bits(rows, 1), "logistic")
    program.flops, program.traffic = 4 * rows * per_row, 16 * rows * per_row
    return program


@workload(
    "{4}, {0} x {1}, {2} a row, width {3}",
    csr=[
        size(*sizes, form)
        for form in ("CSR", "Transposed CSR")
        for sizes in ((200, 5000, 20, 1), (20_000, 50_000, 50, 1), (5000, 20_000, 30, 48))
    ],
)
def csr_product(lib: Any, rows: int, cols: int, per_row: int, width: int, form: str) -> Program:
    transposed = form != "CSR"
    product = lib.sparse_product(random_csr(lib, rows, cols, per_row), transposed)
    entries, dense = rows * per_row, lib.normal(rows if transposed else cols, width)
    traffic = 8 * entries + 4 * width * (rows + cols)
    return Program(product, [(dense,)], flops=2 * entries * width, traffic=traffic)
