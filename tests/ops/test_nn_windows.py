"""Convolution and pooling over random configurations, against plain loops."""

import itertools
import os
import sys
from unittest import mock

import numpy as np
import pytest
from guard_pages import guarded_pool, laid_out
from helpers import assert_close, leaf, run_program
from templates import no_templates

import ndengine as mx
from ndengine import npx, ops
from ndengine.codegen.cpu import windows
from ndengine.codegen.cpu.conv import winograd_tiling
from ndengine.codegen.target import host
from ndengine.compiler.program import Program
from ndengine.ir.graph import Graph
from ndengine.ir.op import placeholder
from ndengine.storage.spec import Spec

KERNELS = ("reference", "generated")
LAYOUTS = {3: "NWC", 4: "NHWC", 5: "NDHWC"}


def pairs(source, target, kernel, stride, dilate, pad):
    """Each position and tap, with the element under it if that is not padding."""
    for position, tap in itertools.product(np.ndindex(*target), np.ndindex(*kernel)):
        element = np.multiply(position, stride) + np.multiply(tap, dilate) - pad
        if (element >= 0).all() and (element < source).all():
            yield (..., *position), (..., *tap), (..., *element)


def convolved(x, w, seed, groups, **steps):
    """The convolution, and its gradients for x and w."""
    y, to_x, to_w = np.zeros(seed.shape), np.zeros(x.shape), np.zeros(w.shape)
    inputs, outputs = w.shape[1], w.shape[0] // groups
    for position, tap, element in pairs(x.shape[2:], seed.shape[2:], w.shape[2:], **steps):
        for k in range(groups):
            ins, outs = slice(k * inputs, (k + 1) * inputs), slice(k * outputs, (k + 1) * outputs)
            y[position][:, outs] += x[element][:, ins] @ w[tap][outs].T
            to_x[element][:, ins] += seed[position][:, outs] @ w[tap][outs]
            to_w[tap][outs] += seed[position][:, outs].T @ x[element][:, ins]
    return y, to_x, to_w


def differentiated(function, values, seed, dtype, last):
    """The result and the gradients, channel-first whichever layout the function is given."""
    move = (lambda x, a, b: np.moveaxis(x, a, b)) if last else (lambda x, a, b: x)
    arrays = [leaf(np.ascontiguousarray(move(x, 1, -1)), dtype) for x in values]
    with mx.autograd.record():
        y = function(*arrays, layout=LAYOUTS[seed.ndim] if last else None)
    y.backward(mx.np.array(move(seed, 1, -1), dtype))
    return [move(x.asnumpy(), -1, 1) for x in (y, *(x.grad for x in arrays))]


def draw_window(rng):
    rank = rng.choice([1, 2, 2, 3])
    kernel, stride, dilate = (rng.integers(1, top, rank) for top in (4, 4, 3))
    pad = rng.integers(0, 3, rank)
    span = (kernel - 1) * dilate + 1
    source = np.maximum(span - 2 * pad, 1) + rng.integers(0, (30, 7, 3)[rank - 1], rank)
    return source, kernel, stride, dilate, pad, span


def sizes(**arrays):
    return {name: tuple(value.tolist()) for name, value in arrays.items()}


# Groups, and the inputs and outputs of each. They cover thin, ragged, wide and depthwise tiles.
CHANNELS = [(1, 1, 32), (1, 3, 5), (2, 7, 19), (1, 100, 70), (21, 1, 1), (64, 1, 1), (3, 1, 2)]


