"""An output depends only on the inputs that its definition names, whichever algorithm makes it."""

import functools
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ndengine as mx
from ndengine import npx
from ndengine.codegen.cpu.conv import winograd_tiling


def windows_of(x):
    return sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))


def by_definition(x, w, seed):
    """The result and both gradients of a channel-last 3 x 3 convolution, in float64."""
    x, w, seed = (a.astype("float64") for a in (x, w, seed))
    return (
        np.tensordot(windows_of(x), w, ((4, 5, 3), (1, 2, 3))),
        np.tensordot(windows_of(seed), w[:, ::-1, ::-1], ((4, 5, 3), (1, 2, 0))),
        np.tensordot(seed, windows_of(x), ((0, 1, 2), (0, 1, 2))).transpose(0, 2, 3, 1),
    )


def computed(x, w, seed, convolve=npx.convolution):
    x, w, seed = (mx.np.array(a) for a in (x, w, seed))
    x.attach_grad()
    w.attach_grad()
    with mx.autograd.record():
        y = convolve(x, w, pad=1, layout="NHWC")
    y.backward(seed)
    return y.asnumpy(), x.grad.asnumpy(), w.grad.asnumpy()


def assert_local(found, operands):
    """Each error is small beside the inputs of its own sum, and a sum of zeros is zero."""
    x, w, seed = (a.astype("float64") ** 2 for a in operands)
    # A weight that is small by chance does not make the rounding of its pixel any smaller.
    usual = w.mean((1, 2), keepdims=True) * w.mean((0, 3), keepdims=True) / w.mean()
    names = "output", "input gradient", "weight gradient"
    expected = zip(by_definition(*operands), by_definition(x, usual, seed), strict=True)
    for name, got, (wanted, size) in zip(names, found, expected, strict=True):
        assert not got[size == 0].any(), name
        assert (abs(got - wanted) / np.sqrt(size + 1e-300)).max() < 5e-4, name


DATA = {}


def data(*fills):
    def register(change):
        for fill in fills:
            DATA[f"{change.__name__}-{fill:g}"] = functools.partial(change, fill=fill)

    return register


@data(30, 300, -9999, 1e9, 1e20)
def pixel(x, w, seed, rng, fill):
    x[0, 9, 9] = seed[1, 6, 7] = fill


@data(1e3, 1e9)
def scattered_elements(x, w, seed, rng, fill):
    x[rng.random(x.shape) < 2e-4] = fill
    seed[rng.random(seed.shape) < 2e-4] = fill


@data(1e3, 1e8)
def masked_region(x, w, seed, rng, fill):
    x[:, 6:11, 5:12], seed[:, 5:12, 4:13] = fill, 0


@data(-9999, 1e8)
def masked_in_one_channel(x, w, seed, rng, fill):
    x[:, 6:11, 5:12, 3], seed[:, 5:12, 4:13] = fill, 0


@data(-9999, 1e8)
def masked_for_one_filter(x, w, seed, rng, fill):
    x[:, 6:11, 5:12], seed[:, 5:12, 4:13, 5] = fill, 0


@data(-9999, 1e8)
def masked_only_at_the_pixel(x, w, seed, rng, fill):
    x[:, 9, 10], seed[:, 9, 10] = fill, 0


@data(1e4, 1e8)
def gated_seed(x, w, seed, rng, fill):
    x[2, 9, 10, 7] = fill
    seed[rng.random(seed.shape) < 0.8] = 0


@data(1e4, 1e8)
def border(x, w, seed, rng, fill):
    x[:, 0, :, 1] = seed[:, :, -1, 2] = fill


@data(1e4)
def channels_of_many_scales(x, w, seed, rng, fill):
    inputs, outputs = (fill ** rng.uniform(-1, 1, a.shape[-1]) for a in (x, seed))
    x *= inputs
    w *= outputs[:, None, None, None] / inputs
    seed /= outputs
    x[:, 6:11, 5:12, inputs.argmin()], seed[:, 5:12, 4:13] = -9999, 0


@data(1e3, 1e6)
def pixels_of_many_scales(x, w, seed, rng, fill):
    for a in x, seed:
        a *= fill ** rng.uniform(-1, 1, (*a.shape[:-1], 1))


@data(10, 100)
def heavy_tails(x, w, seed, rng, fill):
    for a in x, seed:
        a *= fill ** rng.standard_normal(a.shape)


@data(0, 1e-6)
def background(x, w, seed, rng, fill):
    for a in x, seed:
        a[:, :7] *= fill
        a[:, :, 10:] *= fill


@data(1)
def one_hot_seed(x, w, seed, rng, fill):
    seed[...] = 0
    seed[1, 9, 6, 4] = fill


@data(1, 1e9)
def causal_weights(x, w, seed, rng, fill):
    w[:, 2] = w[:, 1, 2] = 0
    x[:, 9:] *= fill


@data(1)
def identity_weights(x, w, seed, rng, fill):
    w[...] = 0
    w[:, 1, 1] = fill * np.eye(len(w), w.shape[-1])
    x[...], seed[...] = x > 0, np.sign(seed)


@data(1e6)
def one_large_tap(x, w, seed, rng, fill):
    w[:, 0, 0] *= fill


