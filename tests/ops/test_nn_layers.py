"""Normalisation, recurrent layers, attention and the like, against NumPy and finite differences."""

import itertools
from unittest import mock

import numpy as np
import pytest
from helpers import assert_close, check_gradient, leaf

import ndengine as mx
from ndengine import npx
from ndengine.ops.nn import attention
from ndengine.storage import pool


def arrays(*values, dtype="float64"):
    return [mx.np.array(x, dtype) for x in values]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def recurred(x, flat, h0, c0, lengths, mode, size, layers, directions, projected, clip):
    """One sequence and one step at a time."""
    rows, width = {"lstm": 4, "gru": 3}.get(mode, 1) * size, projected or size
    weights, biases = list(flat), iter(flat[-2 * layers * directions * rows :].reshape(-1, rows))

    def take(*shape):
        return np.reshape([weights.pop(0) for _ in range(np.prod(shape))], shape)

    hs, cs = h0.copy(), c0.copy()
    for layer in range(layers):
        y = np.zeros((*x.shape[:2], directions, width))
        for back in range(directions):
            k = layer * directions + back
            w, u, b, d = take(rows, x.shape[2]), take(rows, width), next(biases), next(biases)
            projection = take(width, size) if projected else np.eye(size)
            for n, length in enumerate(lengths):
                for t in range(length)[:: -1 if back else 1]:
                    a, z = w @ x[t, n] + b, u @ hs[k, n] + d
                    if mode == "lstm":
                        i, f, g, o = np.split(a + z, 4)
                        cell = sigmoid(f) * cs[k, n] + sigmoid(i) * np.tanh(g)
                        cs[k, n] = cell.clip(-clip, clip) if clip else cell
                        hs[k, n] = projection @ (sigmoid(o) * np.tanh(cs[k, n]))
                    elif mode == "gru":
                        r, keep, _ = np.split(sigmoid(a + z), 3)
                        hs[k, n] = keep * hs[k, n] + (1 - keep) * np.tanh(a[-size:] + r * z[-size:])
                    else:
                        hs[k, n] = np.tanh(a + z) if mode == "rnn_tanh" else (a + z).clip(0)
                    y[t, n, back] = hs[k, n]
        x = y.reshape(*x.shape[:2], -1)
    return [x, hs, cs][: 2 + (mode == "lstm")]


@pytest.mark.parametrize(
    ("mode", "layers", "directions", "ragged", "projected", "clip"),
    [
        ("lstm", 1, 1, False, None, None),
        ("lstm", 1, 2, True, None, None),
        ("lstm", 2, 1, True, 2, 0.4),
        ("gru", 1, 1, False, None, None),
        ("gru", 1, 2, True, None, None),
        ("rnn_tanh", 2, 2, False, None, None),
        ("rnn_relu", 1, 2, True, None, None),
    ],
)
def test_rnn(mode, layers, directions, ragged, projected, clip):
    rng, size, lengths = np.random.default_rng(0), 3, [3, 1, 0, 2] if ragged else [3] * 4
    rows, width = {"lstm": 4, "gru": 3}.get(mode, 1) * size, projected or size
    inputs = 5 + (layers - 1) * directions * width
    count = directions * (rows * inputs + layers * (rows * (width + 2) + (projected or 0) * size))
    shapes = (3, 4, 5), (count,), (layers * directions, 4, width), (layers * directions, 4, size)
    values = [rng.uniform(-1, 1, shape) for shape in shapes]
    expected = recurred(*values, lengths, mode, size, layers, directions, projected, clip)
    values = values[: 3 + (mode == "lstm")]
    options = {"mode": mode, "state_size": size, "num_layers": layers, "state_outputs": True}
    options |= {"bidirectional": directions == 2, "projection_size": projected}
    options |= {"lstm_state_clip_min": -clip, "lstm_state_clip_max": clip} if clip else {}
    if ragged:
        options |= {"use_sequence_length": True, "sequence_length": mx.np.array(lengths)}

    def function(operands):
        return npx.rnn(*operands, **options)

    with mx.settings.override(kernels="generated"):
        for actual, wanted in zip(
            function(arrays(*values, dtype="float32")), expected, strict=True
        ):
            assert_close(actual, wanted)
    with mx.settings.override(kernels="reference"):
        check_gradient(function, values, range(len(values)), order=2 if layers == 1 else 1)


