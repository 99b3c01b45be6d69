"""Recurrent networks and transformers."""

from typing import Any

import numpy as np

from workloads.declaring import Program, classifier, size, workload

#: torch.compile does not take PyTorch's fused recurrent layers.
UNCOMPILED = ("torch:compiled",)


def recurrent_layer(lib: Any, mode: str, inputs: int, hidden: int, steps: int, batch: int) -> Any:
    layer, head = lib.recurrent(mode, inputs, hidden), lib.dense(hidden, 10)
    xs = lib.normal(steps, batch, inputs)
    return classifier(lib, lambda xs: head(layer(xs).mean(0)), xs, batch, 10)


@workload(
    "LSTM layer {}-{}, {} steps, batch {}",
    without=UNCOMPILED,
    training=[size(33, 100, 21, 13, optimizer="Adam"), size(128, 256, 35, 32)],
    inference=[size(33, 100, 21, 1), size(128, 256, 35, 32)],
)
def lstm_layer(lib: Any, *sizes: int) -> Program:
    return recurrent_layer(lib, "lstm", *sizes)


@workload(
    "GRU layer {}-{}, {} steps, batch {}",
    without=UNCOMPILED,
    training=[size(33, 100, 21, 13), size(128, 256, 35, 32, optimizer="Adam")],
)
def gru_layer(lib: Any, *sizes: int) -> Program:
    return recurrent_layer(lib, "gru", *sizes)


@workload(
    "tanh cell {}-{}, {} steps, batch {}", training=[size(32, 128, 30, 32), size(70, 300, 12, 50)]
)
def tanh_cell(lib: Any, inputs: int, hidden: int, steps: int, batch: int) -> Program:
    entry, carry = lib.dense(inputs, hidden), lib.dense(hidden, hidden, bias=False)
    head = lib.dense(hidden, 10)

    def net(xs: Any) -> Any:
        start = lib.zeros(batch, hidden)
        return head(lib.scan(lambda h, x: lib.tanh(entry(x) + carry(h)), start, xs))

    return classifier(lib, net, lib.normal(steps, batch, inputs), batch, 10)


@workload(
    "LSTM cell {}-{}, {} steps, batch {}", training=[size(40, 90, 15, 23), size(64, 256, 10, 64)]
)
def lstm_cell(lib: Any, inputs: int, hidden: int, steps: int, batch: int) -> Program:
    entry, carry = lib.dense(inputs, 4 * hidden), lib.dense(hidden, 4 * hidden, bias=False)
    head = lib.dense(hidden, 10)

    def cell(state: Any, x: Any) -> Any:
        i, f, g, o = lib.split(entry(x) + carry(state[0]), 4)
        c = lib.sigmoid(f) * state[1] + lib.sigmoid(i) * lib.tanh(g)
        return lib.sigmoid(o) * lib.tanh(c), c

    def net(xs: Any) -> Any:
        start = lib.zeros(batch, hidden)
        return head(lib.scan(cell, (start, start), xs)[0])

    return classifier(lib, net, lib.normal(steps, batch, inputs), batch, 10)


@workload(
    "LSTM {0} on {1} different lengths, batch {2}",
    without=UNCOMPILED,
    training=[size(50, 12, 9), size(32, 70, 8, optimizer="Adam")],
)
def variable_lengths(lib: Any, hidden: int, count: int, batch: int) -> Program:
    """One epoch, in which no two batches have the same length. Padding gets no weight."""
    table, layer = lib.embedding(500, hidden), lib.recurrent("lstm", hidden, hidden)
    head, loss_of = lib.dense(hidden, 5), lib.loss("cross_entropy")
    batches = []
    for longest in 5 + lib.rng.permutation(count):
        lengths = lib.rng.integers(longest // 2, longest + 1, batch)
        shares = (np.arange(longest)[:, None] < lengths) / lengths
        parts = lib.rng.integers(0, 500, (longest, batch)), shares[..., None].astype(lib.dtype)
        batches.append((lib.integers(5, batch), *(lib.array(lib.bucketed(x)) for x in parts)))
    return Program(
        lambda tokens, shares: head((layer(table(tokens)) * shares).sum(0)),
        batches,
        lambda net, labels, *inputs: loss_of(net(*inputs), labels),
        varying={0: 0, 1: 0},
    )


def transformer_block(lib: Any, width: int, heads: int) -> Any:
    """A pre-norm block, which also gives its keys and values. With a past, it takes one token."""
    norm, project = lib.layer_norm(width), lib.dense(width, 3 * width, bias=False)
    merge, second_norm = lib.dense(width, width), lib.layer_norm(width)
    widen, narrow = lib.dense(width, 4 * width), lib.dense(4 * width, width)

    def block(x: Any, *past: Any) -> Any:
        batch, length, _ = x.shape
        parts = lib.split(project(norm(x)), 3)
        q, k, v = (part.reshape(batch, length, heads, -1).swapaxes(1, 2) for part in parts)
        if past:
            k, v = lib.concatenate([past[0], k], 2), lib.concatenate([past[1], v], 2)
        mixed = lib.attention(q, k, v, causal=len(past) == 0)
        x = x + merge(mixed.swapaxes(1, 2).reshape(batch, length, width))
        return x + narrow(lib.gelu(widen(second_norm(x)))), k, v

    return block


@workload(
    "Transformer {0} x {1}, {3} tokens, batch {4}",
    training=[size(2, 96, 3, 37, 7, optimizer="Adam"), size(1, 256, 4, 128, 8, optimizer="Adam")],
    inference=[size(2, 96, 3, 37, 7), size(4, 256, 4, 128, 1)],
)
def transformer(lib: Any, depth: int, width: int, heads: int, length: int, batch: int) -> Program:
    """A causal language model with 1000 words."""
    table, positions = lib.embedding(1000, width), lib.parameter(length, width)
    blocks = [transformer_block(lib, width, heads) for _ in range(depth)]
    norm, head = lib.layer_norm(width), lib.dense(width, 1000)

    def net(tokens: Any) -> Any:
        x = table(tokens) + positions()
        for block in blocks:
            x = block(x)[0]
        return head(norm(x)).reshape(batch * length, -1)

    return classifier(lib, net, lib.integers(1000, batch, length), batch * length, 1000)


@workload(
    "GPT decoding {0} x {1}, {4} tokens after {3}, batch {5}",
    inference=[size(2, 96, 3, 7, 70, 3), size(4, 256, 4, 64, 16, 1)],
)
def decoding(
    lib: Any, depth: int, width: int, heads: int, prompt: int, count: int, batch: int
) -> Program:
    """Greedy generation, with a cache of keys and values that grows by one token a call."""
    table, norm, head = lib.embedding(1000, width), lib.layer_norm(width), lib.dense(width, 1000)
    blocks = [transformer_block(lib, width, heads) for _ in range(depth)]

    def net(token: Any, *cache: Any) -> Any:
        x, grown = table(token), []
        for k, block in enumerate(blocks):
            x, *pair = block(x, *cache[2 * k : 2 * k + 2])
            grown += pair
        return head(norm(x)), *grown

    def generate(net: Any, token: Any, *cache: Any) -> Any:
        for _ in range(count):
            scores, *cache = net(token, *cache)
            token = scores.argmax(-1)
        return scores

    cache = [lib.normal(batch, heads, prompt, width // heads) for _ in range(2 * depth)]
    varying = {1 + k: 2 for k in range(len(cache))}
    start = lib.integers(1000, batch, 1), *cache
    return Program(net, [start], generate, calls=count, varying=varying)
