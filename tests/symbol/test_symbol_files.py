"""Symbol JSON: what MXNet wrote, what ndengine writes, and what is neither."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import symbol_cases
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from places import DATA, MXNET, SHARED

import ndengine as mx
from ndengine import deferred_compute as dc
from ndengine import nd, npx, sym
from ndengine.graph.json.attribute_text import find_op
from ndengine.ir.op import REQUIRED

FILES = Path(os.environ.get("MXNET_FILES", SHARED / "mxnet-files"))


def document(*nodes, **rest):
    data = {"op": "null", "name": "data", "inputs": []}
    return json.dumps({"nodes": [data, *nodes], "heads": [[len(nodes), 0]], **rest})


def node(op, *inputs, key="attrs", name="it", **attrs):
    return {"op": op, "name": name, key: attrs, "inputs": [[k, 0] for k in inputs]}


@pytest.mark.parametrize("key", ["param", "attr", "attrs"])
@pytest.mark.parametrize("kernel", ["(2, 3)", "[2,3]", "(2L, 3L)"])
def test_spellings(key, kernel):
    text = document(node("Pooling", 0, key=key, kernel=kernel, global_pool="false", cudnn_off="1"))
    assert sym.load_json(text).infer_shape(data=(1, 1, 4, 4))[1] == [(1, 1, 3, 2)]


def test_graphs_from_before_version_one_are_repaired():
    weights = [node("null", name=name) for name in ("g", "b")]
    norm = node("BatchNorm", 0, 1, 2, key="param", name="bn", eps="1e-05")
    norm["attr"] = {"ctx_group": "one", "gamma_lr_mult": "2", "mood": "calm"}
    net = sym.load_json(document(*weights, norm, node("argmax", 3, key="param", axis="-1")))
    assert net.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert (net.attr_dict()["g"]["lr_mult"], net.attr_dict()["bn"]["ctx_group"]) == ("2", "one")
    assert net.infer_shape(data=(4, 3))[1] == [(1,)]


def test_all_unknown_operators_are_named():
    with pytest.raises(NotImplementedError, match="no operator called Moon, _ndengine_sun"):
        sym.load_json(document(node("_ndengine_sun", 0), node("Moon", 1), node("relu", 2)))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<html>", "not a symbol's JSON.*<html>"),
        ("[" * 100_000, "nest more than 32"),
        ("{}", "no 'nodes'"),
        (document(node("relu", 1)), "1 is not the number of an earlier node"),
        (document(node("relu", 0, 0)), r"node 1 \('it'\).*but it has 2"),
        (document(node("relu", 0, slope="1")), "no attribute 'slope'"),
        (document(node("Reshape", 0, shape="__import__('os')")), "cannot be read"),
        (document(node("split", 0, num_outputs=str(10**12))), "can be at most"),
        (document(node("_ndengine_transpose", 0, axes="[" * 999)), "nest more than 32"),
        (document(node("_ndengine_gemm", 0, 0)), "gemm is a step inside other ops"),
        (document(attrs={"ndengine_format": ["int", 2]}), "later version"),
    ],
)
def test_bad_files_are_explained(text, complaint, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(mx.MXNetError, match=f"bad.json.*{complaint}"):
        sym.load(tmp_path / "bad.json")


@given(st.data())
def test_damaged_files_give_clear_errors(data):
    saved = json.loads((DATA / "pinned-symbol.json").read_text())
    victim = data.draw(st.sampled_from([saved, *saved["nodes"], saved["nodes"][-1]["attrs"]]))
    junk = [None, -1, "", "-1", "[[]]", '{"op": 1}', [[0]], [[0, 9, 0]], [None], {"x": 1}]
    victim[data.draw(st.sampled_from(sorted(victim)))] = data.draw(st.sampled_from(junk))
    try:
        assert sym.load_json(json.dumps(saved)).list_outputs()
    except mx.MXNetError as error:
        assert str(error).startswith("load_json: ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(encoding, tmp_path):
    net = sym.relu(sym.var("größe"))
    text = json.dumps(json.loads(net.tojson()), indent=8, sort_keys=True, ensure_ascii=False)
    (tmp_path / "net.json").write_text(text, encoding, newline="\r\n")
    assert sym.load(tmp_path / "net.json").tojson() == net.tojson()


def traced(function, **arrays):
    dc.set_variable(list(arrays.values()), [sym.var(k, shape=x.shape) for k, x in arrays.items()])
    with dc.context():
        outputs = function(**arrays)
    return dc.get_symbol(outputs), outputs


def pinned_program(x):
    y = (x + mx.np.array([1, 2, 3])).to_device(mx.cpu(1))
    y[..., 1:] = -np.inf
    return [*mx.np.unstack(y[..., None, ::-1]), mx.np.cumprod(x * 2, dtype="float64")]


def test_the_format_stays_readable():
    """The file is a promise to users. Never regenerate it: keep the reader able to open it."""
    x = mx.np.array([[1, 2, 3], [4, 5, 6]])
    saved = sym.load(DATA / "pinned-symbol.json")
    for got, expected in zip(saved.eval(x=x), pinned_program(x), strict=True):
        assert_close(got, expected)
        assert (got.dtype, got.device) == (expected.dtype, expected.device)


def test_saved_op_names_keep_their_meaning():
    """Files name ndengine's own ops and attributes, so none may go, be renamed, or need more."""
    for line in (DATA / "saved-ops.txt").read_text().splitlines():
        name, *attrs = line.split()
        op = find_op(name)
        assert op is not None, name
        required = {key for key, default in op.attrs.items() if default is REQUIRED}
        assert required <= set(attrs) <= set(op.attrs), name


