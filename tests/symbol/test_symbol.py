"""Building symbols, and what can be asked of them."""

import copy
import pickle
import threading

import numpy as np
import pytest
from helpers import assert_close

import ndengine as mx
from ndengine import sym


@pytest.fixture(autouse=True)
def fresh_names():
    with mx.name.NameManager():
        yield


def network():
    net = sym.FullyConnected(sym.var("data"), num_hidden=6, name="fc1")
    net = sym.Activation(sym.BatchNorm(net, name="bn"), act_type="relu")
    return sym.SoftmaxOutput(sym.FullyConnected(net, num_hidden=3, no_bias=True), name="out")


def test_weights_become_variables_in_the_order_of_use():
    net = network()
    assert net.list_arguments() == [
        "data", "fc1_weight", "fc1_bias", "bn_gamma", "bn_beta", "fullyconnected0_weight",
        "out_label",
    ]  # fmt: skip
    assert net.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert net.list_outputs() == ["out_output"]
    assert net.get_children().list_outputs() == ["fullyconnected0_output", "out_label"]
    assert net.get_internals()["fc1_output"].list_arguments() == ["data", "fc1_weight", "fc1_bias"]
    assert sym.var("x").get_children() is None


def test_operators_have_mxnets_names():
    a, b = sym.var("a"), sym.var("b")
    group = sym.Group([a + b, a + b, 1 - a, 2 / a, -a, a > 1, sym.maximum(0, b)])
    assert [x.name for x in group] == [
        "_plus0", "_plus1", "_rminusscalar0", "_rdivscalar0", "_mulscalar0", "_greater_scalar0",
        "_maximumscalar0",
    ]  # fmt: skip
    outputs = group.eval(a=mx.nd.array([1, 4]), b=mx.nd.array([-3, 5]))
    assert [x.tolist() for x in outputs[1:]] == [
        [-2, 9], [0, -3], [2, 0.5], [-1, -4], [0, 1], [0, 5]
    ]  # fmt: skip
    assert group.name is None


def test_several_outputs():
    parts = sym.split(sym.var("x"), num_outputs=3)
    assert parts.list_outputs() == ["split0_output0", "split0_output1", "split0_output2"]
    assert parts[-1].list_outputs() == parts["split0_output2"].list_outputs()
    assert len(parts[1:]) == 2
    with pytest.raises(IndexError, match="3 outputs"):
        parts[3]
    with pytest.raises(ValueError, match="must have one output"):
        parts + 1


def test_composition_leaves_the_original_alone():
    first = sym.FullyConnected(sym.var("data"), num_hidden=4, name="a")
    second = sym.FullyConnected(name="b", num_hidden=2)
    both = second(b_data=first, name="whole")
    assert both.list_arguments() == ["data", "a_weight", "a_bias", "b_weight", "b_bias"]
    assert (both.name, second.name, second.list_arguments()[0]) == ("whole", "b", "b_data")
    with pytest.raises(ValueError, match="the inputs are"):
        second(nothing=first)


def test_scopes():
    with mx.AttrScope(ctx_group="one", mood="calm"), mx.name.Prefix("net_"):
        with mx.AttrScope(mood="bold"):
            x = sym.var("x", lr_mult=2, attr={"ctx_group": "two"})
        y = sym.FullyConnected(x, num_hidden=2, wd_mult=0.5)
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(sym.var("z").list_attr()))
        thread.start()
        thread.join()
    assert (x.attr("mood"), x.attr("ctx_group"), x.attr("__lr_mult__")) == ("bold", "two", "2")
    assert (y.name, y.attr("mood"), y.attr("num_hidden")) == ("net_fullyconnected0", "calm", "2")
    assert y.attr_dict()["net_fullyconnected0_weight"]["wd_mult"] == "0.5"
    assert elsewhere == [{}]
    with pytest.raises(ValueError, match="must be strings"):
        mx.AttrScope(size=3)


