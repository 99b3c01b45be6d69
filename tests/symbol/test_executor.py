"""Running symbols: executors and `SymbolBlock`."""

import copy

import numpy as np
import pytest
from helpers import assert_close, leaf

import ndengine as mx
from ndengine import nd, sym

a, b = sym.var("a"), sym.var("b")


def test_each_argument_has_its_own_request():
    c, unused = sym.var("c"), sym.var("unused")
    net = sym.Group([a * b * c, sym.BlockGrad(unused)])
    args = [nd.array([2, 3]), nd.array([5, 7]), nd.array([1, 2]), nd.array([0, 0])]
    grads = [nd.full((2,), 100) for _ in args]
    executor = net.bind(mx.cpu(), args, grads, ["write", "add", "null", "write"])
    assert executor.forward(is_train=True)[0].tolist() == [10, 42]
    executor.backward([nd.array([1, 2]), nd.array([1, 1])])
    executor.backward()
    assert [g.tolist() for g in grads] == [[5, 14], [104, 118], [100, 100], [0, 0]]


def test_binding_leaves_an_arrays_own_gradient_alone():
    x, grad = leaf([1, 2]), nd.zeros((2,))
    executor = (a * a).bind(mx.cpu(), {"a": x}, {"a": grad})
    executor.forward()
    executor.backward()
    assert (grad.tolist(), x.grad.tolist()) == ([2, 4], [0, 0])


def test_training_moves_statistics_once_and_draws_afresh():
    net = sym.Dropout(sym.BatchNorm(a, name="bn", momentum=0.5))
    executor = net.simple_bind(mx.cpu(), a=(50, 2))
    data = np.arange(100, dtype="float32").reshape(50, 2)
    first = executor.forward(True, a=data)[0].asnumpy()
    executor.backward()
    assert_close(executor.aux_dict["bn_moving_mean"], data.mean(0) / 2)
    assert_close(executor.grad_dict["bn_beta"], 2 * (first != 0).sum(0))
    assert ((executor.forward(True)[0].asnumpy() == 0) != (first == 0)).any()
    before = executor.aux_arrays[0].asnumpy()
    assert executor.forward()[0].asnumpy().all()
    assert_close(executor.aux_arrays[0], before)


def test_a_classifier_learns_and_predicts_without_labels():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(40, 2)).astype("float32")
    net = sym.SoftmaxOutput(sym.FullyConnected(a, num_hidden=2, name="fc"), name="out")
    executor = net._simple_bind(mx.cpu(), a=data.shape)
    for _ in range(30):
        executor.forward(True, a=data, out_label=data[:, 0] > 0)
        executor.backward()
        for name in ("fc_weight", "fc_bias"):
            executor.arg_dict[name] -= 0.05 * executor.grad_dict[name]
    weights = {name: executor.arg_dict[name] for name in ("fc_weight", "fc_bias")}
    (scores,) = net.eval(a=nd.array([[2, 0], [-2, 0]]), **weights)
    assert scores.asnumpy().argmax(1).tolist() == [1, 0]


def test_outputs_taken_before_forward_are_refilled():
    executor = (a + 1).simple_bind(mx.cpu(), "null", a=(2,))
    early = executor.outputs[0]
    executor.forward(a=nd.array([1, 2]))
    assert early.tolist() == [2, 3]
    assert list(executor.output_dict.values()) == [early]


def test_reshape_shares_memory():
    net = sym.FullyConnected(a, num_hidden=1, name="fc")
    large = net.simple_bind(mx.cpu(), a=(4, 2))
    large.copy_params_from({"fc_weight": nd.ones((1, 2))})
    small = large.reshape(a=(2, 2))
    assert small.forward(a=nd.ones((2, 2)))[0].tolist() == [[2], [2]]
    assert large.forward()[0].tolist() == [[2], [2], [0], [0]]
    with pytest.raises(ValueError, match="allow_up_sizing"):
        large.reshape(a=(8, 2))
    with pytest.raises(ValueError, match=r"fc_weight.*partial_shaping"):
        large.reshape(a=(4, 1))
    assert large.reshape(allow_up_sizing=True, a=(8, 2)).forward()[0].shape == (8, 1)


def test_shared_arguments_and_buffers():
    net, buffers = sym.FullyConnected(a, num_hidden=1, name="fc"), {}
    first = net.simple_bind(mx.cpu(), shared_buffer=buffers, a=(4, 2))
    shared = {"shared_exec": first, "shared_arg_names": ["fc_weight"], "shared_buffer": buffers}
    second = net.simple_bind(mx.cpu(), a=(3, 2), **shared)
    assert second.arg_dict["fc_weight"] is first.arg_dict["fc_weight"]
    assert second.grad_dict["fc_weight"] is first.grad_dict["fc_weight"]
    second.arg_dict["a"][:] = 1
    assert first.arg_dict["a"].asnumpy().sum(1).tolist() == [2, 2, 2, 0]


