"""One table of tests for every registered op. Declaring an op enrols it."""

import numpy as np
import pytest
from helpers import assert_close, check_gradient, on_workers
from op_cases import all_cases

import ndengine as mx
from ndengine import modes
from ndengine.deferred import tracer
from ndengine.imperative import invoke_into
from ndengine.ops.families import Elementwise
from ndengine.ops.registry import OpReq
from ndengine.storage.dtypes import rank

CASES = all_cases()
GOOD = [case for case in CASES if not case.sample.raises]
BAD = [case for case in CASES if case.sample.raises]
FLOAT64 = [case for case in GOOD if case.dtype == "float64" and not case.known]


def expected_of(case):
    """The outside witness; for an elementwise op without one, its NumPy kernel in float64."""
    values = case.values()
    if case.sample.expect:
        with np.errstate(all="ignore"):
            result = case.sample.expect(*values)
        return list(result) if isinstance(result, tuple | list) else [result]
    if isinstance(case.op, Elementwise):
        wide = [x.astype("float64") if rank(x.dtype) == 2 else x for x in values]
        with mx.settings.override(kernels="reference"):
            return [x.asnumpy() for x in case.call(case.operands(wide))]
    return None


@pytest.mark.parametrize("case", GOOD, ids=str)
def test_values(case):
    with mx.settings.override(kernels="reference"):
        reference = case.run()
    with mx.settings.override(kernels="generated"):
        generated = case.run()
    with on_workers(kernels="reference"):
        queued = case.run()
    expected = expected_of(case) or reference
    # An op may return float64 for float32 inputs, and be only as accurate as those.
    tolerance = 2e-5 if case.dtype == "float32" and reference[0].dtype == "float64" else None
    for want, plain, native, later in zip(expected, reference, generated, queued, strict=True):
        assert plain.dtype == native.dtype == later.dtype
        assert_close(plain, want, tolerance, "reference")
        assert_close(native, want, tolerance, "generated")
        np.testing.assert_array_equal(later, plain, "on a worker")
        if case.op.exact and case.dtype != "float16":
            np.testing.assert_array_equal(native, plain, "exact")
        if case.known and rank(plain.dtype) == 2:
            zeros = want == 0
            assert (np.signbit(native[zeros]) == np.signbit(want[zeros])).all()


@pytest.mark.parametrize("case", FLOAT64, ids=str)
def test_inference_and_deferred_compute(case):
    eager = case.call(case.operands(case.values()))
    operands = case.operands(case.values())
    with modes.changed(intercept=tracer):
        deferred = case.call(operands)
    assert [(x.shape, x.dtype) for x in deferred] == [(x.shape, x.dtype) for x in eager]
    for late, early in zip(deferred, eager, strict=True):
        assert late.device is early.device
        assert (late.asnumpy().shape, late.asnumpy().dtype) == (early.shape, early.dtype)
        np.testing.assert_array_equal(late.asnumpy(), early.asnumpy())


@pytest.mark.parametrize("case", FLOAT64, ids=str)
def test_write_requests(case):
    results = [(x.asnumpy(), x.device) for x in case.call(case.operands(case.values()))]
    for req in OpReq:
        operands = case.operands(case.values())
        outs = [mx.np.ones(x.shape, x.dtype, device=device) for x, device in results]
        if req is OpReq.kWriteInplace:
            changed = {k - case.op.random for k in case.op.mutated}
            alike = (
                x
                for k, x in enumerate(operands)
                if getattr(x, "_spec", None) is outs[0]._spec and k not in changed
            )
            outs[0] = next(alike, outs[0])
        mx.random.seed(1)
        invoke_into(case.op, operands, case.attrs, outs, req)
        for out, (result, _) in zip(outs, results, strict=True):
            ones = np.ones_like(result)
            wanted = {OpReq.kNullOp: ones, OpReq.kAddTo: ones + result}.get(req, result)
            assert_close(out, wanted, label=req.name)


def _varied(case):
    changed = {k - case.op.random for k in case.op.mutated}
    return [
        k
        for k, x in enumerate(case.values())
        if isinstance(x, np.ndarray) and x.dtype == np.float64 and k not in changed
    ]


def _is_differentiable(case):
    return case.sample.differentiable and _varied(case)


@pytest.mark.parametrize("case", list(filter(_is_differentiable, FLOAT64)), ids=str)
def test_gradients(case):
    def function(arrays):
        # A copy of each input, in case the op changes it.
        return case.call([x.copy() if isinstance(x, mx.np.ndarray) else x for x in arrays])

    values = case.values()
    outputs = function(case.operands(values))
    if not any(y.dtype == np.float64 for y in outputs):
        pytest.skip("it has no float64 output")
    with mx.settings.override(kernels="reference"):
        check_gradient(function, values, _varied(case), order=2)
    with mx.settings.override(kernels="generated"):
        check_gradient(function, values, _varied(case))


@pytest.mark.parametrize("case", BAD, ids=str)
def test_bad_input(case):
    with pytest.raises(case.sample.raises, match=f"^{case.op.name}: ") as caught:
        case.run()
    assert isinstance(caught.value, mx.MXNetError)
