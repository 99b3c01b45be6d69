"""Small networks that use most layers between them, for the tests of `export`."""

import ndengine as mx
from ndengine import np, npx
from ndengine.gluon import HybridBlock, nn, rnn


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


class Attention(HybridBlock):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Dense(12, flatten=False), nn.LayerNorm()

    def forward(self, x):
        q, k, v = np.split(self.qkv(self.norm(x)), 3, axis=-1)
        weights = npx.softmax(npx.batch_dot(q, k, transpose_b=True) / 2)
        return x + weights @ v, weights.mean(axis=1)[:, 1:]


class WithState(HybridBlock):
    def __init__(self):
        super().__init__()
        self.gru = rnn.GRU(5, 2)
        self.scale = mx.gluon.Constant(np.arange(5))

    def forward(self, x, states):
        y, states = self.gru(x, states)
        return y * self.scale.data(), states


class Normalising(HybridBlock):
    def __init__(self):
        super().__init__()
        self.first = nn.Dense(3)
        self.second = nn.Dense(3).share_parameters(self.first.collect_params())

    def forward(self, x):
        return self.second(self.first(x - np.array([0.4, 0.5, 0.6])))


class Old(HybridBlock):
    def __init__(self):
        super().__init__(prefix="old_")
        with self.name_scope():
            self.conv, self.norm = nn.Conv2D(4, 3), nn.BatchNorm()
            self.gain = self.params.get("gain", shape=(1, 4, 1, 1))

    def hybrid_forward(self, F, x, gain):
        y = F.broadcast_mul(F.relu(self.norm(self.conv(x))), gain)
        return F.concat(y, 2 * y + 1, dim=1).reshape((0, -1))


#: {name: (a function that makes the network, the shapes of its inputs)}
NETS = {
    "convolutional": (
        lambda: chain(
            nn.Conv2D(4, 3, padding=1, activation="relu"), nn.BatchNorm(), nn.MaxPool2D(),
            nn.Conv2D(4, 3, groups=2, use_bias=False), nn.PReLU(), nn.Conv2DTranspose(2, 2, 2),
            nn.InstanceNorm(), nn.AvgPool2D(ceil_mode=True), nn.GlobalAvgPool2D(), nn.Flatten(),
            nn.Dropout(0.5), nn.Dense(3, activation="tanh"),
        ),
        [(2, 3, 10, 10)],
    ),
    "activations": (
        lambda: chain(
            nn.Conv1D(4, 1), nn.LeakyReLU(0.1), nn.ELU(), nn.SELU(), nn.GELU(), nn.Swish(),
            nn.SiLU(), nn.GroupNorm(2), nn.Activation("softrelu"),
        ),
        [(2, 4, 3)],
    ),
    "recurrent": (
        lambda: chain(nn.Embedding(4, 3), rnn.LSTM(4, 2, "NTC", bidirectional=True), nn.Dense(2)),
        [(2, 5)],
    ),
    "attention": (Attention, [(2, 3, 4)]),
    "with_state": (WithState, [(4, 2, 3), (2, 2, 5)]),
    "normalising": (Normalising, [(2, 3)]),
    "old": (Old, [(2, 3, 5, 5)]),
}  # fmt: skip


def exported(name, folder):
    """Export a network. Return it, its files, its inputs by name, and its outputs."""
    make, shapes = NETS[name]
    mx.random.seed(1)
    net = make()
    net.initialize(mx.init.Normal(0.5))
    net.hybridize()
    inputs = [np.floor(np.random.uniform(0, 4, shape)) for shape in shapes]
    inputs = [x.as_nd_ndarray() for x in inputs] if name == "old" else inputs
    args = [inputs[0], inputs[1:]] if len(inputs) > 1 else inputs
    with mx.autograd.record():  # so that running statistics move from their starting values
        net(*args)
    files = net.export(folder / name, 3)
    names = ["data0", "data1"] if len(inputs) > 1 else ["data"]
    outputs = mx.optimizer.base.leaves(net(*args))
    return net, files, dict(zip(names, inputs, strict=True)), outputs
