"""Train a small network on scikit-learn's handwritten digits, one op at a time.

python examples/train_digits.py
"""

import argparse
import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import ndengine as mx
from ndengine import autograd, gluon, np
from ndengine.gluon import nn

BATCH_SIZE = 64


def train(epochs, seed):
    """Train a network, and return its accuracy on a quarter of the digits that it never saw."""
    mx.random.seed(seed)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, test_size=0.25, stratify=labels, random_state=0)
    train_x, test_x, train_y, test_y = map(np.array, parts)

    net = nn.Sequential()
    net.add(nn.Dropout(0.1), nn.Dense(256, "relu"), nn.Dense(128, "relu"), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    loss_fn = gluon.loss.SoftmaxCrossEntropyLoss()
    starts = range(0, len(train_x), BATCH_SIZE)
    schedule = mx.lr_scheduler.CosineScheduler(epochs * len(starts), base_lr=0.01)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"lr_scheduler": schedule})

    for _ in (progress := trange(epochs, unit="epoch")):
        order, total = np.random.permutation(len(train_x)), 0
        for start in starts:
            batch = order[start : start + BATCH_SIZE]
            with autograd.record():
                loss = loss_fn(net(train_x[batch]), train_y[batch])
            loss.backward()
            trainer.step(len(batch))
            total += loss.sum()
        progress.set_postfix(loss=f"{total.item() / len(train_x):.4f}", refresh=False)
    return (net(test_x).argmax(axis=1) == test_y).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    began = time.perf_counter()
    with mx.Device(options.device):
        accuracy = train(options.epochs, options.seed)
    print(f"Held-out accuracy: {accuracy:.1%}, after {time.perf_counter() - began:.1f} s")
