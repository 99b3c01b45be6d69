"""A graph that was traced at one shape is right at any other, or refuses it."""

import json
import subprocess

import pytest
from helpers import assert_close
from places import MXNET
from sized_programs import CASES, SIZES, Forward, exported, inputs_for

import ndengine as mx
from ndengine import deferred_compute as dc
from ndengine import np, sym
from ndengine.gluon import SymbolBlock


def own_ops(text):
    ops = {node["op"] for node in json.loads(text)["nodes"]}
    return {op.removeprefix("_ndengine_") for op in ops if op.startswith("_ndengine_")}


def imported(name, tmp_path, sizes=SIZES[2]):
    net, names, (graph, params) = exported(CASES[name], sizes, tmp_path / name)
    return net, SymbolBlock.imports(graph, names, params)


def assert_right_or_refused(case, example, net, run):
    for sizes in SIZES if case.form == "guarded" else (SIZES[0], SIZES[3]):
        inputs = inputs_for(case, sizes)
        try:
            got = run(*inputs)
        except mx.MXNetError as error:
            assert case.form == "guarded" and sizes is not example
            assert "this graph needs" in str(error)
        else:
            assert_close(got, net(*inputs).asnumpy())


@pytest.mark.parametrize("name", CASES)
def test_an_export_at_other_shapes(name, tmp_path):
    case = CASES[name]
    for example in SIZES[: 1 if case.shapes.endswith(("4", "hw")) else 2]:
        net, block = imported(name, tmp_path, example)
        block.hybridize(False)
        own = own_ops((tmp_path / f"{name}-symbol.json").read_text())
        assert {"mxnet": not own, "own": "check_sizes" not in own, "guarded": True}[case.form], own
        assert_right_or_refused(case, example, net, block)


@pytest.mark.parametrize("name", ["attention", "mean", "half", "noise", "branch"])
def test_an_import_is_hybridized_trains_and_infers_shapes(name, tmp_path):
    net, block = imported(name, tmp_path, SIZES[1])
    for sizes in SIZES[1], SIZES[3]:
        inputs, gradients = inputs_for(CASES[name], sizes), []
        for model in net, block:
            inputs[0].attach_grad()
            with mx.autograd.record():
                y = model(*inputs)
                loss = (y * y).sum()
            loss.backward()
            weights = (p.grad() for _, p in sorted(model.collect_params().items()))
            gradients.append([g.asnumpy() for g in (inputs[0].grad, *weights)])
        for got, expected in zip(*gradients, strict=True):
            assert got == pytest.approx(expected, rel=1e-3, abs=1e-4)
        shapes = {key: x.shape for key, x in zip(block._input_names, inputs, strict=True)}
        assert block._symbol.infer_shape(**shapes)[1] == [y.shape]


@pytest.mark.parametrize("name", ["flatten", "half", "loop", "lstm"])
def test_an_import_is_exported_again_within_a_block(name, tmp_path):
    net, inner = imported(name, tmp_path)
    outer = Forward(lambda x, inner: inner(x), inner)
    outer.hybridize()
    outer(*inputs_for(CASES[name], SIZES[2]))
    graph, params = outer.export(tmp_path / "outer")
    block = SymbolBlock.imports(graph, "data", params)
    assert_right_or_refused(CASES[name], SIZES[2], net, block)


@pytest.mark.parametrize("name", ["flatten", "causal", "written", "stale_view", "loop", "square"])
def test_deferred_compute_at_other_shapes(name):
    case = CASES[name]
    net, (x,) = case.make(), inputs_for(case, SIZES[1])
    dc.set_variable(x, sym.var("x"))
    with dc.context():
        y = net(x)
    assert {type(size) for size in (*x.shape, *y.shape)} == {int}
    assert_close(y, net(x).asnumpy())
    graph = sym.load_json(dc.get_symbol(y).tojson())
    assert_right_or_refused(case, SIZES[1], net, lambda x: graph.eval(x=x)[0])


