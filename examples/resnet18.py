"""Classify a photograph with a pretrained ResNet-18 from the Hugging Face Hub.

python examples/resnet18.py [photo.jpg] [--check]
"""

import argparse
import sys
import timeit

import numpy
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from ndengine import np, npx
from ndengine.gluon import nn

MODEL = "timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def conv(channels, size, stride):
    return nn.Conv2D(channels, size, stride, size // 2, use_bias=False)


def sequence(*blocks):
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


class Residual(nn.HybridBlock):
    def __init__(self, channels, stride):
        super().__init__()
        self.conv1, self.bn1 = conv(channels, 3, stride), nn.BatchNorm()
        self.conv2, self.bn2 = conv(channels, 3, 1), nn.BatchNorm()
        shortcut = [conv(channels, 1, stride), nn.BatchNorm()] if stride > 1 else []
        self.downsample = sequence(*shortcut)

    def forward(self, x):
        y = npx.relu(self.bn1(self.conv1(x)))
        return npx.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.HybridBlock):
    """Its blocks have the names that the checkpoint uses."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.pool = conv(64, 7, 2), nn.BatchNorm(), nn.MaxPool2D(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            sequence(Residual(channels, stride), Residual(channels, 1))
            for channels, stride in ((64, 1), (128, 2), (256, 2), (512, 2))
        )
        self.fc = nn.Dense(1000)

    def forward(self, x):
        x = self.pool(npx.relu(self.bn1(self.conv1(x))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(2, 3)))


def build(weights):
    """A hybridized network with the weights of a PyTorch state dictionary."""
    net = ResNet18()
    net.initialize("zeros")
    for name, parameter in net.collect_params().items():
        stored = name.replace("gamma", "weight").replace("beta", "bias")
        parameter.set_data(np.array(weights[stored]))
    net.hybridize()
    return net


def read_photo(file):
    """The centre of a photograph as a batch of one, scaled as the network expects."""
    photo = ImageOps.fit(Image.open(file).convert("RGB"), (224, 224), bleed=0.025)
    return ((numpy.asarray(photo) / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype("float32")


def pytorch_logits(weights, batch):
    """The same network, computed by PyTorch."""
    import torch
    from torch.nn import functional as F

    w = {name: torch.from_numpy(value) for name, value in weights.items()}

    def layer(x, conv, norm, stride):
        kernel = w[f"{conv}.weight"]
        keys = "running_mean", "running_var", "weight", "bias"
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(x, *(w[f"{norm}.{key}"] for key in keys))

    x = F.max_pool2d(layer(torch.from_numpy(batch), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}." for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{at}downsample.0.weight" in w else 1
        y = layer(layer(x, at + "conv1", at + "bn1", stride).relu(), at + "conv2", at + "bn2", 1)
        x = (
            y + (layer(x, at + "downsample.0", at + "downsample.1", 2) if stride > 1 else x)
        ).relu()
    return F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="by default, a portrait that Matplotlib has")
    parser.add_argument("--weights", help=f"a local copy of model.safetensors from {MODEL}")
    parser.add_argument("--check", action="store_true", help="compare the logits with PyTorch's")
    options = parser.parse_args()
    weights = load_file(options.weights or hf_hub_download(MODEL, "model.safetensors"))
    batch = read_photo(options.photo or get_sample_data("grace_hopper.jpg", asfileobj=False))
    net, x = build(weights), np.array(batch)
    logits = net(x).asnumpy()
    chances = npx.softmax(logits).asnumpy()[0]
    for label in chances.argsort()[:-6:-1]:
        print(f"ImageNet class {label:3}: {chances[label]:.1%}")
    seconds = min(timeit.repeat(lambda: net(x).wait_to_read(), number=1, repeat=10))
    print(f"One image takes {seconds * 1000:.1f} ms.")
    if options.check:
        expected = pytorch_logits(weights, batch)
        error = abs(logits - expected).max() / abs(expected).max()
        print(f"The logits differ from PyTorch's by {error:.1e} of the largest.")
        sys.exit(0 if error < 1e-4 else 1)
