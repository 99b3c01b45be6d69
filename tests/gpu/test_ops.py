"""The tables of ops on a GPU. The simulator runs a seeded share of them, unless given --all-gpu."""

import warnings
import zlib

import numpy as np
import pytest
from classic_cases import CASES as CLASSIC
from classic_cases import run
from op_cases import all_cases

import ndengine as mx
from ndengine.extension import checks
from ndengine.extension.comparing import assert_close
from ndengine.ir.on_gpu import HostFallbackWarning
from tests.mxnet import test_classic


def can_be_placed(case):
    """A primitive with neither arrays nor a device reaches a GPU only as part of another op."""
    return "device" in case.op.attrs or any(isinstance(x, np.ndarray) for x in case.values())


CASES = list(filter(can_be_placed, all_cases()))
GOOD = [case for case in CASES if not case.sample.raises]
BAD = [case for case in CASES if case.sample.raises]
FLOAT64 = [case for case in GOOD if case.dtype == "float64" and not case.known]
TABLES = {
    checks.check_values: GOOD,
    checks.check_inference: FLOAT64,
    checks.check_write_requests: FLOAT64,
    checks.check_gradients: list(filter(checks.is_differentiable, FLOAT64)),
    checks.check_refusal: BAD,
}
#: Their vectors may have other signs than LAPACK gives them.
UP_TO_SIGN = "svd", "eigh", "eig_parts"
#: The simulator takes a run of g++ for each new kernel.
ONE_IN = 60


def pytest_generate_tests(metafunc):
    def chosen(*name):
        everything = metafunc.config.getoption("--all-gpu") or mx.num_gpus()
        return everything or zlib.crc32(" ".join(map(str, name)).encode()) % ONE_IN == 0

    if "check" in metafunc.fixturenames:
        pairs = [(f, case) for f in TABLES for case in TABLES[f] if chosen(f.__name__, case)]
        metafunc.parametrize("check, case", pairs, ids=lambda x: getattr(x, "__name__", str(x)))
    elif "call" in metafunc.fixturenames:
        calls = [call for call in CLASSIC if "dlpack" not in call]  # sharing memory is not an op
        metafunc.parametrize("call", list(filter(chosen, calls)))


@pytest.fixture(autouse=True)
def on_the_last_gpu(gpu):
    """It is not the current device of CUDA, so work that does not enter it shows."""
    with mx.gpu(mx.num_gpus() - 1), warnings.catch_warnings():
        warnings.simplefilter("ignore", HostFallbackWarning)
        yield


def compare_with_the_cpu(case):
    results, signless = case.run(), np.abs if case.op.name in UP_TO_SIGN else np.asarray
    if not case.op.random:
        with mx.cpu():
            for result, wanted in zip(results, case.run(), strict=True):
                assert_close(signless(result), signless(wanted), label=str(case))


def test_op(check, case):
    signs_matter = check is checks.check_values and case.op.name in UP_TO_SIGN
    (compare_with_the_cpu if signs_matter else check)(case)


def test_classic_op(call):
    test_classic.compare(run(mx, mx.nd.op, call), test_classic.RECORDED[call])


def test_every_reference_kernel():
    """These need no compiler, so the simulator can afford a sample of each op."""
    witnessed = {case.op: case for case in reversed(FLOAT64) if case.op.kernel}
    with mx.settings.override(kernels="reference"):
        for case in witnessed.values():
            compare_with_the_cpu(case)
