"""Blocks, parameters and initializers, in the style of MXNet 2 and of MXNet 1."""

import numpy as np
import pytest
from helpers import assert_close

import ndengine as mx
from ndengine import autograd, gluon, init
from ndengine.gluon import nn

X = mx.np.ones((2, 3))


def mlp():
    net = nn.HybridSequential()
    net.add(nn.Dense(4, "relu"), nn.BatchNorm(), nn.Dense(2))
    return net


def test_deferred_initialisation():
    net = mlp()
    with pytest.raises(mx.MXNetError, match="not been initialized"):
        net[0].weight.data()
    net.initialize()
    assert net[0].weight.shape == (4, -1)
    with pytest.raises(gluon.DeferredInitializationError, match=r"'0\.weight'"):
        net[0].weight.data()
    net.infer_shape(X)
    assert net[2].weight.data().shape == (2, 4)
    with pytest.raises(ValueError, match=r"\(4, 3\), not \(4, 5\)"):
        net[0].weight.set_data(mx.np.ones((4, 5)))
    with pytest.warns(UserWarning, match="force_reinit"):
        net.initialize()
    with pytest.raises(ValueError, match="allow_deferred_init"):
        gluon.Parameter(shape=(0, 2)).initialize()


def test_a_block_infers_its_own_shapes():
    class Scale(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.w = gluon.Parameter("w", shape=-1, init="ones", allow_deferred_init=True)
            self.shift = gluon.Constant([1, 2, 3])

        def infer_shape(self, x):
            self.w.shape = x.shape[1:]

        def forward(self, x):
            return x * self.w.data() + self.shift.data()

    net = Scale()
    net.initialize()
    net.setattr("grad_req", "add")
    assert_close(net(X), [[2, 3, 4]] * 2)
    assert (net.w.grad_req, net.shift.grad_req) == ("add", "null")


def test_structure():
    net = mlp()
    assert list(net.collect_params(".*weight|1.gamma")) == ["0.weight", "1.gamma", "2.weight"]
    assert list(net[0].params) == ["weight", "bias"]
    assert list(net[1:]) == [net[1], net[-1]]
    order = []
    net.apply(lambda block: order.append(type(block).__name__))
    assert order == ["Activation", "Dense", "BatchNorm", "Dense", "HybridSequential"]
    assert repr(net).splitlines()[1] == "  (0): Dense(-1 -> 4, Activation(relu))"
    net[0].bias = None
    del net[0].weight
    assert not net[0].collect_params()
    with pytest.raises(ValueError, match="use HybridSequential"):
        net.add(nn.Sequential())
    net.extra = {"heads": [nn.Dense(1)]}
    with pytest.warns(UserWarning, match=r"HybridSequential\.extra"):
        net.collect_params()


def test_containers_pass_several_values_and_join():
    net, both = nn.Sequential(), nn.HybridConcatenate(axis=1)
    both.add(nn.Identity(), nn.HybridLambda("negative"))
    net.add(nn.Lambda(lambda x: (x, 2 * x)), nn.Lambda(lambda a, b: a + b), both)
    net.hybridize(static_alloc=True, static_shape=True)
    assert_close(net(X), [[3, 3, 3, -3, -3, -3]] * 2)


def test_summary(capsys):
    net = mlp()
    net.initialize()
    net.hybridize()
    net.summary(X)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Dense-2", "(2,", "4)", "16"] in lines
    assert ["Total", "params:", "42"] in lines
    assert ["Non-trainable", "params:", "8"] in lines


def test_cast_and_zero_grad():
    net = mlp()
    net.initialize()
    net.cast("float16")
    with autograd.record():
        y = net(X.astype("float16"))
    y.backward()
    assert (y.dtype, net[1].running_var.data().dtype) == ("float16", "float32")
    assert_close(net[2].bias.grad(), [2, 2])
    net.zero_grad()
    assert_close(net[2].bias.grad(), [0, 0])


def filled(initializer, *shape):
    parameter = gluon.Parameter(shape=shape)
    parameter.initialize(initializer)
    return parameter.data().asnumpy()


@pytest.mark.parametrize(
    ("initializer", "deviation"),
    [
        (init.Uniform(3), 3**0.5),
        (init.Normal(2), 2),
        ("xavier", (1 / 150) ** 0.5),
        (init.Xavier("gaussian", "in", 2), (2 / 100) ** 0.5),
        (init.MSRAPrelu("out", 1).dumps(), (1 / 200) ** 0.5),
    ],
)
def test_random_initializers(initializer, deviation):
    mx.random.seed(0)
    values = filled(initializer, 100, 50, 2)
    assert abs(values.std() / deviation - 1) < 0.03
    assert abs(values.mean() / deviation) < 0.03
    mx.random.seed(0)
    assert_close(filled(initializer, 100, 50, 2), values)


def test_structured_initializers():
    rows = filled(init.Orthogonal(2), 3, 2, 4).reshape(3, 8)
    assert_close(rows @ rows.T, 4 * np.eye(3))
    assert_close(filled(init.LSTMBias(2), 8), [0, 0, 2, 2, 0, 0, 0, 0])
    tent = [0.25, 0.75, 0.75, 0.25]
    assert_close(filled(init.Bilinear(), 1, 1, 4, 4)[0, 0], np.outer(tent, tent))
    with pytest.raises(ValueError, match="at least 2 axes"):
        filled("xavier", 3)
    with pytest.raises(ValueError, match="no initializer called"):
        filled("xaver", 3)


def test_initializers_that_go_by_name():
    class Counting(init.Initializer):
        def _init_weight(self, name, arr):
            arr[:] = len(name)

    net = mlp()
    mixed = init.Mixed(["0", ".*"], [Counting(), init.Load({"arg:2.weight": mx.np.ones((2, 4))})])
    net.initialize(mixed)
    net(X)
    assert_close(net[0].weight.data(), np.full((4, 3), len("weight")))
    assert_close(net[2].weight.data(), np.ones((2, 4)))
    assert_close(net[0].bias.data(), np.zeros(4))
    gamma = mx.np.zeros(2)
    Counting()("norm_gamma", gamma)
    assert_close(gamma, [1, 1])


def test_the_parts_of_a_packed_rnn_parameter_are_initialised_separately():
    layer = gluon.rnn.LSTM(1, input_size=2, h2h_bias_initializer=init.LSTMBias(5))
    layer.initialize(init.Constant(2))
    parts = gluon.utils.split_rnn_params(layer.rnn_param.data(), "lstm", 1, 2, 1)
    assert_close(parts["l0_i2h_weight"], np.full((4, 2), 2))
    assert_close(parts["l0_i2h_bias"], [0, 0, 0, 0])
    assert_close(parts["l0_h2h_bias"], [0, 5, 0, 0])


# MXNet 1


class OldModel(gluon.HybridBlock):
    def __init__(self, in_units=0, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.weight = self.params.get("w", shape=(2, in_units), allow_deferred_init=True)
            self.shift = self.params.get_constant("shift", mx.nd.array([1, 2]))
            self.head = nn.Dense(1, use_bias=False)

    def hybrid_forward(self, F, x, weight, shift):
        hidden = F.FullyConnected(x, weight, num_hidden=2, no_bias=True)
        return self.head(F.broadcast_add(F.relu(hidden), shift.reshape((1, -1))))


@pytest.mark.parametrize("in_units", [0, 3])
@pytest.mark.parametrize("hybridize", [False, True])
def test_an_old_block_trains(in_units, hybridize):
    net = OldModel(in_units, prefix="old_")
    params = net.collect_params()
    assert list(params) == ["old_w", "old_shift", "old_dense0_weight"]
    params.initialize(init.One(), ctx=mx.cpu())
    net.hybridize(hybridize)
    with autograd.record():
        y = net(mx.nd.ones((1, 3)))
    y.backward()
    gluon.Trainer(params, "sgd", {"learning_rate": 0.5}).step(1)
    assert y.asscalar() == 9
    assert type(net.weight.data()) is type(net.head.weight.grad()) is mx.nd.NDArray
    assert_close(net.head.weight.data(ctx=mx.cpu()), [[-1, -1.5]])
    assert (net.name, net.head.weight.name) == ("old", "old_dense0_weight")


def test_names_within_scopes():
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        stage = nn.HybridSequential(prefix="")
        with stage.name_scope():
            stage.add(nn.Conv2D(1, 1, use_bias=False), nn.Dense(1, use_bias=False))
        net.add(stage, late := nn.Dense(1, use_bias=False))
    late.extra = gluon.Parameter(shape=1)
    assert list(net.collect_params(".*0_weight|.*extra")) == [
        "net_conv0_weight", "net_dense0_weight", "net_dense1_extra",
    ]  # fmt: skip


def test_old_blocks_share_through_params():
    first = OldModel(3)
    second = OldModel(3, params=first.collect_params())
    assert (second.weight, second.head.weight) == (first.weight, first.head.weight)
    embedding = nn.Embedding(5, 3)
    assert nn.Dense(5, params=embedding.params).weight is embedding.weight


def test_the_parameter_dictionary():
    first, second = nn.Dense(1, in_units=1), nn.Dense(1, in_units=1)
    params = first.collect_params()
    params.update(second.collect_params())
    assert len(set(params.values())) == 4
    assert params[first.prefix + "bias"] is first.bias
    assert params.get("nothing") is None
    params.initialize()
    params.reset_ctx(mx.cpu(1))
    assert params.list_ctx() == [mx.cpu(1)]
    own = gluon.ParameterDict("mine_")
    assert own.get("w", shape=(2, 0)) is own.get("w", shape=(0, 3))
    assert own["mine_w"].shape == (2, 3)


def test_old_subclasses_of_built_in_blocks():
    class Doubled(nn.Dense):
        def hybrid_forward(self, F, x, weight, bias=None):
            return super().hybrid_forward(F, x, 2 * weight, bias)

    class Root(gluon.loss.L1Loss):
        def hybrid_forward(self, F, pred, label):
            return F.sqrt(super().hybrid_forward(F, pred, label))

    for use_bias in False, True:
        net = Doubled(1, use_bias=use_bias)
        net.initialize("ones")
        net.hybridize()
        assert_close(Root()(net(mx.nd.ones((1, 3))), mx.nd.array([2])), [2])


def test_blocks_take_symbols_and_numpy_arrays():
    net = mlp()
    assert net(mx.sym.var("data")).infer_shape(data=(5, 3))[1] == [(5, 2)]
    net.initialize()
    assert net(np.ones((5, 3), "float32")).shape == (5, 2)


def test_an_old_lambda_gets_F():
    assert_close(nn.HybridLambda(lambda F, x: F.sum(x))(mx.nd.ones(3)), [3])