@pytest.mark.parametrize("number", range(21))
def test_convolution_and_deconvolution(number):
    rng = np.random.default_rng(number)
    groups, inputs, outputs = CHANNELS[number % len(CHANNELS)]
    source, kernel, stride, dilate, pad, span = draw_window(rng)
    target, adj = np.divmod(source + 2 * pad - span, stride)
    batch, dtype, last = (
        rng.integers(1, 4),
        "float64" if number == 8 else "float32",
        number % 3 == 1,
    )
    x = rng.uniform(-1, 1, (batch, groups * inputs, *source))
    w = rng.uniform(-1, 1, (groups * outputs, inputs, *kernel))
    seed = rng.uniform(-1, 1, (batch, groups * outputs, *(target + 1)))
    steps = sizes(stride=stride, dilate=dilate, pad=pad)
    y, to_x, to_w = convolved(x, w, seed, groups, **steps)

    def forward(x, w, layout):
        return npx.convolution(x, w, num_group=groups, layout=layout, **steps)

    def backward(y, w, layout):
        return npx.deconvolution(y, w, num_group=groups, layout=layout, **steps, **sizes(adj=adj))

    for kernels in KERNELS:
        with mx.settings.override(kernels=kernels):
            found = differentiated(forward, [x, w], seed, dtype, last)
            found += differentiated(backward, [seed, w], x, dtype, last)
        for actual, expected in zip(found, (y, to_x, to_w, to_x, y, to_w), strict=True):
            assert_close(actual, expected, label=kernels)


@pytest.mark.parametrize("channels", [(1, 20, 70), (40, 1, 1), (1, 130, 130)])
def test_convolution_over_many_tiles(channels):
    groups, inputs, outputs = channels
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (5, groups * inputs, 11, 13))
    w = rng.uniform(-0.1, 0.1, (groups * outputs, inputs, 3, 3))
    seed = rng.uniform(-1, 1, (5, groups * outputs, 11, 13))
    found = differentiated(
        lambda x, w, layout: npx.convolution(x, w, pad=1, num_group=groups),
        *([x, w], seed, "float32", False),
    )
    expected = convolved(x, w, seed, groups, stride=1, dilate=1, pad=1)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 2e-4)


@pytest.mark.parametrize("sizes", [(70,), (9, 11), (3, 4, 5)])
def test_pointwise_convolution_with_a_bias(sizes):
    rng, ones = np.random.default_rng(0), (1,) * len(sizes)
    x, w = rng.uniform(-1, 1, (3, 21, *sizes)), rng.uniform(-1, 1, (18, 21, *ones))
    bias, seed = rng.uniform(-1, 1, (18, *ones)), rng.uniform(-1, 1, (3, 18, *sizes))
    found = differentiated(
        lambda x, w, b, layout: npx.convolution(x, w, b.reshape(-1)),
        *([x, w, bias], seed, "float32", False),
    )
    y, to_x, to_w = convolved(x, w, seed, 1, stride=1, dilate=1, pad=0)
    to_bias = seed.swapaxes(0, 1).reshape(18, -1).sum(1).reshape(bias.shape)
    for actual, wanted in zip(found, (y + bias, to_x, to_w, to_bias), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("size", "stride", "pad"), [(1, 1, 1), (2, 1, 1), (4, 2, 1), (5, 2, 0)])