def test_groups_run_on_their_devices():
    with mx.AttrScope(ctx_group="one"):
        hidden = sym.var("x") * 3
    with mx.AttrScope(ctx_group="two"):
        net = hidden * sym.var("w") + sym.ones((2,))
    groups = {"one": mx.cpu(1), "two": mx.cpu(2)}
    executor = net.simple_bind(mx.cpu(), group2ctx=groups, x=(2,))
    (y,) = executor.forward(True, x=nd.array([1, 2]), w=nd.array([4, 5]))
    executor.backward()
    assert (y.device, y.tolist()) == (mx.cpu(2), [13, 31])
    assert [(g.device, g.tolist()) for g in executor.grad_arrays] == [
        (mx.cpu(1), [12, 15]),
        (mx.cpu(2), [3, 6]),
    ]


def test_shapes_that_depend_on_the_data():
    x = mx.np.ones(3)
    mx.deferred_compute.set_variable(x, a)
    with mx.deferred_compute.context():
        net = mx.deferred_compute.get_symbol(x[x > 1] * 2)
    assert net.has_dynamic_shape_op()
    grad = mx.np.ones(3)
    executor = net.bind(mx.cpu(), [mx.np.array([3, 1, 2])], [grad])
    assert executor.forward()[0].tolist() == [6, 4]
    executor.backward()
    assert grad.tolist() == [2, 0, 2]


def test_a_symbol_as_a_recorded_op():
    x = leaf([1, 2])
    with mx.autograd.record():
        y = nd.CachedOp(a * a + b)(x, x)
    y.backward()
    assert (y.tolist(), x.grad.tolist()) == ([2, 6], [3, 5])


def test_mistakes():
    x = nd.ones((2,))
    with pytest.raises(ValueError, match="no array for b"):
        (a + b).bind(mx.cpu(), {"a": x})
    with pytest.raises(ValueError, match="node 'total'"):
        sym.elemwise_add(a, b, name="total").bind(mx.cpu(), [x, nd.ones((3,))])
    with pytest.raises(ValueError, match="unknown: b"):
        sym.broadcast_add(a, b).simple_bind(mx.cpu(), a=(2,))
    executor = (a + b).bind(mx.cpu(), [x, x])
    with pytest.raises(mx.MXNetError, match="`forward` first"):
        executor.backward()
    with pytest.raises(ValueError, match="Use `reshape`"):
        executor.forward(a=nd.ones((1,)))


def small_net():
    nn = mx.gluon.nn
    net = nn.HybridSequential()
    net.add(nn.Dense(4, activation="tanh"), nn.BatchNorm(), nn.Dense(2))
    net.initialize()
    return net


def test_a_traced_block_trains_like_the_block():
    net, x = small_net(), mx.np.array(np.random.default_rng(0).normal(size=(5, 3)))
    net(x)
    arrays = {name: p.data() for name, p in net.collect_params().items()}
    symbol, _ = sym.tracing.symbol_of(net, [x], arrays)
    assert symbol.list_auxiliary_states() == ["1.running_mean", "1.running_var"]
    block = mx.gluon.SymbolBlock(sym.load_json(symbol.tojson()), sym.var("data"), arrays)
    block = copy.deepcopy(block)
    for model in (net, block):
        with mx.autograd.record():
            loss = (model(x[:4]) ** 2).sum()
        loss.backward()
    assert_close(block(x), net(x))
    assert_close(block.collect_params()["0.weight"].grad(), arrays["0.weight"].grad)


def test_a_block_called_on_a_symbol_shares_its_parameters():
    net, x = small_net(), mx.np.ones((2, 3))
    expected, data = net(x), sym.var("data").as_np_ndarray()
    shared = {p.var().name: p for p in net.collect_params().values()}
    block = mx.gluon.SymbolBlock(net(data), data, shared)
    assert_close(block(x), expected)
    assert block(data * 2).list_arguments() == net(data).list_arguments()


def test_imports_infers_parameters(tmp_path):
    sym.BatchNorm(sym.FullyConnected(a, num_hidden=2), eps=0).save(tmp_path / "net.json")
    block = mx.gluon.SymbolBlock.imports(tmp_path / "net.json", "a")
    block.initialize(mx.init.One())
    result = block(nd.ones((1, 3)))
    assert (type(result), result.tolist()) == (nd.NDArray, [[5, 5]])