def test_a_size_that_depends_on_the_data_and_an_earlier_trace():
    x = np.array([1, -2, 3])
    dc.set_variable(x, sym.var("x"))
    with dc.context():
        assert len(x + 1) == 3
    with dc.context():
        chosen = x[x > 0]
        y = chosen / chosen.shape[0]
    assert dc.get_symbol(y).eval(x=np.array([4, 8, -1, 4, 8]))[0].tolist() == [1, 2, 1, 2]


def test_a_block_around_a_graph_with_an_open_state(tmp_path):
    """Earlier versions, and MXNet, leave the batch size of a first state to be inferred."""
    data, state = sym.var("data"), sym.zeros((1, 0, 2))
    inner = SymbolBlock(sym.RNN(data, state=state, state_size=2, num_layers=1, mode="gru"), data)
    inner.initialize(mx.init.Constant(0.1))
    outer = Forward(lambda x, inner: inner(x), inner)
    outer.hybridize()
    outer(np.ones((3, 2, 4)))
    graph, params = outer.export(tmp_path / "outer")
    x = np.ones((2, 5, 4))
    assert_close(SymbolBlock.imports(graph, "data", params)(x), inner(x).asnumpy())


@pytest.mark.skipif(not (MXNET / "ready").exists(), reason="MXNet 2 is not installed")
def test_mxnet_runs_exports_at_other_shapes(tmp_path):
    program = """if True:
        import json, sys, mxnet as mx
        def run(graph, x):
            return mx.gluon.SymbolBlock.imports(graph, "data")(mx.np.array(x)).tolist()
        print(json.dumps([run(*job) for job in json.load(sys.stdin)]))
    """
    jobs, expected = [], []
    for name in "flatten", "regroup", "causal", "positions", "mean", "lone_shuffle":
        net, _, (graph, _) = exported(CASES[name], SIZES[0], tmp_path / name)
        (x,) = inputs_for(CASES[name], SIZES[3])
        jobs.append([graph, x.tolist()])
        expected.append(net(x))
    command = [MXNET / "bin" / "python", "-c", program]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for y, theirs in zip(expected, json.loads(done.stdout), strict=True):
        assert_close(y, theirs, 1e-4)


def test_a_refusal_says_which_size_it_needs(tmp_path):
    block = imported("loop", tmp_path)[1]
    with pytest.raises(ValueError, match=r"needs data.shape\[1\] to be 5, but it is 7"):
        block(np.ones((2, 7, 4)))
    with pytest.raises(ValueError, match=r"needs data.shape\[1\] to be 5, but it is 7"):
        block._symbol.infer_shape(data=(2, 7, 4))
    with pytest.raises(ValueError, match="needs data to have 3 axes, but it has 4"):
        imported("last", tmp_path)[1](np.ones((2, 5, 4, 2)))


def test_every_output_is_behind_the_checks():
    def program(x, y):
        return x * int(x.shape[0]), y * int(x.shape[0])

    graph, _ = sym.tracing.symbol_of(program, [np.ones(2), np.ones(2)], {})
    with pytest.raises(ValueError, match="to be 2, but it is 3"):
        graph[1].eval(data0=np.ones(3), data1=np.ones(2))


@pytest.mark.parametrize(
    "steps",
    [
        [["eval", "1"]],
        [["size", 3, 0]],
        [["size", 0, 9]],
        [["add", 0, 1]],
        [["int", 0], ["floordiv", 0, 0]],
        [["int", 3], *(["mul", k, k] for k in range(99))],
    ],
)
def test_damaged_steps_are_an_error(steps, tmp_path):
    document = json.loads(imported("half", tmp_path)[1]._symbol.tojson())
    document["nodes"][-1]["attrs"]["steps"] = json.dumps(steps)
    with pytest.raises(mx.MXNetError, match="with_sizes"):
        sym.load_json(json.dumps(document)).eval(data=np.ones((2, 3, 4)))


def test_a_file_cannot_reach_a_primitive_through_sizes(tmp_path):
    document = json.loads(imported("half", tmp_path)[1]._symbol.tojson())
    document["nodes"][-1]["attrs"] |= {"op": '{"op": "fold_sum"}', "attrs": "[[0]]"}
    with pytest.raises(mx.MXNetError, match="cannot be in a file"):
        sym.load_json(json.dumps(document))
