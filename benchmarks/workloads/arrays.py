"""Plain array code: tiny ops, large expressions and matrix products."""

from typing import Any

from workloads.declaring import Program, size, workload

TINY = [size(4, 4), size(7, 13, dtype="float64")]
LARGE = [size(1001, 999), size(3000, 3333)]


def on_a_pair(lib: Any, shape: tuple[int, ...], each: int, function: Any, **more: Any) -> Program:
    """A function of two matrices, with `each` flops an element."""
    pair = lib.normal(*shape), lib.normal(*shape)
    return Program(function, [pair], flops=each * shape[0] * shape[1], **more)


@workload("4 ops on arrays, {} x {}", tiny=TINY)
def array_ops(lib: Any, *shape: int) -> Program:
    return on_a_pair(lib, shape, 4, lambda a, b: (a + b) * a - a / b)


@workload("4 ops with scalars, {} x {}", tiny=TINY)
def scalar_ops(lib: Any, *shape: int) -> Program:
    return on_a_pair(lib, shape, 4, lambda a, b: 1.5 - (a * 2.5 + 1.0) / 3.0)


@workload("20 ops, forward and backward, {} x {}", without=("numpy:eager",), tiny=TINY)
def tape(lib: Any, *shape: int) -> Program:
    def chain(a: Any, b: Any) -> Any:
        y = a
        for _ in range(5):
            y = (y * b + a) * 0.5 - b
        return y.sum()

    return on_a_pair(lib, shape, 60, chain, use=lib.gradients)


@workload("One sum, {} x {}", large=LARGE)
def one_sum(lib: Any, *shape: int) -> Program:
    return on_a_pair(lib, shape, 1, lambda a, b: a + b)


@workload("Polynomial, {} x {}", large=LARGE)
def polynomial(lib: Any, *shape: int) -> Program:
    return on_a_pair(lib, shape, 7, lambda a, b: ((a * 2 + b) * a - b / 3) * b + 1)


@workload("Gaussian loss, {} x {}", large=[size(1001, 999, dtype="float64"), size(2048, 2048)])
def gaussian_loss(lib: Any, *shape: int) -> Program:
    def loss(a: Any, b: Any) -> Any:
        return (lib.xp.exp(-((a - b) ** 2) / 2) * lib.tanh(a) ** 2).sum()

    return on_a_pair(lib, shape, 9, loss)


@workload("Softmax, {} x {}", large=[size(10_007, 77), size(128, 32_000)])
def softmax(lib: Any, rows: int, cols: int) -> Program:
    return Program(
        lambda x: lib.softmax(x / 0.7), [(lib.normal(rows, cols),)], flops=6 * rows * cols
    )


@workload("Normalising rows, {} x {}", large=[size(3001, 333, dtype="float64"), size(4096, 1024)])
def normalisation(lib: Any, rows: int, cols: int) -> Program:
    def normalise(x: Any, gain: Any, shift: Any) -> Any:
        centred = x - x.mean(1, keepdims=True)
        return centred / lib.xp.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * gain + shift

    arrays = lib.normal(rows, cols), lib.normal(cols), lib.normal(cols)
    return Program(normalise, [arrays], flops=7 * rows * cols)


@workload(
    "{3}, {0} x {1} x {2}",
    gemm=[
        size(100, 333, 77, "A B"),
        *(size(n, n, n, "A B") for n in (64, 256, 1024, 2048)),
        size(1500, 700, 1100, "A B"),
        size(1024, 1024, 1024, "A B", dtype="float64"),
        size(700, 700, 700, "A' B"),
        size(700, 700, 700, "A B'"),
    ],
)
def gemm(lib: Any, rows: int, terms: int, cols: int, form: str) -> Program:
    a = lib.normal(terms, rows) if form == "A' B" else lib.normal(rows, terms)
    b = lib.normal(cols, terms) if form == "A B'" else lib.normal(terms, cols)
    forms = {"A B": lambda a, b: a @ b, "A' B": lambda a, b: a.T @ b, "A B'": lambda a, b: a @ b.T}
    return Program(forms[form], [(a, b)])
