"""Teach an LSTM or a small transformer to predict the next character, and let it write.

    python examples/train_text.py lstm
    python examples/train_text.py transformer --text book.txt

The default text is the part of Python's language reference that ships with Python.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

from matplotlib.figure import Figure
from tqdm import trange

import ndengine as mx
from ndengine import autograd, gluon, np, npx
from ndengine.gluon import nn, rnn

BATCH_SIZE, HEADS = 32, 4


class Attention(gluon.HybridBlock):
    """A transformer block in which each position sees only those before it."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm()
        self.project, self.merge = (nn.Dense(k * width, flatten=False) for k in (3, 1))
        self.mlp = nn.HybridSequential()
        self.mlp.add(nn.LayerNorm(), nn.Dense(4 * width, "relu", flatten=False))
        self.mlp.add(nn.Dense(width, flatten=False))

    def forward(self, x):
        parts = self.project(self.norm(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        query, key, value = parts.transpose(2, 0, 3, 1, 4)
        mixed = npx.scaled_dot_product_attention(query, key, value, causal=True)
        x = x + self.merge(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Positions(gluon.HybridBlock):
    """Adds a learned vector for each position."""

    def __init__(self, length, width):
        super().__init__()
        self.table = gluon.Parameter("table", shape=(length, width))

    def forward(self, x):
        return x + self.table.data()


def make_network(kind, letters, length, width):
    net = nn.HybridSequential()
    net.add(nn.Embedding(letters, width))
    if kind == "lstm":
        net.add(rnn.LSTM(2 * width, layout="NTC"))
    else:
        net.add(Positions(length, width), Attention(width), Attention(width), nn.LayerNorm())
    net.add(nn.Dense(letters, flatten=False))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def random_batch(codes, length):
    """Stretches of the text, and the same stretches one character later."""
    starts = np.random.randint(len(codes) - length, size=(BATCH_SIZE, 1))
    places = starts + np.arange(length, dtype="int64")
    return codes[places], codes[places + 1]


def train(net, codes, length, steps):
    """Return the loss of each step, and then that on the last tenth, in bits per character."""
    seen, held_out = np.split(codes, [len(codes) * 9 // 10])
    schedule = mx.lr_scheduler.CosineScheduler(steps, base_lr=0.006, warmup_steps=steps // 20)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"lr_scheduler": schedule})
    loss_fn, losses = gluon.loss.SoftmaxCrossEntropyLoss(weight=1 / math.log(2)), []
    loss_fn.hybridize()
    for _ in (progress := trange(steps, unit="step")):
        x, y = random_batch(seen, length)
        with autograd.record():
            loss = loss_fn(net(x), y)
        loss.backward()
        trainer.step(BATCH_SIZE)
        losses.append(loss.mean().item())
        progress.set_postfix(bits=f"{losses[-1]:.2f}", refresh=False)
    tests = [random_batch(held_out, length) for _ in range(20)]
    return losses, np.stack([loss_fn(net(x), y) for x, y in tests]).mean().item()


def write(net, start, count):
    """Continue the codes in `start`, which fill the network's window."""
    codes = start.tolist()
    for _ in range(count):
        scores = net(np.array([codes[-len(start) :]], dtype="int64"))[0, -1]
        codes.append((scores / 0.6 + np.random.gumbel(size=scores.shape)).argmax().item())
    return codes[len(start) :]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["lstm", "transformer"])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", default="text.png")
    parser.add_argument("--quick", action="store_true", help="a tiny network")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    mx.random.seed(0)

    text = options.text.read_text("utf-8") if options.text else " ".join(topics.values())
    # The reference repeats paragraphs, which must not be among both the seen and the held out.
    text = " ".join(" ".join(dict.fromkeys(text.split("\n\n"))).split())
    length, width = (4, 16) if options.quick else (64, 96)
    if len(text) < 20 * length:
        parser.error(f"the text needs at least {20 * length} characters")
    letters = sorted(set(text))
    numbers = {letter: k for k, letter in enumerate(letters)}
    with mx.Device(options.device):
        codes = np.array([numbers[letter] for letter in text], dtype="int64")
        net = make_network(options.model, len(letters), length, width)
        losses, held_out = train(net, codes, length, options.steps)
        print("".join(letters[k] for k in write(net, codes[:length], 5 * length)))

    print(f"Held-out bits per character: {held_out:.2f} (guessing: {math.log2(len(letters)):.2f})")
    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "bits per character"})
    axes.plot(losses, linewidth=0.7, label="training")
    axes.axhline(held_out, color="black", linestyle="--", label="held out, at the end")
    axes.legend(title=options.model)
    figure.savefig(options.plot)