def test_numpy_symbols_are_the_array_functions():
    def program(np_, npx, x):
        left, right = np_.split(np_.tanh(x.T @ x) ** 2, 2, axis=1)
        return npx.softmax(left - right)[[2, 0], ::-1].sum(axis=0) + np_.ones((2,)) * [1, 2]

    x = mx.np.array(np.random.default_rng(0).normal(size=(3, 4)))
    symbol = program(sym.np, sym.npx, sym.var("x").as_np_ndarray())
    for version in (symbol, sym.load_json(symbol.tojson())):
        assert_close(version.eval(x=x)[0], program(mx.np, mx.npx, x))
    assert type(symbol.eval(x=x)[0]) is mx.np.ndarray
    assert symbol.infer_shape(x=(9, 4))[1] == [(2,)]
    layer = sym.npx.fully_connected(symbol, num_hidden=2, name="fc")
    assert layer.list_arguments() == ["x", "fc_weight", "fc_bias"]
    assert sym.np.exp(symbol, name="last").name == "last"


def test_what_symbols_cannot_do():
    x = sym.var("x").as_np_ndarray()
    with pytest.raises(mx.MXNetError, match="no truth value"):
        bool(x > 0)
    with pytest.raises(AttributeError, match="infer_shape"):
        _ = x.shape
    with pytest.raises(TypeError, match="cannot be mixed"):
        x + mx.np.ones(2)
    with pytest.raises(TypeError, match="must be symbols"):
        sym.relu(mx.nd.ones(2))
    with pytest.raises(mx.MXNetError, match="depends on a shape"):
        sym.np.nonzero(x)


def test_shapes_of_weights_outputs_and_states():
    assert network().infer_shape(data=(8, 2, 5)) == (
        [(8, 2, 5), (6, 10), (6,), (6,), (6,), (3, 6), (8,)],
        [(8, 3)],
        [(6,), (6,)],
    )
    assert network().infer_shape_partial(data=(0, 5))[:2] == (
        [(0, 5), (6, 5), (6,), (6,), (6,), (3, 6), (0,)],
        [(0, 3)],
    )
    assert network().infer_shape_partial()[1] == [()]


def convolved(x):
    weight = sym.var("w", shape=(5, 2, 3, 3))
    return sym.Convolution(x, weight, kernel=(3, 3), num_filter=5, no_bias=True)


@pytest.mark.parametrize(
    ("function", "given", "result", "expected"),
    [
        (lambda x: sym.exp(x) * 2, None, (3, 4), (3, 4)),
        (lambda x: x, (0, 4), (3, 0), (3, 4)),
        (lambda x: sym.FullyConnected(x, num_hidden=7), (0, 4), (5, 0), (5, 4)),
        (lambda x: sym.split(x, num_outputs=3)[1], (0, 15, 0), (3, 5, 2), (3, 15, 2)),
        (lambda x: sym.split(x, num_outputs=3)[1], (2, 0), (2, 4), (2, 12)),
        (lambda x: sym.concat(x, sym.var("y", shape=(0, 5))), (0, 0), (2, 8), (2, 3)),
        (lambda x: sym.transpose(x), (0, 0), (2, 8), (8, 2)),
        (convolved, (0, 0, 0, 0), (4, 5, 30, 6), (4, 2, 32, 8)),
        # Several sizes would do, so none is chosen.
        (lambda x: sym.Pooling(x, kernel=(2, 2), stride=(2, 2)), (0, 1, 0, 4), (3, 1, 5, 2),
         (3, 1, 0, 4)),
        (lambda x: sym.broadcast_add(x, sym.var("y", shape=(3, 4))), (0, 4), (3, 4), (0, 4)),
    ],
)  # fmt: skip
def test_shapes_flow_backward(function, given, result, expected):
    total = function(sym.var("x", shape=given)) + sym.var("result", shape=result)
    assert total.infer_shape_partial()[0][0] == expected


def test_shape_failures_name_the_node_and_the_unknown_arguments():
    with pytest.raises(ValueError, match=r"'fc1'.*\(6, 5\), not \(6, 4\).*unknown: .*bn_gamma"):
        network().infer_shape(data=(2, 5), fc1_weight=(6, 4))
    with pytest.warns(UserWarning, match="'fc1'.*unknown: data, fc1_weight"):
        assert network().infer_shape() == (None, None, None)
    with pytest.raises(ValueError, match="no input called 'dat'"):
        network().infer_shape(dat=(2, 5))