def test_composites_open_when_shapes_are_given():
    x = sym.var("x").as_np_ndarray()
    net, point = sym.np.outer(x, x), mx.np.array([1, 2])
    assert "_ndengine_outer" in net.tojson()
    opened = net.tojson(shapes={"x": (2,)})
    assert "_ndengine_outer" not in opened and '"op": "_ndengine' not in opened
    assert sym.load_json(opened).eval(x=point)[0].tolist() == [[1, 2], [2, 4]]


def numpy_program(x, y, index):
    np_ = mx.np
    # fmt: off
    return [
        x + y, 1 - x, 2 / y, x * 0.5, x % y, y**x, y**2, 2**x, x > y, 0.1 < x, x == 1, -abs(x),
        np_.maximum(x, 0), np_.minimum(x, y), np_.arctan2(x, 1.5), np_.exp(x), np_.rint(x), x.sum(),
        x.mean(axis=(0, 1)), x.max(0), np_.prod(y, 1, keepdims=True), x.var(0, ddof=1), x.argmax(1),
        x.T, x.reshape(-1), x @ y.T, np_.dot(x, y.T), x[0], x[:, 1:], x[-1, ::-1], x[:, None, 1],
        np_.concatenate([x, y], 1), np_.stack([x, y]), np_.expand_dims(x, 0).squeeze(), x.copy(),
        x.astype("int32"), np_.where(x > y, x, y), np_.where(x > 0, x, 3), np_.where(x > 0, 3, y),
        np_.zeros((2, 2)), np_.full((2,), 3.0), np_.ones_like(x), np_.arange(3), np_.clip(x, 0, 1),
        np_.broadcast_to(x, (2, 3, 4)), x.swapaxes(0, 1), np_.take(x, index, axis=1), x.cumsum(1),
        *np_.split(x, 2, 1), *np_.split(x, [1], 0), np_.tile(x, 2), np_.flip(x, 0),
        np_.flip(x), np_.tril(x), npx.softmax(x, axis=0),
        x.flatten(), x.detach(), np_.roll(x, 1, 0), npx.relu(x), npx.sigmoid(x),
        npx.log_softmax(x), npx.pick(x, index), npx.dropout(x), npx.one_hot(index, 4),
        npx.pick(x[0], index[1]), np_.clip(index, 0.5, 2.5), np_.where(index > 0, index, 0.0),
    ]
    # fmt: on


def classic_program(x, y):
    return [x + y, x / 2, 2 / y, x > 0, 1 <= x, nd.maximum(0, x), x.reshape((0, 2, -1)), x[1]]


def exports():
    """Symbols, each with its arrays and the results that they have to give."""
    rng, nn = np.random.default_rng(0), mx.gluon.nn

    def pair(module):
        return {k: module.array(rng.uniform(low, 2, (3, 4))) for k, low in (("x", -2), ("y", 1))}

    arrays = pair(mx.np) | {"index": mx.np.array([0, 3, 1], dtype="int64")}
    yield *traced(numpy_program, **arrays), arrays
    arrays = pair(nd)
    yield *traced(classic_program, **arrays), arrays
    for symbol in symbol_cases.classic_symbols(mx):
        arguments, _, states = symbol.infer_shape(data=symbol_cases.SHAPE)
        names = symbol.list_arguments() + symbol.list_auxiliary_states()
        shapes = zip(names, arguments + states, strict=True)
        arrays = {name: nd.array(rng.uniform(0.1, 0.5, shape)) for name, shape in shapes}
        yield symbol, symbol.eval(**arrays), arrays
    images, words = nn.HybridSequential(), nn.HybridSequential()
    images.add(nn.Conv2D(4, 3, activation="relu"), nn.BatchNorm(), nn.AvgPool2D(), nn.PReLU())
    images.add(nn.Conv2DTranspose(2, 2), nn.Flatten(), nn.Dense(5, activation="tanh"))
    images.add(nn.Dropout(0.5), nn.LayerNorm(), nn.LeakyReLU(0.1), nn.GELU(), nn.Dense(2))
    words.add(nn.Embedding(5, 3), mx.gluon.rnn.LSTM(2, bidirectional=True))
    for net, x in ((images, rng.normal(size=(2, 3, 6, 6))), (words, [[0, 4], [1, 2], [3, 3]])):
        net.initialize(mx.init.Normal(0.5))
        y = net(x := mx.np.array(x))
        arrays = {name: p.data() for name, p in net.collect_params().items()}
        yield sym.tracing.symbol_of(net, [x], arrays)[0], [y], arrays | {"data": x}


