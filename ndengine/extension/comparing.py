"""Compare arrays with expected values, and gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine import autograd
from ndengine.numpy import array

TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 2e-5, "complex64": 2e-5}


def assert_close(
    actual: Any, expected: Any, tolerance: float | None = None, label: str = ""
) -> None:
    """Compare shapes and values. The tolerance is relative, and absolute for values below one."""
    actual = actual.asnumpy() if hasattr(actual, "asnumpy") else np.asarray(actual)
    expected = np.asarray(expected)
    np.testing.assert_equal(actual.shape, expected.shape, f"{label}: the shapes differ")
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    tolerance = tolerance or TOLERANCES.get(actual.dtype.name, 1e-11)
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        actual.astype(wide), expected.astype(wide), rtol=tolerance, atol=tolerance, err_msg=label
    )


def _weighted(outputs: Sequence[Any], rng: np.random.Generator) -> Any:
    """One number that depends on every element of the float outputs."""
    floats = [y for y in outputs if y.dtype == np.float64]
    return sum(
        (y * array(rng.uniform(0.5, 1.5, y.shape), "float64", y.device)).sum() for y in floats
    )


def check_gradient(
    function: Callable[[list[Any]], Sequence[Any]],
    values: Sequence[Any],
    wrt: Sequence[int],
    order: int = 1,
    step: float = 1e-6,
) -> None:
    """Compare the tape's derivatives of `function` with central differences, in float64.

    `function` maps a list of arrays to a list of arrays. `values` are NumPy arrays and scalars, of
    which those at the positions `wrt` are varied.
    """

    def arrays_at(point: Sequence[Any]) -> list[Any]:
        arrays = [array(x, x.dtype) if isinstance(x, np.ndarray) else x for x in point]
        for k in wrt:
            arrays[k].attach_grad()
        return arrays

    def objective(arrays: list[Any], level: int) -> Any:
        rng = np.random.default_rng(level)
        if level == 0:
            return _weighted(function(arrays), rng)
        lower = objective(arrays, level - 1)
        return _weighted(autograd.grad(lower, [arrays[k] for k in wrt], create_graph=True), rng)

    def moved(k: int, offset: Any, level: int) -> float:
        point = [np.asarray(x + offset) if j == k else x for j, x in enumerate(values)]
        with autograd.record():
            return objective(arrays_at(point), level).item()

    rng = np.random.default_rng(99)
    for level in range(order):
        arrays = arrays_at(values)
        with autograd.record():
            head = objective(arrays, level)
        head.backward()
        for k in wrt:
            direction = rng.uniform(-1, 1, values[k].shape)
            numeric = (moved(k, step * direction, level) - moved(k, -step * direction, level)) / 2
            taped = (arrays[k].grad.asnumpy() * direction).sum()
            np.testing.assert_(np.isfinite(taped), f"order {level + 1}, input {k}")
            assert_close(taped, numeric / step, 1e-5, f"order {level + 1}, input {k}")