def operands_for(name, batch, height, width, inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = (
        (batch, height, width, inputs),
        (outputs, 3, 3, inputs),
        (batch, height, width, outputs),
    )
    operands = [rng.standard_normal(shape, "float32") for shape in shapes]
    DATA[name](*operands, rng)
    return operands


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize(
    ("patch", "sizes"),
    [(4, (4, 28, 28, 32, 32)), (4, (5, 17, 22, 20, 70)), (2, (3, 13, 14, 24, 17))],
)
def test_winograd_on_wide_ranges_and_masks(name, patch, sizes):
    operands = operands_for(name, *sizes)
    with mx.settings.override(debug=0), mock.patch.object(winograd_tiling, "routes") as choice:
        choice.side_effect = lambda *_: {patch: 1}
        found = computed(*operands)
    assert choice.call_count >= 3
    assert_local(found, operands)


@pytest.mark.parametrize("name", ["pixel-1e+09", "masked_region-1e+08", "background-0"])
def test_default_choices_in_a_hybridized_block(name):
    operands = operands_for(name, 4, 56, 56, 32, 48)
    block = mx.gluon.nn.HybridLambda(lambda x, w: npx.convolution(x, w, pad=1, layout="NHWC") * 1)
    block.hybridize()
    assert_local(computed(*operands, lambda x, w, **_: block(x, w)), operands)


def test_ordinary_activations_stay_with_winograd():
    """Sparse channels and samples of unlike gradients are everyday data, and must stay quick."""
    rng = np.random.default_rng(0)
    x, seed = np.maximum(rng.normal(rng.uniform(-3, 1, 64), 1, (2, 16, 16, 16, 64)), 0)
    seed *= rng.standard_normal(seed.shape) * 10 ** rng.uniform(-6, 0, (16, 1, 1, 1))
    operands = [a.astype("float32") for a in (x, rng.standard_normal((64, 3, 3, 64)), seed)]
    found = computed(*operands)
    with mx.settings.override(debug=0), mock.patch.object(winograd_tiling, "routes") as choice:
        choice.side_effect = lambda *_: {0: 1}
        direct = computed(*operands)
    for got, wanted in zip(found, direct, strict=True):
        assert (got == wanted).mean() < 0.3
        assert abs(got - wanted).max() < 1e-5 * abs(wanted).max()


def images(**options):
    return lambda x: npx.convolution(x, weights(**options), **options)


def weights(kernel, num_filter, num_group=1, channels=24, **_):
    shape = num_filter, channels // num_group, *kernel
    return mx.np.array(np.random.default_rng(1).uniform(0.5, 1, shape))


def recurrent(x):
    size = 4 * 8 * (x.shape[-1] + 8 + 2)
    packed = mx.np.array(np.random.default_rng(1).uniform(-0.1, 0.1, size))
    state, lengths = mx.np.zeros((1, x.shape[1], 8)), mx.np.arange(x.shape[1]) % len(x) + 1
    options = {"mode": "lstm", "state_size": 8, "num_layers": 1, "use_sequence_length": True}
    return npx.rnn(x, packed, state, state, lengths, **options)


PICTURES, ROWS = (3, 24, 29, 30), (260, 300)
LOCAL = {
    "convolution": (PICTURES, images(kernel=(3, 3), num_filter=32, pad=1)),
    "strided": (PICTURES, images(kernel=(3, 3), num_filter=20, stride=2)),
    "dilated": (PICTURES, images(kernel=(3, 3), num_filter=20, dilate=2, num_group=2)),
    "depthwise": (PICTURES, images(kernel=(5, 5), num_filter=24, num_group=24, pad=2)),
    "pointwise": (PICTURES, images(kernel=(1, 1), num_filter=40)),
    "few_channels": (
        (3, 3, 40, 41),
        lambda x: npx.convolution(x, weights((5, 5), 16, channels=3), stride=2, pad=2),
    ),
    "unfolded": ((1, 24, 6, 6), images(kernel=(3, 3), num_filter=256, pad=1)),
    "deconvolution": (PICTURES, lambda x: npx.deconvolution(x, weights((3, 3), 24), pad=1)),
    "average": (PICTURES, lambda x: npx.pooling(x, kernel=3, stride=2, pad=1, pool_type="avg")),
    "adaptive": (PICTURES, lambda x: npx.adaptive_avg_pooling(x, output_size=(7, 4))),
    "resize": (
        PICTURES,
        lambda x: mx.nd.contrib.BilinearResize2D(x.as_nd_ndarray(), height=47, width=20),
    ),
    "lrn": (PICTURES, lambda x: npx.lrn(x, nsize=5)),
    "group_norm": (PICTURES, lambda x: npx.group_norm(x, mx.np.ones(24), mx.np.ones(24), 4)),
    "layer_norm": (ROWS, lambda x: npx.layer_norm(x, mx.np.ones(300), mx.np.ones(300))),
    "product": (ROWS, lambda x: x @ mx.np.ones((300, 70))),
    "cumsum": (ROWS, lambda x: x.cumsum(1)),
    "convolve": ((9000,), lambda x: mx.np.convolve(x, mx.np.ones(700))),
    "gather": (ROWS, lambda x: npx.embedding(mx.np.arange(900) * 7 % 260, x)),
    "triangle": (ROWS, lambda x: mx.np.triu(x)),
    "recurrent": ((20, 45, 16), recurrent),
}


@pytest.mark.parametrize("fill", [1e18, np.nan])
@pytest.mark.parametrize("name", LOCAL)
def test_a_bad_value_reaches_only_what_depends_on_it(name, fill, form):
    (shape, function), rng = LOCAL[name], np.random.default_rng(0)
    x = rng.standard_normal(shape)
    place = np.unravel_index(x.size * 5 // 9 + 3, shape)

    def changed_to(value, dtype, function):
        x[place] = value
        return function(mx.np.array(x, dtype)).asnumpy()

    with mx.settings.override(kernels="reference"):
        clean, moved = (changed_to(value, "float64", function) for value in (1, 3))
    untouched = clean == moved
    assert untouched.mean() > 0.4
    found = changed_to(fill, "float32", form(function))
    assert abs(found - clean)[untouched].max() < 1e-5 * abs(clean).max()