def test_rnn_dropout_acts_between_layers_in_training_with_a_mask_for_each():
    # Each layer passes its input on, so the output is the product of the masks.
    flat = mx.np.array([1, 0] * 3 + [0] * 6)
    x, state = mx.np.ones((1, 4000, 1)), mx.np.zeros((3, 4000, 1))

    def run():
        return npx.rnn(x, flat, state, mode="rnn_relu", state_size=1, num_layers=3, p=0.5).asnumpy()

    assert (run() == 1).all()
    mx.random.seed(0)
    with mx.autograd.train_mode():
        y = run()
    assert set(y.ravel()) == {0, 4}
    assert 0.22 < (y == 4).mean() < 0.28


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "mask"),
    [(10, 10, True, None), (7, 11, True, "float"), (9, 5, True, "bool"), (9, 6, False, "bool")],
)
def test_attention_in_blocks(monkeypatch, queries, keys, causal, mask):
    monkeypatch.setattr(attention, "BLOCK", 4)
    rng = np.random.default_rng(0)
    values = [rng.normal(size=s) for s in ((2, 3, queries, 4), (2, 1, keys, 4), (3, keys, 5))]
    weights = np.exp(values[0] @ values[1].mT / 2) * (np.tri(queries, keys) if causal else 1)
    if mask == "bool":
        values.append(rng.random((2, 1, queries, keys)) < 0.6)
        values[3][0, 0, 2] = False
        weights *= values[3]
    elif mask:
        values.append(rng.normal(size=(queries, keys)))
        weights *= np.exp(values[3])
    expected = weights @ values[2] / weights.sum(-1, keepdims=True).clip(1e-300)

    def function(operands):
        return [npx.scaled_dot_product_attention(*operands, causal=causal)]

    with mx.settings.override(kernels="generated"):
        assert_close(function([mx.np.array(x, x.dtype) for x in values])[0], expected)
    with mx.settings.override(kernels="reference"):
        check_gradient(function, values, range(3 + (mask == "float")), order=2)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_never_holds_all_its_scores(causal):
    length = 2048
    q, k, v = (leaf(np.ones((length, 16))) for _ in range(3))
    mx.settings.changed()  # plans keep their allocators
    with mock.patch.object(pool, "_size_class", wraps=pool._size_class) as sizes:
        with mx.autograd.record():
            y = npx.scaled_dot_product_attention(q, k, v, causal=causal)
        y.backward()
    assert v.grad.sum().item() == pytest.approx(length * 16, rel=1e-4)
    largest = max(nbytes for (nbytes,), _ in sizes.call_args_list)
    assert attention.BLOCK * length * 4 <= largest < 6 * attention.BLOCK * length * 4


@pytest.mark.parametrize("axis", [1, -1])
def test_batch_norm_is_accurate_far_from_zero(axis):
    x = np.random.default_rng(0).normal(1000, 1, (30, 19, 19)).astype("float32")
    others = tuple(k for k in range(3) if k != axis % 3)
    gamma, beta, mean, variance = arrays(*np.ones((4, 19)), dtype="float32")
    with mx.autograd.train_mode():
        y = npx.batch_norm(mx.np.array(x), gamma, beta, mean, variance, momentum=0.5, axis=axis)
    x = x.astype("float64")
    deviation = np.sqrt(x.var(others, keepdims=True) + 1e-3)
    assert_close(y, (x - x.mean(others, keepdims=True)) / deviation + 1, 1e-4)
    assert_close(mean, (1 + x.mean(others)) / 2)
    assert_close(variance, (1 + x.var(others)) / 2)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_statistics_are_differentiable(name):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape) for shape in ((2, 4, 4), (4,), (4,))]
    with mx.settings.override(kernels="reference"):
        check_gradient(
            lambda xs: getattr(npx, name)(*xs, output_mean_var=True), values, range(3), 2
        )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("selu", [-1.7580993, -1.1113307, 1.0507010, 1050.7010]),
        ("gelu", [0, -0.15865525, 0.84134475, 1000]),
        ("gelu_tanh", [0, -0.15880801, 0.84119199, 1000]),
    ],
)
def test_rectifiers_have_known_values_and_finite_gradients(kind, expected):
    x = leaf([-1000, -1, 1, 1000])
    with mx.autograd.record():
        y = npx.leaky_relu(x, act_type=kind)
    y.backward()
    assert_close(y, expected)
    assert np.isfinite(x.grad.asnumpy()).all()


