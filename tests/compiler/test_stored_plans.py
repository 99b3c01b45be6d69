"""Plans on disk spare a new process both planning and LLVM, and never change a result."""

import json
import os
import platform

import pytest
from helpers import run_program
from places import SUPPORT

import ndengine as mx
from ndengine.codegen.target import host

pytestmark = pytest.mark.skipif(not host().usable, reason="no generated code for this CPU")

PROGRAM = """
import json, sys, zlib
from helpers import plans_made

mx.random.seed(0)
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Dense(24, in_units=40, activation=ACTIVATION), mx.gluon.nn.LayerNorm())
net.initialize()
net.hybridize()
digests = []
with plans_made() as made:
    for rows in ROWS:
        x = mx.np.linspace(0, 1, 40 * rows).reshape(rows, 40)
        with mx.autograd.record():
            loss = (net(x) * x[:, :24]).sum()
        loss.backward()
        digests.append(zlib.crc32(net[0].weight.grad().asnumpy()))
print(json.dumps([digests, len(made), "llvmlite" in sys.modules]))
"""


def run(folder, rows, activation="relu", **environment):
    source = PROGRAM.replace("ROWS", repr(rows)).replace("ACTIVATION", repr(activation))
    own = {"NDENGINE_CACHE_DIR": str(folder), "NDENGINE_FRESH_PLANS": "", "NDENGINE_THREADS": "2"}
    path = os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])
    env = os.environ | own | {"PYTHONPATH": path} | environment
    return json.loads(run_program(source, env=env).stdout)


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """A cache that has seen other sizes; and what a process gives that uses no stored plan."""
    folder = tmp_path_factory.mktemp("cache")
    assert run(folder, [50, 60, 70])[1] > 5
    return folder, run(folder, [65, 55], NDENGINE_FRESH_PLANS="1")[0]


def test_new_sizes_in_a_new_process_need_no_plan_and_no_llvm(warm):
    folder, expected = warm
    digests, plans, has_llvm = run(folder, [65, 55])
    assert (digests, plans) == (expected, 0)
    assert not has_llvm or (platform.system(), platform.machine()) != ("Linux", "x86_64")


def test_another_graph_does_not_get_those_plans(warm):
    folder, expected = warm
    digests, plans, _ = run(folder, [65, 55], "tanh")
    assert plans > 0 and digests != expected


def test_plans_whose_kernels_are_gone_are_made_again(warm):
    folder, expected = warm
    for path in sorted((folder / "kernels").glob("k*"))[::9]:
        path.unlink()
    digests, plans, _ = run(folder, [65, 55])
    assert plans > 0 and digests == expected


def test_an_op_that_a_user_declares_is_never_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(mx.settings.current, "cache_dir", tmp_path)
    monkeypatch.setattr(mx.settings.current, "store_plans", True)
    op = mx.ops.families.Composite("mine", body=lambda x: x + 1, registered=False)
    assert mx.imperative.invoke(op, [mx.np.asarray([1])]).tolist() == [2]
    assert not list(tmp_path.glob("kernels/p*"))