def test_a_zero_in_a_new_array_is_decided_by_its_consumers():
    state = sym.FullyConnected(sym.zeros((0, 3)), sym.var("w"), num_hidden=2, no_bias=True)
    net = sym.load_json((sym.var("x") + state).tojson())
    assert '"(0, 3)"' in net.tojson()
    for batch in (1, 4):
        (y,) = net.eval(x=mx.nd.ones((batch, 2)), w=mx.nd.ones((2, 3)))
        assert_close(y, np.ones((batch, 2)))


NEW_ARRAYS = {
    "zeros": sym.zeros,
    "full": lambda shape: sym.full(shape, 2),
    "random": lambda shape: sym.random.uniform(1, 1, shape=shape),
    "normal": lambda shape: sym.random.normal(1, 0, shape=shape),
    "randint": lambda shape: sym.random.randint(1, 2, shape=shape).astype("float32"),
}
CONSUMERS = {
    "where": lambda f, x, z: f.where(x > 0, x, z()),
    "both": lambda f, x, z: f.where(x > 0, z(), z() + 1),
    "condition": lambda f, x, z: f.where(z(), x, -x),
    "broadcast": lambda f, x, z: f.broadcast_maximum(f.relu(z()), x),
    "chain": lambda f, x, z: f.broadcast_mul(f.broadcast_add(z(), x.sum(0, keepdims=True)), x),
    "sum": lambda f, x, z: f.add_n(z(), x, z()),
    "stack": lambda f, x, z: f.stack(z(), x),
    "joined": lambda f, x, z: f.broadcast_add(f.concat(x, z(), dim=1), f.tile(x, (1, 2))),
}


@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (1, 1), (2, 3, 4, 5, 6)], ids=str)
@pytest.mark.parametrize("consumer", CONSUMERS)
def test_any_op_decides_open_sizes(consumer, shape):
    if consumer == "joined" and len(shape) > 2:
        shape = (3, 2)
    x = mx.nd.array(np.random.default_rng(0).normal(size=shape))
    expected = CONSUMERS[consumer](mx.nd, x, lambda: mx.nd.ones(shape))
    for given in ((0,) * len(shape), (0, *shape[1:])):
        net = CONSUMERS[consumer](sym, sym.var("x"), lambda: sym.ones(given))  # noqa: B023
        assert_close(sym.load_json(net.tojson()).eval(x=x)[0], expected)


@pytest.mark.parametrize("new", NEW_ARRAYS)
def test_any_new_array_may_have_open_sizes(new):
    net = sym.load_json(sym.where((x := sym.var("x")), x, NEW_ARRAYS[new]((0, 3))).tojson())
    assert_close(net.eval(x=mx.nd.zeros((2, 3)))[0], NEW_ARRAYS[new]((2, 3)).eval()[0])


def test_open_sizes_of_states_and_of_joins():
    x, state = sym.var("x"), sym.zeros((1, 0, 4))
    net = sym.RNN(x, sym.var("p"), state, state, mode="lstm", state_size=4, num_layers=1)
    assert net.infer_shape(x=(5, 2, 3))[1] == [(5, 2, 4)]
    with pytest.raises(ValueError, match="nothing decides"):
        sym.concat(x, sym.zeros((0, 3)), dim=0).eval(x=mx.nd.ones((1, 3)))


def test_types():
    half, single = np.float16, np.float32
    arguments, outputs, states = network().infer_type(data="float16")
    assert (arguments[:5], outputs, states) == ([half] * 3 + [single] * 2, [half], [single] * 2)
    x = sym.var("x")
    assert (sym.exp(x) + sym.var("y", dtype="float64")).infer_type()[0] == [np.float64] * 2
    assert sym.cast(x, dtype="int32").infer_type_partial() == ([None], [np.int32], [])
    assert (x.as_np_ndarray() > 0).sum().infer_type("float32")[1] == [np.int64]
    table = sym.Embedding(x, input_dim=4, output_dim=2)
    assert table.infer_type(x="int32")[:2] == ([np.int32, single], [single])


def test_storage_types():
    net = sym.var("a", stype="csr") + sym.var("b")
    assert net.infer_storage_type() == (["csr", "default"], ["default"], [])


def test_pickling_and_copying_do_not_recurse():
    x = sym.var("x", lr_mult=3).as_np_ndarray()
    for _ in range(1500):
        x = x + 1
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert type(twin) is type(x)
        assert twin.tojson() == x.tojson()
