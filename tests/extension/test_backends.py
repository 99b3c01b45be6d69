"""Partitioners, graph passes and `optimize_for`, written in Python."""

import copy
import json

import numpy as np
import pytest
from helpers import assert_close, leaf
from hypothesis import given
from hypothesis import strategies as st

import ndengine as mx
from ndengine import extension as ext
from ndengine.extension.selection import ByLabel, Search

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


class Only(ext.Partitioner):
    subgraph_op = "piece"

    def __init__(self, *names):
        self.supported_ops = names


@pytest.fixture(autouse=True)
def backends(extensions):
    ext.register("piece")(ext.SubgraphOperator)
    ext.register_partitioner("smooth", Only("sin", "elemwise_add"))
    ext.register_partitioner("layers", Only("FullyConnected", "BatchNorm"), Only("Activation"))

    @ext.register_pass("scaled")
    def scaled(request):
        factor = np.full(1, float(request.options["by"]), "float32")
        symbol, factor = request.symbol, request.add_argument("factor", factor)
        return mx.sym.broadcast_mul(symbol, factor)


def nodes(symbol):
    return json.loads(symbol.tojson())["nodes"]


def ops(symbol):
    return [node["op"] for node in nodes(symbol) if node["op"] != "null"]


@st.composite
def graphs(draw):
    """For each node, its inputs; node 0 is the variable."""
    count = draw(st.integers(2, 14))
    earlier = [st.lists(st.integers(0, k - 1), min_size=1, max_size=2) for k in range(1, count)]
    return [[], *map(draw, earlier)]


@given(st.data())
def test_no_selector_can_make_a_cycle(data):
    inputs = data.draw(graphs())

    class Fickle(ext.Selector):
        def select(self, *nodes):
            return data.draw(st.integers(0, 3)) < 3

        select_input = select_output = select

        def filter(self, candidates):
            return [node for node in candidates if self.select()]

    for _ in range(5):
        groups = list(Search(inputs, {0}, ()).subgraphs(Fickle()))
        members = [node for group in groups for node in group]
        assert len(members) == len(set(members)) and 0 not in members
        leader = list(range(len(inputs)))
        for group in groups:
            for node in group:
                leader[node] = group[0]
        edges = np.zeros((len(inputs),) * 2)
        for node, producers in enumerate(inputs):
            for x in producers:
                edges[leader[x], leader[node]] = leader[x] != leader[node]
        assert not np.linalg.matrix_power(edges, len(inputs)).any()


def test_two_subgraphs_cannot_feed_each_other():
    # Either pair is fine alone: 1 -> 3 and 2 -> 4. But 1 also feeds 4, and 2 feeds 3.
    inputs = [[], [0], [0], [1, 2], [2, 1]]
    groups = Search(inputs, {0}, ()).subgraphs(ByLabel([ext.UNSUPPORTED, 0, 1, 0, 1]))
    assert list(groups) == [[1, 3], [2], [4]]


@pytest.mark.parametrize("seed", range(6))
def test_partitioning_keeps_values(seed):
    rng, values = np.random.default_rng(seed), [mx.sym.var("x")]
    for _ in range(16):
        a, b = (values[k] for k in rng.integers(max(0, len(values) - 4), len(values), 2))
        values.append([mx.sym.sin(a), mx.sym.cos(a), a + b][rng.integers(3)])
    symbol, x = mx.sym.Group(values[-3:]), mx.nd.array(X)
    before = symbol.tojson()
    result = symbol.optimize_for("smooth", {"x": x}, dedup_subgraph=bool(seed % 2))
    assert symbol.tojson() == before and set(ops(result)) <= {"piece", "cos"}
    for pair in zip(mx.sym.fromjson(result.tojson()).eval(x=x), symbol.eval(x=x), strict=True):
        assert_close(pair[0], pair[1].asnumpy())


def test_a_deep_graph():
    symbol = mx.sym.var("x")
    for k in range(3000):
        symbol = mx.sym.cos(symbol) if k == 2000 else mx.sym.sin(symbol)
    assert ops(symbol.optimize_for("smooth")) == ["piece", "cos", "piece"]


def test_review_and_attributes():
    seen = []

    class Reviewing(Only):
        def review(self, body, number, request):
            seen.append((number, body.list_inputs(), request.options))
            return {"mark": number} if number else None

    ext.register_partitioner("reviewing", Reviewing("sin"))
    symbol = mx.sym.sin(mx.sym.cos(mx.sym.sin(mx.sym.var("x")), name="middle"))
    result = symbol.optimize_for(
        "reviewing", shape_dict={"x": (2, 3)}, type_dict={"x": "float64"}, level=2
    )
    assert seen == [(0, ["x0"], {"level": "2"}), (1, ["middle_output0"], {"level": "2"})]
    assert ops(result) == ["sin", "cos", "piece"] and result.name == "_op1"
    assert result.list_attr() == {"__ext_shape__": "[[2,3]]", "__ext_dtype__": "[1]", "mark": "1"}
    assert result.infer_shape(x=(4,))[1] == [(4,)]
    skipped = symbol.optimize_for("reviewing", {"x": mx.nd.ones(2)}, skip_infer=True)
    assert skipped.attr("__ext_shape__") == "[]"