@pytest.fixture(scope="module")
def exported():
    with mx.settings.override(kernels="reference"):
        return list(exports())


def test_exports_use_only_mxnets_operators(exported):
    for symbol, expected, arrays in exported:
        assert '"op": "_ndengine' not in symbol.tojson()
        with mx.settings.override(kernels="reference"):
            results = sym.load_json(symbol.tojson()).eval(**arrays)
        for k, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_close(got, wanted, label=f"output {k}")
            assert got.dtype == wanted.dtype, f"output {k}"


@pytest.mark.skipif(not (MXNET / "ready").exists(), reason="MXNet 2.0 is not installed")
def test_real_mxnet_agrees_and_opens_our_files(exported, tmp_path):
    for k, (symbol, _, arrays) in enumerate(exported):
        symbol.save(tmp_path / f"{k}.symbol")
        np.savez(tmp_path / f"{k}.inputs.npz", **{name: x.asnumpy() for name, x in arrays.items()})
    command = [MXNET / "bin" / "python", symbol_cases.__file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    ours = [symbol_cases.describe(x) for x in symbol_cases.classic_symbols(mx)]
    assert ours == json.loads((tmp_path / "mxnet.json").read_text())
    for k, (_, expected, _) in enumerate(exported):
        results = np.load(tmp_path / f"{k}.outputs.npz").values()
        for j, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_close(got, wanted, 1e-4, f"symbol {k}, output {j}")


@pytest.mark.skipif(not FILES.exists(), reason="the files written by MXNet are not here")
def test_files_written_by_mxnet_load_and_infer_their_shapes():
    entries = json.loads((FILES / "manifest.json").read_text())["entries"]
    for entry in (x for x in entries if "symbol" in x):
        net = sym.load_json(sym.load(FILES / entry["symbol"]).tojson())
        shapes = net.infer_shape(**{x["name"]: x["shape"] for x in entry["inputs"]})[1]
        expected = np.load(FILES / entry["expected"])
        assert shapes == [expected[key].shape for key in entry["outputs"]], entry["id"]


HUGE = 10**9


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "shape"),
    [
        ("RNN", 3, {"num_layers": HUGE, "state_size": 4, "mode": "gru"}, (2, 2, 2)),
        ("SliceChannel", 1, {"num_outputs": 10**6}, (1, 10**6)),
        ("_split_v2", 1, {"sections": HUGE}, (2, 2)),
        ("_contrib_AdaptiveAvgPooling2D", 1, {"output_size": (HUGE, 3)}, (1, 1, 2, 2)),
        ("Pad", 1, {"mode": "reflect", "pad_width": (0, 0, 0, 0, HUGE, 0, 0, 0)}, (1, 1, 2, 2)),
        ("_npi_repeats", 1, {"repeats": (HUGE, 1)}, (2,)),
        ("_npi_diff", 1, {"n": HUGE}, (2,)),
        ("_ndengine_lifted", 1, {"ndim": HUGE}, (2,)),
        ("_ndengine_polyder", 1, {"m": HUGE}, (2,)),
        ("_ndengine_polyval", 2, {}, (HUGE,)),
        ("_ndengine_unstack", 1, {}, (HUGE,)),
        ("_ndengine_split", 1, {"sections": HUGE}, (HUGE,)),
        ("_ndengine_delete", 1, {"obj": [0, 2]}, (HUGE,)),
    ],
)
def test_absurd_counts_are_refused_at_once(op, inputs, attrs, shape):
    call = {"op": op, "name": "y", "attrs": {key: str(x) for key, x in attrs.items()}}
    nodes = [{"op": "null", "name": "x"}, call | {"inputs": [[0, 0]] * inputs}]
    with pytest.raises(ValueError, match="can be at most"):
        sym.load_json(json.dumps({"nodes": nodes, "heads": [[1, 0]]})).infer_shape(x=shape)