@pytest.mark.parametrize("index", [-1, 4, np.nan])
@pytest.mark.parametrize("kernels", ["reference", "generated"])
def test_embedding_checks_its_indices(index, kernels):
    with mx.settings.override(kernels=kernels), pytest.raises(IndexError, match="out of range"):
        npx.embedding(mx.np.array([0, index]), mx.np.ones((4, 3))).asnumpy()


def test_embedding_adds_up_repeated_rows():
    rng = np.random.default_rng(0)
    indices, seed = rng.integers(0, 9, (50, 20)), rng.normal(size=(50, 20, 200))
    table = leaf(rng.normal(size=(10, 200)))
    with mx.autograd.record():
        y = npx.embedding(mx.np.array(indices), table)
    y.backward(mx.np.array(seed, "float32"))
    assert_close(y, table.asnumpy()[indices])
    assert_close(table.grad, np.einsum("abk,abc->kc", np.eye(10)[indices], seed))


@pytest.mark.parametrize("blank", [0, 2])
def test_ctc_loss_sums_over_every_alignment(blank):
    x = np.random.default_rng(0).normal(size=(4, 3, 3))
    labels, frames = [[1, 1], [2 - blank], []], [4, 3, 2]
    chances, expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True), np.zeros(3)
    for n, (label, count) in enumerate(zip(labels, frames, strict=True)):
        for path in itertools.product(range(3), repeat=count):
            if [letter for letter, _ in itertools.groupby(path) if letter != blank] == label:
                expected[n] += chances[range(count), n, path].prod()
    padded = mx.np.array([[*label, *[-1 if blank else 0] * 2][:2] for label in labels])
    options = {"use_data_lengths": True, "blank_label": "last" if blank else "first"}

    def function(operands):
        return [npx.ctc_loss(*operands, padded, mx.np.array(frames), **options)]

    assert_close(function(arrays(x))[0], -np.log(expected))
    check_gradient(function, [x], [0])
    with pytest.raises(mx.MXNetError, match="no gradient"):
        check_gradient(function, [x], [0], order=2)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("float32").min])
@pytest.mark.parametrize("length", [16, 300])
def test_attention_gradient_where_a_large_number_masks_every_key(fill, length, form):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((3, 2, length, 8)).round(1)
    mask = np.zeros((length, length))
    mask[:4] = mask[:, :4] = fill

    def gradients(function):
        operands = [leaf(x) for x in (*values, mask)]
        with mx.autograd.record():
            y = function(*operands)
        y.backward(mx.np.array(values[0]))
        return [y, *(x.grad for x in operands)]

    fused = form(lambda *xs: npx.scaled_dot_product_attention(*xs, scale=0.5))
    plain = gradients(lambda q, k, v, mask: npx.softmax(q @ k.mT * 0.5 + mask) @ v)
    for found, wanted in zip(gradients(fused), plain, strict=True):
        assert_close(found, wanted.asnumpy(), 2e-3 if fill == -1e4 else 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_attention_mask_of_ones_and_zeros(dtype, form):
    q, k, v = mx.np.ones((1, 1)), mx.np.ones((3, 1)), mx.np.array([[1], [3], [8]])
    attend = form(lambda mask: npx.scaled_dot_product_attention(q, k, v, mask))
    assert attend(mx.np.array([[1, 1, 0]], dtype)).item() == 2
    assert attend(mx.np.array([[1, 1, 1]], dtype)).item() == 4
    if dtype != "int32":
        assert attend(mx.np.zeros((1, 3), dtype)).item() == 4
        biased = np.average([1, 3, 8], weights=np.exp([1, 0, 2]))
        assert attend(mx.np.array([[1, 0, 2]], dtype)).item() == pytest.approx(biased)


def test_masked_softmax_of_scores_that_are_already_masked():
    lowest = np.finfo("float32").min
    x = leaf([[lowest, lowest, 5], [1, 2, 3], [-np.inf, -np.inf, 0]])
    with mx.autograd.record():
        y = npx.masked_softmax(x, mx.np.array([[1, 1, 0], [0, 0, 0], [1, 1, 0]]))
    y.backward()
    assert y.tolist() == [[0.5, 0.5, 0], [0, 0, 0], [0, 0, 0]] and not x.grad.any()
