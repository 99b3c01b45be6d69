"""`python -m ndengine`, and `import mxnet`."""

import subprocess
import sys

import pytest
from helpers import run_program

import ndengine as mx
from ndengine.__main__ import main

SCRIPT = """
import multiprocessing, sys
import mxnet as mx
import beside

def name():
    return mx.__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sys.argv[1:], beside.nd.ones(2).sum().asscalar(), pool.apply(name))
    sys.exit(3)
"""


def run(*arguments):
    command = [sys.executable, "-m", "ndengine", "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_run_gives_a_script_its_arguments_neighbours_and_status(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("from mxnet import nd")
    done = run(tmp_path / "train.py", "--help", "-m", "--", "x")
    assert done.stdout == "['--help', '-m', '--', 'x'] 2.0 ndengine\n", done.stderr
    assert done.returncode == 3


def test_run_shows_only_the_frames_of_the_script(tmp_path):
    (tmp_path / "fails.py").write_text("raise KeyError(7)")
    done = run(tmp_path / "fails.py")
    assert done.returncode == 1 and "KeyError: 7" in done.stderr
    assert done.stderr.count("File ") == 1 and "fails.py" in done.stderr


def test_aliases_are_the_same_modules():
    run_program(
        """
        import importlib, sys, types
        assert "mxnet" not in sys.modules
        sys.modules["mxnet"] = types.ModuleType("mxnet")
        try:
            mx.alias_as_mxnet()
        except mx.MXNetError:
            del sys.modules["mxnet"]
        assert "mxnet" not in sys.modules
        mx.alias_as_mxnet()
        mx.alias_as_mxnet()

        import mxnet.gluon.nn as nn
        import mxnet.ndarray as F
        from mxnet.gluon.nn.basic_layers import Dense
        from mxnet.ndarray.ndarray import NDArray
        assert F is mx.nd and NDArray is mx.nd.NDArray and Dense is nn.Dense is mx.gluon.nn.Dense
        assert nn.__spec__.name == nn.__name__ == "ndengine.gluon.nn"
        for name, module in {
            "": mx, ".numpy.linalg": mx.np.linalg, ".numpy_extension": mx.npx, ".model": mx.model,
            ".ndarray.sparse": mx.nd.sparse, ".symbol.contrib": mx.sym.contrib,
            ".gluon.data.vision.transforms": mx.gluon.data.vision.transforms,
        }.items():
            assert importlib.import_module("mxnet" + name) is module, name
        try:
            import mxnet.gluon.nothing
        except ModuleNotFoundError as error:
            assert error.name == "mxnet.gluon.nothing"
        else:
            raise SystemExit("it was found")
        """
    )


@pytest.fixture
def checkpoint(tmp_path):
    graph = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    args = {"fc_weight": mx.nd.ones((2, 3)), "fc_bias": mx.nd.ones(2), "\x1b[2J": mx.nd.ones(1)}
    mx.model.save_checkpoint(tmp_path / "net", 1, mx.sym.SoftmaxOutput(graph, name="out"), args, {})
    return tmp_path / "net-symbol.json", tmp_path / "net-0001.params"


def test_inspect(checkpoint, capsys):
    assert main(["inspect", *map(str, checkpoint)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert set(lines) > {
        "operators 1 FullyConnected, 1 SoftmaxOutput",
        "parameters 2 in net-0001.params; elements: 8",
        "inputs data",
        "for training out_label",
        "arg:fc_weight float32 (2, 3)",
        r"'arg:\x1b[2J' float32 (1,)",
    }


def test_inspect_says_what_it_cannot_use_and_carries_on(checkpoint, capsys):
    graph, params = checkpoint
    graph.write_text(graph.read_text().replace("FullyC", "HalfC").replace("Softmax", "Moon"))
    params.write_text("<html>")
    assert main(["inspect", "nowhere", str(params), str(graph)]) == 1
    out, errors = capsys.readouterr()
    assert "cannot run it: ndengine has no operator called HalfConnected, MoonOutput" in out
    assert "inspect: nowhere: " in errors and "HTML" in errors
