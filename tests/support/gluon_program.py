"""A Gluon program that gives the same numbers under MXNet 2.0 and under ndengine.

Run as a script, it uses real MXNet 2.0.0b1 and prints what data/gluon_program.json holds.
"""

import json

import numpy


def noise(seed, *shape, low=-1.0):
    return numpy.random.RandomState(seed).uniform(low, 1, shape).astype("float32")


OPTIMIZERS = [
    ("sgd", {}), ("sgd", {"momentum": 0.8}), ("nag", {}), ("adam", {}), ("adamw", {}),
    ("adamax", {}), ("nadam", {}), ("adagrad", {}), ("adadelta", {}), ("rmsprop", {}),
    ("rmsprop", {"centered": True, "clip_weights": 0.8}), ("ftrl", {}), ("lamb", {}),
    ("lamb", {"bias_correction": False, "upper_bound": 0.5}), ("signum", {"wd_lh": 0.1}),
    ("signum", {"momentum": 0.0}),
]  # fmt: skip


def optimizers(mx):
    for name, settings in OPTIMIZERS:
        weight = mx.gluon.Parameter("weight", shape=(6,), lr_mult=2.0, wd_mult=0.5)
        weight.initialize(mx.init.Constant(mx.np.array(noise(0, 6))))
        settings = {"wd": 0.1, "clip_gradient": 0.3, **settings}
        trainer = mx.gluon.Trainer([weight], name, settings)
        for step in range(4):
            with mx.autograd.record():
                loss = (weight.data() - mx.np.array(noise(step + 1, 6))) ** 2
            loss.backward()
            trainer.step(4)
        yield f"{name} {settings}", [weight.data() - mx.np.array(noise(0, 6))]


def schedules(mx):
    made, warm = mx.lr_scheduler, {"base_lr": 1.0, "warmup_steps": 3, "warmup_begin_lr": 0.1}
    for schedule in [
        made.FactorScheduler(4, 0.5, 0.2, **warm),
        made.MultiFactorScheduler([5, 9], 0.5, warmup_mode="constant", **warm),
        made.PolyScheduler(12, final_lr=0.1, **warm),
        made.CosineScheduler(12, final_lr=0.1, **warm),
    ]:
        yield type(schedule).__name__, [mx.np.array([schedule(k) for k in range(16)])]


def losses(mx):
    loss, x, y, p = mx.gluon.loss, noise(1, 4, 3), noise(2, 4, 3), noise(3, 4, 3, low=0.1)
    labels, weights = numpy.array([0.0, 2, 1, 2]), noise(4, 4, 1, low=0)
    cases = [
        (loss.L2Loss(0.5), x, y, weights),
        (loss.L1Loss(batch_axis=1), x, y),
        (loss.HuberLoss(0.5), x, y),
        (loss.SigmoidBCELoss(), x, p, weights, p[:1]),
        (loss.SigmoidBCELoss(from_sigmoid=True), p * 0.9, (y > 0) * 1.0),
        (loss.SoftmaxCELoss(), x, labels),
        (loss.SoftmaxCELoss(weight=2), x, labels, weights),
        (loss.SoftmaxCELoss(axis=1), noise(5, 2, 3, 2), labels.reshape(2, 2)),
        (loss.SoftmaxCELoss(sparse_label=False, from_logits=True), x, p),
        (loss.KLDivLoss(from_logits=False), x, p),
        (loss.HingeLoss(0.5), x, numpy.sign(y)),
        (loss.SquaredHingeLoss(), x, numpy.sign(y)),
        (loss.LogisticLoss(), x, numpy.sign(y)),
        (loss.LogisticLoss(label_format="binary"), x, (y > 0) * 1.0),
        (loss.TripletLoss(), x, y, p),
        (loss.PoissonNLLLoss(compute_full=True), x, 4 * p),
        (loss.PoissonNLLLoss(from_logits=False), p, 4 * p[::-1]),
        (loss.CosineEmbeddingLoss(margin=0.1), x, y, numpy.array([1.0, -1, -1, 1])),
        (loss.SDMLLoss(), x, y),
        (loss.CTCLoss(), noise(6, 2, 5, 3), numpy.array([[0.0, 0], [1, -1]])),
    ]
    for number, (block, *inputs) in enumerate(cases):
        yield f"{number} {type(block).__name__}", block, inputs


