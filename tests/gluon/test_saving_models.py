"""Parameters, exports and checkpoints."""

import json
import subprocess
from unittest import mock

import numpy as np
import pytest
from exported_nets import NETS, Old, chain, exported
from helpers import assert_close
from places import MXNET

import ndengine as mx
from ndengine import gluon, nd, sym
from ndengine.errors import ParameterMismatch
from ndengine.gluon import SymbolBlock, nn, rnn
from ndengine.optimizer.base import leaves

X = mx.np.arange(6).reshape(2, 3)


def small(ready=True):
    net = chain(nn.Dense(4), nn.BatchNorm(), nn.Dense(2))
    if ready:
        net.initialize()
        net(X)
    return net


def values_of(net):
    return {name: p.data().tolist() for name, p in net.collect_params().items()}


@pytest.mark.parametrize("name", ["net.params", "net.safetensors"])
@pytest.mark.parametrize("state", ["bare", "deferred", "compiled"])
def test_parameters_round_trip(tmp_path, name, state):
    net, other = small(), small(state == "compiled")
    if state == "deferred":
        other.initialize()
    if state == "compiled":
        other.hybridize()
        other(X)
    net.save_parameters(tmp_path / name)
    other.load_parameters(tmp_path / name)
    assert values_of(other) == values_of(net)
    with mx.autograd.record(train_mode=False):
        y = other(X)
    y.backward()
    assert_close(y, net(X).asnumpy())
    assert other[2].bias.grad().tolist() == [2, 2]


def test_a_mismatch_lists_everything_and_changes_nothing():
    net = small()
    before = values_of(net)
    saved = {name: p.data() + 1 for name, p in net.collect_params().items()}
    del saved["0.bias"], saved["1.beta"]
    wrong = {"2.weight": np.ones((3, 4), "float32"), "2.bias": np.ones(2)}
    with pytest.raises(ParameterMismatch) as caught:
        net.load_dict(saved | wrong | {"spare": X})
    for part in "'0.bias', '1.beta'", "['spare']", "(2, 4), but has (3, 4)", "but is float64":
        assert part in str(caught.value)
    assert values_of(net) == before
    net.load_dict(saved | {"spare": X}, allow_missing=True, ignore_extra=True)
    assert values_of(net) == before | {name: x.tolist() for name, x in saved.items()}


@pytest.mark.parametrize(("source", "dtype"), [("current", "float32"), ("saved", "bfloat16")])
def test_dtypes_and_devices(tmp_path, source, dtype):
    net, other = nn.Dense(2, in_units=3, dtype="bfloat16"), nn.Dense(2)
    net.initialize()
    net.save_parameters(tmp_path / "p")
    devices = [mx.cpu(1), mx.cpu(2)]
    other.load_parameters(tmp_path / "p", ctx=devices, cast_dtype=True, dtype_source=source)
    assert other.weight.list_device() == devices
    assert other.weight.data(mx.cpu(2)).dtype.name == dtype
    assert other.weight.data(mx.cpu(2)).tolist() == net.weight.data().tolist()


def test_shared_parameters_need_only_one_name(tmp_path):
    net, other = (NETS["normalising"][0]() for _ in range(2))
    net.initialize()
    y = net(X)
    net.save_parameters(tmp_path / "p", deduplicate=True)
    assert len(nd.load(tmp_path / "p")) == 2
    other.load_parameters(tmp_path / "p")
    assert_close(other(X), y.asnumpy())


def test_the_names_of_mxnet_1(tmp_path):
    net, _, inputs, (y,) = exported("old", tmp_path)
    net.collect_params().save(tmp_path / "full")
    net.collect_params().save(tmp_path / "stripped", strip_prefix="old_")
    net.save_params(tmp_path / "params")
    assert "old_conv0_weight" in nd.load(tmp_path / "full")
    assert (tmp_path / "stripped").read_bytes() == (tmp_path / "params").read_bytes()
    for load in (
        lambda net: net.load_parameters(tmp_path / "full"),
        lambda net: net.load_parameters(tmp_path / "old-0003.params"),
        lambda net: net.load_params(tmp_path / "params", ctx=mx.cpu()),
        lambda net: net.collect_params().load(tmp_path / "old-0003.params", mx.cpu()),
        lambda net: net.collect_params().load(tmp_path / "stripped", restore_prefix="old_"),
    ):
        load(other := Old())
        assert_close(other(inputs["data"]), y.asnumpy())
    (other := Old()).initialize(mx.init.Load(tmp_path / "old-0003.params"))
    assert other.gain.data().tolist() == net.gain.data().tolist()


