"""Fully connected networks, and models with embeddings."""

import itertools
from typing import Any

from workloads.declaring import Program, classifier, size, supervised, workload


def perceptron(lib: Any, widths: list[int], activation: str = "relu", bias: bool = True) -> Any:
    """Dense layers. `bias` is for the last, which has no activation."""
    hidden = [lib.dense(*pair, activation) for pair in itertools.pairwise(widths[:-1])]
    return lib.sequential(*hidden, lib.dense(*widths[-2:], bias=bias))


@workload(
    "MLP {}, batch {}",
    training=[
        size([37, 50, 3], 13),
        size([64, 128, 64, 10], 32),
        size([300, 500, 250, 47], 100, optimizer="Adam"),
        size([300, 500, 250, 47], 100, dtype="float64"),
        size([784, 1024, 1024, 10], 256),
    ],
    inference=[size([300, 500, 250, 47], 1), size([784, 1024, 1024, 10], 256)],
)
def mlp(lib: Any, widths: list[int], batch: int) -> Program:
    return classifier(lib, perceptron(lib, widths), lib.normal(batch, widths[0]), batch, widths[-1])


@workload(
    "Logistic regression, {} x {}", training=[size(569, 30, dtype="float64"), size(20_000, 301)]
)
def logistic_regression(lib: Any, samples: int, features: int) -> Program:
    x, labels = lib.normal(samples, features), lib.bits(samples, 1)
    return supervised(lib, lib.dense(features, 1), (x,), labels, "logistic")


@workload(
    "VAE {}-{}-{}, batch {}",
    training=[size(201, 90, 7, 50, optimizer="Adam"), size(784, 400, 20, 128, optimizer="Adam")],
)
def vae(lib: Any, pixels: int, hidden: int, latent: int, batch: int) -> Program:
    encoder = perceptron(lib, [pixels, hidden, 2 * latent])
    decoder = perceptron(lib, [latent, hidden, pixels])
    reconstruction = lib.loss("logistic")

    def net(x: Any, noise: Any) -> Any:
        mean, log_variance = lib.split(encoder(x), 2)
        divergence = 0.5 * (lib.xp.exp(log_variance) + mean**2 - 1 - log_variance).sum(1)
        return decoder(mean + noise * lib.xp.exp(0.5 * log_variance)), divergence

    def losses(net: Any, x: Any, noise: Any) -> Any:
        scores, divergence = net(x, noise)
        return pixels * reconstruction(scores, x) + divergence

    return Program(net, [(lib.uniform(0, 1, batch, pixels), lib.normal(batch, latent))], losses)


@workload(
    "Gradient penalty {}, batch {}",
    without=("mxnet",),  # it has no second-order gradient of an activation
    training=[size([30, 75, 75, 1], 50), size([784, 512, 256, 1], 64, optimizer="Adam")],
)
def gradient_penalty(lib: Any, widths: list[int], batch: int) -> Program:
    """The critic's step in a Wasserstein GAN, which needs second-order gradients."""

    def losses(critic: Any, real: Any, fake: Any, between: Any) -> Any:
        slope = lib.slope(critic, between)
        penalty = (lib.xp.sqrt((slope**2).sum(1)) - 1) ** 2
        return (critic(fake) - critic(real)).sum(1) + 10 * penalty

    samples = tuple(lib.normal(batch, widths[0]) for _ in range(3))
    return Program(perceptron(lib, widths, "tanh", bias=False), [samples], losses, sloped=True)


@workload(
    "Bag of {2} words, {0} x {1}, batch {3}",
    training=[size(2003, 50, 17, 45, optimizer="Adam"), size(20_000, 128, 64, 128)],
)
def bag_of_words(lib: Any, words: int, width: int, length: int, batch: int) -> Program:
    table, head = lib.embedding(words, width), lib.dense(width, 5)
    tokens = lib.integers(words, batch, length)
    return classifier(lib, lambda tokens: head(table(tokens).mean(1)), tokens, batch, 5)


@workload(
    "Matrix factorisation {} x {}, rank {}, batch {}",
    training=[size(943, 1682, 20, 500), size(6040, 3706, 64, 4096, optimizer="Adam")],
)
def factorisation(lib: Any, users: int, items: int, rank: int, batch: int) -> Program:
    tastes, traits = lib.embedding(users, rank), lib.embedding(items, rank)

    def net(user: Any, item: Any) -> Any:
        return (tastes(user) * traits(item)).sum(1)

    pairs = lib.integers(users, batch), lib.integers(items, batch)
    return supervised(lib, net, pairs, lib.uniform(1, 5, batch), "squared")