def test_convolution_with_few_positions_and_many_filters(size, stride, pad, last):
    rng = np.random.default_rng(size)
    x, w = rng.uniform(-1, 1, (2, 9, size, size)), rng.uniform(-1, 1, (40, 9, 3, 3))
    seed = rng.uniform(-1, 1, (2, 40, *[(size + 2 * pad - 3) // stride + 1] * 2))
    found = differentiated(
        lambda x, w, layout: npx.convolution(x, w, stride=stride, pad=pad, layout=layout),
        *([x, w], seed, "float32", last),
    )
    expected = convolved(x, w, seed, 1, stride=stride, dilate=1, pad=pad)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("shape", "filters", "pad", "patch"),
    [
        ((4, 32, 8, 12), 80, 1, 4),
        ((1, 16, 30, 21), 16, 2, 4),
        ((9, 144, 9, 6), 144, 0, 4),
        ((40, 64, 2, 6), 64, 1, 2),
        ((6, 41, 12, 11), 37, 1, 4),
    ],
)
def test_winograd(shape, filters, pad, patch, monkeypatch):
    # Batches this small would not repay the transform of the weights.
    monkeypatch.setattr(winograd_tiling, "_PER_WEIGHT", 0)
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal(shape), rng.standard_normal((filters, shape[1], 3, 3))
    seed = rng.standard_normal((shape[0], filters, *(n + 2 * pad - 2 for n in shape[2:])))
    spy = mock.patch.object(winograd_tiling, "_walks", wraps=winograd_tiling._walks)
    with no_templates(), spy as walks:
        found = differentiated(
            lambda x, w, layout: npx.convolution(x, w, pad=pad), [x, w], seed, "float32", False
        )
    # The result and both gradients use the method, each with the patch that suits its own size.
    patches = [call.args[-1] for call in walks.call_args_list]
    assert len(patches) >= 3 and patches[0] == patch
    for actual, wanted in zip(
        found, convolved(x, w, seed, 1, stride=1, dilate=1, pad=pad), strict=True
    ):
        assert abs(actual - wanted).max() < 1e-5 * abs(wanted).max()


def test_winograd_keeps_the_zeros_of_a_weight_gradient():
    rng = np.random.default_rng(0)
    x, seed = rng.standard_normal((2, 8, 48, 14, 14))
    x, seed = np.maximum(x - 1.5, 0), seed * (rng.random(seed.shape) < 0.02)
    w = rng.standard_normal((48, 48, 3, 3))
    *_, found = differentiated(
        lambda x, w, layout: npx.convolution(x, w, pad=1), [x, w], seed, "float32", False
    )
    *_, wanted = convolved(x, w, seed, 1, stride=1, dilate=1, pad=1)
    assert (wanted == 0).any() and not found[wanted == 0].any()
    assert abs(found - wanted).max() < 1e-5 * abs(wanted).max()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_winograd_does_not_spread_what_is_not_finite(bad):
    rng = np.random.default_rng(0)
    x, w, seed = (rng.normal(size=s) for s in ((9, 32, 8, 12), (80, 32, 3, 3), (9, 80, 8, 12)))
    x[7, 5, 3, 4] = seed[1, 70, 5, 2] = bad
    found = differentiated(
        lambda x, w, layout: npx.convolution(x, w, pad=1), [x, w], seed, "float32", False
    )
    with np.errstate(invalid="ignore"):
        expected = convolved(x, w, seed, 1, stride=1, dilate=1, pad=1)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 1e-3)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("case", [(1, 3, 5, 2), (21, 1, 1, 2), (1, 32, 32, 1)])
def test_kernels_stay_inside_their_arrays(case, at_end):
    (groups, inputs, outputs, stride), rng = case, np.random.default_rng(0)
    target = (8 // stride + 1,) * 2
    window = windows.Window((9, 9), target, (3, 3), (stride,) * 2, (1, 1), (1, 1))
    shapes = [(5, 9, 9, groups * inputs), (3, 3, inputs, groups * outputs)]
    shapes.append((5, *target, groups * outputs))
    values = [*(rng.uniform(-1, 1, s).astype("float32") for s in shapes), np.array([0, 4, 4])]
    x, w, y, rows = nodes = [placeholder(Spec.of(v, None)) for v in values]
    best, chosen = ops.nn.pooling.window_max(x, window)
    taken = ops.nn.embedding.take_rows(x.reshape((5, x.size // 5)), rows)
    results = [
        ops.nn.convolution.correlate(x, w, window, groups),
        ops.nn.convolution.correlate_input(y, w, window, groups),
        ops.nn.convolution.correlate_weight(x, y, window, groups),
        best,
        ops.nn.pooling.window_spread(best, chosen, window),
        taken,
        ops.nn.embedding.sum_rows(taken, rows, 5),
        ops.nn.layout.reorder(x, (0, 3, 1, 2)),
    ]
    with mx.settings.override(kernels="reference"):
        expected = Program(Graph(nodes, results)).run(*values)
    with guarded_pool(at_end):
        program = Program(Graph(nodes, results))
    assert program.reference_kernels == 0
    found = program.run(*(laid_out(v, Spec.of(v, None).strides, at_end) for v in values))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 2e-4)


def test_avx2_on_three_threads():
    if not host().is_x86:
        pytest.skip("it needs an x86 processor")
    source = """
        import tests.ops.test_nn_windows as tests
        for sizes in (1, 3, 5, 2), (21, 1, 1, 2), (1, 32, 32, 1):
            tests.test_kernels_stay_inside_their_arrays(sizes, True)
        tests.test_convolution_over_many_tiles((1, 20, 70))
        tests.test_winograd_does_not_spread_what_is_not_finite(np.nan)
    """
    settings = {
        "NDENGINE_CPU": "avx2",
        "NDENGINE_THREADS": "3",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    run_program(source, env=os.environ | settings)


def pooled(x, seed, kind, include_pad, kernel, stride, pad):
    y, to_x = np.zeros(seed.shape), np.zeros(x.shape)
    source = np.array(x.shape[2:])
    for position in np.ndindex(*seed.shape[2:]):
        start = np.multiply(position, stride) - pad
        stop = np.minimum(start + kernel, source + pad)
        box = (..., *map(slice, np.maximum(start, 0), np.minimum(stop, source)))
        taps = x[box].reshape(*x.shape[:2], -1)
        if kind == "max":
            value, slope = taps.max(-1), np.arange(taps.shape[-1]) == taps.argmax(-1)[..., None]
        elif kind == "lp":
            value = np.sqrt((taps * taps).sum(-1))
            slope = taps / value[..., None]
        else:
            count = 1 if kind == "sum" else (stop - start).prod() if include_pad else taps.shape[-1]
            value, slope = taps.sum(-1) / count, np.ones_like(taps) / count
        y[..., *position] = value
        to_x[box] += (slope * seed[..., *position, None]).reshape(x[box].shape)
    return y, to_x


@pytest.mark.parametrize("number", range(20))
def test_pooling(number):
    rng = np.random.default_rng(number)
    kind = ("max", "avg", "max", "avg", "sum", "lp")[number % 6]
    source, kernel, stride, _, pad, _ = draw_window(rng)
    stride, pad, source = np.minimum(stride, kernel), pad % kernel // 2, source + kernel
    ceil, include_pad, last = rng.integers(0, 2, 3).astype(bool).tolist()
    target = (source + 2 * pad - kernel + ceil * (stride - 1)) // stride + 1
    target_is_real = (target - 1) * stride - pad < source
    ceil, target = (
        (ceil, target)
        if target_is_real.all()
        else (False, (source + 2 * pad - kernel) // stride + 1)
    )
    shape = (3, (3, 19, 64)[number % 5 % 3])
    x = rng.integers(-3, 3, (*shape, *source)) + 0.5  # with many ties
    seed = rng.uniform(-1, 1, (*shape, *target))
    steps = sizes(kernel=kernel, stride=stride, pad=pad)
    options = {"pool_type": kind, "p_value": 2, "count_include_pad": include_pad, **steps}
    options["pooling_convention"] = "full" if ceil else "valid"
    for kernels in KERNELS:
        with mx.settings.override(kernels=kernels):
            found = differentiated(
                lambda x, layout: npx.pooling(x, layout=layout, **options),
                [x],
                seed,
                "float32",
                last,
            )
        for actual, expected in zip(
            found, pooled(x, seed, kind, include_pad, **steps), strict=True
        ):
            assert_close(actual, expected, label=kernels)


@pytest.mark.parametrize("kernels", KERNELS)
def test_max_pooling_keeps_nan_and_ignores_padding(kernels):
    x = leaf([[[-np.inf, 1, np.nan, -2, -3]]])
    with mx.settings.override(kernels=kernels):
        with mx.autograd.record():
            y = npx.pooling(x, kernel=2, stride=2, pad=1)
        y.backward()
    np.testing.assert_array_equal(y.asnumpy(), [[[-np.inf, np.nan, -2]]])
    np.testing.assert_array_equal(x.grad.asnumpy(), [[[1, 0, 1, 1, 0]]])


@pytest.mark.parametrize("kernels", KERNELS)
def test_empty_batch(kernels):
    x, w = leaf(np.zeros((0, 2, 4, 4))), leaf(np.ones((3, 2, 3, 3)))
    with mx.settings.override(kernels=kernels):
        with mx.autograd.record():
            y = npx.pooling(npx.convolution(x, w), kernel=2)
        y.backward()
    assert y.shape == (0, 3, 1, 1)
    assert_close(w.grad, np.zeros(w.shape))
