"""Checks that several test modules share."""

import contextlib
import subprocess
import sys
import textwrap
from unittest import mock

import numpy as np

import ndengine as mx
from ndengine.compiler import plan

TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 2e-5, "complex64": 2e-5}


def assert_close(actual, expected, tolerance=None, label=""):
    """Compare shapes and values. The tolerance is relative, and absolute for values below one."""
    actual = actual.asnumpy() if hasattr(actual, "asnumpy") else np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"{label}: shape {actual.shape}, not {expected.shape}"
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    tolerance = tolerance or TOLERANCES.get(actual.dtype.name, 1e-11)
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        actual.astype(wide), expected.astype(wide), rtol=tolerance, atol=tolerance, err_msg=label
    )


def leaf(values, dtype="float32", grad_req="write"):
    """An array with an attached gradient."""
    array = mx.np.array(values, dtype=dtype)
    array.attach_grad(grad_req)
    return array


@contextlib.contextmanager
def on_workers(**settings):
    """Send every op, however cheap, through the engine's queue."""
    with mock.patch.object(plan, "WORKER_FROM", -1), mx.settings.override(**settings):
        yield


@contextlib.contextmanager
def holding_everything():
    """Hold and fuse elementwise ops, however small their arrays."""
    with mock.patch.object(plan, "HELD_FROM", 1), mx.settings.override(engine="threaded"):
        yield


def run_program(source, timeout=60, **options):
    """Run source in a new interpreter, with `np` and `mx` imported; it must exit with status 0."""
    program = "import numpy as np\nimport ndengine as mx\n" + textwrap.dedent(source)
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stderr[-3000:]}"
    return done


def _weighted(outputs, rng):
    """One number that depends on every element of the float outputs."""
    floats = [y for y in outputs if y.dtype == np.float64]
    return sum(
        (y * mx.np.array(rng.uniform(0.5, 1.5, y.shape), "float64", y.device)).sum() for y in floats
    )


def check_gradient(function, values, wrt, order=1, step=1e-6):
    """Compare the tape's derivatives of `function` with central differences, in float64.

    `function` maps a list of arrays to a list of arrays. `values` are NumPy arrays and scalars, of
    which those at the positions `wrt` are varied.
    """

    def arrays_at(point):
        arrays = [mx.np.array(x, x.dtype) if isinstance(x, np.ndarray) else x for x in point]
        for k in wrt:
            arrays[k].attach_grad()
        return arrays

    def objective(arrays, level):
        rng = np.random.default_rng(level)
        if level == 0:
            return _weighted(function(arrays), rng)
        lower = objective(arrays, level - 1)
        return _weighted(mx.autograd.grad(lower, [arrays[k] for k in wrt], create_graph=True), rng)

    def moved(k, offset, level):
        point = [np.asarray(x + offset) if j == k else x for j, x in enumerate(values)]
        with mx.autograd.record():
            return objective(arrays_at(point), level).item()

    rng = np.random.default_rng(99)
    for level in range(order):
        arrays = arrays_at(values)
        with mx.autograd.record():
            head = objective(arrays, level)
        head.backward()
        for k in wrt:
            direction = rng.uniform(-1, 1, values[k].shape)
            numeric = (moved(k, step * direction, level) - moved(k, -step * direction, level)) / 2
            taped = (arrays[k].grad.asnumpy() * direction).sum()
            assert np.isfinite(taped), f"order {level + 1}, input {k}"
            assert_close(taped, numeric / step, 1e-5, f"order {level + 1}, input {k}")