@pytest.mark.parametrize(
    ("spelling", "both"),
    [
        ("0._unfused.{layer}.{array}", False),
        ("0._unfused.{layer}.{side}_cell.{array}", True),
        ("0.{side}{layer}_{array}", True),
        ("arg:memory_{side}{layer}_{array}", True),
    ],
)
def test_recurrent_layers_in_parts(spelling, both):
    net, other = (chain(rnn.LSTM(2, 2, bidirectional=both, prefix="memory_")) for _ in range(2))
    net.initialize(mx.init.Normal(1))
    y = net(X[None])
    parts = gluon.utils.split_rnn_params(net[0].rnn_param.data(), "lstm", 2, 3, 2, both)
    saved = {spelling.format(side=k[0], layer=k[1], array=k[3:]): parts[k] for k in sorted(parts)}
    first = next(iter(saved))
    with pytest.raises(
        ParameterMismatch, match=r"h2h_bias' must have shape \(8,\), but is missing"
    ):
        other.load_dict({name: x for name, x in saved.items() if name != first}, allow_missing=True)
    other.load_dict(saved)
    assert_close(other(X[None]), y.asnumpy())


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {name: exported(name, folder) for name in NETS}


@pytest.mark.parametrize("name", NETS)
def test_an_export_runs_again(exports, name, tmp_path):
    _, (graph, params), inputs, outputs = exports[name]
    assert graph.endswith(f"{name}-symbol.json") and params.endswith(f"{name}-0003.params")
    block = SymbolBlock.imports(graph, list(inputs), params)
    graph, params = block.export(tmp_path / "again")
    again = SymbolBlock.imports(graph, list(inputs), params)
    for y, wanted in zip(leaves(again(*inputs.values())), outputs, strict=True):
        assert_close(y, wanted.asnumpy())
    assert "_ndengine_" not in block._symbol.tojson()


@pytest.mark.parametrize("name", ["convolutional", "recurrent"])
def test_an_export_takes_other_batches_and_can_train(exports, name):
    net, (graph, params), inputs, _ = exports[name]
    block, x = SymbolBlock.imports(graph, "data", params), inputs["data"][[0, 1, 1]]
    results = []
    for model in net, block:
        mx.random.seed(0)
        with mx.autograd.train_mode():
            results.append(model(x).asnumpy())
    assert_close(*results)
    for key, parameter in block.collect_params().items():
        assert_close(parameter.data(), net.collect_params()[key].data().asnumpy())


@pytest.mark.skipif(not (MXNET / "ready").exists(), reason="MXNet 2 is not installed")
def test_mxnet_runs_what_is_exported(exports, tmp_path):
    program = """if True:
        import json, sys, mxnet as mx
        results = []
        for graph, params, inputs in json.load(sys.stdin):
            block = mx.gluon.SymbolBlock.imports(graph, list(inputs), params)
            y = block(*map(mx.np.array, inputs.values()))
            results.append([x.tolist() for x in (y if isinstance(y, (list, tuple)) else [y])])
        sparse = {k: [x.stype, x.asnumpy().tolist()] for k, x in mx.nd.load(sys.argv[1]).items()}
        print(json.dumps([results, sparse]))
    """
    x = nd.array([[0, 1], [0, 0]])
    mx.npx.savez(
        tmp_path / "sparse", **{stype: x.tostype(stype) for stype in ("csr", "row_sparse")}
    )
    jobs = [[*e[1], {k: x.tolist() for k, x in e[2].items()}] for e in exports.values()]
    command = [MXNET / "bin" / "python", "-c", program, tmp_path / "sparse"]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    results, sparse = json.loads(done.stdout)
    assert sparse == {stype: [stype, x.tolist()] for stype in ("csr", "row_sparse")}
    for (*_, outputs), theirs in zip(exports.values(), results, strict=True):
        for y, wanted in zip(outputs, theirs, strict=True):
            assert_close(y, wanted, 1e-4)


