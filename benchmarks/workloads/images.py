"""Convolutional networks, and an input pipeline for them."""

import itertools
from typing import Any

import numpy as np

from workloads.declaring import Program, classifier, size, workload
from workloads.dense import perceptron


def normed_conv(lib: Any, inputs: int, filters: int, kernel: int, relu: bool, **more: int) -> Any:
    layers = lib.conv(inputs, filters, kernel, bias=False, **more), lib.batch_norm(filters)
    return lib.sequential(*layers, *([lib.activation("relu")] if relu else []))


def residual(lib: Any, inputs: int, filters: int) -> Any:
    """ResNet's basic block. One that widens also halves the sides."""
    stride = 1 if inputs == filters else 2
    first = normed_conv(lib, inputs, filters, 3, True, stride=stride)
    second = normed_conv(lib, filters, filters, 3, False)
    skip = normed_conv(lib, inputs, filters, 1, False, stride=2) if stride == 2 else lambda x: x
    return lambda x: lib.relu(second(first(x)) + skip(x))


def pooled_head(lib: Any, channels: int, classes: int, dims: int = 2) -> Any:
    return lib.sequential(lib.mean_pool(dims), lib.flatten(), lib.dense(channels, classes))


@workload(
    "LeNet on {0} x {0}, batch {1}",
    training=[size(28, 19, dtype="float64"), size(28, 64, optimizer="momentum")],
    inference=[size(28, 1), size(28, 100)],
)
def lenet(lib: Any, side: int, batch: int) -> Program:
    net = lib.sequential(
        *(lib.conv(1, 6, 5, "relu"), lib.max_pool(2)),
        *(lib.conv(6, 16, 5, "relu", padding=0), lib.max_pool(2)),
        lib.flatten(),
        perceptron(lib, [16 * ((side // 2 - 4) // 2) ** 2, 120, 84, 10]),
    )
    return classifier(lib, net, lib.images(batch, 1, side, side), batch, 10)


@workload(
    "VGG {0} on {1} x {1}, batch {2}",
    training=[size([20, 44], 27, 11, optimizer="Adam"), size([32, 64, 128], 32, 16)],
    inference=[size([20, 44], 27, 11), size([32, 64, 128], 32, 16)],
)
def vgg(lib: Any, widths: list[int], side: int, batch: int) -> Program:
    layers = []
    for a, b in itertools.pairwise([3, *widths]):
        layers += [lib.conv(a, b, 3, "relu"), lib.conv(b, b, 3, "relu"), lib.max_pool(2)]
    head = perceptron(lib, [widths[-1] * (side >> len(widths)) ** 2, 128, 10])
    net = lib.sequential(*layers, lib.flatten(), head)
    return classifier(lib, net, lib.images(batch, 3, side, side), batch, 10)


@workload(
    "1-D CNN {}, length {}, batch {}",
    training=[size([3, 18, 36], 187, 25), size([12, 64, 128], 512, 16, optimizer="Adam")],
)
def cnn_1d(lib: Any, widths: list[int], length: int, batch: int) -> Program:
    layers = []
    for a, b in itertools.pairwise(widths):
        layers += [lib.conv(a, b, 5, "relu", dims=1), lib.max_pool(2, dims=1)]
    net = lib.sequential(*layers, pooled_head(lib, widths[-1], 5, dims=1))
    return classifier(lib, net, lib.images(batch, widths[0], length), batch, 5)


@workload("ResNet block {0} x {1} x {1}, batch {2}", training=[size(40, 19, 7), size(64, 32, 16)])
def resnet_block(lib: Any, width: int, side: int, batch: int) -> Program:
    block, head = residual(lib, width, width), pooled_head(lib, width, 10)
    x = lib.images(batch, width, side, side)
    return classifier(lib, lambda x: head(block(x)), x, batch, 10)


@workload(
    "ResNet-18 on {0} x {0}, batch {1}",
    training=[size(75, 5), size(64, 16, optimizer="momentum")],
    inference=[size(97, 3), size(224, 1)],
)
def resnet_18(lib: Any, side: int, batch: int) -> Program:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stages = [normed_conv(lib, 3, 64, 7, True, stride=2), lib.max_pool(3, padding=1)]
    stages += [residual(lib, *pair) for pair in itertools.pairwise(widths)]
    net = lib.chain(*stages, pooled_head(lib, 512, 100))
    return classifier(lib, net, lib.images(batch, 3, side, side), batch, 100)


@workload(
    "MobileNet {0} on {1} x {1}, batch {2}",
    training=[size([12, 24, 40], 45, 9), size([32, 64, 128, 128, 256], 64, 16)],
    inference=[size([12, 24, 40], 45, 9), size([32, 64, 128, 128, 256], 224, 1)],
)
def mobilenet(lib: Any, widths: list[int], side: int, batch: int) -> Program:
    layers = [normed_conv(lib, 3, widths[0], 3, True, stride=2)]
    for k, (a, b) in enumerate(itertools.pairwise(widths)):
        layers += [normed_conv(lib, a, a, 3, True, stride=1 + k % 2, groups=a)]
        layers += [normed_conv(lib, a, b, 1, True)]
    net = lib.sequential(*layers, pooled_head(lib, widths[-1], 10))
    return classifier(lib, net, lib.images(batch, 3, side, side), batch, 10)


@workload(
    "3 x 3 convolution {0} x {1} x {1}, batch {2}",
    convolution=[size(100, 37, 9), size(64, 56, 16), size(256, 14, 16)],
)
def convolution(lib: Any, width: int, side: int, batch: int) -> Program:
    return Program(lib.conv(width, width, 3), [(lib.images(batch, width, side, side),)])


@workload(
    "DataLoader, {0} images of {1} x {1}, batch {2}, {3}",
    pipeline=[size(300, 37, 25, "crop and flip"), size(1024, 32, 64, "normalise")],
)
def pipeline(lib: Any, count: int, side: int, batch: int, transforms: str) -> Program:
    """One shuffled epoch. Its result depends on neither the order nor the flips."""
    images = lib.rng.integers(0, 256, (count, side, side, 3), np.uint8)
    crop = side - 4 if transforms == "crop and flip" else None
    loader = lib.loader(images, np.arange(count), batch, crop, mean=0.45, deviation=0.25)

    def epoch() -> Any:
        return sum(x.sum((0, 3)) for x, _ in loader)

    return Program(epoch, [()], traffic=images.size + 4 * count * 3 * (crop or side) ** 2)