def test_a_pass_adds_and_drops_arrays():
    @ext.register_pass("fold_weight")
    def fold_weight(request):
        def change(node, inputs):
            if node.kind == "exp" and inputs[0].name in request.args:
                return request.add_argument("folded", mx.nd.exp(request.args[inputs[0].name]))

        return ext.rewrite(request.symbol, change)

    symbol = mx.sym.var("x") * mx.sym.exp(mx.sym.var("w"))
    args = {"x": mx.nd.array(X), "w": mx.nd.array(X)}
    result = mx.passes.apply(symbol, "fold_weight", "EliminateCommonExpr", args=args).symbol
    assert sorted(args) == sorted(result.list_inputs()) == ["folded", "x"]
    assert_close(result.eval(**args)[0], X * np.exp(X))


def make_net():
    nn, net = mx.gluon.nn, mx.gluon.nn.HybridSequential()
    net.add(nn.Dense(4), nn.BatchNorm(), nn.Activation("tanh"), nn.Dense(2))
    net.initialize()
    return net


def test_a_block_is_partitioned_exported_and_imported(tmp_path):
    net, x = make_net(), mx.np.array(X)
    net.optimize_for(x, backend="layers", static_alloc=True)
    net.optimize_for(x, backend="scaled", by=3)
    symbol_file, params_file = net.export(tmp_path / "net")
    symbol = mx.sym.load(symbol_file)
    assert ops(symbol) == ["piece", "piece", "piece", "broadcast_mul"]
    assert len(symbol.list_auxiliary_states()) == 2
    results = net(x), copy.deepcopy(net)(x)
    twin = mx.gluon.SymbolBlock.imports(symbol_file, "data", params_file)
    results += (twin(x),)
    twin.optimize_for(x, backend="smooth")
    results += (twin(x),)
    net.optimize_for(x, clear=True)
    assert "piece" not in ops(net.export(None)[0]) and "factor" not in net.collect_params()
    for y in results:
        assert_close(y, 3 * net(x).asnumpy())


def test_hybridize_takes_a_backend():
    net, x = make_net(), mx.np.array(X)
    expected = net(x).asnumpy()
    for factor in (2, 3):
        net.hybridize(backend="scaled", backend_opts={"by": factor})
        for _ in range(2):
            assert_close(net(x), factor * expected)


def test_a_subgraph_updates_running_statistics():
    plain = make_net()
    plain(mx.np.array(X))
    net = copy.deepcopy(plain)
    net.optimize_for(mx.np.array(X), backend="layers")
    with mx.autograd.train_mode():
        assert_close(net(mx.np.array(X)), plain(mx.np.array(X)).asnumpy())
    assert_close(net[1].running_var.data(), plain[1].running_var.data().asnumpy())
    assert (net[1].running_var.data() != 1).any()


def test_an_optimized_block_trains_and_keeps_its_nesting():
    class Nested(mx.gluon.HybridBlock):
        def forward(self, x, pair):
            return {"sum": (x + pair[0] * pair[1],)}

    net, x = Nested(), leaf(X)
    net.optimize_for(x, [x, x], backend="scaled", by=2)
    with mx.autograd.record():
        (y,) = net(x, [x, x])["sum"]
    y.backward()
    assert_close(x.grad, 2 + 4 * X)
    assert_close(net.collect_params()["factor"].grad(), [(X + X * X).sum()])


def test_errors():
    class Greedy(ext.Selector):
        def select(self, node):
            return True

        def filter(self, candidates):
            return [99]

    ext.register_pass("nothing")(lambda request: None)
    ext.register_partitioner("no_op", type("NoOp", (Only,), {"subgraph_op": "sin"})("sin"))
    ext.register_partitioner("greedy", type("Own", (Only,), {"selector": lambda *_: Greedy()})())
    symbol = mx.sym.sin(mx.sym.var("x"))
    for backend, options, message in [
        ("absent", {}, "no backend called 'absent'"),
        ("nothing", {}, "not a symbol"),
        ("no_op", {}, "no extension has an op called 'sin'"),
        ("greedy", {}, r"the filter kept \[99\]"),
        ("scaled", {}, "KeyError: 'by'"),
        ("smooth", {"args": [mx.nd.ones(1)]}, "must be dicts"),
    ]:
        with pytest.raises(mx.MXNetError, match=f"^optimize_for.*{message}"):
            symbol.optimize_for(backend, **options)