def layers(mx):
    nn, rnn, image, sequence = mx.gluon.nn, mx.gluon.rnn, noise(1, 2, 4, 5, 6), noise(2, 3, 2, 4)

    class Unrolled(mx.gluon.HybridBlock):
        def __init__(self, cell):
            super().__init__()
            self.cell = cell

        def forward(self, x, lengths=None):
            y, states = self.cell.unroll(2, x, merge_outputs=True, valid_length=lengths)
            return y + states[-1].mean()

    stack = rnn.HybridSequentialRNNCell()
    stack.add(rnn.ResidualCell(rnn.GRUCell(4, input_size=4)))
    stack.add(rnn.RNNCell(3, input_size=4))
    both = rnn.BidirectionalCell(rnn.LSTMCell(2, input_size=4), rnn.GRUCell(3, input_size=4))
    cases = [
        (nn.Dense(3, "tanh"), image),
        (nn.Dense(3, use_bias=False, flatten=False), image),
        (nn.Conv1D(2, 2, dilation=2, activation="relu"), sequence),
        (nn.Conv2D(2, (3, 2), strides=2, padding=1, groups=2), image),
        (nn.Conv2DTranspose(3, 3, strides=2, padding=1, output_padding=1), image),
        (nn.MaxPool2D(3, 2, ceil_mode=True), image),
        (nn.AvgPool2D(3, 2, 1, count_include_pad=False), image),
        (nn.GlobalAvgPool2D(), image),
        (nn.BatchNorm(), image),
        (nn.LayerNorm(), image),
        (nn.GroupNorm(2), image),
        (nn.InstanceNorm(scale=True), image),
        (nn.Embedding(5, 2), numpy.array([[0.0, 4], [4, 1]])),
        (nn.PReLU(in_channels=4), image),
        *((block, sequence) for block in (nn.LeakyReLU(0.1), nn.ELU(), nn.SiLU(), nn.GELU())),
        *((block, image) for block in (nn.Swish(2.0), nn.Flatten(), nn.PixelShuffle2D((2, 1)))),
        (rnn.LSTM(3, 2, bidirectional=True), sequence),
        (rnn.GRU(3, layout="NTC"), sequence),
        (rnn.RNN(3, activation="tanh"), sequence),
        (Unrolled(stack), sequence),
        (Unrolled(rnn.LSTMPCell(3, 2, input_size=4)), sequence),
        (Unrolled(both), sequence, numpy.array([2.0, 1, 2])),
        (Unrolled(rnn.Conv1DLSTMCell((5, 6), 2, 2, 3)), image[:, :2]),
    ]
    for number, (block, *inputs) in enumerate(cases):
        yield f"{number} {type(block).__name__}", block, inputs


def differentiate(mx, block, inputs):
    """The output, and the gradients of the first input and the parameters, with fixed values."""

    class Fixed(mx.init.Initializer):
        def _init_weight(self, name, arr):
            arr[:] = mx.np.array(noise(self._kwargs["seed"], *arr.shape))

    inputs = [mx.np.array(x, dtype="float32") for x in inputs]
    parameters = [p for _, p in sorted(block.collect_params().items()) if p.grad_req != "null"]
    for seed, parameter in enumerate(parameters):
        parameter.init = Fixed(seed=seed)
    block.initialize(force_reinit=True)
    varied = [] if isinstance(block, mx.gluon.nn.Embedding) else inputs[:1]
    for x in varied:
        x.attach_grad()
    with mx.autograd.record():
        y = block(*inputs)
    y.backward(mx.np.array(noise(9, *y.shape)))
    return [y, *(x.grad for x in varied), *(p.grad() for p in parameters)]


def summary(values):
    """The shape, and the values; or, if there are many, three random sums of them."""
    flat = values.astype("float64").ravel()
    numbers = flat if flat.size <= 16 else noise(0, 3, flat.size) @ flat
    return [list(values.shape), [float(f"{x:.7g}") for x in numbers]]


def results(mx):
    found = dict([*optimizers(mx), *schedules(mx)])
    for name, block, inputs in [*losses(mx), *layers(mx)]:
        found[name] = differentiate(mx, block, inputs)
    return {name: [summary(x.asnumpy()) for x in arrays] for name, arrays in found.items()}


if __name__ == "__main__":
    import mxnet

    mxnet.npx.set_np()
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in results(mxnet).items()]
    print("{", ",\n".join(lines), "}", sep="\n")
