"""Linear algebra and random functions against MXNet 2, if its environment is already installed."""

import inspect
import json
import subprocess

import linalg_calls
import pytest
from helpers import assert_close
from linalg_calls import CALLS, answer, find
from places import MXNET

import ndengine as mx

pytestmark = pytest.mark.skipif(not (MXNET / "ready").exists(), reason="MXNet 2 is not installed")
#: These have MXNet's parameters, but their second one by position is NumPy's, or `lower`.
REORDERED = {"eigh", "eigvalsh", "pinv", "matrix_rank", "potrf", "potri"}


@pytest.fixture(scope="module")
def oracle():
    command = [MXNET / "bin/python", linalg_calls.__file__]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


@pytest.mark.parametrize("number", range(len(CALLS)), ids=[call[0] for call in CALLS])
def test_values_and_gradients(oracle, number):
    for k, pair in enumerate(zip(answer(mx, number), oracle["answers"][number], strict=True)):
        assert_close(*pair, 1e-6, f"result {k}")


def test_names_and_parameters(oracle):
    assert len(oracle["signatures"]) > 60
    for path, theirs in oracle["signatures"].items():
        ours = list(inspect.signature(find(mx, path)).parameters)
        assert set(theirs) <= set(ours), path
        assert path.split(".")[-1] in REORDERED or ours[: len(theirs)] == theirs, path
