"""Train a hybridized convolutional network on Fashion-MNIST, and plot its progress.

apt install dataset-fashion-mnist    # or pass a folder with the four IDX files as --data
python examples/train_fashion.py
"""

import argparse
import time

from matplotlib.figure import Figure
from tqdm import tqdm

import ndengine as mx
from ndengine import autograd, gluon
from ndengine.gluon import nn
from ndengine.gluon.data.vision import FashionMNIST, transforms

BATCH_SIZE = 100


def make_network(width):
    net = nn.HybridSequential()
    for channels in (width, 2 * width):
        net.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm())
        net.add(nn.Activation("relu"), nn.MaxPool2D())
    net.add(nn.Dense(4 * width, "relu"), nn.Dropout(0.3), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def batches(folder, train, limit):
    dataset = FashionMNIST(folder, train).take(limit).transform_first(transforms.ToTensor())
    return gluon.data.DataLoader(dataset, BATCH_SIZE, shuffle=train)


def evaluate(net, loader):
    accuracy = gluon.metric.Accuracy()
    for images, labels in loader:
        accuracy.update(labels, net(images.to_device(mx.current_device())))
    return accuracy.get()[1]


def train(net, train_loader, test_loader, epochs):
    """Return the loss of each batch, and the test accuracy after each epoch."""
    steps = epochs * len(train_loader)
    schedule = mx.lr_scheduler.CosineScheduler(steps, base_lr=0.003, warmup_steps=steps // 10)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"lr_scheduler": schedule})
    loss_fn, losses, accuracies = gluon.loss.SoftmaxCrossEntropyLoss(), [], []
    for epoch in range(1, epochs + 1):
        for images, labels in (progress := tqdm(train_loader, f"epoch {epoch}", unit="batch")):
            images, labels = (x.to_device(mx.current_device()) for x in (images, labels))
            with autograd.record():
                loss = loss_fn(net(images), labels)
            loss.backward()
            trainer.step(len(images))
            losses.append(loss.mean().item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        accuracies.append(evaluate(net, test_loader))
        print(f"Test accuracy: {accuracies[-1]:.1%}")
    return losses, accuracies


def plot(losses, accuracies, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(losses, linewidth=0.5)
    left.set(xlabel="batch", ylabel="training loss")
    right.plot(range(1, len(accuracies) + 1), accuracies, marker="o")
    right.set(xlabel="epoch", ylabel="test accuracy")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--plot", default="fashion.png")
    parser.add_argument("--quick", action="store_true", help="a narrow network on 500 images")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    mx.random.seed(0)
    began = time.perf_counter()
    loaders = [
        batches(options.data, part, 500 if options.quick else None) for part in (True, False)
    ]
    with mx.Device(options.device):
        progress = train(make_network(8 if options.quick else 32), *loaders, options.epochs)
    plot(*progress, options.plot)
    print(f"Saved {options.plot} after {time.perf_counter() - began:.0f} s")