def test_export_needs_a_call_and_can_return_its_contents(tmp_path):
    net = small()
    with pytest.raises(mx.MXNetError, match=r"^export: call `hybridize"):
        net.export(tmp_path / "net")
    net.hybridize()
    net(X)
    graph, named = net.export(None)
    assert graph.list_auxiliary_states() == ["1.running_mean", "1.running_var"]
    assert {"arg:0.weight", "aux:1.running_var"} < named.keys()


def test_checkpoints(tmp_path):
    prefix = tmp_path / "net"
    graph = sym.LinearRegressionOutput(sym.FullyConnected(sym.var("data"), num_hidden=1, name="fc"))
    args = {"fc_weight": nd.ones((1, 3)), "fc_bias": nd.zeros(1)}
    mx.model.save_checkpoint(prefix, 7, graph, args, {"spare": nd.ones(1)})
    with pytest.raises(TypeError):  # so the graph must not be replaced either
        mx.model.save_checkpoint(prefix, 7, sym.var("other"), {"x": mx.np.array([1j])}, {})
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")):
        with pytest.raises(OSError, match=r"^save_checkpoint: \S*0007.params: No space left"):
            mx.model.save_checkpoint(prefix, 7, sym.var("other"), {}, {})
    loaded, found, states = mx.model.load_checkpoint(prefix, 7)
    assert list(states) == ["spare"] and loaded.tojson() == graph.tojson()
    assert loaded.eval(data=X, **found)[0].tolist() == [[3], [12]]
    files = f"{prefix}-symbol.json", "input", f"{prefix}-0007.params"
    with pytest.raises(ParameterMismatch, match=r"(?s)missing.*'data'.*extra.*'spare'"):
        SymbolBlock.imports(*files)
    small().save_parameters(f"{prefix}-0000.params")
    with pytest.raises(ValueError, match="use `load_parameters`"):
        mx.model.load_params(prefix, 0)


def test_synchronised_batch_norm_of_a_saved_graph():
    arrays = [X[..., None], *(nd.full(3, value) for value in (2, 1, 3, 4))]
    options = {"key": "bn", "ndev": 4, "eps": 0, "fix_gamma": False}
    assert_close(nd.contrib.SyncBatchNorm(*arrays, **options), X.asnumpy()[..., None] - 2)
    with mx.autograd.train_mode(), pytest.raises(NotImplementedError, match="ndev=4"):
        nd.contrib.SyncBatchNorm(*arrays, **options)


def test_a_checkpoint_with_a_loss_output_can_be_fine_tuned(tmp_path):
    graph = sym.SoftmaxOutput(
        sym.FullyConnected(sym.var("data"), num_hidden=2, name="fc"), name="p"
    )
    args = {"fc_weight": nd.zeros((2, 3)), "fc_bias": nd.zeros(2)}
    mx.model.save_checkpoint(tmp_path / "net", 0, graph, args, {})
    files = tmp_path / "net-symbol.json", ["data", "p_label"], tmp_path / "net-0000.params"
    block = SymbolBlock.imports(*files)
    with mx.autograd.record():
        y = block(X, nd.ones(2))
    y.backward()
    gluon.Trainer(block.collect_params(), "sgd", {"learning_rate": 1}).step(2)
    assert values_of(block)["fc_bias"] == [-0.5, 0.5]


def test_an_imported_block_inside_another_is_exported_with_it(exports, tmp_path):
    _, (graph, params), inputs, _ = exports["convolutional"]
    net = chain(SymbolBlock.imports(graph, "data", params), nn.Dense(2))
    net[1].initialize()
    net.hybridize()
    y = net(inputs["data"])
    graph, params = net.export(tmp_path / "tuned")
    assert "aux:0.1.running_mean" in nd.load(params)
    assert_close(SymbolBlock.imports(graph, "data", params)(inputs["data"]), y.asnumpy())
