"""Blocks that read sizes, or whose layers do, to export at one shape and run at others."""

import math
from typing import Any, NamedTuple

import ndengine as mx
from ndengine import gluon, nd, np, npx
from ndengine.gluon import nn, rnn


class Case(NamedTuple):
    """`shapes` has a word for each input, with a letter or a digit for each axis."""

    make: Any
    shapes: str
    #: "mxnet": only MXNet's operators. "own": ndengine's too. "guarded": it may refuse shapes.
    form: str = "mxnet"
    classic: bool = False


class Forward(gluon.HybridBlock):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        for layer in layers:
            self.register_child(layer)

    def forward(self, *args):
        return self.function(*args, *self._children.values())


def forward(function, shapes="abc", form="mxnet", layers=tuple, classic=False):
    return Case(lambda: Forward(function, *layers()), shapes, form, classic)


def layers(make, shapes, form="mxnet"):
    def sequential():
        net = nn.HybridSequential()
        net.add(*make())
        return net

    return Case(sequential, shapes, form)


def attention(x, mask, project, out):
    batch, length, width = x.shape
    q, k, v = (
        part.reshape(batch, length, 2, width // 2).transpose(0, 2, 1, 3)
        for part in np.split(project(x), 3, axis=-1)
    )
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]) + mask[:, None, None]
    return x + out((npx.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(batch, length, width))


def causal(x):
    steps = np.arange(x.shape[1])
    return x @ x.swapaxes(1, 2) * (steps[:, None] >= steps).astype("float32")


def looped(x):
    total = x[:, 0]
    for k in range(1, x.shape[1]):
        total = total * 0.5 + x[:, k]
    return total


def written(x):
    y = np.zeros((x.shape[0], x.shape[1] + 1, x.shape[2]))
    y[:, 1:] = x
    y[:, x.shape[1] // 2] += 1
    return y


def written_through_views(x):
    y = x + 1
    y.T[0] = 5
    return y


def stale_view(x):
    y = x * 2
    flat = y.reshape(x.shape[0], -1)
    y += 1
    return flat


def checked(x, layer):
    assert x.shape[-1] == 4
    y = layer(x)
    assert y.shape[:-1] == x.shape[:-1]
    return y


def dense(*units):
    return lambda: [nn.Dense(n, flatten=False) for n in units]


CASES = {
    "flatten": forward(lambda x: x.reshape(x.shape[0], -1)),
    "merge": forward(lambda x: x.reshape(x.shape[0] * x.shape[1], x.shape[2])),
    "last": forward(lambda x: x.reshape(-1, x.shape[-1])),
    "size": forward(lambda x: x.reshape(x.size)),
    "regroup": forward(lambda x: x.reshape(x.shape[2], x.shape[0], x.shape[1])),
    "there_and_back": forward(
        lambda x, f: f(x.reshape(-1, 4)).reshape(*x.shape[:2], 3), "ab4", layers=dense(3)
    ),
    "like_another": forward(lambda x, y: x.reshape(y.shape) + y, "ab ba"),
    "classic": forward(lambda x: x.reshape((x.shape[0], 0, -1)) * 2, classic=True),
    "classic_zeros": forward(
        lambda x: nd.concat(x, nd.ones((x.shape[0], 2)), dim=1), "ab", classic=True
    ),
    "attention": forward(attention, "ab4 ab", layers=dense(12, 4)),
    "causal": forward(causal),
    "positions": forward(lambda x: x + np.arange(64).reshape(16, 4)[: x.shape[1]], "ab4"),
    "token": forward(
        lambda x: np.concatenate([np.broadcast_to(np.ones(4), (x.shape[0], 1, 4)), x], 1), "ab4"
    ),
    "ones": forward(lambda x: np.ones(x.shape[:2]) + np.zeros_like(x).sum(2)),
    "mean": forward(lambda x: x.sum(1) / x.shape[1] * (1 / (x.size + 1))),
    "ends": forward(lambda x: x[:, x.shape[1] - 1] + x[:, 0 : x.shape[1]].sum(1)),
    "ellipsis": forward(lambda x: x[..., : x.shape[-1] - 1].sum(-1)),
    "half": forward(lambda x: x[:, : (x.shape[1] + 1) // 2], form="own"),
    "tail": forward(lambda x: x[:, x.shape[1] - 3 :], form="own"),
    "clipped": forward(lambda x: np.ones(x[:, :4].shape)),
    "eye": forward(lambda x: x @ np.eye(x.shape[2]), form="own"),
    "tile": forward(lambda x: np.tile(x[:1], (x.shape[1], 1, 1)), form="own"),
    "noise": forward(lambda x: x + (np.random.uniform(size=x.shape) > 2), form="own"),
    "outer": forward(lambda x: np.outer(x, x), "a", "own"),
    "roll": forward(lambda x: np.roll(x, 1, 1) + np.cumsum(x, 0)),
    "pad": forward(lambda x: np.pad(x, ((0, 0), (1, 2), (0, 1)))),
    "written": forward(written, form="own"),
    "stale_view": forward(stale_view),
    "implied": forward(checked, "ab4", layers=dense(3)),
    "loop": forward(looped, form="guarded"),
    "len": forward(lambda x: x.reshape(len(x), -1), form="guarded"),
    "branch": forward(lambda x: x * 2 if x.shape[0] > 2 else -x, form="guarded"),
    "square": forward(lambda x: x * 2 if x.shape[1] == x.shape[2] else -x, form="guarded"),
    "other_input": forward(lambda x, y: x + int(y.shape[0]), "a b", "guarded"),
    "sqrt": forward(lambda x: x / np.sqrt(x.shape[2]), form="guarded"),
    "rank": forward(lambda x: x * (1, *x.squeeze().shape)[-1], form="guarded"),
    "views": forward(written_through_views, "ab", "guarded"),
    "reflection": layers(lambda: [nn.ReflectionPad2D(1), nn.Conv2D(2, 3)], "a3hw"),
    "shuffle": layers(lambda: [nn.Conv2D(8, 1), nn.PixelShuffle2D(2)], "a3hw"),
    "classifier": layers(
        lambda: [
            nn.Conv2D(3, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D(),
            nn.GlobalAvgPool2D(), nn.Flatten(), nn.Dropout(0.5), nn.Dense(2),
        ],
        "a1hw",
    ),
    "norms": layers(
        lambda: [nn.Conv2DTranspose(4, 2), nn.GroupNorm(2), nn.InstanceNorm(), nn.PReLU()], "a3hw"
    ),
    "activations": layers(
        lambda: [nn.LayerNorm(), nn.GELU(), nn.SiLU(), nn.Swish(), nn.ELU(), nn.SELU()], "ab4"
    ),
    "lstm": layers(lambda: [rnn.LSTM(3, layout="NTC", bidirectional=True)], "ab4"),
    "gru": layers(lambda: [rnn.GRU(3, 2)], "ab4"),
    "cell": forward(
        lambda x, cell: cell.unroll(3, x, merge_outputs=True)[0],
        "a34",
        layers=lambda: [rnn.LSTMCell(2)],
    ),
    "loss": Case(gluon.loss.L2Loss, "ab ab"),
    "column_loss": Case(gluon.loss.L1Loss, "a1 a"),
    "lone_shuffle": layers(lambda: [nn.PixelShuffle2D(2)], "a8hw"),
    "tensordot": forward(lambda x: np.tensordot(x, x, ([0], [0])).sum() + np.tensordot(x, x, 3)),
    "uneven": forward(lambda x: np.array_split(np.concatenate([x, x[:1]]), 2)[0]),
    "repeat": forward(lambda x: np.expand_dims(np.repeat(x, 2, 1), (3, 0))),
}  # fmt: skip

#: The values of the letters. The first two are traps for a trace: ones, and sizes that coincide.
SIZES = [
    {"a": 1, "b": 1, "c": 1, "h": 2, "w": 2},
    {"a": 3, "b": 3, "c": 3, "h": 3, "w": 3},
    {"a": 2, "b": 5, "c": 4, "h": 6, "w": 5},
    {"a": 4, "b": 2, "c": 5, "h": 4, "w": 7},
]


def inputs_for(case, sizes):
    shapes = [[sizes.get(x) or int(x) for x in word] for word in case.shapes.split()]
    values = [np.sin(np.arange(math.prod(shape))).reshape(shape) for shape in shapes]
    return [x.as_nd_ndarray() for x in values] if case.classic else values


def exported(case, sizes, path):
    """The block, no longer hybridized; the names of its inputs; and its two files."""
    mx.random.seed(0)
    net, inputs = case.make(), inputs_for(case, sizes)
    net.initialize()
    net.hybridize()
    net(*inputs)
    files = net.export(path)
    net.hybridize(False)
    return net, [f"data{k}" for k in range(len(inputs))] if inputs[1:] else ["data"], files
