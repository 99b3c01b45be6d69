"""The whole programs and the NumPy kernels run, at a tiny scale, and give the right results."""

import sys
from unittest import mock

import numpy
import pytest
from places import ROOT

import ndengine as mx

with mock.patch("sys.path", [str(ROOT / "benchmarks/whole"), *sys.path]):
    import harness
    import in_ndengine
    from numpy_kernels import KERNELS, TOLERANCE
    from program_inputs import PROGRAMS


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_numpy(name):
    kernel = KERNELS[name]
    ours, theirs = (kernel.run(np, kernel.inputs(np, kernel.least)) for np in (mx.np, numpy))
    harness.check(name, ours, theirs, TOLERANCE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_and_does_the_same_hybridized(name):
    program = PROGRAMS[name]
    forms = [{"hybridize": False}, {"hybridize": True}] if program.has_block else [{}]
    results = [in_ndengine.run(name, program.inputs(seed=1, scale=0) | form) for form in forms]
    assert all(numpy.isfinite(x).all() for x in results[0])
    harness.check(name, results[-1], results[0], program.tolerance)


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, numpy.nan], [[1.0, 2.0]]])
def test_the_check_sees_other_results(wrong):
    with pytest.raises(harness.Failure):
        harness.check("ours", [wrong], [[1.0, 2.0]], 1e-3)
