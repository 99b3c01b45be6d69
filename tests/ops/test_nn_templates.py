"""Layers take any batch and picture with few plans, which give the bits of an exact plan."""

import numpy as np
import pytest
from guard_pages import guarded_pool
from helpers import assert_close, leaf
from templates import compare

import ndengine as mx
from ndengine import npx
from ndengine.gluon import nn


def convolving(channels, filters, kernel, groups=1, **options):
    def layer(x, w, b):
        return npx.convolution(x, w, b, num_group=groups, **options)

    return layer, channels, len(kernel), (filters, channels // groups, *kernel), (filters,)


def deconvolving(channels, filters, kernel, groups=1, **options):
    def layer(x, w):
        return npx.deconvolution(x, w, num_group=groups, **options)

    return layer, channels, len(kernel), (channels, filters // groups, *kernel)


def pooling(rank=2, **options):
    return lambda x: npx.pooling(x, **options), 8, rank


def normalizing(function, *more, **options):
    return lambda x, *vectors: function(x, *vectors, **options), 8, 2, *[(8,)] * (2 + len(more))


def resize(x):
    return mx.nd.contrib.BilinearResize2D(x.as_nd_ndarray(), height=8, width=8).as_np_ndarray()


def batch_norm(x, gamma, beta):
    return npx.batch_norm(x, gamma, beta, mx.np.zeros(8), mx.np.ones(8), fix_gamma=False)


# A function, the channels and the rank of its images, and the shapes of its parameters.
LAYERS = {
    "colours": convolving(3, 8, (3, 3), pad=1),
    "strided": convolving(8, 8, (3, 3), pad=1, stride=2),
    "winograd": convolving(16, 32, (3, 3), pad=1),
    "both patches": convolving(64, 64, (3, 3), pad=1),
    "grouped": convolving(8, 8, (3, 3), 2, dilate=2),
    "depthwise": convolving(8, 8, (3, 3), 8, pad=1, stride=2),
    "pointwise": convolving(8, 16, (1, 1)),
    "1-d": convolving(8, 8, (5,), stride=3),
    "3-d": convolving(8, 8, (3, 3, 3), pad=1),
    "deconvolution": deconvolving(8, 8, (4, 4), stride=2, pad=1),
    "max": pooling(kernel=2, stride=2),
    "overlapping max": pooling(3, kernel=3, stride=2, pad=1),
    "average": pooling(kernel=3, stride=2, pad=1, pool_type="avg", count_include_pad=False),
    "global max": pooling(global_pool=True),
    "global average": pooling(global_pool=True, pool_type="avg"),
    "adaptive": (lambda x: npx.adaptive_avg_pooling(x, output_size=2), 8, 2),
    "upsampling": (lambda x: npx.upsampling(x, scale=2), 8, 2),
    "resize": (resize, 8, 2),
    "batch norm": normalizing(batch_norm),
    "group norm": normalizing(npx.group_norm, num_groups=2),
    "instance norm": normalizing(npx.instance_norm),
}


def differentiated(function):
    def run(*values):
        arrays = [leaf(x) for x in values]
        with mx.autograd.record():
            y = function(*arrays)
        y.backward(mx.np.array(np.cos(np.arange(y.size, dtype="float32")).reshape(y.shape)))
        return [y, *(x.grad for x in arrays)]

    return run


def pictures(rng, channels, rank, count):
    low, high = {1: (130, 500), 2: (11, 30), 3: (6, 12)}[rank]
    for _ in range(count):
        sizes = rng.integers(low, high, rank)
        yield rng.standard_normal((rng.integers(2, 7), channels, *sizes), "float32")


def calls_for(name, count):
    (function, channels, rank, *shapes), rng = LAYERS[name], np.random.default_rng(0)
    parameters = [rng.standard_normal(shape, "float32") for shape in shapes]
    return differentiated(function), [
        (x, *parameters) for x in pictures(rng, channels, rank, count)
    ]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_same_bits_on_few_templates(name):
    counts = compare(*calls_for(name, 6))
    assert None not in counts and sum(map(bool, counts)) <= 4, counts


@pytest.mark.parametrize("name", ["colours", "winograd", "depthwise", "max", "global max"])
def test_templates_stay_inside_their_arrays(name):
    with guarded_pool(at_end=True):
        compare(*calls_for(name, 3))


def test_one_template_takes_each_route_of_a_convolution():
    """These sizes take the direct sum, small patches and large ones."""
    function, [(_, *parameters)] = calls_for("both patches", 1)
    rng, sizes = np.random.default_rng(0), [(4, 5, 6), (60, 2, 6), (5, 16, 19), (2, 4, 9)]
    calls = [(rng.standard_normal((n, 64, h, w), "float32"), *parameters) for n, h, w in sizes]
    assert not any(compare(function, calls)[2:])


def network():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D(2))
    net.add(nn.Conv2D(32, 3, padding=1, activation="relu"), nn.Conv2D(32, 3, 2, 1, groups=32))
    net.add(nn.GlobalAvgPool2D(), nn.Dense(10))
    net.initialize()
    net.hybridize()
    return net


def test_a_hybridized_network_has_the_same_bits_on_few_templates():
    net = network()

    def step(x):
        outputs = differentiated(net)(x)
        learned = (p for p in net.collect_params().values() if p.grad_req != "null")
        return [*outputs, *(p.grad() for p in learned)]

    rng = np.random.default_rng(0)
    sizes = [(5, 29, 38), (2, 47, 20), (6, 18, 44), (4, 36, 36), (3, 32, 27)]
    counts = compare(step, [(rng.standard_normal((n, 3, h, w), "float32"),) for n, h, w in sizes])
    assert sum(map(bool, counts)) <= 2, counts


# With few positions, or with a stride, as when a picture is cut into patches.
LARGE = {
    "dense": (convolving(3, 5, (40, 40), pad=1), 41),
    "whole": (convolving(3, 16, (40, 40)), 40),
    "grouped": (convolving(4, 6, (40, 40), 2, stride=3, pad=2), 42),
    "patches": (convolving(9, 4, (20, 20), stride=20), 41),
    "depthwise": (convolving(4, 4, (40, 40), 4, stride=2, pad=1), 41),
    "depthwise, many positions": (convolving(4, 4, (8, 8), 4, pad=3), 21),
    "depthwise, many phases": (convolving(4, 4, (40, 40), 4, stride=33), 80),
    "max": (pooling(kernel=40, stride=2, pad=1), 41),
    "average": (pooling(kernel=40, stride=2, pad=1, pool_type="avg"), 41),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_windows(name):
    ((function, channels, _, *shapes), size), rng = LARGE[name], np.random.default_rng(0)
    values = [rng.uniform(-1, 1, shape) for shape in ((2, channels, size, size), *shapes)]
    with mx.settings.override(kernels="reference"):
        expected = differentiated(function)(*values)
    with guarded_pool(at_end=True):
        found = differentiated(function)(*values)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted.asnumpy(), 1e-3)
