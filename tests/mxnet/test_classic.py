"""`nd`, `npx` and the table of operators, against what real MXNet gives."""

import json
import re
import subprocess

import classic_cases
import numpy as np
import pytest
from classic_cases import CASES, EXPORTS, prepared, run
from helpers import assert_close
from places import DATA, MXNET

import ndengine as mx
from ndengine.graph.cached_op import CachedOp
from ndengine.ops.classic import TABLE

RECORDED = json.loads((DATA / "classic.json").read_text())


def compare(results, recorded):
    assert len(results) == len(recorded)
    for number, (result, (dtype, shape, values)) in enumerate(zip(results, recorded, strict=True)):
        assert result.dtype == dtype, f"result {number}"
        assert_close(result, np.reshape(values, shape), 2e-5, f"result {number}")


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_mxnets(case):
    compare(run(mx, mx.nd.op, case), RECORDED[case])


@pytest.mark.parametrize(
    "case", [x for x in CASES if not re.search(r"_update|out=|onehot|from_", x)]
)
def test_a_hybridized_call_gives_the_same(case):
    compare(run(mx, mx.nd.op, case, CachedOp), RECORDED[case])


@pytest.mark.parametrize("case", EXPORTS)
def test_the_table_runs_what_mxnet_exports(case):
    (graph, recorded), (_, inputs, _) = RECORDED[case], prepared(mx, None, case)
    values = []
    for node in graph["nodes"]:
        operands = [values[position][output] for position, output, _ in node["inputs"]]
        function = getattr(mx.nd.op, node["op"], None)
        result = function(*operands, **node.get("attrs", {})) if function else inputs[node["name"]]
        values.append(result if isinstance(result, list) else [result])
    compare([values[position][output] for position, output, _ in graph["heads"]], recorded)


@pytest.mark.skipif(not (MXNET / "ready").exists(), reason="MXNet 2.0 is not installed")
def test_the_record_is_what_mxnet_gives(tmp_path):
    command = [MXNET / "bin" / "python", classic_cases.__file__, tmp_path / "live.json"]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    live = json.loads((tmp_path / "live.json").read_text())
    assert live.keys() == RECORDED.keys()
    for case in CASES:
        arrays = [np.array(values, dtype).reshape(shape) for dtype, shape, values in live[case]]
        compare(arrays, RECORDED[case])


def test_every_operator_has_a_case_or_samples():
    words = set(re.findall(r"\.(\w+)\(", " ".join(CASES)))
    words |= {node["op"] for case in EXPORTS for node in RECORDED[case][0]["nodes"]}
    prefixes = "", "_", "_npx_", "_contrib_", "_random_"
    called = {TABLE.get(prefix + word) for word in words for prefix in prefixes}
    elsewhere = {op for op in TABLE.values() if op.samples or op.body.__module__.endswith("linalg")}
    untested = set(TABLE.values()) - called - elsewhere
    # test_nd.py covers the first of these, and the tests of sparse arrays the others.
    elsewhere = "rmspropalex_update", "retain", "cast_storage", "_square_sum", "adagrad_update"
    untested.discard(TABLE["_contrib_SyncBatchNorm"])  # in test_saving_models.py
    untested.discard(TABLE.get("Custom"))  # in test_extension.py, if that has been imported
    assert untested == {TABLE[name] for name in elsewhere}
