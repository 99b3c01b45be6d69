"""Compare arrays with expected values, and gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine import autograd
from ndengine.autograd.functional import slopes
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
    rng = np.random.default_rng(99)

    def floats(*arrays: Any) -> list[Any]:
        with autograd.train_mode():
            return [y for y in function(list(arrays)) if y.dtype == np.float64]

    def any_direction(shape: Any) -> list[tuple[None, Any]]:
        return [(None, np.asarray(rng.uniform(-1, 1, shape)))]

    args = [array(x, x.dtype) if isinstance(x, np.ndarray) else x for x in values]
    for level, k, _, taped, numeric in slopes(floats, args, wrt, order, step, any_direction):
        np.testing.assert_(np.isfinite(taped), f"order {level}, input {k}")
        assert_close(taped, numeric, 1e-5, f"order {level}, input {k}")
